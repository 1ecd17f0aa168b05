"""Grants devices to this user's runs in order of arrival, without a daemon."""

import os
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.core.errors import RunError
from ignite_tasks.runs.lock import hold_lock
from ignite_tasks.runs.process_identity import identify_process
from ignite_tasks.runs.tickets import (
    QUEUE_VARIABLE,
    Dependency,
    Ticket,
    get_queue_directory,
    list_ticket_names,
    read_ticket,
)

MUTEX_TIMEOUT = 60.0  # seconds; the mutex is held for milliseconds


class QueueEntry:
    """This process's ticket. It lasts until `release` or until the process ends, however it ends.

    Args:
        run_path: The absolute path of the run directory.
        devices: Identifiers of the devices that the run may use.
        device_count: How many of `devices` it needs. Default: all.
        is_queued: False claims `devices` without regard to other runs.
        dependencies: What has to end before the run claims anything.
        **fields: The optional attributes of `Ticket`.

    Raises:
        RunError: The queue directory cannot be written or locked.
    """

    def __init__(
        self,
        run_path: Path,
        devices: Sequence[str],
        device_count: int | None = None,
        is_queued: bool = True,
        dependencies: Sequence[Dependency] = (),
        **fields: Any,
    ) -> None:
        self._directory = get_queue_directory()
        self._blocker_names: list[str] = []
        self._lock = ExitStack()
        process = identify_process(os.getpid())
        assert process
        with self._lock_queue():
            name = f"{self._remove_dead_tickets() + 1:012d}-{uuid.uuid4().hex[:8]}"
            self._lock.enter_context(hold_lock(self._directory / f"{name}.lock"))
            device_count = device_count or len(devices)
            self.ticket = Ticket(
                name,
                process,
                str(run_path),
                [*devices],
                device_count,
                is_queued,
                [*dependencies],
                **fields,
            )
            self._update_ticket()

    def set_dependencies(self, dependencies: Sequence[Dependency]) -> None:
        if list(dependencies) != self.ticket.dependencies:
            self._update_ticket(dependencies=list(dependencies))

    def try_acquire(
        self, list_busy_devices: Callable[[], Collection[str]] = tuple
    ) -> list[str] | None:
        """Take the first free devices and return them, or return None if too few are free.

        Args:
            list_busy_devices: Returns the devices that work outside the queue occupies.
        """
        if not self.ticket.is_queued:
            return self.ticket.devices
        # Testing the previous blockers first keeps a poll's cost independent of the queue's length.
        if not self._select_devices(self._blocker_names, ()):
            return None
        if not self._select_devices(list_ticket_names(), ()):
            return None
        busy_devices = list_busy_devices()  # outside the mutex, because a GPU driver can block
        with self._lock_queue():
            if devices := self._select_devices(list_ticket_names(), busy_devices):
                self._update_ticket(devices=devices, is_queued=False, dependencies=[])
        return devices

    def list_blocking_runs(self) -> list[str]:
        """The paths of the runs because of which the last `try_acquire` failed."""
        return [ticket.run_path for ticket in map(read_ticket, self._blocker_names) if ticket]

    def release(self) -> None:
        self._remove_ticket(self.ticket.name)
        self._lock.close()

    def _select_devices(self, names: list[str], busy_devices: Collection[str]) -> list[str] | None:
        """Return enough devices that no ticket in `names` blocks, and remember the blockers."""
        ticket = self.ticket
        free_devices = [device for device in ticket.devices if device not in busy_devices]
        # The nearest predecessor comes first, since it is the last blocker to leave.
        earlier_names = sorted((name for name in names if name < ticket.name), reverse=True)
        self._blocker_names = []
        for name in [*earlier_names, *(name for name in names if name > ticket.name)]:
            if len(free_devices) < ticket.device_count:
                break
            if (other := read_ticket(name)) and other.is_blocking(ticket):
                self._blocker_names.append(name)
                free_devices = [device for device in free_devices if device not in other.devices]
        return (
            free_devices[: ticket.device_count]
            if len(free_devices) >= ticket.device_count
            else None
        )

    def _update_ticket(self, **changes: Any) -> None:
        self.ticket = replace(self.ticket, **changes)
        write_json(self._directory / f"{self.ticket.name}.json", asdict(self.ticket), durable=False)

    def _remove_dead_tickets(self) -> int:
        """Return the sequence number of the last live ticket, or 0."""
        last_number = 0
        for name in list_ticket_names():
            if read_ticket(name):
                last_number = int(name.partition("-")[0])
            else:
                self._remove_ticket(name)
        return last_number

    def _remove_ticket(self, name: str) -> None:
        for suffix in (".json", ".lock"):
            with suppress(FileNotFoundError):
                (self._directory / f"{name}{suffix}").unlink()

    @contextmanager
    def _lock_queue(self) -> Iterator[None]:
        from filelock import FileLock  # it imports asyncio, which `report` need not wait for

        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._directory / "mutex", timeout=MUTEX_TIMEOUT):
                yield
        except (OSError, NotImplementedError) as error:  # filelock's Timeout is an OSError
            raise RunError(
                f"Cannot use the queue directory {self._directory}: {error}. "
                f"Set {QUEUE_VARIABLE} to a writable directory on a local disk."
            ) from error
