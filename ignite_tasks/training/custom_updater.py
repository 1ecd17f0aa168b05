"""The update of an experiment that defines `update_model`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.batches import apply_device_transform, call_with_batch
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.observation import (
    extract_scalars,
    is_loss_summed,
    scale_summed_loss,
    split_weight,
)
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.distributed.context import (
    DistributedContext,
    broadcast_from_rank_zero,
    run_coalesced,
)
from ignite_tasks.inference.backend import Precision
from ignite_tasks.training.compilation import (
    CompiledForwards,
    compile_callable,
    should_compile,
    use_compiler_settings,
)
from ignite_tasks.training.optimizers import OptimizerSet, list_parameters
from ignite_tasks.training.packed_metrics import PackedMetrics, as_scalar_tensor, pack_metrics


class UpdateContext:
    """The first argument of `update_model`. It handles precision and ranks."""

    def __init__(
        self,
        optimizers: OptimizerSet,
        ranks: DistributedContext,
        precision: Precision,
        batch: LoadedBatch,
        iteration: int,
        is_loss_summed: bool,
    ) -> None:
        self._is_loss_summed = is_loss_summed
        self._optimizers, self._ranks, self._precision = optimizers, ranks, precision
        self._batch, self._iteration = batch, iteration
        self._scalers_to_update: list[GradScaler] = []
        self._scalers_to_step: dict[Optimizer, GradScaler] = {}
        self.has_read_iteration = False

    @property
    def iteration(self) -> int:
        """The completed updates. Reading it turns `cuda_graph` off, since a graph cannot branch."""
        self.has_read_iteration = True
        return self._iteration

    def backward(
        self,
        loss: Any,
        optimizer_name: Any = None,
        retain_graph: bool = False,
        replace_gradients: bool = False,
    ) -> None:
        """Replace the gradients of an optimizer's parameters with those of `loss`.

        They are averaged over the ranks and unscaled. Other parameters' gradients are unchanged.

        Args:
            loss: A mean over this rank's samples, or a `(loss, weight)` pair. It is their sum if
                the model's `loss_reduction` is "sum".
            optimizer_name: A key or index of the `optimizer` setting. The default is all.
            retain_graph: Keeps the graph for another call with a loss that shares it.
            replace_gradients: Allows discarding gradients that no step has used, as SAM does.
        """
        optimizers, scaler = (
            self._select_optimizers(optimizer_name),
            self._optimizers.get_scaler(optimizer_name),
        )
        if not replace_gradients and any(map(self._scalers_to_step.get, optimizers)):
            raise UserError(
                f"A second context.backward(loss, {optimizer_name!r}) before step_optimizer() "
                "would discard the first one's gradients. Pass the sum of the losses to one call, "
                "or pass replace_gradients=True."
            )
        parameters = list(dict.fromkeys(list_parameters(optimizers)))
        for parameter in parameters:
            parameter.grad = None
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if scaler in self._scalers_to_update:
            self._scalers_to_update.remove(scaler)
            scaler.update()
        with self._precision.autocast(enabled=False):
            if trainable:
                scaler.scale(self._weigh_loss(loss)).backward(
                    inputs=trainable, retain_graph=retain_graph
                )
                self._sum_over_ranks(trainable)
            if all(parameter.grad is None for parameter in trainable) and trainable:
                raise UserError(
                    f"context.backward(loss, {optimizer_name!r}): the loss does not depend on any "
                    "parameter of that optimizer. Is it detached, or the other optimizer's?"
                )
            for optimizer in optimizers:
                self._scalers_to_step[optimizer] = scaler
                if trainable:
                    scaler.unscale_(optimizer)
        if trainable:
            self._scalers_to_update.append(scaler)

    def step_optimizer(self, optimizer_name: Any = None) -> None:
        """Run the hooks and step an optimizer. Under fp16, a step that overflowed is skipped.

        Args:
            optimizer_name: A key or index of the `optimizer` setting. The default is all.
        """
        for optimizer in self._select_optimizers(optimizer_name):
            if (scaler := self._scalers_to_step.pop(optimizer, None)) is None:
                raise UserError(
                    f"context.step_optimizer({optimizer_name!r}) needs a context.backward() for "
                    "that optimizer first."
                )
            if any(parameter.grad is not None for parameter in list_parameters([optimizer])):
                with self._precision.autocast(enabled=False):
                    self._optimizers.step_optimizer(optimizer, scaler)

    def _select_optimizers(self, name: Any) -> list[Optimizer]:
        by_name = self._optimizers.by_name
        if name is not None and name not in by_name:
            raise UserError(f"There is no optimizer {name!r}. `optimizer` has {list(by_name)}.")
        return self._optimizers.optimizers if name is None else [by_name[name]]

    def _weigh_loss(self, value: Any) -> Tensor:
        """This rank's term of the whole batch's loss."""
        (size,) = self._batch.sizes
        loss, weight = split_weight(value)
        if self._ranks.world_size == 1:
            return loss
        if weight is None:
            return loss * (
                min(size, 1) if self._is_loss_summed else size / self._batch.global_batch_size
            )
        weight = as_scalar_tensor(weight, self._ranks.device).detach() * bool(size)
        distributed.all_reduce(total := weight.clone())
        return loss * (weight / total).where(total > 0, 0)

    def _sum_over_ranks(self, parameters: list[nn.Parameter]) -> None:
        if self._ranks.world_size == 1:
            return
        is_used = self._ranks.reduce_maximum(parameter.grad is not None for parameter in parameters)
        gradients = []
        for parameter in (parameter for parameter, used in zip(parameters, is_used) if used):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad.is_sparse:
                distributed.all_reduce(parameter.grad)
            else:
                gradients.append(parameter.grad)
        run_coalesced(distributed.all_reduce, gradients)

    def update_scalers(self) -> None:
        for scaler in self._scalers_to_update:
            scaler.update()


class CustomUpdater:
    """Calls `update_model` under autocast. `compile` applies to the model's sub-networks."""

    def __init__(
        self,
        experiment: Experiment,
        context: DistributedContext,
        optimizers: OptimizerSet,
        precision: Precision,
        on_device: Any,
    ) -> None:
        self.optimizers = optimizers
        self.is_compiled = should_compile(experiment.compile, context.device)
        self.capture_obstacle: str | None = None
        self._experiment, self._context, self._precision = experiment, context, precision
        self._on_device = (
            compile_callable(on_device) if on_device and self.is_compiled else on_device
        )
        self._compiled = CompiledForwards(experiment.model) if self.is_compiled else None
        self._has_broadcast_parameters = False

    def run_update(self, batch: LoadedBatch, iteration: int) -> PackedMetrics:
        assert self._experiment.update_model
        self._broadcast_model()
        is_summed = is_loss_summed(self._experiment.model)
        context = UpdateContext(
            self.optimizers, self._context, self._precision, batch, iteration, is_summed
        )
        with ExitStack() as stack:
            if self._compiled:
                stack.enter_context(self._compiled.use_compiled_forwards())
                # Donated buffers would rule out retain_graph.
                stack.enter_context(use_compiler_settings(True, donated_buffer=False))
            inputs = apply_device_transform(self._on_device, batch.micro_batches[0])
            stack.enter_context(self._precision.autocast())
            output = call_with_batch(self._experiment.update_model, inputs, context)
        context.update_scalers()
        if context.has_read_iteration:
            self.capture_obstacle = "update_model reads context.iteration"
        values = extract_scalars({} if output is None else output)
        if not values and output is not None and not isinstance(output, Mapping):
            raise UserError(
                "update_model must return a loss or a mapping to log, not a "
                f"{type(output).__name__}."
            )
        if is_summed:
            values = scale_summed_loss(values, batch.sizes[0], batch.global_batch_size)
        return pack_metrics([values], batch.sizes, self._context.device)

    def _broadcast_model(self) -> None:
        """As DDP does: the parameters once, and the buffers before each update."""
        if self._context.world_size > 1:
            model = self._experiment.model
            parameters = () if self._has_broadcast_parameters else model.parameters()
            broadcast_from_rank_zero([*parameters, *model.buffers()])
            self._has_broadcast_parameters = True

    def invalidate_caches(self) -> None:
        pass
