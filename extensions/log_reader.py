"""The base class of the extensions that present the log."""

from typing import Any

from extensions.extension import PRIORITY_REPORT, Extension
from ignite_tasks.core.protocols import Trainer


class LogReader(Extension):
    """Passes each new log entry to `show_entry`, on rank 0 only."""

    priority = PRIORITY_REPORT
    _entry_count = 0
    _last_entry: dict[str, Any] | None = None

    def initialize(self, trainer: Trainer) -> None:
        self._entry_count, self._last_entry = (
            len(trainer.log),
            trainer.log[-1] if trainer.log else None,
        )

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        return True

    def __call__(self, trainer: Trainer) -> None:
        log = trainer.log
        if log and log[-1] is not self._last_entry and trainer.rank == 0:
            # An early end can replace the last entry with a more complete one.
            for entry in log[min(self._entry_count, len(log) - 1) :]:
                self.show_entry(trainer, entry)
            self._entry_count, self._last_entry = len(log), log[-1]

    def show_entry(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        raise NotImplementedError
