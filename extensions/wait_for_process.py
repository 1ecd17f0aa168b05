"""Delays a run until a process or another run has ended."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from extensions.extension import PRIORITY_GUARD, Extension
from ignite_tasks.core.errors import RunError, UserError, print_note
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.runs.process_identity import identify_process
from ignite_tasks.runs.record import inspect_run
from ignite_tasks.runs.tickets import (
    Dependency,
    get_queue_directory,
    list_inherited_dependencies,
    list_tickets,
)

POLL_SECONDS = 0.2
FAILURE_DESCRIPTIONS = {"failed": "failed", "stopped": "was stopped", "died": "died"}


class WaitForProcess(Extension):
    """Delays the first update until the process `target` has ended, or that run has finished.

    If the process is a run that ends while it is still waiting, this waits for its targets too.

    Args:
        target: A PID, or a run directory.
        watch: False on a rank that leaves polling the process to rank 0.

    Attributes:
        dependencies: The processes and runs that have not ended yet.
    """

    priority = PRIORITY_GUARD
    read_only = True
    reads_checkpoints = False

    def __init__(self, target: int | str | Path, watch: bool = True) -> None:
        self.target = target if isinstance(target, int) else Path(target).resolve()
        self.dependencies: list[Dependency] = []
        self._queue_mtimes: list[int | None] = []
        if isinstance(target, int) and watch:
            if target <= 0:
                raise UserError(f"{target} is not a process ID.")
            if target in (os.getpid(), *(parent.pid for parent in psutil.Process().parents())):
                raise UserError(
                    f"PID {target} is this command or one that started it, so the wait would "
                    "never end. Use the PID that the other run printed."
                )
            if process := identify_process(target):
                self.dependencies.append(Dependency(process))
            else:
                print_note(f"Process {target} is already gone, so there is nothing to wait for.")

    def __str__(self) -> str:
        return f"process {self.target}" if isinstance(self.target, int) else str(self.target)

    def has_ended(self) -> bool:
        """Whether the wait is over. An awaited run that cannot finish is an error."""
        self._update_dependencies()
        has_finished = isinstance(self.target, int) or _has_run_finished(self.target)
        return has_finished and not self.dependencies

    def _update_dependencies(self) -> None:
        if self._has_queue_changed():
            tickets = list_tickets()
            awaited = [t.to_dependency() for t in tickets if t.run_path == str(self.target)]
            awaited += self.dependencies
            awaited += list_inherited_dependencies(awaited, tickets)
            self.dependencies = list(dict.fromkeys(awaited))
        self.dependencies = [item for item in self.dependencies if item.is_pending()]

    def _has_queue_changed(self) -> bool:
        """True for two calls after each change, since two changes can share one timestamp."""
        mtime = None
        with suppress(OSError):
            mtime = get_queue_directory().stat().st_mtime_ns
        has_changed = self._queue_mtimes != [mtime, mtime]
        self._queue_mtimes = [*self._queue_mtimes[-1:], mtime]
        return has_changed

    def initialize(self, trainer: Trainer) -> None:
        # Rank 0 polls the target, and all ranks poll for a stop signal.
        while trainer.iteration == 0:
            if trainer.gather(trainer.rank == 0 and self.has_ended())[0]:
                break
            trainer.raise_if_stopped()
            time.sleep(POLL_SECONDS)


def _has_run_finished(run: Path) -> bool:
    if not run.is_dir():
        raise RunError(f"The awaited run {run} is gone.")
    record, in_use = inspect_run(run)
    if in_use:  # it may be exiting, or being resumed
        return False
    if record["status"] in FAILURE_DESCRIPTIONS:
        cause = f": {record['error']}" if record.get("error") else "."
        raise RunError(f"The awaited run {run} {FAILURE_DESCRIPTIONS[record['status']]}{cause}")
    return True
