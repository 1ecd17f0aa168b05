"""The printed table."""

from collections.abc import Sequence
from typing import Any

from extensions.log_reader import LogReader
from ignite_tasks.core import log_table
from ignite_tasks.core.protocols import Trainer


class PrintReport(LogReader):
    """Prints a row per log entry.

    Args:
        entries: The keys of the columns. The default is all that is logged.
    """

    read_only = True
    reads_checkpoints = False

    def __init__(self, entries: Sequence[str] | None = None) -> None:
        self.entries = entries
        self._logged_values: dict[str, Any] = {}
        self._columns: list[str] = []

    def show_entry(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        self._logged_values |= entry
        columns = list(self.entries or log_table.list_columns([self._logged_values]))
        if columns != self._columns:
            self._columns = columns
            print(log_table.format_header(columns))
        print(log_table.format_row(columns, entry), flush=True)
