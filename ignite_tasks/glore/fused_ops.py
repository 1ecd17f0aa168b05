"""The fused kernels as custom operators, which the compiler traces through their fake versions.

Triton is imported at the first launch. fused_kernels.py describes the arguments. Here `weight` is
always taps x inputs x outputs, and a clip is `frame_count` frames of `pixel_count` rows.
"""

import math
from typing import Any

import torch
from torch import Tensor

MIN_TILE = 16  # the smallest side of a matrix product in Triton
ROW_TILE = 128
WEIGHT_GRADIENT_ROW_TILE = 64
WEIGHT_GRADIENT_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
MAX_RESULT_TILE = 128
MAX_REDUCTION_TILE_BYTES = 128


def _count_tiles(row_count: int, row_tile: int = ROW_TILE) -> int:
    return (row_count + row_tile - 1) // row_tile


def _get_result_tile(channel_count: int) -> int:
    return math.gcd(channel_count, MAX_RESULT_TILE)


def _get_reduction_tile(channel_count: int, x: Tensor) -> int:
    return math.gcd(channel_count, MAX_REDUCTION_TILE_BYTES // x.element_size())


def _launch_kernel(
    name: str,
    grid: tuple[int, ...],
    tensors: list[Tensor | None],
    weight_shape: tuple[int, ...],
    clip_shape: tuple[int, int],
    tile_shape: tuple[int, int, int],
) -> None:
    """Launch a kernel on `tensors`, of which the first is x. `tile_shape` is rows, inputs, outputs.

    Tensors that the kernel writes must be contiguous.
    """
    from ignite_tasks.glore import fused_kernels

    x = tensors[0]
    assert x is not None
    tap_count, input_count, output_count = weight_shape
    convolution_settings: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with torch.cuda.device_of(x):
        getattr(fused_kernels, name)[grid](
            *(None if tensor is None else tensor.contiguous() for tensor in tensors),
            len(x),
            input_count,
            output_count,
            tap_count,
            *(clip_shape if tap_count > 1 else (1, 1)),  # one compilation serves all clip shapes
            "tf32" if convolution_settings.fp32_precision == "tf32" else "ieee",
            *tile_shape,
            num_warps=8 if max(tile_shape[1:]) == MAX_RESULT_TILE else 4,
            num_stages=3 if x.element_size() == 2 else 2,
            enable_fp_fusion=True,
        )


def _allocate_tile_table(x: Tensor, channel_count: int, is_needed: bool) -> Tensor:
    tile_count = _count_tiles(x.shape[0]) if is_needed else 0
    return x.new_empty((tile_count, 2, channel_count), dtype=torch.float32)


@torch.library.custom_op("ignite_tasks::bn_relu_conv", mutates_args=())
def compute_output(
    x: Tensor,
    normalization: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    frame_count: int,
    pixel_count: int,
    needs_moments: bool,
) -> tuple[Tensor, Tensor]:
    """Return y and its tile moments, which are empty without `needs_moments`."""
    y, moments = _allocate_output(x, normalization, weight, None, 0, 0, needs_moments)
    _, input_count, output_count = weight.shape
    output_tile = _get_result_tile(output_count)
    _launch_kernel(
        "forward_kernel",
        (_count_tiles(len(x)) * output_count // output_tile,),
        [x, normalization, weight, residual, y, moments if needs_moments else None],
        weight.shape,
        (frame_count, pixel_count),
        (ROW_TILE, _get_reduction_tile(input_count, x), output_tile),
    )
    return y, moments


def _allocate_output(x: Tensor, _: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    needs_moments, output_count = rest[-1], weight.shape[2]
    y = x.new_empty((x.shape[0], output_count))
    return y, _allocate_tile_table(x, output_count, needs_moments)


@torch.library.custom_op("ignite_tasks::bn_relu_conv_input_gradient", mutates_args=())
def compute_input_gradient(
    x: Tensor,
    normalization: Tensor,
    weight: Tensor,
    y_gradient: Tensor,
    correction: Tensor | None,
    skip_gradient: Tensor | None,
    frame_count: int,
    pixel_count: int,
    needs_gradient: bool,
    needs_sums: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of x and the tile sums. The one that is not needed is empty."""
    gradient, sums = _allocate_input_gradient(x, needs_gradient, needs_sums)
    _, input_count, output_count = weight.shape
    input_tile = _get_result_tile(input_count)
    results = [gradient if needs_gradient else None, sums if needs_sums else None]
    _launch_kernel(
        "input_gradient_kernel",
        (_count_tiles(len(x)) * input_count // input_tile,),
        [x, normalization, weight.mT, y_gradient, correction, skip_gradient, *results],
        weight.shape,
        (frame_count, pixel_count),
        (ROW_TILE, input_tile, _get_reduction_tile(output_count, x)),
    )
    return gradient, sums


def _allocate_input_gradient(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    needs_gradient, needs_sums = rest[-2:]
    gradient = x.new_empty(x.shape if needs_gradient else (0,))
    return gradient, _allocate_tile_table(x, x.shape[1], needs_sums)


@torch.library.custom_op("ignite_tasks::bn_relu_conv_weight_gradient", mutates_args=())
def compute_weight_gradient(
    x: Tensor,
    normalization: Tensor,
    weight: Tensor,
    y_gradient: Tensor,
    frame_count: int,
    pixel_count: int,
) -> Tensor:
    """Return the gradient of `weight` in float32."""
    _, input_count, output_count = weight.shape
    input_tile, output_tile = _get_result_tile(input_count), _get_result_tile(output_count)
    weight_tile_count = weight.numel() // (input_tile * output_tile)
    split_count = min(
        math.ceil(WEIGHT_GRADIENT_PROGRAMS / weight_tile_count),
        _count_tiles(len(x), 2 * WEIGHT_GRADIENT_ROW_TILE),
    )
    partial_gradients = x.new_empty((split_count, *weight.shape), dtype=torch.float32)
    _launch_kernel(
        "weight_gradient_kernel",
        (weight_tile_count, split_count),
        [x, normalization, y_gradient, partial_gradients],
        weight.shape,
        (frame_count, pixel_count),
        (WEIGHT_GRADIENT_ROW_TILE, input_tile, output_tile),
    )
    return partial_gradients.sum(0)


def _allocate_weight_gradient(x: Tensor, _: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return weight.new_empty(weight.shape, dtype=torch.float32)


compute_output.register_fake(_allocate_output)
compute_input_gradient.register_fake(_allocate_input_gradient)
compute_weight_gradient.register_fake(_allocate_weight_gradient)


def merge_tile_moments(tile_moments: Tensor, row_count: int) -> Tensor:
    """Return the mean and the biased variance of all rows as 2 x channels (Chan et al., 1979)."""
    first_rows = torch.arange(tile_moments.shape[0], device=tile_moments.device) * ROW_TILE
    row_counts = (row_count - first_rows).clamp(max=ROW_TILE)[:, None]
    means, squares = tile_moments.unbind(1)
    offsets = means - means[0]  # small, so their sum keeps its precision
    mean_offset = (offsets * row_counts).sum(0) / row_count
    variance = (squares + row_counts * (offsets - mean_offset).square()).sum(0) / row_count
    return torch.stack([means[0] + mean_offset, variance])
