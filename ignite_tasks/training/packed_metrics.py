"""The values of one update, packed into one tensor on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_tasks.core.observation import WeightedValue, split_weight


class MetricSlot(NamedTuple):
    key: str
    has_weight: bool  # then its weight follows its value
    is_observed_as_pair: bool  # as the model returned it


class PackedMetrics(NamedTuple):
    slots: tuple[MetricSlot, ...]
    numbers: Tensor

    def unpack_values(self, sample_count: int) -> tuple[dict[str, Any], dict[str, tuple[Any, Any]]]:
        """The observation, and each of its values with its weight."""
        numbers = iter(self.numbers.unbind())
        observation, pairs = {}, {}
        for key, has_weight, is_observed_as_pair in self.slots:
            pair = pairs[key] = next(numbers), next(numbers) if has_weight else sample_count
            observation[key] = pair if is_observed_as_pair else pair[0]
        return observation, pairs


def as_scalar_tensor(value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), float(value), device=device)
    if value.ndim or value.dtype != torch.float32 or value.device != device:
        return value.reshape(()).to(device, torch.float32)
    return value


@torch.no_grad()
def pack_metrics(
    outputs: list[dict[str, Any]], sizes: Sequence[int], device: torch.device
) -> PackedMetrics:
    """The weighted means over the micro-batches' `outputs`."""
    slots, numbers = [], []
    for name in {name: None for output in outputs for name in output}:
        parts = [(output[name], size) for output, size in zip(outputs, sizes) if name in output]
        first = parts[0][0]
        value, weight = split_weight(*parts[0])
        if len(parts) > 1:
            flat = [
                as_scalar_tensor(number, device) for part in parts for number in split_weight(*part)
            ]
            values, weights = torch.stack(flat).view(-1, 2).unbind(1)
            weight = weights.sum()
            value = (values * weights).where(weights > 0, 0).sum() / weight
        has_weight = isinstance(first, tuple)
        slots.append(
            MetricSlot(
                f"main/{name}", has_weight, has_weight and not isinstance(first, WeightedValue)
            )
        )
        numbers.append(as_scalar_tensor(value, device))
        if has_weight:
            numbers.append(as_scalar_tensor(weight if sizes[0] else 0, device))
    return PackedMetrics(tuple(slots), torch.stack(numbers) if numbers else torch.empty(0))
