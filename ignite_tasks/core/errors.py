"""Errors that end a command with a short message instead of a traceback."""

import difflib
import importlib
import sys
from collections.abc import Collection, Iterable
from types import ModuleType

imported_extras: set[str] = set()  # the modules that `import_extra` was asked for


class RunError(Exception):
    """The run cannot continue, for a reason other than a bug."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the command, the experiment or the data. The text names the cause and fix."""

    exit_status = 2


class DataError(UserError):
    """Data or weights are absent or wrong. An awaited job may still be writing them."""


class LoaderError(RunError):
    """A loader process has died or timed out. The trainer's own state is intact."""


class BadSample(DataError):
    """Raise it from a dataset for an unreadable file: training continues with another sample.

    Args:
        name: The sample's name in messages, usually its path.
        reason: Why it cannot be read.
    """

    def __init__(self, name: object, reason: object) -> None:
        super().__init__(str(name), str(reason))
        self.name, self.reason = str(name), str(reason)

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}"


class StopRequested(BaseException):
    """A signal asked the run to stop. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.exit_status = 128 + signal


# Raised on all ranks together, at points where a snapshot can be taken.
RESUMABLE_ERRORS = (StopRequested, LoaderError)


def print_note(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr, flush=True)


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    """`value`, if it is one of those that the setting `name` takes."""
    if value not in list(choices):
        raise UserError(
            f"`{name}` must be one of {', '.join(choices)}, not {value!r}."
            + format_suggestion(str(value), choices)
        )
    return value


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only one task needs."""
    try:
        imported_extras.add(module)
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the module '{error.name}'. In a clone of ignite-tasks, run: "
            f'pip install ".[{extra}]"'
        ) from None
