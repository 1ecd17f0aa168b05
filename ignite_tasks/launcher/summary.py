"""Prints how the experiment was understood, so that a misreading shows at the start."""

import torch

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.errors import format_truncated_list
from ignite_tasks.core.tensors import list_materialized_parameters
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.inference.backend import select_precision
from ignite_tasks.training.trainer import Trainer

PRINTED_CLASS_COUNT = 6


def print_setup(trainer: Trainer, experiment: Experiment) -> None:
    val_samples = (
        "none" if trainer.val_set is None else _describe_samples(DatasetAdapter(trainer.val_set))
    )
    print(
        f"Samples: training {_describe_samples(DatasetAdapter(trainer.train_set))}, validation "
        f"{val_samples}"
    )
    if (classes := trainer.train_members.classes) is not None and hasattr(classes, "__len__"):
        print(f"Classes: {len(classes):,} ({format_truncated_list(classes, PRINTED_CLASS_COUNT)})")
    print(f"Parameters: {_describe_parameters(trainer)}")
    print(f"Device: {_describe_device(trainer, experiment)}", flush=True)


def print_schedule(trainer: Trainer, experiment: Experiment) -> None:
    batch = f"batch of {experiment.batchsize:,}"
    if (count := experiment.count_micro_batches(experiment.batchsize, trainer.world_size)) > 1:
        batch += f" in {count} micro-batches{' per rank' * (trainer.world_size > 1)}"
    length, end = trainer.epoch_length, trainer.planned_progress
    parts = [batch, f"{length:,} per epoch" if length else "an epoch is one pass of the stream"]
    limits = [f"{unit} {limit:,.10g}" for unit, limit in experiment.stop_limits.items()]
    limits += ["stop_trigger fires"] * callable(experiment.stop_trigger)
    parts.append(f"until {' or '.join(limits)}")
    if end and "iteration" not in experiment.stop_limits:
        parts[-1] += f" ({end.iteration:,} in all)"
    print(f"Updates: {', '.join(parts)}; seed {experiment.seed}", flush=True)


def _describe_samples(adapter: DatasetAdapter) -> str:
    if adapter.is_stream:
        return "a stream"
    loader = adapter.data_loader
    sampler = loader.sampler if loader is not None and loader.batch_size else adapter.dataset
    return f"{len(sampler if hasattr(sampler, '__len__') else adapter.dataset):,}"  # type: ignore[arg-type]


def _describe_parameters(trainer: Trainer) -> str:
    """A parameter that no optimizer holds counts as frozen."""
    model, materialized = trainer.model, list_materialized_parameters(trainer.model)
    groups = [
        group for optimizer in trainer.optimizers.values() for group in optimizer.param_groups
    ]
    optimized = {
        parameter for group in groups for parameter in group["params"] if parameter.requires_grad
    }
    total = sum(parameter.numel() for parameter in materialized.values())
    trainable = sum(
        p.numel() for name, p in model.named_parameters() if name in materialized and p in optimized
    )
    text = f"{trainable:,} trainable, {total - trainable:,} frozen"
    if len(materialized) < len(list(model.parameters())):
        text += ", and those of lazy layers"
    if names := [
        name or "the model" for name, module in model.named_modules() if not module.training
    ]:
        outermost = [name for name in names if name.rpartition(".")[0] not in names]
        text += f"; in eval mode: {format_truncated_list(outermost, 3)}"
    return text


def _describe_device(trainer: Trainer, experiment: Experiment) -> str:
    is_cuda = trainer.device.type == "cuda"
    parts = [
        f"{trainer.device} ({torch.cuda.get_device_name(trainer.device)})" if is_cuda else "cpu"
    ]
    parts += [f"{trainer.world_size} ranks"] * (trainer.world_size > 1)
    parts.append(experiment.precision)
    if (
        experiment.precision != "fp32"
        and not select_precision(experiment.precision, trainer.device).half_dtype
    ):
        parts[-1] = f"fp32 (this CPU has no fast {experiment.precision})"
    parts.append("compiled" if trainer.compiled else "eager")
    parts += ["CUDA graphs"] * (is_cuda and experiment.cuda_graph)
    return ", ".join(parts)
