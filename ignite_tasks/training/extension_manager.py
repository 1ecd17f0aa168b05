"""The order of a run's extensions, and the position in it from which a resume continues."""

from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from extensions.extension import PRIORITY_LOG, PRIORITY_SNAPSHOT
from ignite_tasks.core.errors import RESUMABLE_ERRORS, DataError
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.core.tensors import compute_parameter_checksum
from ignite_tasks.training.extension_entry import ExtensionEntry

# Whether a pending entry runs if its trigger fires, if it is due at an early end, or in any case.
type Condition = Literal["trigger", "early_end", "always"]


class ExtensionManager:
    def __init__(self, entries: list[ExtensionEntry]) -> None:
        self.entries = entries
        self._pending: deque[tuple[ExtensionEntry, Condition]] = deque()
        self._update_pass: list[tuple[ExtensionEntry, Condition]] = [
            (e, "trigger") for e in entries
        ]
        self._called: list[ExtensionEntry] = []  # since the last update
        self._scored_checksum: str | None = None

    def list_methods(self, name: str) -> list[Callable[..., Any]]:
        return [method for entry in self.entries if (method := entry.get_method(name))]

    def list_per_update_writers(self) -> list[ExtensionEntry]:
        return [entry for entry in self.entries if entry.runs_every_update and not entry.read_only]

    def schedule_update_pass(self) -> None:
        self._pending.extend(self._update_pass)
        self._called.clear()

    def schedule_early_end_pass(self) -> None:
        self._pending.extend((entry, "early_end") for entry in self.entries)

    @property
    def is_interrupted(self) -> bool:
        """Whether a stop came before the snapshots' turn in the last update's extensions."""
        return any(entry.priority > PRIORITY_SNAPSHOT for entry, _ in self._pending)

    def run_pending(
        self, trainer: Trainer, call: Callable[[ExtensionEntry], None], defers_snapshots: bool
    ) -> None:
        pending = self._pending
        while pending:
            if defers_snapshots and pending[0][0].priority <= PRIORITY_SNAPSHOT:
                return
            if self._scored_checksum and pending[0][0].priority <= PRIORITY_LOG:
                self._schedule_rescoring(trainer)
            entry, condition = pending.popleft()
            if condition == "trigger":
                is_due = entry.is_due(trainer)
            else:
                is_due = condition == "always" or entry.is_due_at_early_end(
                    trainer, entry in self._called
                )
            if not is_due:
                continue
            try:
                call(entry)
            except RESUMABLE_ERRORS:
                pending.appendleft((entry, "always"))
                raise
            self._called.append(entry)
            if entry.scores_model and self._may_change_weights_after(entry):
                self._scored_checksum = compute_parameter_checksum(trainer.model)

    def _may_change_weights_after(self, scorer: ExtensionEntry) -> bool:
        """An extension that ran before the scorer may have swapped in weights for it on purpose."""
        if any(not entry.read_only and entry.priority > scorer.priority for entry in self._called):
            return False
        return any(
            entry.priority > PRIORITY_LOG and not entry.scores_model for entry, _ in self._pending
        )

    def _schedule_rescoring(self, trainer: Trainer) -> None:
        """Logged scores must describe the weights that are saved, as after a weight constraint."""
        has_changed = compute_parameter_checksum(trainer.model) != self._scored_checksum
        self._scored_checksum = None
        if any(trainer.gather(has_changed)):
            scorers = dict.fromkeys(entry for entry in self._called if entry.scores_model)
            self._pending.extendleft((entry, "always") for entry in reversed(scorers))

    def state_dict(self) -> dict[str, Any]:
        return {
            "entries": {entry.name: entry.state_dict() for entry in self.entries},
            "pending": [[entry.name, condition] for entry, condition in self._pending],
            "called": [entry.name for entry in self._called],
            "scored_checksum": self._scored_checksum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_name = {entry.name: entry for entry in self.entries}
        for name, entry in by_name.items():
            if entry.is_required_in_snapshot and name not in state["entries"]:
                raise DataError(f"The snapshot holds no state for the built-in extension {name}.")
            entry.load_state_dict(state["entries"].get(name, {}))
        self._pending = deque(
            (by_name[name], when) for name, when in state["pending"] if name in by_name
        )
        self._called = [by_name[name] for name in state["called"] if name in by_name]
        self._scored_checksum = state["scored_checksum"]
