"""Maps each layer of a network to the rule that bounds its Lipschitz constant."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.tensors import use_eval_mode
from ignite_tasks.lipschitz.factors import (
    BatchNorm,
    FixedFactor,
    ResidualFactor,
    SequentialFactor,
    WeightedFactor,
)
from ignite_tasks.lipschitz.layers import ParsevalConv2d, Residual

NamedLayer = tuple[str, Any]


def _compute_max_pool_factor(pool: nn.MaxPool2d, x: Tensor) -> float:
    """Return the square root of the largest number of windows that contain the same input."""
    settings = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    pairs = [(value,) * 2 if isinstance(value, int) else (*value, *value)[:2] for value in settings]
    max_overlap = 1
    for size, windows, kernel, stride, padding, dilation in zip(
        x.shape[-2:], pool(x).shape[-2:], *pairs
    ):
        window_counts = Counter(
            w * stride - padding + k * dilation for w in range(windows) for k in range(kernel)
        )
        max_overlap *= max(window_counts[position] for position in range(size))
    return math.sqrt(max_overlap)


def _compute_average_pool_factor(pool: nn.Module, x: Tensor) -> float:
    """Apply Schur's test: the square root of the largest row sum times the largest column sum.

    That is sqrt(R / window size) for equal windows, and still holds for those cut by an edge.
    """
    ones = torch.ones(1, 1, *x.shape[-2:], dtype=torch.float64, requires_grad=True)
    with torch.enable_grad():
        row_sums = pool(ones)
        (column_sums,) = torch.autograd.grad(row_sums.sum(), ones)
    return math.sqrt(row_sums.detach().abs().max() * column_sums.abs().max())


NON_EXPANSIVE_TYPES = (
    *(nn.Identity, nn.Flatten, nn.Unflatten, nn.ZeroPad2d, nn.Dropout, nn.Dropout2d),
    *(nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Tanh),
)
FIXED_FACTOR_RULES: dict[type, Callable[[Any, Tensor], float]] = {
    **dict.fromkeys(NON_EXPANSIVE_TYPES, lambda layer, x: 1.0),
    nn.Sigmoid: lambda layer, x: 0.25,
    nn.LeakyReLU: lambda layer, x: max(1.0, abs(layer.negative_slope)),
    nn.ELU: lambda layer, x: max(1.0, abs(layer.alpha)),
    nn.GELU: lambda layer, x: 1.13,  # the largest derivatives, rounded up
    nn.SiLU: lambda layer, x: 1.1,
    nn.MaxPool2d: _compute_max_pool_factor,
    nn.AvgPool2d: _compute_average_pool_factor,
    nn.AdaptiveAvgPool2d: _compute_average_pool_factor,
}
LINEAR_TYPES = (nn.Linear, nn.Conv2d, ParsevalConv2d)
BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d)
SUPPORTED_TYPES = {*FIXED_FACTOR_RULES, *LINEAR_TYPES, *BATCH_NORM_TYPES, nn.Sequential, Residual}
FORWARD_METHODS = ("forward", "_conv_forward", "__call__", "_call_impl", "__iter__")
RESIDUAL_BRANCHES = ("branch", "shortcut")


def factorise_network(
    network: nn.Module, input_shape: Sequence[int]
) -> tuple[SequentialFactor, WeightedFactor]:
    """Return the factor of all layers before the last, and the factor of the last layer."""
    layers = list(_iterate_layers("network", network))
    if not layers or not isinstance(layers[-1][1], nn.Linear):
        last_type = type(layers[-1][1]).__name__ if layers else "an empty Sequential"
        raise UserError(
            f"The network must end in the nn.Linear that computes its logits, not {last_type}."
        )
    name, last = layers[-1]
    with torch.no_grad(), use_eval_mode(network):
        body, features = _build_sequential_factor(
            layers[:-1], last.weight.new_zeros(2, *input_shape)
        )
        if _run_layer(name, last, features).ndim != 2 or last.out_features < 2:
            raise UserError(f"{name} must return one logit for each of two or more classes.")
    return body.to(features), WeightedFactor(name, last, None, features.shape[1:]).to(features)


def _iterate_layers(name: str, layer: nn.Module) -> Iterator[NamedLayer]:
    """Yield the layers in execution order, unpacking Sequentials and rejecting unsupported ones."""
    layer_type = _get_supported_type(name, layer)
    if layer_type is nn.Sequential:
        for key, child in layer._modules.items():  # named_children() skips a layer's second use
            assert child is not None
            yield from _iterate_layers(f"{name}.{key}", child)
        return
    if isinstance(layer, nn.Conv2d) and layer.padding_mode != "zeros":
        _reject_layer(name, layer, f"padding_mode must be 'zeros', got {layer.padding_mode!r}.")
    if isinstance(layer, BatchNorm) and layer.running_var is None:
        _reject_layer(
            name, layer, "Without running statistics, its output depends on the whole batch."
        )
    if isinstance(layer, nn.MaxPool2d) and layer.return_indices:
        _reject_layer(name, layer, "return_indices must be False.")
    yield name, layer


def _get_supported_type(name: str, layer: nn.Module) -> type:
    """Return the supported base class of `layer`, provided that it overrides no computation."""
    layer_type = next((base for base in type(layer).__mro__ if base in SUPPORTED_TYPES), None)
    if layer_type is None or any(
        method in vars(layer)
        or getattr(type(layer), method, 0) is not getattr(layer_type, method, 0)
        for method in FORWARD_METHODS
    ):
        names = ", ".join(sorted(supported.__name__ for supported in SUPPORTED_TYPES))
        _reject_layer(name, layer, f"Build the network from: {names}.")
    if layer._forward_hooks or layer._forward_pre_hooks:
        _reject_layer(name, layer, "It has a forward hook, which may change what it computes.")
    return layer_type


def _reject_layer(name: str, layer: nn.Module, reason: str) -> NoReturn:
    raise UserError(f"There is no Lipschitz rule for {name} ({type(layer).__name__}). {reason}")


def _build_sequential_factor(
    layers: list[NamedLayer], x: Tensor
) -> tuple[SequentialFactor, Tensor]:
    chain, pending = SequentialFactor(), list(layers)
    while pending:
        name, layer = pending.pop(0)
        shape, output = x.shape[1:], _run_layer(name, layer, x.clone())
        if isinstance(layer, Residual):
            branches = [
                _build_branch_factor(f"{name}.{branch}", getattr(layer, branch), x)
                for branch in RESIDUAL_BRANCHES
            ]
            if any(result.shape != output.shape for _, result in branches):
                _reject_layer(
                    name, layer, "Its branches differ in shape; broadcasting is unsupported."
                )
            chain.append(ResidualFactor(layer, *(branch for branch, _ in branches)))
        elif isinstance(layer, BATCH_NORM_TYPES):
            chain.append(WeightedFactor(name, None, layer, shape))
        elif isinstance(layer, LINEAR_TYPES):
            norm = None
            scales_rows = isinstance(layer, nn.Conv2d) or output.ndim == 2
            if pending and isinstance(pending[0][1], BATCH_NORM_TYPES) and scales_rows:
                norm_name, norm = pending.pop(0)
                name, output = f"{name} + {norm_name}", _run_layer(norm_name, norm, output)
            chain.append(WeightedFactor(name, layer, norm, shape))
        else:
            compute_factor = FIXED_FACTOR_RULES[_get_supported_type(name, layer)]
            chain.append(FixedFactor(name, layer, compute_factor(layer, x)))
        if isinstance(layer, nn.Conv2d) and x.ndim != 4 or len(output) != len(x):
            _reject_layer(name, layer, "It mixes the samples of a batch.")
        x = output
    return chain, x


def _build_branch_factor(
    name: str, branch: nn.Module, x: Tensor
) -> tuple[SequentialFactor, Tensor]:
    probe = x.clone()
    version = probe._version
    branch(probe)
    if probe._version != version:
        _reject_layer(
            name, branch, "It overwrites the input of the other branch. Use inplace=False."
        )
    return _build_sequential_factor(list(_iterate_layers(name, branch)), x)


def _run_layer(name: str, layer: nn.Module, x: Tensor) -> Tensor:
    try:
        return layer(x)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{name} ({type(layer).__name__}) cannot take inputs of shape {tuple(x.shape[1:])}: "
            f"{error}. Check input_shape."
        ) from None
