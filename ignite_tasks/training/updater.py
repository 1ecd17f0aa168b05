"""The standard update: forward, backward and a step of every optimizer."""

from typing import Any, Protocol

import torch
from torch import distributed

from extensions.hooks import list_parameters_with_gradients
from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.batches import apply_device_transform, bind_batch
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.observation import (
    extract_scalars_with_loss,
    is_loss_summed,
    scale_summed_loss,
    split_weight,
)
from ignite_tasks.core.protocols import Batch
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.inference.backend import Precision
from ignite_tasks.training.compilation import compile_callable, use_compiler_settings
from ignite_tasks.training.optimizers import OptimizerSet, list_parameters
from ignite_tasks.training.packed_metrics import PackedMetrics, as_scalar_tensor, pack_metrics
from ignite_tasks.training.parallel_model import ParallelModel


class Updater(Protocol):
    optimizers: OptimizerSet
    is_compiled: bool
    capture_obstacle: str | None  # why the update must not be replayed as a CUDA graph

    def run_update(self, batch: LoadedBatch, iteration: int) -> PackedMetrics:
        """Make the update that follows `iteration` completed ones."""

    def invalidate_caches(self) -> None:
        """An extension may have changed the model."""


class StandardUpdater:
    def __init__(
        self,
        experiment: Experiment,
        context: DistributedContext,
        optimizers: OptimizerSet,
        precision: Precision,
        on_device: Any,
    ) -> None:
        self.optimizers = optimizers
        self.capture_obstacle = (
            "the optimizer needs a closure" if optimizers.needs_closure else None
        )
        self._experiment, self._context, self._precision = experiment, context, precision
        self._model = ParallelModel(experiment, context)
        self.is_compiled = self._model.is_compiled
        self._on_device = (
            compile_callable(on_device) if on_device and self.is_compiled else on_device
        )

    def run_update(self, batch: LoadedBatch, iteration: int) -> PackedMetrics:
        if self.optimizers.needs_closure:
            return self._update_with_closure(batch)
        metrics, scaler = self._compute_gradients(batch), self.optimizers.get_scaler()
        for optimizer in self.optimizers.optimizers:
            self.optimizers.step_optimizer(optimizer, scaler)
        scaler.update()
        return metrics

    def _compute_gradients(self, batch: LoadedBatch) -> PackedMetrics:
        """Set the gradients to those of the whole batch's loss, over micro-batches and ranks."""
        world_size, scaler = self._context.world_size, self.optimizers.get_scaler()
        is_split = len(batch.sizes) > 1 or world_size > 1
        for parameter in list_parameters(self.optimizers.optimizers):
            parameter.grad = None  # zero_grad(), without its profiler's overhead
        self._model.start_update()
        outputs: list[dict[str, Any]] = []
        weights = []
        for micro_batch, size in zip(batch.micro_batches, batch.sizes):
            with self._model.synchronize_gradients(len(outputs) == len(batch.sizes) - 1):
                outputs.append(self._run_forward(micro_batch, size, batch.global_batch_size))
                loss, weight = split_weight(outputs[-1]["loss"], size)
                weights.append(weight if size else 0)
                if is_split:  # DDP divides by the number of ranks
                    loss = loss * (weights[-1] * world_size / batch.global_batch_size)
                scaler.scale(loss).backward()
        for optimizer in self.optimizers.optimizers:
            scaler.unscale_(optimizer)
        if is_split and isinstance(outputs[-1]["loss"], tuple):
            self._normalize_gradients(weights, batch.global_batch_size)
        return pack_metrics(outputs, batch.sizes, self._context.device)

    def _run_forward(self, micro_batch: Batch, size: int, batch_size: int) -> dict[str, Any]:
        model = self._experiment.model
        with use_compiler_settings(self.is_compiled):
            arguments, keywords = bind_batch(
                model, apply_device_transform(self._on_device, micro_batch)
            )
            with self._precision.autocast():
                values = extract_scalars_with_loss(self._model.forward(*arguments, **keywords))
        if not getattr(split_weight(values["loss"])[0], "requires_grad", False):
            raise UserError("The model's loss has no gradient. Is it detached, or a float?")
        is_scaled = size != batch_size and is_loss_summed(model)
        return scale_summed_loss(values, size, batch_size) if is_scaled else values

    def _normalize_gradients(self, weights: list[Any], sample_count: int) -> None:
        """A loss that is a mean over tokens, say, is one over the tokens of the whole batch."""
        device = self._context.device
        total = torch.stack([as_scalar_tensor(weight, device).detach() for weight in weights]).sum()
        if self._context.world_size > 1:
            distributed.all_reduce(total)
        parameters = {
            p: None for o in self.optimizers.optimizers for p in list_parameters_with_gradients(o)
        }
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        torch._foreach_mul_(gradients, (sample_count / total).where(total > 0, 0))

    def _update_with_closure(self, batch: LoadedBatch) -> PackedMetrics:
        (optimizer,), evaluations = self.optimizers.optimizers, []

        def compute_loss() -> float:
            evaluations.append(self._compute_gradients(batch))
            self.optimizers.run_hooks(optimizer)
            pair = evaluations[-1].unpack_values(sum(batch.sizes))[1]["main/loss"]
            pairs = self._context.gather([float(number) for number in pair])
            return sum(loss * weight for loss, weight in pairs if weight) / sum(w for _, w in pairs)

        optimizer.step(compute_loss)
        return evaluations[0]

    def invalidate_caches(self) -> None:
        self._model.refresh_parameters()
