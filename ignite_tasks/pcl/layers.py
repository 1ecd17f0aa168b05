"""Drop-in replacements for two torch layers whose backward pass is unreliable on some devices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class DeterministicAdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """Averages slices in deterministic mode, in which torch's CUDA backward kernel raises."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(inputs)
        size = self.output_size
        sizes = size if isinstance(size, Sequence) else (size, size)
        for dim, output_length in zip((-2, -1), sizes):
            if output_length is not None and output_length != inputs.shape[dim]:
                inputs = _average_windows(inputs, dim, output_length)
        return inputs


def _average_windows(inputs: Tensor, dim: int, window_count: int) -> Tensor:
    length, means = inputs.shape[dim], []
    for index in range(window_count):
        start, end = index * length // window_count, math.ceil((index + 1) * length / window_count)
        means.append(inputs.narrow(dim, start, end - start).mean(dim))
    return torch.stack(means, dim)


class StridedConv2d(nn.Conv2d):
    """Computes in float32 on a CPU if a side of the input is shorter than the stride.

    For such inputs, torch's native bfloat16 CPU kernel has returned wrong weight gradients.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        is_short = inputs.shape[-2] < self.stride[0] or inputs.shape[-1] < self.stride[1]
        if not (is_short and inputs.is_cpu):
            return super().forward(inputs)
        with torch.autocast("cpu", enabled=False):
            return super().forward(inputs.to(self.weight.dtype))


def replace_unreliable_layers(network: nn.Module) -> None:
    """Change the class of those layers in place, which keeps their parameters and names."""
    for module in network.modules():
        if type(module) is nn.Conv2d and max(module.stride) > 1:
            module.__class__ = StridedConv2d
        # torch computes an output size of 1 as a mean, which is deterministic.
        elif type(module) is nn.AdaptiveAvgPool2d and module.output_size not in (1, (1, 1)):
            module.__class__ = DeterministicAdaptiveAvgPool2d
