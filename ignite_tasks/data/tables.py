"""The reader of delimited text behind video lists, class files and caption tables.

The caller states what its header or its first record looks like. That row determines the
delimiter, and every later row is split in the same way.
"""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ignite_tasks.core.errors import DataError

SPACE, SINGLE_COLUMN = " ", ""
DELIMITERS = ("\t", ",", ";", "|", SPACE, SINGLE_COLUMN)
MAX_TITLE_ROWS = 5
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0_]+[!?]|#+)|Err:\d+")
MISSING_VALUE = re.compile(rf"{SPREADSHEET_ERROR.pattern}|N/?A|n/a|NaN|nan|NULL|null|<NA>|[-?]")
SUMMARY_LABEL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|count|average|mean)[\s:(]*[\d.]*\)?")
_PADDING = ",;|\t "
_INTEGER = re.compile(r"[+-]?\d{1,18}(\.0*|(\.\d+)?[eE]\+\d\d?)?")  # NumPy writes 3.41e+02

RowTest = Callable[[list[str], str], bool]  # of the cells and the delimiter


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without trailing empty cells


@dataclass
class Table:
    """A delimited text file.

    Args:
        path: The file's name in error messages.
        text: The file's content.
        split_words: Splits a space-delimited line, for formats with unquoted spaces in a cell.
    """

    path: Path
    text: str = field(repr=False)
    split_words: Callable[[str], list[str] | None] | None = None
    delimiter: str = SINGLE_COLUMN
    header: Row | None = None
    first_line: int = 1  # of the records
    titles: list[str] = field(default_factory=list)

    def detect_header(self, is_header: Callable[[list[str]], bool]) -> bool:
        """Adopt the first leading row whose normalized cells satisfy `is_header`."""
        for line, text in self.list_leading_lines(comments=True):
            for delimiter in DELIMITERS:
                if delimiter == SPACE and text.startswith("# "):
                    continue
                cells = self._split_line(text, delimiter)
                if is_header([normalize_column_name(cell) for cell in cells]):
                    self._start_at(line, delimiter)
                    self.header, self.first_line = Row(line, cells), line + 1
                    return True
        return False

    def detect_first_record(self, is_record: RowTest) -> bool:
        """Adopt the first leading row that satisfies `is_record`.

        A row with as many cells directly above it is a header with unknown names, not a title.
        """
        lines = dict(self.list_leading_lines())
        for (line, text), delimiter in itertools.product(lines.items(), DELIMITERS):
            cells = self._split_line(text, delimiter)
            if cells and is_record(_strip_leading_cells(cells), delimiter):
                self._start_at(line, delimiter)
                previous = self._split_line(lines.get(line - 1, ""), delimiter)
                if len(previous) == len(cells) > 1:
                    self.header = Row(line - 1, previous)
                    self.titles.pop()
                return True
        return False

    def _start_at(self, line: int, delimiter: str) -> None:
        self.delimiter, self.first_line = delimiter, line
        self.titles = [text for number, text in self.list_leading_lines() if number < line]

    @property
    def column_names(self) -> list[str]:
        return [normalize_column_name(cell) for cell in self.header.cells] if self.header else []

    def list_leading_lines(self, comments: bool = False) -> list[tuple[int, str]]:
        """Return the numbered non-empty lines among which the table must start."""
        lines = (
            (number, text.rstrip())
            for number, text in enumerate(self._iterate_lines(comments), start=1)
            if text.strip(f'{_PADDING}"\r\n')
        )
        return list(itertools.islice(lines, MAX_TITLE_ROWS + 1))

    def _iterate_lines(self, comments: bool = False) -> Iterator[str]:
        ignored = ("sep=",) if comments else ("sep=", "# ")
        for match in re.finditer(r".*\n|.+", self.text):
            yield "\n" if match[0].startswith(ignored) else match[0]

    def _split_line(self, text: str, delimiter: str) -> list[str]:
        cells = None
        if delimiter == SINGLE_COLUMN:
            text = text.strip().strip(_PADDING)
            is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
            cells = [text[1:-1].replace('""', '"') if is_quoted else text]
        elif delimiter == SPACE:
            text = text.strip().rstrip(_PADDING).replace("\t", " ")
            cells = self.split_words(text) if self.split_words else None
        try:
            cells = cells or next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:  # a line above the size limit for a cell
            cells = [text]
        return _strip_cells(cells)

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the records. Empty rows and repetitions of the header are skipped."""
        header = self.header.cells if self.header else None
        for line, cells in self._iterate_cells():
            if not cells or cells == header:
                continue
            if header is None:
                cells = cells if cells[0] else _strip_leading_cells(cells)
            elif len(cells) > len(header):
                raise DataError(
                    f"{self.path}, line {line} has {len(cells)} cells, but the header has "
                    f"{len(header)}: {format_cells(cells)}. Remove the extra cell, or quote text "
                    "that contains the delimiter."
                )
            yield Row(line, cells)

    def _iterate_cells(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(self._iterate_lines(), self.first_line - 1, None)
        if self.delimiter in (SPACE, SINGLE_COLUMN):
            for line, text in enumerate(lines, start=self.first_line):
                yield line, self._split_line(text, self.delimiter)
            return
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield self.first_line - 1 + reader.line_num, _strip_cells(cells)
        except csv.Error as error:
            line = self.first_line - 1 + reader.line_num
            raise DataError(f"{self.path}, line {line}: {error}. Check its quotes.") from None


def _strip_cells(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _strip_leading_cells(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell, cells))


def normalize_column_name(name: str) -> str:
    """Map "File Name", "file-name" and "fileName" to "file_name"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")


def parse_integer(cell: str) -> int | None:
    """Return the value of "3", "3.0" or "3.0e+00", and None for anything but an integer."""
    if cell.isdecimal() and len(cell) <= 18:
        return int(cell)
    return int(float(cell)) if _INTEGER.fullmatch(cell) and float(cell).is_integer() else None


def parse_float(cell: str, delimiter: str) -> float | None:
    """Return a finite number or None. Only a semicolon table may use a decimal comma."""
    try:
        value = float(cell.replace(",", ".") if delimiter == ";" and "." not in cell else cell)
    except ValueError:
        return None
    return value if abs(value) < float("inf") else None


def format_cells(cells: Sequence[str]) -> str:
    return str([cell[:80] for cell in cells[:12]])
