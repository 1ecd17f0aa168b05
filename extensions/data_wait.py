"""Tells the user when loading limits the run's speed."""

from typing import Any

from extensions.extension import PRIORITY_REPORT, Extension
from ignite_tasks.core.errors import print_note
from ignite_tasks.core.protocols import Trainer

MEASUREMENT_SECONDS = 60.0  # of updates; a shorter run is checked at each log entry
MIN_MEASUREMENT_SECONDS = 1.0


class DataWaitNote(Extension):
    """Prints one note if over half of the updates' time is spent waiting for data."""

    priority = PRIORITY_REPORT
    read_only = True
    reads_checkpoints = False

    def __init__(self) -> None:
        self._has_printed = False
        self._update_count = self._entry_count = 0
        self._wait_seconds = self._total_seconds = 0.0

    def __call__(self, trainer: Trainer) -> None:
        self._update_count += 1
        if self._has_printed or self._update_count == 1:  # the first update starts the loaders
            return
        fraction, seconds = trainer.observation["data_wait"]
        self._wait_seconds += fraction * seconds
        self._total_seconds += seconds
        has_new_entry, self._entry_count = len(trainer.log) > self._entry_count, len(trainer.log)
        threshold = MIN_MEASUREMENT_SECONDS if has_new_entry else MEASUREMENT_SECONDS
        if threshold < self._total_seconds < 2 * self._wait_seconds and trainer.rank == 0:
            self._has_printed = True
            print_note(
                f"{self._wait_seconds / self._total_seconds:.0%} of the time goes to waiting for "
                "data. More loader processes (-l) help while there are idle cores. "
                f"{trainer.train_members.loading_advice or ''}".rstrip()
            )

    def state_dict(self) -> dict[str, Any]:
        return {"said": self._has_printed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_printed = state["said"]
