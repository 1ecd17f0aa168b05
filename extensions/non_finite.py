"""Stops a run whose loss is no longer finite."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from extensions.extension import PRIORITY_GUARD, Extension
from ignite_tasks.core.errors import RunError, format_truncated_list
from ignite_tasks.core.observation import to_floats
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.core.tensors import find_non_finite_parameters

MAX_UNCHECKED_LOSSES = 200
MAX_UNCHECKED_MINUTES = 0.25
MAX_NAMED_SAMPLES = 256


class _UncheckedLoss(NamedTuple):
    iteration: int
    key: str
    value: Any
    weight: Any
    sample_keys: Sequence[Any]


class FailOnNonFinite(Extension):
    """Names the first update with a NaN or infinite loss.

    Losses are read from the device many at a time, and always before a snapshot is written. With
    `update_model`, every value whose name ends in "loss" is checked.
    """

    priority = PRIORITY_GUARD
    read_only = True
    reads_checkpoints = False

    def __init__(self) -> None:
        self._unchecked: list[_UncheckedLoss] = []
        self._checked_minute, self._checked_iteration = 0.0, 0
        self._trainer: Trainer | None = None

    def initialize(self, trainer: Trainer) -> None:
        self._trainer, self._checked_iteration = trainer, trainer.iteration

    def observe(self, trainer: Trainer) -> None:
        values, keys = trainer.update_values, ["main/loss"]
        if trainer.has_custom_update:
            keys = [key for key in values if key.endswith("loss")]
        for key in keys:
            self._unchecked.append(
                _UncheckedLoss(trainer.iteration, key, *values[key], trainer.keys)
            )

    def trigger(self, trainer: Trainer) -> bool:
        progress = trainer.progress
        return (
            progress.iteration - self._checked_iteration >= MAX_UNCHECKED_LOSSES
            or progress.minute - self._checked_minute >= MAX_UNCHECKED_MINUTES
            or int(progress.epoch) > int(trainer.previous.epoch)
        )

    def __call__(self, trainer: Trainer) -> None:
        values = to_floats([loss.value for loss in self._unchecked])
        suspects = (pair for pair in zip(self._unchecked, values) if not math.isfinite(pair[1]))
        # A mean over no samples or tokens is NaN, and has weight 0.
        loss, value = next((pair for pair in suspects if pair[0].weight != 0), (None, None))
        self._unchecked.clear()
        self._checked_minute, self._checked_iteration = trainer.progress.minute, trainer.iteration
        failure = None
        if loss:
            names = map(trainer.train_members.describe or str, loss.sample_keys)
            failure = (
                loss.iteration,
                (
                    f"The {loss.key.removeprefix('main/')} is {value} at update {loss.iteration}. "
                    "Its "
                    f"samples: {format_truncated_list(names, MAX_NAMED_SAMPLES)}. Check them, or "
                    "resume with a lower learning rate."
                ),
            )
        if failures := [failure for failure in trainer.gather(failure) if failure]:
            raise RunError(min(failures, key=lambda failure: failure[0])[1])

    def state_dict(self) -> dict[str, Any]:
        """There is no state, but this call is the last chance to refuse a snapshot."""
        if trainer := self._trainer:
            self(trainer)
            if names := find_non_finite_parameters(trainer.model):
                raise RunError(
                    f"After update {trainer.iteration}, {format_truncated_list(names)} hold NaN or "
                    "infinity. Resume with a lower learning rate, or with GradientClipping."
                )
        return {}
