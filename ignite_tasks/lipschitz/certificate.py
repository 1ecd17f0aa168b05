"""The radius around an input inside which the prediction cannot change."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tasks.core.errors import UserError
from ignite_tasks.lipschitz.factors import ROUND_UP, FixedFactor, WeightedFactor
from ignite_tasks.lipschitz.operators import check_method
from ignite_tasks.lipschitz.rules import factorise_network


def compute_radius(logits: Tensor, labels: Tensor, bounds: Tensor) -> Tensor:
    """Return the smallest margin / bound. `bounds[i, k]` bounds logit labels[i] minus logit k."""
    labels = labels.unsqueeze(1)
    margins = logits.gather(1, labels) - logits
    radii = torch.where(margins > 0, margins / bounds, 0)  # also where a bound is 0
    return radii.scatter(1, labels, math.inf).amin(1)


def compute_row_distances(weight: Tensor, labels: Tensor) -> Tensor:
    """Return Proposition 2's factor: the distance from each label's weight row to every row."""
    has_few_classes = len(weight) < len(labels)
    rows = weight if has_few_classes else weight.index_select(0, labels)
    distances = torch.linalg.vector_norm(rows.unsqueeze(1) - weight, dim=2)
    return distances.index_select(0, labels) if has_few_classes else distances


def check_shape(images: Tensor, input_shape: tuple[int, ...]) -> None:
    if images.shape[1:] != input_shape:
        raise UserError(
            f"The bounds are for {input_shape=}, but the inputs have the shape "
            f"{tuple(images.shape[1:])}."
        )


class Certifier:
    """Certifies a float64 copy of a network in eval mode, by Proposition 2 of the paper.

    Args:
        network: A network of supported layers. Later changes to it do not affect the copy.
        input_shape: The shape of one input, without the batch dimension.
        method: How convolutions are bounded: "fourier", "exact" or "power".

    Attributes:
        bound: An upper bound on the Lipschitz constant of all layers before the last.
        factors: The bound of each of those layers, by name.
    """

    @torch.no_grad()
    def __init__(
        self, network: nn.Module, input_shape: Sequence[int], method: str = "fourier"
    ) -> None:
        self.method, self.input_shape = check_method(method), tuple(input_shape)
        for name, tensor in network.state_dict().items():
            if not tensor.isfinite().all():
                raise UserError(f"Cannot certify the network: {name} contains NaN or infinity.")
        self._network = copy.deepcopy(network).double().eval()
        body, last = factorise_network(self._network, input_shape)
        assert last.layers[0] is not None
        self._last_weight = last.layers[0].weight
        self.factors: dict[str, float] = {}
        for module in body.modules():
            if isinstance(module, FixedFactor | WeightedFactor):
                module.register_forward_hook(self._record_factor)
        self.bound = float(body(self._last_weight.new_zeros(1, *input_shape), method)[1])

    def _record_factor(self, module: Any, inputs: Any, output: Any) -> None:
        self.factors[module.name] = float(output[1])

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """Return the logits of the certified copy, in float64.

        Args:
            images: A batch of inputs of `input_shape`.
        """
        check_shape(images, self.input_shape)
        return self._network(images.to(torch.float64, copy=True))

    @torch.no_grad()
    def radius(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's certified L2 radius, which is 0 if the sample is misclassified.

        Args:
            logits: The result of `logits`.
            labels: The class to certify for each sample.
        """
        bounds = self.bound * ROUND_UP * compute_row_distances(self._last_weight, labels)
        return compute_radius(logits, labels, bounds).nan_to_num(nan=0, posinf=math.inf)
