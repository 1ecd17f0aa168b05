"""Optimizer hooks: they run between backward and the update, on unscaled gradients."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer


def list_parameters_with_gradients(optimizer: Optimizer) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class WeightDecay:
    """Adds `rate` times each weight to its gradient.

    Args:
        rate: The coefficient.
        parameters: The weights to decay. The default is all that the optimizer holds.
    """

    def __init__(self, rate: float, parameters: Iterable[nn.Parameter] | None = None) -> None:
        self.rate = rate
        self._selected = None if parameters is None else set(parameters)

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer) -> None:
        weights: list[torch.Tensor] = [
            p
            for p in list_parameters_with_gradients(optimizer)
            if self._selected is None or p in self._selected
        ]
        if weights:
            gradients = [p.grad for p in weights if p.grad is not None]
            torch._foreach_add_(gradients, weights, alpha=self.rate)


class GradientClipping:
    """Scales the gradients down so that their joint L2 norm is at most `threshold`.

    Args:
        threshold: The maximum norm, over the parameters of one optimizer.
    """

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, optimizer: Optimizer) -> None:
        nn.utils.clip_grad_norm_(list_parameters_with_gradients(optimizer), self.threshold)
