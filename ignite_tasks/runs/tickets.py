"""The files of the device queue, and how to read them.

Every training run has a ticket: `<name>.json`, which is replaced atomically, and `<name>.lock`,
which its process keeps locked. Readers take no lock. `device_queue` writes the files.
"""

import json
import os
import platform
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ignite_tasks.runs.lock import is_locked
from ignite_tasks.runs.process_identity import ProcessIdentity

QUEUE_VARIABLE = "IGNITE_TASKS_QUEUE"


def get_queue_directory() -> Path:
    """Return this user's queue on this host. The hosts of a cluster share the home directory."""
    if configured := os.environ.get(QUEUE_VARIABLE):
        return Path(configured).absolute()
    return Path(os.path.expanduser("~/.local/state/ignite-tasks/queue")) / platform.node()


class Dependency(NamedTuple):
    """A process to wait for, or one run of it: a notebook's process outlives its runs."""

    process: ProcessIdentity
    ticket_name: str | None = None

    @classmethod
    def from_json(cls, value: Any) -> "Dependency":
        return cls(ProcessIdentity(*value[0]), value[1])

    def is_for_ticket(self, ticket: "Ticket") -> bool:
        if self.ticket_name is None:
            return self.process in (ticket.process, ticket.sweep_process)
        return self.ticket_name == ticket.name

    def is_pending(self) -> bool:
        if self.ticket_name is None:
            return self.process.is_running()
        return read_ticket(self.ticket_name) is not None


@dataclass(frozen=True)
class Ticket:
    """One run's claim on devices.

    Attributes:
        name: Unique. Names sort in the order of arrival.
        process: The process that trains.
        run_path: The absolute path of the run directory.
        devices: The devices that the run holds or, while it is queued, may choose from.
        device_count: How many of `devices` it needs.
        is_queued: Whether it still has to be granted its devices.
        dependencies: What it waits for first. Until those have ended, it claims nothing.
        sweep_process: The process of the sweep that submitted the run, if any.
        stop_signal: The signal that asks the run to stop.
    """

    name: str
    process: ProcessIdentity
    run_path: str
    devices: list[str]
    device_count: int
    is_queued: bool
    dependencies: list[Dependency]
    sweep_process: ProcessIdentity | None = None
    stop_signal: int = signal.SIGTERM

    def is_blocking(self, other: "Ticket") -> bool:
        """Whether this ticket keeps the queued ticket `other` from one of its devices."""
        has_precedence = self.name < other.name or not self.is_queued
        return (
            has_precedence
            and not set(self.devices).isdisjoint(other.devices)
            and not any(dependency.is_pending() for dependency in self.dependencies)
        )

    def to_dependency(self) -> Dependency:
        return Dependency(self.process, self.name)


def read_ticket(name: str) -> Ticket | None:
    """Return the ticket `name`, or None if it has been released or its process has ended."""
    directory = get_queue_directory()
    try:
        fields = json.loads((directory / f"{name}.json").read_bytes())
    except (FileNotFoundError, ValueError):  # a power failure can leave an empty file
        return None
    fields["process"] = ProcessIdentity(*fields["process"])
    fields["dependencies"] = list(map(Dependency.from_json, fields["dependencies"]))
    fields["sweep_process"] = fields["sweep_process"] and ProcessIdentity(*fields["sweep_process"])
    ticket = Ticket(**fields)
    # An exiting process keeps its GPU memory for a moment after its locks are released. The lock
    # covers a process in another PID namespace.
    is_alive = ticket.process.is_running() or is_locked(directory / f"{name}.lock")
    return ticket if is_alive else None


def list_ticket_names() -> list[str]:
    """Return the names in order of arrival, including those of processes that have ended."""
    with suppress(OSError):
        return sorted(path.stem for path in get_queue_directory().glob("[0-9]*.lock"))
    return []


def list_tickets() -> list[Ticket]:
    """Return the live tickets in order of arrival."""
    return [ticket for name in list_ticket_names() if (ticket := read_ticket(name))]


def compute_queue_positions(tickets: Iterable[Ticket]) -> dict[str, int]:
    """Map each queued run's path to its position, from 1, among the runs queued for its devices."""
    queued = [ticket for ticket in tickets if ticket.is_queued]
    return {
        ticket.run_path: 1
        + sum(not set(earlier.devices).isdisjoint(ticket.devices) for earlier in queued[:index])
        for index, ticket in enumerate(queued)
    }


def list_inherited_dependencies(
    dependencies: Iterable[Dependency], tickets: list[Ticket]
) -> list[Dependency]:
    """Return what the runs among `dependencies` are waiting for, directly or through others."""
    inherited: list[Dependency] = []
    unvisited = list(dependencies)
    while unvisited:
        dependency = unvisited.pop()
        for ticket in tickets:
            if not dependency.is_for_ticket(ticket):
                continue
            awaited = list(ticket.dependencies)
            # A run that accepts any free device is not waiting for a particular other run.
            if ticket.is_queued and ticket.device_count == len(ticket.devices):
                awaited += [other.to_dependency() for other in tickets if other.is_blocking(ticket)]
            unseen = [item for item in dict.fromkeys(awaited) if item not in inherited]
            inherited += unseen
            unvisited += unseen
    return inherited
