"""Assembles a trainer, and refuses the combinations of settings that cannot work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.errors import UserError, format_truncated_list, print_note
from ignite_tasks.core.generators import Generator, find_generators
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.resident import is_resident
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.inference.runner import InferenceRunner
from ignite_tasks.training.cuda_graph import CudaGraphUpdater, CudaRecorder
from ignite_tasks.training.custom_updater import CustomUpdater
from ignite_tasks.training.extension_list import build_entries
from ignite_tasks.training.extension_manager import ExtensionManager
from ignite_tasks.training.indexed_iterator import IndexedIterator
from ignite_tasks.training.iterator import TrainingIterator
from ignite_tasks.training.model_modes import ModelModes
from ignite_tasks.training.optimizers import OptimizerSet
from ignite_tasks.training.stream_iterator import StreamIterator
from ignite_tasks.training.timing import CudaClock, HostClock, UpdateTimer
from ignite_tasks.training.trainer import Trainer
from ignite_tasks.training.updater import StandardUpdater, Updater

CHECK_BATCHES = 2


def build_trainer(
    experiment: Experiment,
    context: DistributedContext,
    out: Path,
    worker_count: int | None,
    is_check: bool = False,
) -> Trainer:
    """Move the model to the device, and build everything that trains it.

    Args:
        experiment: What to train.
        context: The device and the ranks.
        out: The run directory.
        worker_count: Loader processes, or None for a number that fits the cores.
        is_check: Limits training and validation to a few batches.
    """
    max_batches = CHECK_BATCHES if is_check else None
    runner = InferenceRunner(
        experiment, context, out, worker_count, max_validation_batches=max_batches
    )
    if runner.val_set is not None:
        val_adapter = runner.batch_source.get_loader(runner.val_set).adapter
        if not val_adapter.is_stream and not len(val_adapter.dataset):
            runner.val_set = None
    if prepare_training := getattr(runner.model, "prepare_training", None):
        prepare_training(runner.train_set)
    manager = ExtensionManager(build_entries(experiment))
    iterator = _build_iterator(runner, manager, max_batches)
    owners = experiment.model, experiment.update_model, experiment.hook, experiment.extension
    generators = find_generators(*owners, excluded=experiment.dataset)
    for adapter in runner.list_adapters():
        generators += (
            [g for g in adapter.generators if g not in generators] if adapter.on_device else []
        )
    updater = build_updater(runner, iterator.adapter.on_device, generators)
    clock = CudaClock(context.device) if context.device.type == "cuda" else HostClock()
    modes = ModelModes(runner.model, updater.optimizers.optimizers)
    context.start_clock(0.0)
    return Trainer(
        runner, updater, iterator, manager, modes, UpdateTimer(clock), generators, is_check
    )


def _build_iterator(
    runner: InferenceRunner, manager: ExtensionManager, max_batches: int | None
) -> TrainingIterator:
    experiment, context, options = runner.experiment, runner.context, runner.batch_source.options
    if experiment.batchsize < context.world_size:
        raise UserError(
            f"batchsize={experiment.batchsize} cannot be shared by {context.world_size} ranks. "
            "Raise `batchsize`, or use fewer GPUs."
        )
    adapter = DatasetAdapter(runner.train_set)
    # Copies in loader processes would be out of date before they were used. Those of a stream
    # cannot be renewed at all without reading it again.
    writers = manager.list_per_update_writers() if not adapter.fixed_files else []
    if adapter.is_stream and getattr(adapter.data_loader, "num_workers", 0) <= 1:
        writers = [entry for entry in manager.entries if not entry.read_only]
    loses_workers = options.worker_count and not is_resident(adapter) and not adapter.worker_init_fn
    if writers and loses_workers and context.rank == 0:
        print_note(
            "Batches are loaded in the main process, because "
            f"{format_truncated_list(e.name for e in writers)} "
            "may change the dataset at any update. For an extension that does not, set "
            f"`{writers[0].name}.read_only = True`."
        )
    options = options._replace(may_copy=not writers)
    if adapter.is_stream:
        return StreamIterator(adapter, experiment, context, options, max_batches)
    return IndexedIterator(
        adapter, experiment, context, options, max_batches, runner.batch_source.read_ahead
    )


def build_updater(
    runner: InferenceRunner, on_device: Any, generators: Sequence[Generator]
) -> Updater:
    experiment, context = runner.experiment, runner.context
    is_cuda = context.device.type == "cuda"
    prefers_fused = is_cuda and bool(experiment.compile or experiment.cuda_graph)
    optimizers = OptimizerSet(
        experiment.optimizers, experiment.hook, runner.model, runner.precision, prefers_fused
    )
    _check_update_settings(runner, optimizers)
    updater_type = CustomUpdater if experiment.update_model else StandardUpdater
    updater: Updater = updater_type(experiment, context, optimizers, runner.precision, on_device)
    # With several ranks, the standard updater uses the compiler's own graphs instead.
    if experiment.cuda_graph and is_cuda and context.world_size == 1:
        return CudaGraphUpdater(updater, runner.model, generators, CudaRecorder())
    return updater


def _check_update_settings(runner: InferenceRunner, optimizers: OptimizerSet) -> None:
    experiment, context = runner.experiment, runner.context
    if optimizers.needs_closure:
        obstacles = {
            "update_model": experiment.update_model,
            "a second optimizer": len(optimizers.optimizers) > 1,
            "precision='fp16', whose gradient scaler takes none": runner.precision.half_dtype
            == torch.float16,
        }
        if obstacle := next((name for name, is_present in obstacles.items() if is_present), None):
            raise UserError(
                "An optimizer that needs a closure, such as L-BFGS, cannot be used with "
                f"{obstacle}."
            )
    if not experiment.update_model:
        return
    if (count := experiment.count_micro_batches(experiment.batchsize, context.world_size)) > 1:
        raise UserError(
            f"`accumulate` and `micro_batchsize` split each batch into {count} parts, but "
            "update_model steps the optimizers itself, so it must get whole batches. Remove them."
        )
    if experiment.cuda_graph and context.device.type == "cuda" and context.world_size > 1:
        raise UserError(
            "With update_model, cuda_graph works on one GPU only. Set cuda_graph = False."
        )
