"""The loss wrapper that adds the Lipschitz margin."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.classifier import compute_accuracies
from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.core.tensors import use_eval_mode
from ignite_tasks.lipschitz.attacks import Attack
from ignite_tasks.lipschitz.certificate import check_shape, compute_radius, compute_row_distances
from ignite_tasks.lipschitz.input_range import UNIT_RANGE, parse_input_range
from ignite_tasks.lipschitz.layers import make_parseval
from ignite_tasks.lipschitz.rules import factorise_network


class LipschitzClassifier(nn.Module):
    """Called as `model(images, labels)`, it returns `loss` and `accuracy`.

    Args:
        network: A network of supported layers that ends in an `nn.Linear`.
        input_shape: The shape of one input, without the batch dimension.
        c: The L2 radius that the mode "lmt" trains for, in the units of the inputs.
        mode: Flags from `modes`. Without "lmt", the loss is plain cross-entropy.
        attack: If given, each training batch is replaced by its adversarial examples.
        input_range: The lowest and highest valid input value, for RobustnessEvaluation's built-in
            attacks and for CertifiedPrediction. Certificates do not depend on it.
    """

    modes = ("default", "lmt", "lmt-fc", "lmt_fc", "parseval", "exact")
    c: Tensor

    def __init__(
        self,
        network: nn.Module,
        input_shape: Sequence[int],
        c: float = 1.0,
        mode: Sequence[str] = (),
        attack: Attack | None = None,
        input_range: Sequence[float] = UNIT_RANGE,
    ) -> None:
        super().__init__()
        if not isinstance(c, int | float) or not 0 < c < math.inf:
            raise UserError(f"LipschitzClassifier: c must be a finite number > 0, got {c=}.")
        self.network, self.input_shape, self.attack = network, tuple(input_shape), attack
        self.input_range = parse_input_range(input_range)
        self._is_parseval = "parseval" in mode
        self.mode = mode
        if self._is_parseval:
            make_parseval(network)
        self.body, self.last = factorise_network(network, input_shape)
        # c is a setting, so loading a snapshot must not restore an earlier value.
        self.register_buffer("c", torch.tensor(float(c)), persistent=False)

    @property
    def mode(self) -> Sequence[str]:
        return self._mode

    @mode.setter
    def mode(self, flags: Sequence[str]) -> None:
        if isinstance(flags, str):
            raise UserError(f"mode must be a list such as [{flags!r}], got mode={flags!r}.")
        for flag in flags:
            if flag not in self.modes:
                raise UserError(
                    f"The model has no mode {flag!r}. It declares: {', '.join(self.modes)}."
                    + format_suggestion(str(flag), self.modes)
                )
        flags = tuple(flag.replace("_", "-") for flag in flags)
        if "lmt-fc" in flags and "lmt" not in flags:
            raise UserError(f"The mode 'lmt-fc' requires 'lmt', got mode={list(flags)}.")
        if "default" in flags and "lmt" in flags:
            raise UserError(
                f"The modes 'default' and 'lmt' exclude each other, got mode={list(flags)}."
            )
        if ("parseval" in flags) != self._is_parseval:
            raise UserError(
                "The mode 'parseval' changes the network, so the model needs it before the "
                "optimizer is built. Set `mode`, then call LipschitzClassifier(..., mode=mode)."
            )
        self._mode = flags

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        check_shape(images, self.input_shape)
        if self.training and self.attack is not None:
            with use_eval_mode(self.network):
                images, _ = self.attack(self.network, images, labels)
        if self.training and "lmt" in self._mode:
            logits, bounds = self._compute_logits_and_bounds(images, labels)
            # The paper's alpha times c: the sample's current radius, limited to c.
            margin_scale = compute_radius(logits.detach(), labels, bounds.detach()).clamp(
                max=self.c
            )
            margin_logits = torch.addcmul(logits, margin_scale.unsqueeze(1), bounds)
        else:
            margin_logits = logits = self.network(images).to(self.c.dtype)
        return {
            "loss": functional.cross_entropy(margin_logits, labels),
            **compute_accuracies(logits, labels),
        }

    def _compute_logits_and_bounds(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        method = "fourier" if "exact" in self._mode else None
        features, bound = self.body(images, method)
        layer = self.last.layers[0]
        assert layer is not None
        logits = layer(features).to(self.c.dtype)
        if "lmt-fc" in self._mode:
            return logits, bound * compute_row_distances(layer.weight, labels)
        other_classes = torch.ones_like(logits).scatter(1, labels.unsqueeze(1), 0.0)
        return logits, math.sqrt(2) * bound * self.last.compute_factor(method) * other_classes
