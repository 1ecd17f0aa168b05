"""Log entries as a table of text."""

from collections.abc import Iterable, Sequence
from typing import Any

COUNTERS = ("epoch", "iteration")
TIMINGS = ("samples_per_second", "data_wait", "elapsed_time")
MINIMUM_WIDTH = 10


def list_columns(entries: Iterable[dict[str, Any]]) -> list[str]:
    """Every logged key: counters first, then scores, the rate and timings."""
    keys = dict.fromkeys(key for entry in entries for key in entry)
    last = [key for key in ("lr", *TIMINGS) if key in keys]
    return [*COUNTERS, *(key for key in keys if key not in COUNTERS and key not in last), *last]


def format_header(columns: Sequence[str]) -> str:
    return "  ".join(key.ljust(MINIMUM_WIDTH) for key in columns).rstrip()


def format_row(columns: Sequence[str], entry: dict[str, Any]) -> str:
    cells = (format_number(entry.get(key), max(MINIMUM_WIDTH, len(key))) for key in columns)
    return "  ".join(
        cell.ljust(max(MINIMUM_WIDTH, len(key))) for key, cell in zip(columns, cells)
    ).rstrip()


def format_number(value: float | None, width: int = MINIMUM_WIDTH) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return f"{value:g}" if len(f"{value:g}") <= width else f"{value:.4g}"
