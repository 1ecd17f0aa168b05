"""Experiments that `run_experiment` gets as objects, which a notebook may pass more than once."""

import copy
import json
from contextlib import ExitStack, suppress
from typing import Any

from extensions.extension import Extension
from ignite_tasks.config.experiment import build_experiment
from ignite_tasks.config.schema import (
    OPTIONAL_SETTINGS,
    REQUIRED_SETTINGS,
    Experiment,
    is_plain_value,
)
from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.launcher.run_setup import ResumePlan
from ignite_tasks.training.optimizers import copy_options

STOP_SETTINGS = ("epoch", "stop_trigger")  # the only ones that may change when a run continues


def build_from_objects(stack: ExitStack, plan: ResumePlan, settings: dict[str, Any]) -> Experiment:
    """The experiment that `settings` define. `stack` is closed when its training has ended."""
    known = [*REQUIRED_SETTINGS, *OPTIONAL_SETTINGS]
    for name in settings.keys() - set(known):
        raise UserError(f"run_experiment has no setting {name!r}.{format_suggestion(name, known)}")
    experiment = build_experiment(settings, plan.run.record["drawn_seed"], settings)
    for item in experiment.extension:
        _reset_extension(item[0] if isinstance(item, tuple | list) else item)
    options = {
        f"optimizer {name}": _track_options(stack, optimizer, plan.snapshot is not None)
        for name, optimizer in experiment.optimizers.items()
    }
    _check_same_settings(plan, experiment.settings | options)
    return experiment


def _reset_extension(extension: Any) -> None:
    """Otherwise an EMA or a best score would carry over from the previous run."""
    if not isinstance(extension, Extension):
        return
    if "_state_before_training" in vars(extension):
        extension.load_state_dict(copy.deepcopy(vars(extension)["_state_before_training"]))
    else:
        with suppress(AttributeError):  # `initialize` creates its state, and so resets it
            vars(extension)["_state_before_training"] = copy.deepcopy(extension.state_dict())


def _track_options(stack: ExitStack, optimizer: Any, is_resumed: bool) -> list[Any]:
    """Undo the previous call's schedules if its run continues. Returns the initial options."""
    previous = vars(optimizer).get("_options_around_training", ()) if is_resumed else ()
    for group, (before, after) in zip(optimizer.param_groups, previous):
        group.update({name: value for name, value in before.items() if group[name] == after[name]})
    initial_groups = list(map(copy_options, optimizer.param_groups[: len(previous) or None]))

    def record_options() -> None:
        final_groups = map(copy_options, optimizer.param_groups)
        vars(optimizer)["_options_around_training"] = list(zip(initial_groups, final_groups))

    stack.callback(record_options)
    plain_groups = [{k: v for k, v in g.items() if is_plain_value(v)} for g in initial_groups]
    return [type(optimizer).__name__, *plain_groups]


def _check_same_settings(plan: ResumePlan, settings: dict[str, Any]) -> None:
    current = json.loads(json.dumps({k: v for k, v in settings.items() if k not in STOP_SETTINGS}))
    recorded = plan.run.record["object_settings"] if plan.snapshot else current
    if names := sorted(
        name for name in current | recorded if current.get(name) != recorded.get(name)
    ):
        raise UserError(
            f"{plan.run.display_path} holds a run with other values for: {', '.join(names)}. Only "
            "`epoch` and `stop_trigger` may change when a run continues; use another run_name."
        )
    plan.run.update_record(object_settings=current)
