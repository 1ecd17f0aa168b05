"""Follows one observed value, to know when it is at its best."""

import math
from typing import Any

from extensions.triggers import EVERY_EPOCH, build_trigger
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.log_table import COUNTERS
from ignite_tasks.core.observation import Summary
from ignite_tasks.core.protocols import Trainer, Trigger
from ignite_tasks.core.scores import select_default_score


class BestValueTrigger:
    """Fires when the value `key` is the first or strictly the best so far.

    Args:
        key: An observed key. The default is the experiment's `best`.
        mode: "max" or "min".
        trigger: The interval over which the value is averaged. Without it, a training value
            (`main/...`) is averaged over each epoch, and any other counts whenever it is observed.
    """

    def __init__(
        self, key: str | None = None, mode: str | None = None, trigger: Trigger | None = None
    ) -> None:
        if key is not None and mode not in ("max", "min"):
            raise UserError(f"The mode of the score {key!r} must be 'max' or 'min', not {mode!r}.")
        self.key, self.mode = key, mode
        self.best: float | None = None
        self.since_best = 0
        self._interval = build_trigger(trigger) if trigger else None
        self._is_epoch_end = build_trigger(EVERY_EPOCH)
        self._summary = Summary()
        self._saved_sums: list[dict[str, Any]] = []
        self._trainer: Trainer | None = None

    def __call__(self, trainer: Trainer) -> bool:
        score = self.update_score(trainer)
        if score is None:
            return False
        sign = 1 if self.mode == "max" else -1
        is_best = math.isfinite(score) and (self.best is None or sign * score > sign * self.best)
        self.best, self.since_best = (score, 0) if is_best else (self.best, self.since_best + 1)
        return is_best

    def update_score(self, trainer: Trainer) -> float | None:
        """The new value, if this update completes one. Call it once per update."""
        if self._trainer is None:
            self._trainer = trainer
            self._summary.restore_states(trainer, self._saved_sums)
        if self.key is None:
            self.key, self.mode = trainer.best or select_observed_score(trainer) or (None, None)
        if self.key is None:
            return None
        if self.key in COUNTERS:  # the latest is best, for data that must not select weights
            return trainer.iteration if self._is_epoch_end(trainer) or trainer.done else None
        is_complete = is_observed = self.key in trainer.observation
        if is_observed:
            self._summary.add_observation(trainer, [self.key])
        if self._interval:
            is_complete = self._interval(trainer)
        elif self.key.startswith("main/"):
            is_complete = self._is_epoch_end(trainer) or trainer.done
        return self._summary.pop_means(trainer).get(self.key) if is_complete else None

    def state_dict(self) -> dict[str, Any]:
        sums = self._summary.gather_states(self._trainer) if self._trainer else self._saved_sums
        return {
            "key": self.key,
            "mode": self.mode,
            "best": self.best,
            "since_best": self.since_best,
            "sums": sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.key, self.mode = state["key"], state["mode"]
        self.best, self.since_best = state["best"], state["since_best"]
        self._saved_sums, self._trainer = state["sums"], None


def select_observed_score(trainer: Trainer, mode: str | None = None) -> tuple[str, str] | None:
    """The default score, once observed. With a validation set it is never the training loss."""
    score = select_default_score(trainer.observation, mode)
    return score if score and (trainer.val_set is None or score[0].startswith("val/")) else None


class MaxValueTrigger(BestValueTrigger):
    """A `BestValueTrigger` for the maximum of `key`, averaged over the interval `trigger`."""

    def __init__(self, key: str, trigger: Trigger | None = None) -> None:
        super().__init__(key, "max", trigger)


class MinValueTrigger(BestValueTrigger):
    """A `BestValueTrigger` for the minimum of `key`, averaged over the interval `trigger`."""

    def __init__(self, key: str, trigger: Trigger | None = None) -> None:
        super().__init__(key, "min", trigger)
