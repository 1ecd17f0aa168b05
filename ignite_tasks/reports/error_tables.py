"""Reads the tables that `evaluate` has written for a classifier."""

import csv
import heapq
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ignite_tasks.core.csv_files import unescape_formula
from ignite_tasks.reports.tables import Table

MAX_CLASS_ROWS, MAX_ERROR_ROWS = 200, 20
RECALL_TYPES = {"class": str, "samples": int, "correct": int, "recall": float, "precision": float}
RECALL_TYPES |= {"confused_with": str, "count": int}
ERROR_TYPES = {"sample": str, "label": str, "prediction": str, "score": float, "label_score": float}


def read_error_tables(run: Path) -> Iterator[tuple[str, Table]]:
    """Yield the caption and the rows of each table. A file in another format is skipped."""
    for path in sorted(run.glob("class_recall*.csv")):
        with suppress(OSError, ValueError, LookupError, TypeError, csv.Error):
            rows = itertools.islice(_iterate_rows(path), MAX_CLASS_ROWS)
            yield f"Classes with the lowest recall ({path.name})", _build_table(rows, RECALL_TYPES)
            path = path.with_name(path.name.replace("class_recall", "predictions", 1))
            errors = (row for row in _iterate_rows(path) if row["correct"] == "0")
            if top := heapq.nlargest(MAX_ERROR_ROWS, errors, key=lambda row: float(row["score"])):
                yield f"Most confident errors ({path.name})", _build_table(top, ERROR_TYPES)


def _iterate_rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.DictReader(file)


def _build_table(rows: Any, types: dict[str, type]) -> Table:
    cells = [
        [
            convert(unescape_formula(row[name])) if row[name] else None
            for name, convert in types.items()
        ]
        for row in rows
    ]
    return [list(types), *cells]
