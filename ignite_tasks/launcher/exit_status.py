"""Turns the way a command ends into a message and an exit status."""

from __future__ import annotations

import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ignite_tasks.core.errors import RunError, StopRequested

if TYPE_CHECKING:
    from ignite_tasks.distributed.context import DistributedContext

ERROR_FILE = "error.txt"


def run_with_error_handling(
    action: Callable[[], int | None],
    run: Path | None = None,
    context: DistributedContext | None = None,
) -> int:
    """Run `action`, print its error if it has one, and return the exit status.

    Args:
        action: May return an exit status.
        run: A run directory, in which the first error of any rank is stored.
        context: Gives the rank to name in the message.
    """
    try:
        return action() or 0
    except BaseException as error:
        if isinstance(error, SystemExit) and run is None:
            raise
        status, message = store_error(error, run, context)
    if message:
        print(message, file=sys.stderr, flush=True)
    return status


def store_error(
    error: BaseException, run: Path | None, context: DistributedContext | None
) -> tuple[int, str | None]:
    """The exit status and the message for `error`. The message goes into the run's error file."""
    if isinstance(error, StopRequested):
        return error.exit_status, None
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT, None
    if isinstance(error, SystemExit):  # a user's sys.exit(0) has not finished the run
        status, message = 1, f"Error: the experiment called sys.exit({error.code!r})."
    elif isinstance(error, RunError):
        status, message = error.exit_status, f"Error: {error}"
    else:
        status, message = 1, "".join(traceback.format_exception(error)).rstrip()
    if context and context.world_size > 1:
        message = f"Rank {context.rank}: {message}"
    if run and (first_error := _store_if_first(run / ERROR_FILE, message)):
        message = f"Rank {context.rank if context else 0} exits too. The first error: {first_error}"
    return status, message


def _store_if_first(path: Path, message: str) -> str | None:
    """Store `message`, unless another rank has stored one: then return that one's last line."""
    try:
        with path.open("x", errors="backslashreplace") as file:
            file.write(message + "\n")
    except FileExistsError:
        time.sleep(0.1)  # it may be half written
        return read_first_error(path.parent)
    except OSError:
        pass  # a full disk may be the error itself
    return None


def read_first_error(run: Path) -> str | None:
    with suppress(OSError, IndexError):
        return (run / ERROR_FILE).read_text().strip().splitlines()[-1].removeprefix("Error: ")
    return None
