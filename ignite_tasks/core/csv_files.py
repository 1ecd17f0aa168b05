"""CSV files in which users' text stays text."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ignite_tasks.core.atomic_io import write_atomically


def escape_formula(value: Any) -> Any:
    """A spreadsheet does not evaluate text that starts with an apostrophe."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def unescape_formula(cell: str) -> str:
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def write_csv(target: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write UTF-8. The bytes of a file name that is not UTF-8 are written as escapes."""
    with (
        write_atomically(target, durable=False) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, header))
        writer.writerows(map(escape_formula, row) for row in rows)
