"""The schedule for c, and the baselines' hook and extension."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from extensions import Linear, Schedule
from extensions.extension import PRIORITY_MODEL, Extension
from extensions.triggers import EVERY_UPDATE
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.lipschitz.layers import Residual
from ignite_tasks.lipschitz.model import LipschitzClassifier
from ignite_tasks.lipschitz.operators import Matrix, run_power_step, sample_unit_vector


def margin_ramp(model: LipschitzClassifier, epochs: float, start: float = 1e-5) -> Schedule:
    """Return an extension that raises `model.c` linearly, at every update, to its current value.

    Args:
        model: The model whose target radius is scheduled.
        epochs: The duration of the ramp.
        start: The radius at the first update.
    """
    return Schedule(Linear(epochs, "epoch", start / float(model.c), 1.0), "c", model)


def _get_weights(network: nn.Module) -> list[Tensor]:
    return [layer.weight for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


class SpectralPenalty:
    """A hook that adds the gradient of `rate` * sigma^2 / 2 for each weight matrix.

    Args:
        model: Its linear and convolutional layers are penalised. Sigma is their spectral norm.
        rate: The coefficient of the penalty.
    """

    def __init__(self, model: LipschitzClassifier, rate: float) -> None:
        self.rate, self._weights = rate, _get_weights(model.network)
        # As buffers of the model, the vectors are moved to its device and saved in snapshots.
        self._vectors = model.spectral_vectors = nn.Module()
        for index, weight in enumerate(self._weights):
            self._vectors.register_buffer(str(index), sample_unit_vector(weight[0].numel()))

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer) -> None:
        for weight, vector in zip(self._weights, self._vectors.buffers()):
            if weight.grad is not None:
                start = vector.clone()
                output = run_power_step(Matrix(weight.flatten(1)), vector, start)
                weight.grad.add_((output.T * start).view(weight.shape), alpha=self.rate)


class ParsevalProjection(Extension):
    """Moves all weights but the last towards orthonormal rows, and makes residual sums convex.

    Args:
        beta: The step size of the projection after each update.
    """

    trigger = EVERY_UPDATE
    priority = PRIORITY_MODEL
    read_only = True  # it only writes to existing tensors
    reads_checkpoints = False

    def __init__(self, beta: float = 1e-4) -> None:
        self.beta = beta

    def initialize(self, trainer: Trainer) -> None:
        if "parseval" not in (mode := list(getattr(trainer.model, "mode", ()))):
            raise UserError(f"ParsevalProjection requires the mode 'parseval', got {mode=}.")

    @torch.no_grad()
    def __call__(self, trainer: Trainer) -> None:
        for weight in _get_weights(trainer.model)[:-1]:
            rows = weight.flatten(1)
            projected = torch.addmm(rows, rows @ rows.T, rows, beta=1 + self.beta, alpha=-self.beta)
            weight.copy_(projected.view(weight.shape))
        for layer in trainer.model.modules():
            if isinstance(layer, Residual) and layer.mix is not None:
                branch_weight = ((1 + layer.mix[0] - layer.mix[1]) / 2).clamp(0, 1)
                layer.mix.copy_(torch.stack([branch_weight, 1 - branch_weight]))
