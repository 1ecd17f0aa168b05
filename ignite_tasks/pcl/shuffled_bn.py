"""Shuffled BN: a query and its key must not share batch statistics, which would identify them."""

import functools
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


class GroupedBatchNorm(nn.BatchNorm2d):
    """Normalises `groups` consecutive slices of the global batch independently.

    Each rank takes an equal number of groups. Running statistics come from the first group, just
    as under DDP they come from the first device.
    """

    groups = 1

    def forward(self, inputs: Tensor) -> Tensor:
        groups = min(self.groups // get_world_size(), len(inputs) // 2)
        if not self.training or groups < 2:
            return super().forward(inputs)
        if torch.compiler.is_compiling() and len(inputs) % groups == 0:
            return self.normalize_groups_fused(inputs, groups)
        # tensor_split's backward pass would allocate a zero-filled batch for each group.
        size, remainder = divmod(len(inputs), groups)
        first, *others = inputs.split([size + (group < remainder) for group in range(groups)])
        arguments = None, None, self.weight, self.bias, True, 0.0, self.eps
        rest = [functional.batch_norm(part, *arguments) for part in others]
        return torch.cat([super().forward(first), *rest])

    def normalize_groups_fused(self, inputs: Tensor, groups: int) -> Tensor:
        """Compute `forward` as a single reduction, which the compiler can fuse."""
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.num_batches_tracked is not None
        assert self.momentum is not None
        pixels = inputs.permute(0, 2, 3, 1)
        values = pixels.reshape(groups, -1, self.num_features).float()
        variance, mean = torch.var_mean(values, dim=1, correction=0, keepdim=True)
        with torch.no_grad():
            count = values.shape[1]
            self.running_mean.lerp_(mean[0, 0], self.momentum)
            self.running_var.lerp_(variance[0, 0] * (count / (count - 1)), self.momentum)
            self.num_batches_tracked.add_(1)
        result = (values - mean) * ((variance + self.eps).rsqrt() * self.weight) + self.bias
        return result.to(inputs.dtype).view(pixels.shape).permute(0, 3, 1, 2)


def group_batch_norm(network: nn.Module, groups: int) -> None:
    """Convert every BatchNorm2d of `network` to a GroupedBatchNorm, in place."""
    for module in network.modules():
        if type(module) is nn.BatchNorm2d:
            module.__class__ = GroupedBatchNorm  # keeps its tensors, settings and name
            module.groups = groups  # type: ignore[assignment]


def encode_shuffled(encoder: nn.Module, images: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Return this rank's outputs, the global batch's outputs in order, and each rank's count."""
    if get_world_size() == 1:
        outputs = _encode_permuted(encoder, images)
        return outputs, outputs, [len(images)]
    received, batch_sizes, rows = _scatter_images(images)
    local_outputs, all_outputs = _restore_order(
        _encode_permuted(encoder, received), batch_sizes, rows
    )
    return local_outputs, all_outputs, batch_sizes


def _encode_permuted(encoder: nn.Module, images: Tensor) -> Tensor:
    order = torch.rand(len(images), device=images.device).argsort()
    return encoder(images[order]).float()[order.argsort()]


@functools.cache
def _get_cpu_process_group() -> Any:
    """Return a gloo group for host-side values, which through NCCL would synchronize the GPU."""
    return distributed.new_group(backend="gloo")


@torch.compiler.disable
def _scatter_images(images: Tensor) -> tuple[Tensor, list[int], Tensor]:
    """Redistribute the images randomly, and return each one's row in the gathered outputs."""
    rank, world_size = distributed.get_rank(), get_world_size()
    all_metadata = [torch.zeros(2, dtype=torch.int64) for _ in range(world_size)]
    metadata = torch.tensor([len(images), int(torch.randint(2**62, ()))])
    distributed.all_gather(all_metadata, metadata, _get_cpu_process_group())
    batch_sizes = [int(entry[0]) for entry in all_metadata]
    sources = torch.arange(world_size).repeat_interleave(torch.tensor(batch_sizes))
    generator = torch.Generator().manual_seed(int(all_metadata[0][1]))
    targets = sources[torch.randperm(len(sources), generator=generator)]
    outgoing, incoming = targets[sources == rank], sources[targets == rank]
    order = outgoing.argsort(stable=True).to(images.device, non_blocking=True)
    sent = images.permute(0, 2, 3, 1)[order].contiguous()
    received = torch.empty_like(sent)
    counts = [peers.bincount(minlength=world_size).tolist() for peers in (incoming, outgoing)]
    distributed.all_to_all_single(received, sent, counts[0], counts[1])
    return received.permute(0, 3, 1, 2), batch_sizes, targets.argsort(stable=True).argsort()


@torch.compiler.disable
def _restore_order(outputs: Tensor, batch_sizes: list[int], rows: Tensor) -> tuple[Tensor, Tensor]:
    all_outputs = gather_rows(outputs, batch_sizes)[rows.to(outputs.device, non_blocking=True)]
    return all_outputs.split(batch_sizes)[distributed.get_rank()], all_outputs


@torch.compiler.disable
def gather_rows(values: Tensor, batch_sizes: list[int]) -> Tensor:
    """Concatenate every rank's `values`, whose lengths are `batch_sizes`."""
    padded = values.new_zeros(max(batch_sizes), *values.shape[1:])
    padded[: len(values)] = values
    parts = [torch.empty_like(padded) for _ in batch_sizes]
    distributed.all_gather(parts, padded)
    return torch.cat([part[:size] for part, size in zip(parts, batch_sizes)])
