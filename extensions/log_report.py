"""The `log` file."""

import json
import math
import textwrap
from typing import Any

from extensions.extension import PRIORITY_LOG, Extension
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.core.atomic_io import replace_non_finite, write_atomically
from ignite_tasks.core.observation import Summary
from ignite_tasks.core.protocols import Trainer, Trigger

# The whole file is rewritten each time, so a long log is written less often than it grows.
MAX_WRITE_TIME_FRACTION = 0.05
ALWAYS_WRITTEN_ENTRY_COUNT = 100


class LogReport(Extension):
    """Averages every update's observation, and appends an entry to `log` when its trigger fires.

    The entry also goes into `trainer.engine.state.metrics`, for Ignite's handlers and loggers.

    Args:
        trigger: The interval of an entry.
    """

    priority = PRIORITY_LOG
    read_only = True
    reads_checkpoints = False

    def __init__(self, trigger: Trigger = EVERY_EPOCH) -> None:
        self.trigger = trigger
        self._summary = Summary()
        self._saved_state: dict[str, Any] = {"log": "[]", "sums": []}
        self._serialized_entries: list[str] = []
        self._trainer: Trainer | None = None
        self._next_write_time = 0.0

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        trainer.log[:] = (
            {key: math.nan if value is None else value for key, value in entry.items()}
            for entry in json.loads(self._saved_state["log"])
        )
        for entry in trainer.log:
            trainer.engine.state.metrics.update(entry)
        self._summary.restore_states(trainer, self._saved_state["sums"])
        self._write_log(trainer)

    def observe(self, trainer: Trainer) -> None:
        self._summary.add_observation(trainer)

    def is_overdue(self, trainer: Trainer) -> bool:
        return trainer.done

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        self.observe(trainer)
        return True

    def __call__(self, trainer: Trainer) -> None:
        log = trainer.log
        entry = self._summary.pop_means(trainer) | {
            "lr": trainer.observation["lr"],
            "epoch": trainer.epoch,
            "iteration": trainer.iteration,
            "elapsed_time": trainer.elapsed_time,
        }
        if not log or log[-1]["iteration"] != trainer.iteration:
            log.append(entry)
        elif entry.keys() - log[-1].keys() or entry["epoch"] != log[-1]["epoch"]:
            log[-1] = log[-1] | entry
        trainer.engine.state.metrics.update(log[-1])
        if len(log) <= ALWAYS_WRITTEN_ENTRY_COUNT or trainer.elapsed_time >= self._next_write_time:
            self._write_log(trainer)

    def _serialize_log(self, log: list[dict[str, Any]]) -> str:
        """An entry is serialised again only while it is the last, which an extension may edit."""
        del self._serialized_entries[-1:]
        for entry in log[len(self._serialized_entries) :]:
            text = json.dumps(replace_non_finite(entry), indent=4, allow_nan=False, default=float)
            self._serialized_entries.append(textwrap.indent(text, "    "))
        return "[\n" + ",\n".join(self._serialized_entries) + "\n]\n"

    def _write_log(self, trainer: Trainer) -> None:
        if trainer.rank == 0:
            start_time = trainer.elapsed_time
            with write_atomically(trainer.out / "log") as partial_path:
                partial_path.write_text(self._serialize_log(trainer.log))
            seconds = trainer.elapsed_time - start_time
            self._next_write_time = start_time + seconds / MAX_WRITE_TIME_FRACTION

    def finalize(self) -> None:
        if self._trainer:
            self._serialized_entries.clear()
            self._write_log(self._trainer)

    def state_dict(self) -> dict[str, Any]:
        """The log is one string, which a snapshot stores without visiting each value."""
        if (trainer := self._trainer) is None:
            return self._saved_state
        return {
            "log": self._serialize_log(trainer.log),
            "sums": self._summary.gather_states(trainer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_state = state
