"""Wraps the model for the standard update."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ignite_tasks.config.schema import Experiment
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.training.compilation import compile_callable, should_compile


class ParallelModel:
    """The model under DDP and the compiler. The model itself stays plain, and so do its keys."""

    def __init__(self, experiment: Experiment, context: DistributedContext) -> None:
        self._experiment, self._context = experiment, context
        is_gpu_job = context.device.type == "cuda" and context.world_size > 1
        # With micro-batches, a replay would overwrite the gradients that are being summed.
        is_whole = experiment.count_micro_batches(experiment.batchsize, context.world_size) == 1
        self._uses_compiler_graphs = experiment.cuda_graph and is_gpu_job and is_whole
        self.is_compiled = self._uses_compiler_graphs or should_compile(
            experiment.compile, context.device
        )
        self.forward: Any = None
        self._ddp: DistributedDataParallel | None = None
        self._parameters: list[Any] = []
        self._trainable_ids: list[int] = []
        self.refresh_parameters()

    def refresh_parameters(self) -> None:
        if self._context.world_size > 1:
            self._parameters = list(self._experiment.model.parameters())

    def start_update(self) -> None:
        """DDP averages only the parameters that were trainable when it was built."""
        trainable_ids = [id(parameter) for parameter in self._parameters if parameter.requires_grad]
        if self.forward is None or trainable_ids != self._trainable_ids:
            self._trainable_ids = trainable_ids
            self._wrap_model()
        if self._uses_compiler_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def _wrap_model(self) -> None:
        experiment, context = self._experiment, self._context
        self.forward = experiment.model
        if context.world_size > 1:
            if self._ddp:
                self._ddp._remove_autograd_hooks()
            # DDP regroups gradients after its first update, which changes how three or more
            # addends round. Searching for unused parameters keeps the groups, and so a resume.
            keeps_groups = context.world_size > 2 and (
                context.device.type == "cpu" or experiment.deterministic
            )
            self.forward = self._ddp = DistributedDataParallel(
                experiment.model,
                find_unused_parameters=experiment.find_unused_parameters or keeps_groups,
                gradient_as_bucket_view=True,
            )
        if self.is_compiled:
            self.forward = compile_callable(self.forward, self._uses_compiler_graphs)

    def synchronize_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        return nullcontext() if enabled or self._ddp is None else self._ddp.no_sync()
