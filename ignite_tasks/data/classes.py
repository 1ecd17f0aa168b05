"""The class table that all splits share, and the class files that define one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from ignite_tasks.core.errors import DataError, format_suggestion
from ignite_tasks.data import tables
from ignite_tasks.data.files import read_json, read_text
from ignite_tasks.data.tables import Table, parse_integer

NAME_COLUMN = re.compile(
    r"(class(es)?|labels?|category|categories|actions?|activity|activities)(_?names?)?|names?"
)
INDEX_COLUMN = re.compile(r"((class|label|category|action)_?)?(id|index|idx|ind|number|no)")
_INDEX_AND_NAME = re.compile(r"(\d+)(?:\.0*)?(?:\s*:\s*|\s+)(.+)")
_NAME_AND_INDEX = re.compile(r"(.+?)(?:\s*:\s*|\s+)(\d+)")
_TITLE = re.compile(
    r"(?i):$|^#|\b(classes|labels|categories|actions|names)\b|^(gesture|gloss|verb|tag|target)s?$"
)
_EXTRA_CELL = re.compile(r'\t|[;|]|,(?! )|",')


def _normalize_spelling(name: str) -> str:
    name = unicodedata.normalize("NFC", name)  # macOS decomposes accents in file names
    return name.replace("_", " ")


@lru_cache(maxsize=2**16)
def normalize_class_name(name: str) -> str:
    """Names that differ only in case, underscores or square brackets denote one class."""
    return " ".join(re.sub(r'[\[\]"]', "", _normalize_spelling(name)).casefold().split())


class ClassTable:
    """Class names by index.

    Args:
        names: The names in index order. A repeated name gets its number as a suffix, and can
            be referred to only by that number.
        origin: The table's description in error messages.
        first: The number that lists use for the first class.
        is_numbered: False if the numbers are only the positions of lines in a file.
    """

    def __init__(
        self, names: Sequence[str], origin: str, first: int = 0, is_numbered: bool = True
    ) -> None:
        self.origin, self.first, self.is_numbered = origin, first, is_numbered
        counts = Counter(map(_normalize_spelling, names))
        self._repeated = {name for name, count in counts.items() if count > 1}
        self.names = [
            f"{name} ({number})" if _normalize_spelling(name) in self._repeated else name
            for number, name in enumerate(names, start=first)
        ]
        # A table that has both "a" and "A" defines two classes.
        is_case_sensitive = len(set(map(normalize_class_name, self.names))) < len(names)
        self._normalize = _normalize_spelling if is_case_sensitive else normalize_class_name
        self._indices = {self._normalize(name): index for index, name in enumerate(self.names)}

    @classmethod
    def read(cls, path: Path, known_names: Iterable[str] = ()) -> "ClassTable":
        """Read a class file.

        Args:
            path: A text or JSON file.
            known_names: Names that the data uses. A line that equals one is a class name, even
                "4 wheeler" or "label".
        """
        known = set(map(normalize_class_name, known_names))
        entries = _read_json(path) if path.suffix.lower() == ".json" else _read_text(path, known)
        if not entries:
            raise DataError(f"{path} lists no classes.")
        if isinstance(entries, list):
            return cls(entries, str(path), is_numbered=path.suffix.lower() == ".json")
        first = min(*entries, 1)
        for expected, number in enumerate(sorted(entries), start=max(first, 0)):
            if number != expected:
                raise DataError(
                    f"{path}: {entries[number]!r} has the number {number}, expected {expected}."
                )
        return cls([entries[number] for number in sorted(entries)], str(path), first)

    def find_index(self, name: str) -> int | None:
        return self._indices.get(self._normalize(name))

    def get_index(self, name: str, location: object) -> int:
        """Return the 0-based index of `name`. `location` starts the error message."""
        if (index := self.find_index(name)) is not None:
            return index
        if _normalize_spelling(name) in self._repeated:
            raise DataError(f"{location}: {self.origin} names the class {name!r} twice.")
        raise DataError(
            f"{location}: the class {name!r} is not in {self.origin}."
            + format_suggestion(name, self.names)
        )

    def check_heading(self, used_indices: Collection[int], by_number: bool) -> None:
        """Refuse an unnumbered file whose first line may be a heading.

        A heading leaves exactly one class unused: the first if the data refers to classes by name
        or counts from 1, and the last if it counts from 0 (`by_number`).
        """
        unused = set(range(len(self.names))).difference(used_indices)
        is_suspect = unused == {0} or (by_number and unused == {len(self.names) - 1})
        if is_suspect and len(used_indices) > 1 and not self.is_numbered:
            raise DataError(
                f"{self.origin} has {len(self.names)} lines, but the data uses {len(used_indices)} "
                f"classes, so its first line {self.names[0]!r} may be a heading. Remove that line, "
                f"or number the classes, as in `0 {self.names[0]}`."
            )


def _index_names(path: Path, pairs: Iterable[tuple[int, str]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for number, name in pairs:
        if names.setdefault(number, name) != name:
            raise DataError(f"{path}: {names[number]!r} and {name!r} have the number {number}.")
    return names


def _read_json(path: Path) -> list[str] | dict[int, str]:
    content = read_json(path)
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return content
    if isinstance(content, list) and all(isinstance(words, list) for words in content):
        return [" ".join(map(str, words)) for words in content]  # Diving48's vocabulary
    if isinstance(content, dict):
        for pairs in ([(n, name) for name, n in content.items()], list(content.items())):
            if all(str(n).strip().isdecimal() and isinstance(name, str) for n, name in pairs):
                return _index_names(path, ((int(number), name) for number, name in pairs))
    raise DataError(f"{path} must be a list of names, or map names to numbers.")


def _read_text(path: Path, known: set[str]) -> list[str] | dict[int, str]:
    text = read_text(path)
    rows = list(Table(path, text).iterate_rows())
    if known.isdisjoint(normalize_class_name(cells[0]) for _, cells in rows):
        table = Table(path, text, _split_numbered_line)
        if table.detect_header(lambda names: _find_columns(names) is not None):
            columns = _find_columns(table.column_names)
            assert columns
            return _index_names(path, _read_columns(table, *columns))
        if table.detect_first_record(_is_numbered_row) and (pairs := _read_numbered_rows(table)):
            return _index_names(path, pairs)
    leading_names = [cells[0] for _, cells in rows[:2]]
    for index, name in enumerate(leading_names):
        column_name = tables.normalize_column_name(name)
        is_heading = NAME_COLUMN.fullmatch(column_name) or column_name in ("id", "index")
        follows_title = index and rows[1].line > rows[0].line + 1
        if is_heading and normalize_class_name(name) not in known and (follows_title or not index):
            rows = rows[index + 1 :]
            break
    is_title = [bool(_TITLE.search(cells[0])) for _, cells in rows[:2]]
    if is_title == [True, False] and normalize_class_name(rows[0].cells[0]) not in known:
        raise DataError(
            f"{path}: the first line {rows[0].cells[0]!r} may be a heading. Remove it, or number "
            "the classes."
        )
    for line, (name,) in rows:
        is_total = line == rows[-1].line and name.casefold().startswith(("total", "grand total"))
        is_invalid = (
            _EXTRA_CELL.search(name)
            or tables.SPREADSHEET_ERROR.fullmatch(name)
            or (is_total and tables.SUMMARY_LABEL.fullmatch(name))
        )
        if is_invalid and normalize_class_name(name) not in known:
            raise DataError(
                f"{path}, line {line}: {name!r} is not a class name. Expected one name per line, "
                "a number and a name on every line, or a header with the columns `id` and `name`."
            )
    return [cells[0] for _, cells in rows]


def _split_numbered_line(text: str) -> list[str] | None:
    match = _INDEX_AND_NAME.fullmatch(text) or _NAME_AND_INDEX.fullmatch(text)
    return [cell.strip('"') for cell in match.groups()] if match else None


def _find_columns(names: list[str]) -> tuple[int, int] | None:
    """Return the positions of the index column and the name column."""
    indices = [i for i, name in enumerate(names) if INDEX_COLUMN.fullmatch(name)]
    labels = [i for i, name in enumerate(names) if NAME_COLUMN.fullmatch(name)]
    return (indices[0], labels[0]) if len(indices) == len(labels) == 1 else None


def _is_numbered_row(cells: list[str], delimiter: str) -> bool:
    numbers = [parse_integer(cell) for cell in cells]
    # A title that ends in a year is not a class with that index.
    is_title = len(cells) == 2 and numbers[0] is None and 1900 < (numbers[1] or 0) < 2200
    return len(cells) == 2 and numbers != [None, None] and not is_title


def _read_numbered_rows(table: Table) -> list[tuple[int, str]]:
    """Return nothing for plain names that contain numbers, such as "level 1" or "3 pointer"."""
    has_heading, table.header = bool(table.titles or table.header), None
    rows = list(table.iterate_rows())
    index_column = 0 if parse_integer(rows[0].cells[0]) is not None else 1
    if table.delimiter == tables.SPACE:
        numbered = [cells for _, cells in rows if _is_numbered_row(cells, table.delimiter)]
        names = {cells[1 - index_column] for cells in numbered}
        starts_numbered = [cells for _, cells in rows[:2]] == numbered[:2]
        is_single_name = len(rows) == 1 and has_heading
        if index_column and (len(names) < len(rows) or (has_heading and len(rows) < 3)):
            return []
        if not starts_numbered or is_single_name:
            return []
    return _read_columns(table, index_column, 1 - index_column)


def _read_columns(table: Table, index_column: int, name_column: int) -> list[tuple[int, str]]:
    pairs = []
    for line, cells in table.iterate_rows():
        fits = len(cells) > max(index_column, name_column) and (table.header or len(cells) == 2)
        number = parse_integer(cells[index_column]) if fits else None
        name = cells[name_column] if fits else ""
        if number is None or not name or tables.SPREADSHEET_ERROR.fullmatch(name):
            raise DataError(
                f"{table.path}, line {line}: expected a class number and a name, got "
                f"{tables.format_cells(cells)}."
            )
        pairs.append((number, name))
    return pairs
