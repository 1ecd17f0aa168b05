"""Runs an experiment file and checks what it defines."""

import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from ignite_tasks.config.overrides import Overrides
from ignite_tasks.config.schema import (
    OPTIONAL_SETTINGS,
    REQUIRED_SETTINGS,
    Experiment,
    is_plain_value,
    is_valid_seed,
    require_value,
)
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core.errors import DataError, UserError, format_suggestion, format_truncated_list
from ignite_tasks.data import learned
from ignite_tasks.data.sampler import copy_batch_sampler
from ignite_tasks.data.seeds import seed_all

MISSPELLED_SETTINGS = {"scheduler": "extension", "hooks": "hook", "extensions": "extension"}


def load_experiment(
    source: FrozenSource,
    texts: dict[str, str],
    learned_values: dict[str, Any] | None = None,
    drawn_seed: int = 0,
) -> Experiment:
    """Import an experiment afresh.

    Args:
        source: Its files.
        texts: The `--set` values as typed.
        learned_values: What the run has already learned from its data.
        drawn_seed: The run's seed if the experiment sets `seed = None`.
    """
    overrides = Overrides(source, texts)
    seed = _resolve_seed(overrides.literals, drawn_seed)
    names, all_learned = _execute_source(source, overrides, seed, learned_values or {})
    if _resolve_seed(names, drawn_seed) != seed:  # a computed seed is only known afterwards
        seed = _resolve_seed(names, drawn_seed)
        names, all_learned = _execute_source(source, overrides, seed, learned_values or {})
    if overrides.is_name_read("epoch_length") and not _has_training_stream(names.get("dataset")):
        names = names | {"epoch_length": None}  # the file's own variable
    experiment = build_experiment(names, drawn_seed, [*overrides.assigned_names, *overrides.values])
    _check_unused_names(names, overrides)
    experiment.learned = all_learned
    return experiment


def build_experiment(
    names: Mapping[str, Any], drawn_seed: int, recorded_names: Iterable[str]
) -> Experiment:
    """Check the settings among `names`. The plain values of `recorded_names` go into run.json."""
    if "seed" in names:
        names = {**names, "seed": _resolve_seed(names, drawn_seed)}
    setting_names = [*REQUIRED_SETTINGS, *OPTIONAL_SETTINGS]
    given = {name: names[name] for name in setting_names if names.get(name) is not None}
    if "batchsize" not in given and (batchsize := _get_loader_batch_size(given.get("dataset"))):
        given["batchsize"] = batchsize
    required = ["batchsize", *(["epoch"] * ("stop_trigger" not in given)), *REQUIRED_SETTINGS]
    if missing := [name for name in required if name not in given]:
        raise UserError(f"The experiment does not define: {', '.join(missing)}.")
    experiment = Experiment(**given)
    require_value(
        isinstance(experiment.model, nn.Module), "model", "an nn.Module", experiment.model
    )
    _check_datasets(experiment)
    _check_optimizers(experiment)
    _apply_modes(experiment)
    for name in recorded_names:
        if not name.startswith("_") and name in names and is_plain_value(value := names[name]):
            experiment.settings[name] = str(value) if isinstance(value, Path) else value
    return experiment


def _resolve_seed(names: Mapping[str, Any], drawn_seed: int) -> int:
    seed = names.get("seed", 0)
    expected = OPTIONAL_SETTINGS["seed"].metadata["expected"]
    require_value(seed is None or is_valid_seed(seed), "seed", expected, seed)
    return drawn_seed if seed is None else int(seed)


def _execute_source(
    source: FrozenSource, overrides: Overrides, seed: int, learned_values: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    seed_all(seed)
    all_learned = learned.start_recording(learned_values)
    try:
        return vars(
            source.import_main(overrides.by_module, overrides.unassigned_values)
        ), all_learned
    except FileNotFoundError as error:
        filenames = {str(file.origin) for file in source.files.values()}
        frame = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in filenames][
            -1
        ]
        raise DataError(f"{frame.filename}, line {frame.lineno}: {error}") from None


