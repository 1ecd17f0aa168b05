"""Refuses a resume with settings that the snapshot would overwrite or contradict."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Progress
from ignite_tasks.training.extension_entry import ExtensionEntry


def check_changes_take_effect(before: Experiment, after: Experiment, names: list[str]) -> None:
    """Compare the experiment under its previous settings with the one in which `names` changed."""
    if before.weights != after.weights:
        overwritten = "the starting weights"
    elif tuple(before.best or ()) != tuple(after.best or ()):
        overwritten = "the best score so far"
    elif not _is_equal(before.model.state_dict(), after.model.state_dict()):
        overwritten = "the model's initial weights or buffers"
    elif _list_group_sizes(before) != _list_group_sizes(after):
        overwritten = "the type of an optimizer or its groups"
    elif not _is_equal(_list_initial_states(before), _list_initial_states(after)):
        overwritten = "the state of a scheduler, a hook or an extension"
    else:
        return
    raise UserError(
        f"--set {', '.join(names)} cannot take effect on a resume: it changes {overwritten}, which "
        "the snapshot replaces. Start a new run instead, with --set weights=... to keep the "
        "weights."
    )


def check_snapshot_fits(state: dict[str, Any], path: Path, experiment: Experiment) -> None:
    if state["batchsize"] != experiment.batchsize and state["iterator"]["position"]:
        raise UserError(
            f"`batchsize` cannot change in the middle of an epoch, where {path.name} was taken. "
            "Resume from a snapshot at the end of an epoch."
        )
    progress, previous = Progress(*state["progress"]), Progress(*state["previous"])
    if experiment.epoch and progress.epoch > experiment.epoch:
        raise UserError(
            f"{path.name} is at epoch {progress.epoch:g}, past epoch={experiment.epoch}."
        )
    is_finished = state["finished_under"] == experiment.stop_limits
    for unit, limit in experiment.stop_limits.items():
        if getattr(previous, unit) >= limit and unit != "epoch" and not is_finished:
            raise UserError(
                f"{path.name} is at {unit} {getattr(progress, unit):g}, past "
                f"stop_trigger={experiment.stop_trigger}."
            )


def _list_group_sizes(experiment: Experiment) -> list[tuple[str, list[int]]]:
    return [
        (type(optimizer).__name__, [len(group["params"]) for group in optimizer.param_groups])
        for optimizer in experiment.optimizers.values()
    ]


def _list_initial_states(experiment: Experiment) -> list[Any]:
    states = []
    for component in (*map(ExtensionEntry, filter(None, experiment.extension)), *experiment.hook):
        with suppress(AttributeError):  # state that only `initialize` creates comes from no setting
            states.append(component.state_dict())
    return [state for state in states if state]


def _is_equal(first: Any, second: Any) -> bool:
    if torch.nn.parameter.is_lazy(first):
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and bool(
            ((first == second) | (first.isnan() & second.isnan())).all()
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return bool(first == second)
