"""A run's extensions: the listed and the built-in ones, under the settings that adjust them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import extensions
from extensions.extension import PRIORITY_SNAPSHOT, Extension
from extensions.triggers import ROUNDING, build_trigger
from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.training.extension_entry import DisabledEntry, ExtensionEntry

# For each, the attribute in which a listed one must match the default to replace it.
DEFAULT_EXTENSIONS = {
    "FailOnNonFinite": None,
    "Evaluator": "name",
    "LogReport": None,
    "PrintReport": None,
    "PlotReport": None,
    "TensorBoard": None,
    "BestWeights": "filename",
    "DumpGraph": None,
    "InputSheet": None,
    "DataWaitNote": None,
    "ProgressBar": None,
    "Snapshot": None,
}
REQUIRED_EXTENSIONS = {
    "LogReport": "the other reports read its log",
    "Snapshot": "a stopped run needs a snapshot; `snapshot_trigger` makes them less frequent",
}


class StopTrigger(Extension):
    """Finishes the run at the `stop_trigger` setting, after all extensions but the snapshots."""

    priority = PRIORITY_SNAPSHOT + 1
    read_only = True
    reads_checkpoints = False

    def __init__(self, trigger: Any) -> None:
        self.trigger = trigger
        if not callable(trigger):
            limit, unit = trigger
            self.trigger = lambda trainer: getattr(trainer.progress, unit) >= limit - ROUNDING

    def __call__(self, trainer: Trainer) -> None:
        trainer.finish()


def build_entries(experiment: Experiment) -> list[ExtensionEntry]:
    """The listed and the default extensions, in the order in which they run."""
    entries = [ExtensionEntry(item) for item in experiment.extension if item is not None]
    if experiment.stop_trigger:
        entries.append(ExtensionEntry(StopTrigger(experiment.stop_trigger)))
    entries = _add_defaults(entries)
    for entry in entries:
        if is_read_only := entry.get_method("is_read_only"):
            entry.read_only = is_read_only(experiment.model)
    entries.sort(key=lambda entry: -entry.priority)
    _apply_intervals(entries, experiment)
    _check_disabled_names(experiment.disabled_extensions, [entry.name for entry in entries])
    entries = [
        DisabledEntry(entry.name) if entry.name in experiment.disabled_extensions else entry
        for entry in entries
    ]
    counts: Counter[str] = Counter()
    for entry in entries:
        index = counts[entry.name]
        counts[entry.name] += 1
        entry.name += f"_{index}" if index else ""
    return entries


def _add_defaults(entries: list[ExtensionEntry]) -> list[ExtensionEntry]:
    for name, identity in DEFAULT_EXTENSIONS.items():
        default = getattr(extensions, name)()
        replacements = [
            entry
            for entry in entries
            if isinstance(entry.listed, type(default))
            and (identity is None or getattr(entry.listed, identity) == getattr(default, identity))
        ]
        if identity or name == "LogReport":  # two would write the same keys, so the last one counts
            entries = [entry for entry in entries if entry not in replacements[:-1]]
            replacements = replacements[-1:]
        if not replacements:
            replacements = [ExtensionEntry(default)]
            entries += replacements
        replacements[0].is_required_in_snapshot = True
        for entry in replacements:
            entry.name = name
    return entries


def _apply_intervals(entries: list[ExtensionEntry], experiment: Experiment) -> None:
    for entry in entries:
        if experiment.snapshot_trigger and isinstance(entry.listed, extensions.Snapshot):
            entry.set_trigger(experiment.snapshot_trigger)
    if not experiment.validation_trigger:
        return
    is_interval_end = build_trigger(experiment.validation_trigger)

    def is_validation_due(trainer: Trainer) -> bool:
        return is_interval_end(trainer) or trainer.done

    for entry in entries:
        if entry.scores_model or isinstance(entry.listed, extensions.PreciseBN):
            entry.set_trigger(is_validation_due)
        elif isinstance(entry.listed, extensions.LogReport) and entry.trigger:
            # Otherwise one log entry would average several validations.
            entry.set_trigger(partial(_is_any_due, [entry.trigger, is_validation_due]))


def _is_any_due(triggers: Sequence[Callable[[Trainer], bool]], trainer: Trainer) -> bool:
    return any(trigger(trainer) for trigger in triggers)


def _check_disabled_names(disabled_names: Sequence[str], names: list[str]) -> None:
    for name in disabled_names:
        if name in REQUIRED_EXTENSIONS:
            raise UserError(
                f"`disabled_extensions` cannot hold {name}: {REQUIRED_EXTENSIONS[name]}."
            )
        if name not in names:
            raise UserError(
                f"`disabled_extensions` holds {name!r}, but the run's extensions are "
                f"{', '.join(dict.fromkeys(names))}.{format_suggestion(name, names)}"
            )
