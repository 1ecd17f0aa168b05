"""Wrappers around a network's layers that return the output and its Lipschitz factor.

They are called with the input and a certification method. With method=None, factors are
power-iteration estimates. The layers are stored in tuples, so they are not registered twice.
"""

import torch
from torch import Tensor, nn

from ignite_tasks.lipschitz.layers import ParsevalConv2d, Residual, compute_weighted_sum
from ignite_tasks.lipschitz.operators import (
    Convolution,
    Diagonal,
    Matrix,
    Operator,
    run_power_step,
    sample_unit_vector,
)

ROUND_UP = 1 + 1e-6  # far larger than float64's rounding error in an SVD or an FFT
BN_NOISE = 0.01

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d
OutputAndFactor = tuple[Tensor, Tensor | float]


class FixedFactor(nn.Module):
    """A layer without weights, whose factor is a constant."""

    def __init__(self, name: str, layer: nn.Module, factor: float) -> None:
        super().__init__()
        self.name, self.layers, self.factor = name, (layer,), factor

    def forward(self, x: Tensor, method: str | None) -> OutputAndFactor:
        needs_rounding = method is not None and self.factor != 1
        return self.layers[0](x), self.factor * ROUND_UP if needs_rounding else self.factor


class WeightedFactor(nn.Module):
    """A linear layer or convolution, a batch norm, or one followed by the other."""

    vector: Tensor

    def __init__(
        self,
        name: str,
        layer: nn.Linear | nn.Conv2d | None,
        norm: BatchNorm | None,
        shape: torch.Size,
    ) -> None:
        super().__init__()
        self.name, self.layers = name, (layer, norm)
        self._shape = tuple(shape[:1] if layer is None else shape[-1:])
        if isinstance(layer, nn.Conv2d):
            self._shape, self._padding = _compute_symmetric_padding(layer, shape)
        self.register_buffer("vector", sample_unit_vector(*self._shape))

    def forward(self, x: Tensor, method: str | None) -> OutputAndFactor:
        layer, norm = self.layers
        x = x if layer is None else layer(x)
        if norm is None:
            return x, self.compute_factor(method)
        return norm(x), self.compute_factor(method, _compute_gains(norm, x))

    def compute_factor(self, method: str | None, gains: Tensor | None = None) -> Tensor:
        with torch.autocast(self.vector.device.type, enabled=False):
            operator = self._build_operator(gains)
            if method is not None:
                return operator.compute_upper_bound(method) * ROUND_UP
            start = None
            if isinstance(operator, Diagonal):  # without noise, the vector sticks to one channel
                noise = torch.randn_like(self.vector) * (BN_NOISE / self._shape[0] ** 0.5)
                start = nn.functional.normalize(self.vector + noise)
            return torch.linalg.vector_norm(run_power_step(operator, self.vector, start))

    def _build_operator(self, gains: Tensor | None) -> Operator:
        layer = self.layers[0]
        if layer is None:
            assert gains is not None
            return Diagonal(gains)
        weight: Tensor = layer.weight
        if gains is not None:
            weight = weight * gains.view(-1, *[1] * (weight.ndim - 1))
        if isinstance(layer, nn.Linear):
            return Matrix(weight)
        if isinstance(layer, ParsevalConv2d):
            weight = weight * layer.scale
        geometry = layer.stride, self._padding, layer.dilation, layer.groups
        return Convolution(weight, self._shape, *geometry)


def _compute_gains(norm: BatchNorm, x: Tensor) -> Tensor:
    variance = norm.running_var
    assert variance is not None
    if norm.training:
        variance = x.to(variance.dtype).var([0, *range(2, x.ndim)], correction=0)
    gains = (variance + norm.eps).rsqrt()
    return gains * norm.weight if norm.affine else gains


def _compute_symmetric_padding(
    conv: nn.Conv2d, shape: torch.Size
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the input shape and padding. Counting an asymmetric zero as input keeps the bound."""
    if not isinstance(conv.padding, str):
        return tuple(shape), conv.padding
    is_same = conv.padding == "same"
    total_paddings = [
        is_same * dilation * (size - 1) for dilation, size in zip(conv.dilation, conv.kernel_size)
    ]
    sides = [side + total % 2 for side, total in zip(shape[1:], total_paddings)]
    return (shape[0], *sides), tuple(total // 2 for total in total_paddings)


class SequentialFactor(nn.ModuleList):
    """Consecutive layers, whose factors multiply."""

    def forward(self, x: Tensor, method: str | None) -> OutputAndFactor:
        product: Tensor | float = 1.0
        for module in self:
            x, factor = module(x, method)
            product = _multiply_factors(product, factor)
        return x, product


def _multiply_factors(first: Tensor | float, second: Tensor | float) -> Tensor | float:
    """Skip factors of 1.0, whose kernel launches are measurable in a small model's update."""
    if isinstance(first, float) and first == 1:
        return second
    return first if isinstance(second, float) and second == 1 else first * second


class ResidualFactor(nn.Module):
    """A Residual layer, whose factor is the sum of those of its branch and shortcut."""

    def __init__(
        self, layer: Residual, branch: SequentialFactor, shortcut: SequentialFactor
    ) -> None:
        super().__init__()
        self.layers, self.branch, self.shortcut = (layer,), branch, shortcut

    def forward(self, x: Tensor, method: str | None) -> OutputAndFactor:
        mix = self.layers[0].mix
        branch, branch_factor = self.branch(x, method)
        shortcut, shortcut_factor = self.shortcut(x, method)
        factor = compute_weighted_sum(
            branch_factor, shortcut_factor, None if mix is None else mix.abs()
        )
        return compute_weighted_sum(branch, shortcut, mix), factor
