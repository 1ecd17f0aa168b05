"""The two layers that torch lacks: a residual sum, and Parseval's scaled convolution."""

import math

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """Computes `branch(x) + shortcut(x)`. In a Parseval network, `mix` weights the two terms.

    Args:
        branch: The residual branch.
        shortcut: The skip connection. None is the identity.
    """

    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = nn.Identity() if shortcut is None else shortcut
        self.mix: nn.Parameter | None = None

    def forward(self, x: Tensor) -> Tensor:
        return compute_weighted_sum(self.branch(x), self.shortcut(x), self.mix)


def compute_weighted_sum(first: Tensor, second: Tensor, weights: Tensor | None) -> Tensor:
    return first + second if weights is None else weights[0] * first + weights[1] * second


class ParsevalConv2d(nn.Conv2d):
    """With orthonormal filters, its scale keeps the Lipschitz constant at most 1."""

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(math.prod(self.kernel_size))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.scale


def make_parseval(network: nn.Module) -> None:
    """Scale every convolution and weight every residual sum, in place."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            layer.__class__ = ParsevalConv2d  # the same parameters, under the same names
        elif isinstance(layer, Residual) and layer.mix is None:
            layer.mix = nn.Parameter(torch.full((2,), 0.5))
