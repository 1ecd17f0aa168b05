"""Snapshots, from which a run resumes."""

from functools import partial
from pathlib import Path
from typing import Any

from extensions.extension import PRIORITY_SNAPSHOT, Extension
from extensions.triggers import EVERY_EPOCH, build_trigger
from ignite_tasks.core import tensors
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer, Trigger
from ignite_tasks.runs.snapshots import NO_SNAPSHOT_MARKER, get_snapshot_path, list_snapshots


class Snapshot(Extension):
    """Saves the trainer's state. With several listed, a file stays if any of them keeps it.

    Args:
        keep: The number of newest snapshots that stay.
        milestones: A trigger. The snapshots at which it fires stay too.
        minutes: The longest time between two snapshots.
        trigger: When to save.
    """

    priority = PRIORITY_SNAPSHOT
    read_only = True
    reads_checkpoints = False

    def __init__(
        self,
        keep: int = 3,
        milestones: Trigger | None = None,
        minutes: float = 15,
        trigger: Trigger = EVERY_EPOCH,
    ) -> None:
        if keep < 1:
            raise UserError(f"Snapshot: keep must be >= 1, got keep={keep}.")
        self.keep, self.minutes, self.trigger = keep, minutes, trigger
        self._is_milestone = build_trigger(milestones) if milestones else None
        self._milestones: list[int] = []
        self._last_minute = 0.0

    def initialize(self, trainer: Trainer) -> None:
        self._last_minute = trainer.progress.minute

    def is_overdue(self, trainer: Trainer) -> bool:
        if self._is_milestone and self._is_milestone(trainer):
            self._milestones.append(trainer.iteration)
            return True
        return trainer.progress.minute - self._last_minute >= self.minutes

    def __call__(self, trainer: Trainer) -> None:
        self._last_minute = trainer.progress.minute
        state = trainer.state_dict()
        trainer.mark_saved()
        if trainer.rank == 0:
            policies = [other for other in trainer.extensions if isinstance(other, Snapshot)]
            keep = max(policy.keep for policy in policies)
            milestones = {iteration for policy in policies for iteration in policy._milestones}
            path = get_snapshot_path(trainer.out, trainer.iteration)
            state = tensors.move_to_cpu(state, copy=True)
            trainer.write_later(partial(_write_snapshot, path, state, keep, milestones))

    def state_dict(self) -> dict[str, Any]:
        return {"milestones": list(self._milestones)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._milestones = list(state["milestones"])


def _write_snapshot(path: Path, state: dict[str, Any], keep: int, milestones: set[int]) -> None:
    tensors.save_checkpoint(path, state)
    path.with_name(NO_SNAPSHOT_MARKER).unlink(missing_ok=True)
    for iteration, old_path in list(list_snapshots(path.parent).items())[:-keep]:
        if iteration not in milestones:
            old_path.unlink()
