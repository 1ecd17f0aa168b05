"""Renders tables as terminal text, CSV, Markdown and LaTeX. Users' text stays text in each."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any

from ignite_tasks.core.csv_files import escape_formula
from ignite_tasks.core.log_table import format_number
from ignite_tasks.reports.aggregation import Statistic
from ignite_tasks.reports.tables import Table

MAX_CELL_LENGTH = 100
SIGNIFICANT_DIGITS = 4
STATISTIC_SUFFIXES = ("mean", "std", "count")
LATEX_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After the row separator, these would be read as its optional arguments.
    **{character: f"{{{character}}}" for character in "[*"},
    # The default font encoding has other glyphs at these positions.
    **{character: f"\\texttt{{\\char{ord(character)}}}" for character in '"^~'},
    "`": r"\`{}",
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def format_cell(value: Any) -> str:
    """Return the text of a cell, on one line and without terminal control characters."""
    if isinstance(value, Statistic):
        return _format_statistic(value)
    text = format_number(value) if isinstance(value, float | None) else str(value)
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _format_statistic(statistic: Statistic) -> str:
    mean, std, value_count, run_count = statistic
    magnitude = max(abs(mean), std or 0)
    if math.isfinite(magnitude) and 1e-4 <= magnitude < 1e6:
        number_format = f".{max(0, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude)))}f"
    else:
        number_format = f".{SIGNIFICANT_DIGITS}g"
    text = format(mean, number_format)
    if std is not None and math.isfinite(mean):
        std_text = format(std, number_format)
        text += f" ± {std:.1g}" if std and not float(std_text) else f" ± {std_text}"
    return text if value_count == run_count else f"{text} (n={value_count})"


def _pad_cells(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    rows = [[escape(format_cell(value)) for value in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def _list_numeric_columns(table: Table) -> list[bool]:
    columns = list(zip(*table))
    return [all(isinstance(v, int | float | Statistic | None) for v in c[1:]) for c in columns]


def format_text(table: Table) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _pad_cells(table, _truncate_text))


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_CELL_LENGTH else text[: MAX_CELL_LENGTH - 3] + "..."


def format_csv(table: Table) -> str:
    """Numbers keep their full precision, and each Statistic becomes three columns."""
    columns: list[list[Any]] = []
    for name, *values in zip(*table):
        if any(isinstance(value, Statistic) for value in values):
            for index, suffix in enumerate(STATISTIC_SUFFIXES):
                columns.append([f"{name}/{suffix}", *(v[index] if v else None for v in values)])
        else:
            columns.append([name, *values])
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in zip(*columns))
    return buffer.getvalue()


def format_markdown(table: Table) -> str:
    header, *rows = _pad_cells(table, _escape_markdown)
    rule = [
        "-" * max(len(cell) - 1, 1) + (":" if is_numeric else "-")
        for cell, is_numeric in zip(header, _list_numeric_columns(table))
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _escape_markdown(text: str) -> str:
    # An underscore between two letters or digits never starts emphasis.
    pattern = r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(pattern, r"\\\g<0>", text)


def format_latex(table: Table) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _pad_cells(table, _escape_latex))
    alignment = "".join("r" if is_numeric else "l" for is_numeric in _list_numeric_columns(table))
    lines = [r"% Requires \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _escape_latex(text: str) -> str:
    escaped = "".join(LATEX_REPLACEMENTS.get(character, character) for character in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # TeX joins these pairs into ligatures
