"""Triggers say when an extension runs. These keep no state: they compare two sets of counters."""

import math
from collections.abc import Callable, Sequence
from typing import SupportsFloat

from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.core.protocols import Progress, Trainer, Trigger

EVERY_UPDATE = (1, "iteration")
EVERY_EPOCH = (1, "epoch")
ROUNDING = 1e-9  # 0.3 epochs are three intervals of 0.1


def get_unit_index(unit: str) -> int:
    """The index of `unit` in a Progress."""
    if unit not in Progress._fields:
        raise UserError(
            f"The unit {unit!r} is not one of {', '.join(Progress._fields)}."
            + format_suggestion(str(unit), Progress._fields)
        )
    return Progress._fields.index(unit)


class IntervalTrigger:
    """Fires whenever another `period` units are complete. `(period, unit)` is short for it.

    Args:
        period: A positive number; fractions of an epoch work.
        unit: "iteration", "epoch", "sample" or "minute".
    """

    def __init__(self, period: float, unit: str) -> None:
        if not isinstance(period, SupportsFloat) or not period > 0:
            raise UserError(f"A trigger's period must be a positive number, not {period!r}.")
        self.period, self.unit = period, unit
        self._unit = get_unit_index(unit)

    def count_firings(self, progress: Progress) -> int:
        return math.floor(progress[self._unit] / self.period + ROUNDING)

    def __call__(self, trainer: Trainer) -> bool:
        return self.count_firings(trainer.previous) != self.count_firings(trainer.progress)


class ManualScheduleTrigger:
    """Fires at the update that reaches each of `points`.

    Args:
        points: One or more counter values.
        unit: "iteration", "epoch", "sample" or "minute".
    """

    def __init__(self, points: float | Sequence[float], unit: str) -> None:
        self.points = list(points) if isinstance(points, Sequence) else [points]
        self._unit = get_unit_index(unit)

    def __call__(self, trainer: Trainer) -> bool:
        before, now = trainer.previous[self._unit], trainer.progress[self._unit]
        return any(before < point - ROUNDING <= now for point in self.points)


def build_trigger(trigger: Trigger) -> Callable[[Trainer], bool]:
    if callable(trigger):
        return trigger
    if not isinstance(trigger, tuple | list) or len(trigger) != 2:
        raise UserError(
            f"{trigger!r} is not a trigger. Write (1, 'epoch'), or a function of the trainer."
        )
    return IntervalTrigger(*trigger)
