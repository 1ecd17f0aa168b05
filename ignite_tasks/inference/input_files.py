"""Expands the directories and lists among the inputs of `predict`."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ignite_tasks.core.errors import DataError, print_note
from ignite_tasks.data.files import read_text
from ignite_tasks.data.tables import Table, format_cells

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")


class InputFile(NamedTuple):
    display_path: Path  # as the user would type it
    path: Path  # absolute


def expand_input(item: InputFile, suffixes: Collection[str] | None) -> list[InputFile]:
    """The files of a directory or a list, or else `item` itself.

    Args:
        item: One argument of `predict`.
        suffixes: Those of the model's input files. With None, no file is taken for a list.
    """
    display_path, path = item
    suffix = path.suffix.lower()
    if suffixes and suffix in LIST_SUFFIXES and suffix not in suffixes and path.is_file():
        names = _iterate_listed_names(path, tuple(suffixes))
        return [InputFile(display_path.parent / name, path.parent / name) for name in names]
    children = [
        child
        for child in sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        if not any(part.startswith(".") for part in child.parts)
        and (suffixes is None or child.suffix.lower() in suffixes)
    ]
    return [InputFile(display_path / child, path / child) for child in children] or [item]


def _iterate_listed_names(path: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Yield the one cell of each row that is a file name. Rows above the first are a header."""
    path_and_label = re.compile(rf"(?i)(.*(?:{'|'.join(map(re.escape, suffixes))})) +(.*)")

    def split_words(line: str) -> list[str] | None:
        if line.lower().endswith(suffixes) and os.path.isfile(path.parent / line):
            return [line]
        return list(match.groups()) if (match := path_and_label.fullmatch(line)) else None

    def select_names(cells: list[str]) -> list[str]:
        return [cell for cell in cells if cell.lower().endswith(suffixes)]

    def is_record(cells: list[str], _: str) -> bool:
        return any(os.path.isfile(path.parent / name) for name in select_names(cells))

    table = Table(path, read_text(path), split_words)
    if not table.detect_first_record(is_record):
        raise DataError(
            f"None of the first rows of {path} names an input file that exists. Each row needs a "
            "path with its suffix, either absolute or relative to the list's directory."
        )
    table.header, table.first_line = None, 1  # a missing file in the first rows is no title
    name_count, has_other_cells = 0, False
    for line, cells in table.iterate_rows():
        names = select_names(cells)
        if len(names) > 1 or not names and name_count:
            raise DataError(
                f"{path}, line {line} must name one input file, got {format_cells(cells)}."
            )
        name_count += len(names)
        has_other_cells |= bool(names) and len(cells) > 1
        yield from names
    if has_other_cells:
        print_note(f"Only the paths in {path} are read. Each file is predicted as a whole.")
