"""Converts the label cells of video lists into class indices or regression targets."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ignite_tasks.core.errors import DataError
from ignite_tasks.data import tables
from ignite_tasks.data.classes import ClassTable, normalize_class_name
from ignite_tasks.video.columns import parse_split_name
from ignite_tasks.video.files import get_parent_name
from ignite_tasks.video.lists import VideoList

LABEL_TYPES = ("class", "multilabel", "regression")
MAX_CLASSES = 1_000_000
MAX_MULTILABEL_CELLS = 2**31  # videos x classes, one byte each
UNLABELLED = -1
Label = int | str
_CONTAINER_NAMES = ("video", "videos", "clips", "data")
_NUMBERS = re.compile(r"-?\d+([ ,]+-?[\d.]+)+|-?[\d.,]+(e-?\d+)?%?")
_TIMED_ACTION = re.compile(r"([A-Za-z]\w*) [\d.]+ [\d.]+")  # Charades: "c092 11.90 21.20"


class ListLabels:
    """The parsed labels of a list. Each distinct cell is parsed once.

    Args:
        videos: The list.
        label_type: "class" or "multilabel".
        declared: The table from a class file or `class_names`, whose names are always valid.
    """

    def __init__(self, videos: VideoList, label_type: str, declared: ClassTable | None) -> None:
        self.videos, self._label_type, self._declared = videos, label_type, declared
        self.cells = videos.labels or [get_parent_name(path) for path in videos.paths]
        self.parsed = {cell: self._parse_cell(cell) for cell in dict.fromkeys(self.cells)}
        self.values = {label for labels in self.parsed.values() for label in labels}
        self.numbers = {label for label in self.values if isinstance(label, int)} - {UNLABELLED}

    def build_error(self, cell: str, problem: str) -> DataError:
        index = self.cells.index(cell)
        location = self.videos.format_location(index)
        return DataError(f"{location}: {self.videos.paths[index]} has {problem}")

    def _parse_cell(self, cell: str) -> tuple[Label, ...]:
        if not self.videos.lines or (cell and not self.videos.labels):  # a directory's name
            return (cell,)
        if self._label_type == "multilabel":
            return tuple(self._parse_label(cell, item) for item in self._split_cell(cell))
        if not cell:
            raise self.build_error(cell, "no label. Add one, or use -1 to skip the video.")
        if cell in self.videos.joined_labels and not self._is_known(cell):
            raise self.build_error(
                cell,
                f"several cells after its path: {cell!r}. Quote a name that contains spaces, or "
                "set column_map={'path': 0, 'label': POSITION} or label_type='multilabel'.",
            )
        return (self._parse_label(cell, cell),)

    def _is_known(self, name: str) -> bool:
        if self._declared and self._declared.find_index(name) is not None:
            return True
        path = (
            self.videos.paths[self.cells.index(name)] if name in self.videos.joined_labels else ""
        )
        return normalize_class_name(get_parent_name(path)) == normalize_class_name(name)

    def _split_cell(self, cell: str) -> list[str]:
        if cell.startswith("[") and cell.endswith("]"):
            try:
                return [str(item) for item in ast.literal_eval(cell)]
            except (ValueError, SyntaxError, TypeError):
                cell = cell[1:-1]
        if not cell or self._is_known(cell):
            return [cell] if cell else []
        if cell in self.videos.joined_labels or _NUMBERS.fullmatch(cell):
            items = re.split(r"[ ,;|]+", cell)
        else:
            items = re.split("[;|]" if re.search("[;|]", cell) else ",", cell)
        stripped = [item.strip() for item in items if item.strip()]
        return [match[1] if (match := _TIMED_ACTION.fullmatch(s)) else s for s in stripped]

    def _parse_label(self, cell: str, text: str) -> Label:
        if (number := tables.parse_integer(text)) is not None:
            return number
        if self._is_known(text):
            return text
        if tables.MISSING_VALUE.fullmatch(text):
            raise self.build_error(cell, f"the label {text!r}, which denotes a missing value.")
        if re.search(r"[;|]|^\[.*\]$", text) or _NUMBERS.fullmatch(text):
            raise self.build_error(
                cell,
                f"the label {text!r}, which is not one class. Set label_type='regression' or "
                "'multilabel', or select another column with column_map.",
            )
        return text

    @cached_property
    def directory_counts(self) -> Counter[tuple[str, int]]:
        """The number of rows for each pair of directory name and numeric label."""
        if not self.numbers or self._label_type != "class":
            return Counter()
        counts = Counter(zip(map(get_parent_name, self.videos.paths), self.cells))
        result: Counter[tuple[str, int]] = Counter()
        for (directory, cell), count in counts.items():
            if isinstance(number := self.parsed[cell][0], int) and number != UNLABELLED:
                result[directory, number] += count
        return result

    def infer_table(self, origin: str) -> ClassTable:
        """Build the class table that these labels imply, for data without a class file."""
        names = sorted(label for label in self.values if isinstance(label, str))
        is_flat = len(names) == 1 and (not self.videos.labels or names[0] in _CONTAINER_NAMES)
        if is_flat and len(self.cells) > 1:
            raise DataError(
                f"{self.videos.source} has no label column, and all its videos are in one "
                f"directory, {names[0]!r}. Add labels or class directories."
            )
        if len(names) > 1 and all(map(parse_split_name, names)):
            raise DataError(
                f"The labels of {self.videos.source} would be the splits {names}. Select the "
                "label column with column_map, or set class_names."
            )
        if not self.numbers:
            unique = {normalize_class_name(name): name for name in names}.values()
            return ClassTable(sorted(unique, key=lambda name: name.replace("_", " ")), origin)
        if names:
            cell = next(cell for cell, labels in self.parsed.items() if names[0] in labels)
            raise self.build_error(
                cell,
                f"the label {names[0]!r}, but other labels are numbers. Use numbers or names "
                "throughout, or set class_names.",
            )
        if min(self.numbers) < 0 or max(self.numbers) >= MAX_CLASSES:
            raise DataError(
                f"{origin}: labels must be names or numbers from 0 to {MAX_CLASSES - 1:,}, got "
                f"{min(self.numbers)} to {max(self.numbers)}."
            )
        # If numbers and directories correspond one to one, the directories name the classes.
        pairs = self.directory_counts
        directories = {normalize_class_name(d) for d, _ in pairs if d and not d.isdecimal()}
        is_named = len(pairs) == len(self.numbers) == len(directories)
        named = {number: directory for directory, number in pairs} if is_named else {}
        first = 1 if min(self.numbers) == 1 else 0
        numbers = range(first, max(self.numbers) + 1)
        return ClassTable([named.get(number, str(number)) for number in numbers], origin, first)

    def find_directory_offset(self, table: ClassTable) -> int | None:
        """Return the number of the first class as directories named for classes show it."""
        offsets: Counter[int] = Counter()
        for (directory, number), count in self.directory_counts.items():
            if (index := table.find_index(directory)) is not None:
                offsets[number - index] += count
        if not offsets:
            return None
        if 2 * offsets[table.first] >= offsets.total():
            return table.first
        if offsets.keys() == {1 - table.first} and (table.is_numbered or len(self.numbers) > 1):
            return 1 - table.first
        raise DataError(
            f"Most labels in {self.videos.source} disagree with the directories of their videos. "
            f"{table.origin} counts from {table.first}, starting with {table.names[0]!r}. Check "
            "its order and its first line, or number its lines."
        )

    def resolve_indices(self, table: ClassTable, first: int) -> dict[str, list[int]]:
        """Map each cell to its 0-based class indices. `first` is the first class's number."""
        return {cell: list(self._resolve_cell(cell, table, first)) for cell in self.parsed}

    def _resolve_cell(self, cell: str, table: ClassTable, first: int) -> Iterator[int]:
        for label in self.parsed[cell]:
            if isinstance(label, str):
                if (index := table.find_index(label)) is None:
                    table.get_index(label, self.videos.format_location(self.cells.index(cell)))
                yield index or 0
            elif label == UNLABELLED:
                yield UNLABELLED
            elif 0 <= label - first < len(table.names):
                yield label - first
            else:
                raise self.build_error(
                    cell,
                    f"the label {label}, outside {table.origin}, which counts from {first} to "
                    f"{first + len(table.names) - 1}.",
                )


def build_multi_hot(rows: Sequence[Sequence[int]], class_count: int) -> np.ndarray:
    if len(rows) * class_count > MAX_MULTILABEL_CELLS:
        raise DataError(
            f"label_type='multilabel' supports videos x classes <= {MAX_MULTILABEL_CELLS:,}, got "
            f"{len(rows):,} x {class_count:,}."
        )
    targets = np.zeros((len(rows), class_count), bool)
    for target, indices in zip(targets, rows):
        target[list(indices)] = True
    return targets


def parse_regression_targets(videos: VideoList) -> np.ndarray:
    """Return float32 targets of shape N x 1."""
    if not videos.lines or not videos.labels:
        raise DataError(f"label_type='regression' needs a list with labels, got {videos.source}.")
    values = [tables.parse_float(cell, videos.delimiter) for cell in videos.labels]
    if None in values:
        index = values.index(None)
        raise DataError(
            f"{videos.format_location(index)}: label_type='regression' needs one finite number, "
            f"got {videos.labels[index]!r}."
        )
    return np.array(values, np.float32)[:, None]
