"""A residual block on the fused kernels, and the conditions under which they apply."""

import importlib.util
import os
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tasks.glore import fused_ops
from ignite_tasks.glore.folded import FoldedConv

MIN_CAPABILITY = 8  # Ampere
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HAS_TRITON = importlib.util.find_spec("triton") is not None and torch.version.hip is None
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs on the CPU


def can_fuse_block(block: Any, frames: Tensor) -> bool:
    """Return whether `run_fused_block` can replace calling `block` on the folded map `frames`."""
    return (
        _is_supported_input(frames)
        and not _has_hooks(block)
        and _can_fuse_layer(block.conv_m1)
        and _can_fuse_layer(block.conv_m3)
    )


def run_fused_block(
    block: Any, frames: Tensor, batch_size: int, moments: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return `block(frames, batch_size)`, and its moments if the block is in training mode.

    Layers with a 1 x 3 x 3 kernel or a stride are called as modules.

    Args:
        block: A residual block that `can_fuse_block` accepts with `frames`.
        frames: A folded map.
        batch_size: The number of clips in `frames`.
        moments: The mean and biased variance of `frames` as 2 x channels, or None if not known.
    """
    hidden, skip = _run_layer(block.conv_m1, frames, batch_size, moments, returns_input=True)
    if block.conv_w1 is not None:
        if _can_fuse_layer(block.conv_w1):
            skip, _ = _run_layer(block.conv_w1, skip, batch_size, moments)
        else:
            skip = block.conv_w1(skip, batch_size)
    hidden = block.conv_m2(hidden, batch_size)
    output, output_moments = _run_layer(
        block.conv_m3, hidden, batch_size, None, skip, returns_moments=block.training
    )
    return output, output_moments.detach() if block.training else None


def _is_supported_input(frames: Tensor) -> bool:
    device = frames.device
    if device.type == "cuda":
        is_supported = torch.cuda.get_device_properties(device).major >= MIN_CAPABILITY
    else:
        is_supported = IS_INTERPRETED and device.type == "cpu"
    if not (HAS_TRITON and is_supported and frames.dtype in DTYPES):
        return False
    if torch.is_autocast_enabled(device.type):
        return frames.dtype == torch.get_autocast_dtype(device.type)
    return True


def _can_fuse_layer(layer: Any) -> bool:
    bn, conv = layer.bn, layer.conv
    return (
        type(bn) is nn.BatchNorm2d
        and bn.affine
        and bn.track_running_stats
        and bn.momentum is not None
        and type(conv) is FoldedConv
        and conv.kernel_size[1:] == (1, 1)
        and conv.stride == (1, 1, 1)
        and conv.in_channels % fused_ops.MIN_TILE == 0
        and conv.out_channels % fused_ops.MIN_TILE == 0
        and not _has_hooks(layer)
        and not _has_hooks(bn)
    )


def _has_hooks(module: nn.Module) -> bool:
    """A hook, such as PreciseBN's, needs its module to be called and its output to be stored."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _run_layer(
    layer: Any,
    frames: Tensor,
    batch_size: int,
    moments: Tensor | None,
    residual: Tensor | None = None,
    returns_input: bool = False,
    returns_moments: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `layer(frames, batch_size) + residual`, and one of the following.

    With `returns_input`, a view of `frames` whose gradient is added inside the layer's kernel. With
    `returns_moments`, the output's moments. With neither, an empty tensor.
    """
    bn, x = layer.bn, _flatten_frames(frames)
    total_frame_count, _, height, width = frames.shape
    mean, variance = _update_statistics(bn, x.detach(), moments)
    y, extra = _BNReluConv.apply(
        x,
        bn.weight.float(),
        bn.bias.float(),
        layer.conv.weight.flatten(2).permute(2, 1, 0).float(),
        None if residual is None else _flatten_frames(residual),
        mean,
        (variance + bn.eps).rsqrt(),
        total_frame_count // batch_size,
        height * width,
        bn.training,
        returns_input,
        returns_moments,
    )
    if returns_input:
        extra = _unflatten_rows(extra, height, width)
    return _unflatten_rows(y, height, width), extra


def _flatten_frames(frames: Tensor) -> Tensor:
    return frames.movedim(1, -1).flatten(0, 2)


def _unflatten_rows(rows: Tensor, height: int, width: int) -> Tensor:
    return rows.unflatten(0, (-1, height, width)).movedim(-1, 1)


def _update_statistics(bn: Any, x: Tensor, moments: Tensor | None) -> tuple[Tensor, Tensor]:
    """Update the buffers of `bn` as its forward() does, and return the mean and variance to use."""
    if not bn.training:
        return bn.running_mean.float(), bn.running_var.float()
    row_count = x.shape[0]
    if row_count < 2:
        raise ValueError(f"BN needs more than 1 value per channel in training, got {row_count}.")
    if moments is None:
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
    else:
        mean, variance = moments.unbind()
    unbiased_variance = variance * (row_count / (row_count - 1))
    for buffer, value in ((bn.running_mean, mean), (bn.running_var, unbiased_variance)):
        buffer.copy_(buffer * (1 - bn.momentum) + value * bn.momentum)
    bn.num_batches_tracked.add_(1)
    return mean, variance


class _BNReluConv(torch.autograd.Function):
    """The differentiable part of `_run_layer`, on rows x channels matrices.

    `mean` and `inverse_std` are constants to autograd. If they are the statistics of x, then
    `uses_batch_statistics` makes backward() add their part of the gradient of x.
    """

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        bn_weight: Tensor,
        bn_bias: Tensor,
        weight: Tensor,
        residual: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        frame_count: int,
        pixel_count: int,
        uses_batch_statistics: bool,
        returns_input: bool,
        returns_moments: bool,
    ) -> tuple[Tensor, Tensor]:
        normalization = torch.stack([mean, bn_weight * inverse_std, bn_bias])
        weight = weight.to(x.dtype).contiguous()
        context.save_for_backward(x, normalization, weight, inverse_std)
        context.clip_shape = frame_count, pixel_count
        context.uses_batch_statistics = uses_batch_statistics
        context.has_residual, context.returns_input = residual is not None, returns_input
        y, tile_moments = fused_ops.compute_output(
            x, normalization, weight, residual, frame_count, pixel_count, returns_moments
        )
        if returns_input:
            return y, x.view_as(x)
        if returns_moments:
            return y, fused_ops.merge_tile_moments(tile_moments, x.shape[0])
        return y, tile_moments

    @staticmethod
    def backward(context: Any, y_gradient: Tensor, extra_gradient: Tensor) -> Any:
        skip_gradient = extra_gradient if context.returns_input else None
        x, normalization, weight, inverse_std = context.saved_tensors
        operands, clip_shape = (x, normalization, weight, y_gradient), context.clip_shape
        # The statistics' part of the gradient depends on sums over all rows. If x is wider than y,
        # a second product moves less memory than storing the gradient and correcting it afterwards.
        runs_twice = context.uses_batch_statistics and x.shape[1] > y_gradient.shape[1]
        x_gradient, tile_sums = fused_ops.compute_input_gradient(
            *operands, None, skip_gradient, *clip_shape, not runs_twice, True
        )
        bias_gradient, products = tile_sums.sum(0).unbind()
        bn_weight_gradient = products * inverse_std
        if context.uses_batch_statistics:
            mean, scale, _ = normalization.unbind()
            correction = torch.stack([bias_gradient, bn_weight_gradient * inverse_std])
            correction = correction * (-scale / x.shape[0])
            if runs_twice:
                x_gradient, _ = fused_ops.compute_input_gradient(
                    *operands, correction, skip_gradient, *clip_shape, True, False
                )
            else:
                x_gradient = (correction[0] + correction[1] * (x - mean) + x_gradient).to(x.dtype)
        weight_gradient = fused_ops.compute_weight_gradient(*operands, *clip_shape)
        residual_gradient = y_gradient if context.has_residual else None
        gradients = x_gradient, bn_weight_gradient, bias_gradient, weight_gradient
        return *gradients, residual_gradient, *[None] * 7
