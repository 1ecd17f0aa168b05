"""Stop runs with a snapshot, or take them out of the queue."""

import os
import platform
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from ignite_tasks.cli import options as shared
from ignite_tasks.core.errors import UserError
from ignite_tasks.reports.runs import resolve_run_names
from ignite_tasks.runs.record import RECORD_FILE, inspect_run, is_recorded_process_alive
from ignite_tasks.runs.tickets import Ticket, list_tickets

POLL_SECONDS = 0.1


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="runs or sweep directories")
    shared.add_out(parser)


def run(options: Namespace) -> int:
    paths = resolve_run_names(options.runs, options.out)
    tickets = {ticket.run_path: ticket for ticket in list_tickets()}
    arrival = {path: index for index, path in enumerate(tickets)}
    # The last run is signalled first, so that none starts when its predecessor stops.
    paths.sort(key=lambda path: arrival.get(str(path.resolve()), -1), reverse=True)
    stopping_paths, status = [], 0
    for path in paths:
        try:
            if _signal_run(path, tickets.get(str(path.resolve()))):
                stopping_paths.append(path)
        except UserError as error:
            print(f"Error: {error}", file=sys.stderr)
            status = error.exit_status
    for path in reversed(stopping_paths):
        print(f"{path}: {_wait_for_exit(path)}", flush=True)
    return status


def _signal_run(path: Path, ticket: Ticket | None) -> bool:
    """Ask the run to stop, and return whether it was active."""
    record, in_use = inspect_run(path)
    if not in_use:
        print(f"{path}: not running ({record['status']})")
        return False
    if ticket and ticket.process.is_running():
        pid, number = ticket.process.pid, ticket.stop_signal
    elif record["host"] == platform.node() and is_recorded_process_alive(record):
        pid, number = record["pid"], signal.SIGTERM
    else:
        raise UserError(
            f"Cannot identify the process of {path} from here. Its record names PID "
            f"{record['pid']} on {record['host']}; send SIGTERM to that process."
        )
    try:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    except PermissionError:
        raise UserError(f"{path} runs as another user, in process {pid}.") from None
    return True


def _wait_for_exit(path: Path) -> str:
    """Return the run's final status."""
    while (path / RECORD_FILE).exists():
        with suppress(UserError):  # a new run whose experiment cannot be imported is deleted
            record, in_use = inspect_run(path)
            if not in_use:
                return record["status"]
        time.sleep(POLL_SECONDS)
    return "removed before it started"
