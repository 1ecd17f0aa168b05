"""Ends a run that no longer improves."""

from typing import Any

from extensions.extension import PRIORITY_REPORT, Extension
from extensions.scores import BestValueTrigger
from ignite_tasks.core.protocols import Trainer


class EarlyStopping(Extension):
    """Finishes after `patience` scores in a row that are no better than the best one.

    Args:
        key: The log key of the score. The default is the `best` setting.
        mode: "max" or "min".
        patience: The number of scores without improvement.
    """

    priority = PRIORITY_REPORT
    read_only = True
    reads_checkpoints = False

    def __init__(self, key: str | None = None, mode: str | None = None, patience: int = 3) -> None:
        self.patience = patience
        self._score = BestValueTrigger(key, mode)

    def observe(self, trainer: Trainer) -> None:
        self._score(trainer)

    def __call__(self, trainer: Trainer) -> None:
        if self._score.since_best >= max(self.patience, 1) and not trainer.done:
            print(f"Stopping early: {self._score.key} has not improved for {self.patience} checks.")
            self._score.since_best = 0  # a run that is given more epochs counts from 0 again
            trainer.finish()

    def state_dict(self) -> dict[str, Any]:
        return self._score.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score.load_state_dict(state)