def _get_training_set(dataset: Any) -> Any:
    return dataset[0] if isinstance(dataset, tuple | list) and dataset else None


def _has_training_stream(dataset: Any) -> bool:
    train_set = _get_training_set(dataset)
    inner = train_set.dataset if isinstance(train_set, DataLoader) else train_set
    return isinstance(inner, IterableDataset)


def _get_loader_batch_size(dataset: Any) -> int | None:
    loader = _get_training_set(dataset)
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return None
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size or len(next(iter(copy_batch_sampler(loader.batch_sampler)), ()))


def _check_datasets(experiment: Experiment) -> None:
    dataset = experiment.dataset
    is_pair = isinstance(dataset, tuple | list) and len(dataset) == 2
    require_value(is_pair, "dataset", "`train_set, val_set` or `train_set, None`", dataset)
    for part in dataset[: 1 if dataset[1] is None else 2]:
        is_indexed = hasattr(part, "__len__") and hasattr(part, "__getitem__")
        is_valid = isinstance(part, DataLoader | IterableDataset) or is_indexed
        expected = (
            "a pair of datasets with __len__ and __getitem__, IterableDatasets or DataLoaders"
        )
        require_value(is_valid and not isinstance(part, str), "dataset", expected, part)
    if experiment.epoch_length and not _has_training_stream(dataset):
        raise UserError(
            f"epoch_length={experiment.epoch_length} applies only to an IterableDataset. To end "
            f"the run after that many updates: stop_trigger = ({experiment.epoch_length}, "
            "'iteration')"
        )
    loader = dataset[0]
    has_batch_sampler = isinstance(loader, DataLoader) and loader.batch_size is None
    if has_batch_sampler and getattr(loader.batch_sampler, "batch_size", None) not in (
        None,
        experiment.batchsize,
    ):
        raise UserError(
            f"batchsize={experiment.batchsize} cannot take effect, because the DataLoader's "
            "batch_sampler forms the batches. Remove `batchsize`, or pass it to that sampler."
        )


def _check_optimizers(experiment: Experiment) -> None:
    optimizers = list(experiment.optimizers.values())
    is_valid = all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers)
    expected = "a torch optimizer, or a list or dict of them"
    require_value(bool(optimizers) and is_valid, "optimizer", expected, experiment.optimizer)
    model_parameters = set(experiment.model.parameters())
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if count := sum(p not in model_parameters for group in groups for p in group["params"]):
        raise UserError(
            f"The optimizer holds {count} parameters that are not in `model`, so they would not "
            "be saved. Build it from model.parameters(), after the last assignment to `model`."
        )


def _apply_modes(experiment: Experiment) -> None:
    declared = list(getattr(experiment.model, "modes", ()))
    for flag in experiment.mode:
        if flag not in declared:
            raise UserError(
                f"The model has no mode {flag!r}. It declares: "
                f"{format_truncated_list(declared, 20) or 'none'}."
                + format_suggestion(str(flag), declared)
            )
    if declared:
        experiment.model.mode = tuple(experiment.mode)


def _check_unused_names(names: dict[str, Any], overrides: Overrides) -> None:
    listed = [item[0] if isinstance(item, tuple) else item for item in names.get("extension") or ()]
    for name in overrides.assigned_names:
        value = names.get(name)
        setting = "extension" if isinstance(value, LRScheduler) else MISSPELLED_SETTINGS.get(name)
        if not setting or not value or isinstance(value, ModuleType) or value is names.get(setting):
            continue
        if not overrides.is_name_read(name) and not any(value is item for item in listed):
            fix = f"Name it `{setting}`."
            if not isinstance(value, list | tuple):
                fix = f"List it in `extension`, paired with its trigger: ({name}, TRIGGER)."
            raise UserError(f"`{name}` would go unused. {fix}")
