"""Batch-norm statistics that match the current weights."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from extensions.extension import PRIORITY_MODEL, Extension
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.core.batches import call_with_batch
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer, Trigger
from ignite_tasks.core.tensors import has_forward, preserve_buffers


class PreciseBN(Extension):
    """Sets each BN layer's statistics to the mean and variance of its inputs, over all ranks.

    Layers in eval mode are unchanged, and so is everything else in the model.

    Args:
        batches: The number of extra training batches to measure.
        trigger: When to measure.
    """

    priority = PRIORITY_MODEL
    read_only = True
    reads_checkpoints = False

    def __init__(self, batches: int = 200, trigger: Trigger = EVERY_EPOCH) -> None:
        self.batches, self.trigger = batches, trigger

    def initialize(self, trainer: Trainer) -> None:
        if not has_forward(trainer.model):
            raise UserError("PreciseBN calls the model with each batch, but it has no forward().")

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        return not has_run

    def __call__(self, trainer: Trainer) -> None:
        layers = [
            layer
            for layer in trainer.model.modules()
            if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
        ]
        if not layers or not self.batches:
            return
        with trainer.use_result_weights():
            moments = self._measure_moments(trainer, layers)
            by_rank = trainer.gather([(moment.count, moment.sums.cpu()) for moment in moments])
            for layer, shards in zip(layers, zip(*by_rank)):
                if count := sum(count for count, _ in shards):
                    mean, square = torch.stack([sums for _, sums in shards]).sum(0) / count
                    assert layer.running_mean is not None
                    assert layer.running_var is not None
                    layer.running_mean.copy_(mean)
                    layer.running_var.copy_((square - mean**2).clamp(min=0))

    def _measure_moments(self, trainer: Trainer, layers: list[_BatchNorm]) -> list["_Moments"]:
        moments = [_Moments(layer, trainer.world_size) for layer in layers]
        with preserve_buffers(trainer.model), torch.no_grad(), ExitStack() as stack:
            for layer, layer_moments in zip(layers, moments):
                stack.enter_context(layer.register_forward_hook(layer_moments.add_batch))
                stack.callback(setattr, layer, "momentum", layer.momentum)
                layer.momentum = 1.0
            for batch in trainer.batches(self.batches):
                with trainer.autocast():
                    call_with_batch(trainer.model, batch)
        return moments


class _Moments:
    """Sums of a layer's inputs and of their squares.

    At momentum 1 the running statistics are those of the last batch, so the layer computes them.
    """

    def __init__(self, layer: _BatchNorm, world_size: int) -> None:
        assert layer.running_mean is not None
        self.count = 0
        self.sums = layer.running_mean.new_zeros(2, len(layer.running_mean), dtype=torch.float64)
        self._pooled_rank_count = world_size if isinstance(layer, nn.SyncBatchNorm) else 1

    def add_batch(self, layer: Any, inputs: Any, output: torch.Tensor) -> None:
        count = inputs[0].numel() // len(layer.running_mean)
        mean = layer.running_mean.double()
        variance = layer.running_var.double() * (1 - 1 / (count * self._pooled_rank_count))
        self.sums.add_(torch.stack([mean, variance + mean**2]), alpha=count)
        self.count += count
