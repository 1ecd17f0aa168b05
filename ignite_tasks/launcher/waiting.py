"""What a run waits for before it starts: `--wait`, then the queue. Nothing here imports torch."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from extensions.wait_for_process import POLL_SECONDS, WaitForProcess
from ignite_tasks.core import signals
from ignite_tasks.core.errors import RunError, StopRequested, UserError, print_note
from ignite_tasks.distributed.devices import CPU, parse_gpus
from ignite_tasks.launcher.device_request import (
    parse_auto_count,
    request_devices,
    request_free_gpus,
)
from ignite_tasks.runs.device_queue import QueueEntry
from ignite_tasks.runs.directory import RunDirectory, find_run
from ignite_tasks.runs.process_identity import ProcessIdentity
from ignite_tasks.runs.record import RunRecord
from ignite_tasks.runs.tickets import Dependency, compute_queue_positions, list_tickets

if TYPE_CHECKING:
    from ignite_tasks.distributed.context import DistributedContext

NOT_WAITING_RECORD: RunRecord = {
    "status": "running",
    "waiting_for": [],
    "dependencies": {},
    "queued": False,
}


@dataclass(frozen=True)
class StartOptions:
    """When and where a run starts.

    Attributes:
        gpu: The text of `-g`.
        is_queued: `--queue`.
        targets: The texts of `--wait`.
        output_directory: The value of `-o`, in which a target may be named.
        sweep_process: The process of the sweep that submits the run.
        stop_signal: The signal that the `stop` command is to send.
    """

    gpu: str | None = None
    is_queued: bool = False
    targets: Sequence[str] = ()
    output_directory: Path = Path("results")
    sweep_process: ProcessIdentity | None = None
    stop_signal: int = signal.SIGTERM

    def parse_devices(self) -> list[int] | None:
        """The device indices. For `-g auto:N`, the first N, until the queue has chosen."""
        if auto_count := parse_auto_count(self.gpu):
            request_free_gpus(auto_count)  # refuses a count that this machine cannot provide
            return list(range(auto_count))
        return parse_gpus(self.gpu)


class StartConditions:
    """Enters a run in the queue, and waits for its turn.

    A run that was interrupted while it waited has the same conditions when it is resumed.

    Args:
        run: The locked run directory.
        options: The command's options.
        context: This process's rank, if torchrun or srun has started it. Only rank 0 polls.

    Attributes:
        gpus: The device indices, or None for the default. They are final after the wait.
        waits: One for each target of `--wait`.
        is_blocked: Whether the run cannot start immediately.
    """

    def __init__(
        self, run: RunDirectory, options: StartOptions, context: DistributedContext | None = None
    ) -> None:
        self._run, self._options, self._context = run, options, context
        self._entry: QueueEntry | None = None
        self._is_rank_zero = context is None or context.rank == 0
        self.gpus = options.parse_devices()
        if context:
            self.gpus = [context.device.index if context.device.type == "cuda" else CPU]
        auto_count = parse_auto_count(options.gpu)
        was_queued = context is None and run.record.get("queued", False)
        self.is_queued = bool(options.is_queued or auto_count or was_queued)
        self._request = (
            request_free_gpus(auto_count)
            if auto_count
            else request_devices(self.gpus, self.is_queued)
        )
        self.waits = self._build_waits()
        have_targets_ended = self.poll_targets()
        if self._is_rank_zero:
            self._join_queue()
        self.is_blocked = not self._share_from_rank_zero(have_targets_ended and self._try_acquire())

    def _build_waits(self) -> list[WaitForProcess]:
        record, waits = self._run.record, []
        for target in self._options.targets or record.get("waiting_for", []):
            if not target.removeprefix("-").isdecimal():
                path = find_run(target, self._options.output_directory).path
                if path == self._run.path:
                    raise UserError(f"--wait {target}: a run cannot wait for itself.")
                waits.append(WaitForProcess(path))
                continue
            # By the time of a resume, the PID may belong to another process.
            stored = record.get("dependencies", {}).get(target)
            waits.append(WaitForProcess(int(target), self._is_rank_zero and stored is None))
            waits[-1].dependencies += map(Dependency.from_json, stored or ())
        return waits

    def _join_queue(self) -> None:
        try:
            self._entry = QueueEntry(
                self._run.path,
                self._request.devices,
                self._request.auto_count,
                self.is_queued,
                self._list_dependencies(),
                sweep_process=self._options.sweep_process,
                stop_signal=self._options.stop_signal,
            )
        except RunError as error:
            if self.is_queued:
                raise
            print_note(f"Queued runs will not wait for this one. {error}")

    def poll_targets(self) -> bool:
        """Update the dependencies, and return whether all targets have ended without error."""
        with suppress(RunError):  # an awaited run's failure is reported and recorded by the wait
            return self._check_targets()
        return False

    def leave_queue(self) -> None:
        """For a process that outlives the run. Any other holds its devices until it has exited."""
        if self._entry:
            self._entry.release()

    def build_record(self) -> RunRecord:
        """The entries of run.json from which a resume restores these conditions."""
        if not self.is_blocked:
            return NOT_WAITING_RECORD
        return {
            "status": "waiting",
            "waiting_for": [str(wait.target) for wait in self.waits],
            "dependencies": {str(wait.target): wait.dependencies for wait in self.waits},
            "queued": self.is_queued,
        }

    def wait_until_met(self) -> None:
        """Return when the run may start. A stop signal raises StopRequested."""
        if self.is_blocked:
            self._wait_for_targets()
            self._wait_for_devices()
            self.is_blocked = False
            self._write_record()
            print(f"Starting {self._run.display_path}", flush=True)
        if not self._is_rank_zero:
            self._join_queue()

    def _wait_for_targets(self) -> None:
        for wait in self.waits:
            print(f"Waiting for {wait}", flush=True)
        dependencies = None
        while not self._share_from_rank_zero(self._check_targets()):
            if dependencies != (dependencies := self._list_dependencies()):
                self._write_record()
                if self._entry:
                    self._entry.set_dependencies(dependencies)
            self._sleep_until_next_poll()
        if self._entry:
            self._entry.set_dependencies([])

    def _wait_for_devices(self) -> None:
        self._raise_if_stopped()
        if self._try_acquire():
            return
        self.waits = []
        self._write_record()
        position = compute_queue_positions(list_tickets()).get(str(self._run.path))
        assert self._entry
        cause = ", ".join(self._entry.list_blocking_runs()) or "another process"
        print(f"Waiting in the queue, at position {position}, behind {cause}", flush=True)
        while not self._try_acquire():
            self._sleep_until_next_poll()

    def _check_targets(self) -> bool:
        # Every target is polled, so that a later one's failure and dependencies are seen in time.
        results = [wait.has_ended() for wait in self.waits if self._is_rank_zero]
        return all(results)

    def _try_acquire(self) -> bool:
        if self._entry is None:
            return True
        devices = self._entry.try_acquire(self._request.list_busy_devices)
        if devices and self._request.auto_count:
            self.gpus = self._request.get_indices(devices)
        return devices is not None

    def _list_dependencies(self) -> list[Dependency]:
        return [dependency for wait in self.waits for dependency in wait.dependencies]

    def _write_record(self) -> None:
        if self._is_rank_zero:
            self._run.update_record(**self.build_record())

    def _share_from_rank_zero(self, value: bool) -> bool:
        return self._context.gather(value)[0] if self._context else value

    def _sleep_until_next_poll(self) -> None:
        time.sleep(POLL_SECONDS)
        self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self._context:
            self._context.raise_if_stopped()
        elif signals.received:
            raise StopRequested(signals.received)
