"""Assigns roles to the columns of a video list: by header, by headerless form or by column_map."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ignite_tasks.core.errors import DataError, UserError, format_suggestion
from ignite_tasks.data.tables import (
    SINGLE_COLUMN,
    SPACE,
    format_cells,
    normalize_column_name,
    parse_integer,
)
from ignite_tasks.video.files import VIDEO_SUFFIXES, is_video

ColumnMap = Mapping[str, str | int | None]
ROLES = ("path", "label", "start", "end", "split", "group")
SPLIT_PATTERNS = {
    "train": "train|training",
    "val": "val|valid|validate|validation|dev|^eval$",
    "test": "test|testing",
}
_TIME_UNIT = r"(_?(time|timestamp|s|sec|secs|seconds|ms|frame))?"
# For each role, patterns in order of precedence. Two columns that match one pattern are ambiguous.
COLUMN_PATTERNS = {
    "path": (
        r"path",
        r"(file|video|clip|rel|relative)_?path",
        r"((video|clip)_?)?file(_?name)?",
        r"youtube_id",
        r"video|clip|(video|vid|clip)_?name|directory|folder|frame_dir",
        r"(video|vid|clip)_?id",
        r"id",
    ),
    "label": (
        r"template",  # Something-Something's `label` is free text
        r"label",
        r"labels|class|(class|label)_?name|category|action|activity|target",
        r"(class|label|category|action)_?(id|idx|index)",
    ),
    "start": (rf"time_start|(start|begin){_TIME_UNIT}",),
    "end": (rf"time_end|(end|stop){_TIME_UNIT}",),
    "split": (r"split", r"subset|set|partition", r"is_(train|val|valid|validation|test)"),
    "group": (r"group|group_?id",),
    "frame": (r"frame_id",),  # SlowFast's frame lists have one row per image
}
_YOUTUBE_ID = re.compile(r"[\w-]{11}")
_IDENTIFIER = re.compile(r"[^\s,;|]+")
_LEADING_CELL = re.compile(r"[^/]*([;|\t]|,(?! ))|\d+ +[^/ ]+/")
_SUFFIX = "|".join(map(re.escape, VIDEO_SUFFIXES))
_SPACED_PATHS = (
    re.compile(rf'(\d+) +(-?\d+) +([^"]+(?:{_SUFFIX}))', re.IGNORECASE),
    re.compile(rf'([^"]+?(?:{_SUFFIX}))(?: +([^"]*))?', re.IGNORECASE),
    re.compile(r'([^"]+/[^\s"]+) +(\d+) +(-?\d+)'),
)


@dataclass(frozen=True)
class Columns:
    """How the cells of a row are read.

    Args:
        form: The description that `inspect` and error messages show.
        positions: The 0-based column of each role.
        width: The number of cells in a headerless row, or None if it is not fixed.
        is_kinetics: The path is a YouTube ID, and the file may be trimmed to the segment.
        time_unit: "s", "ms" or "frame".
    """

    form: str
    positions: dict[str, int]
    width: int | None = None
    is_kinetics: bool = False
    time_unit: str = "s"


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> str | None:
    """Map "Validation" to "val", for example."""
    return next((s for s, p in SPLIT_PATTERNS.items() if re.fullmatch(p, name.lower())), None)


def check_column_map(column_map: Any) -> None:
    if not isinstance(column_map, Mapping):
        raise UserError(f"column_map must be a dict from roles to columns, got {column_map!r}.")
    for role, column in column_map.items():
        if role not in ROLES:
            raise UserError(
                f"column_map has the role {role!r}, expected one of {', '.join(ROLES)}."
                + format_suggestion(str(role), ROLES)
            )
        is_position = type(column) is int and column >= 0
        if not (is_position or isinstance(column, str) or (column is None and role != "path")):
            raise UserError(
                f"column_map[{role!r}] must be a column name or a position >= 0, got {column!r}."
            )


def split_words(text: str) -> list[str] | None:
    """Split a space-delimited line whose path may contain unquoted spaces."""
    if '"' in text:
        return None
    words = text.split()
    if len(words) <= 2 and not is_video(words[-1] if words else ""):
        return words
    for pattern in _SPACED_PATHS:
        if match := pattern.fullmatch(text):
            if len(cells := match.groups("")) == 2:
                return [cells[0], *cells[1].split()]
            return list(cells)
    return words


def _match_role(role: str, names: list[str]) -> list[int]:
    for pattern in COLUMN_PATTERNS[role]:
        if positions := [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]:
            return positions
    return []


def is_header(names: list[str], column_map: ColumnMap) -> bool:
    """Whether normalized cells contain the names of `column_map`, or else two known names."""
    if mapped := [normalize_column_name(c) for c in column_map.values() if isinstance(c, str)]:
        return set(mapped) <= set(names)
    known = [name for name in names if any(_match_role(r, [name]) for r in COLUMN_PATTERNS)]
    return bool(_match_role("path", names)) and (len(known) > 1 or len(names) == 1)


def resolve_header(
    names: list[str], first_row: list[str], column_map: ColumnMap, location: str
) -> Columns:
    """Assign roles by the header's normalized `names`. `column_map` takes precedence."""
    candidates = {role: _match_role(role, names) for role in COLUMN_PATTERNS}
    video_positions = [i for i, cell in enumerate(first_row) if is_video(cell)]
    is_kinetics_header = {"youtube_id", "time_start", "time_end"} <= set(names)
    if video_positions and not set(video_positions) & set(candidates["path"]):
        candidates["path"] = video_positions
    if not candidates["split"]:
        named = [i for i, cell in enumerate(first_row) if parse_split_name(cell)]
        candidates["split"] = [i for i in named if i not in candidates["label"]]
    if (starts := [i for i in candidates["start"] if "frame" not in names[i]]) and (
        ends := [i for i in candidates["end"] if "frame" not in names[i]]
    ):
        candidates["start"], candidates["end"] = starts, ends  # seconds hold at any frame rate
    if len(labels := candidates["label"]) == 2 and names[labels[0]] != names[labels[1]]:
        # One column of numbers and one of names describe the same classes.
        cells = dict(enumerate(first_row))
        named = [i for i in labels if parse_integer(cells.get(i, "")) is None]
        if len(named) == 1 and all(re.match("class|label", names[i]) for i in labels):
            candidates["label"] = named
    mapped = {}
    for role, column in column_map.items():
        if isinstance(column, str):
            mapped[role] = [i for i, n in enumerate(names) if n == normalize_column_name(column)]
        else:
            mapped[role] = [] if column is None else [column]
        if column is not None and not (mapped[role] and mapped[role][0] < len(names)):
            raise DataError(f"{location}: column_map[{role!r}]={column!r} is not in {names}.")
    taken = {position for positions in mapped.values() for position in positions}
    candidates = {r: [i for i in c if i not in taken] for r, c in candidates.items()} | mapped
    for role, matches in candidates.items():
        if len(matches) > 1:
            problem = f"the columns {[names[i] for i in matches]} could all be the {role}"
            raise build_column_error(location, problem, first_row, {role: names[matches[0]]})
    positions = {role: matches[0] for role, matches in candidates.items() if matches}
    unassigned = [name for i, name in enumerate(names) if name and i not in positions.values()]
    required = ["path"]
    required += ["label"] if set(unassigned) - {"is_cc"} and "label" not in column_map else []
    required += ["start", "end"] if positions.keys() & {"start", "end"} else []
    if missing := [role for role in required if role not in positions]:
        problem = f"no column of the header {names} is known as the {' or '.join(missing)}"
        raise build_column_error(location, problem, first_row, dict.fromkeys(missing, "NAME"))
    units = {_get_time_unit(names[positions[r]]) for r in ("start", "end") if r in positions}
    if len(units) > 1:
        raise DataError(f"{location}: `start` and `end` have different units: {sorted(units)}.")
    is_kinetics = is_kinetics_header and names[positions["path"]] == "youtube_id"
    is_kinetics = is_kinetics and "start" in positions
    return Columns("header", positions, None, is_kinetics, units.pop() if units else "s")


def _get_time_unit(name: str) -> str:
    return "frame" if "frame" in name else "ms" if name.endswith("_ms") else "s"


def match_video_form(cells: list[str], delimiter: str) -> Columns | None:
    """Match the headerless forms that contain a video file name or a YouTube ID."""
    integers = [parse_integer(cell) is not None for cell in cells]
    if len(cells) == 3 and integers[:2] == [True, True] and is_video(cells[2]):
        return Columns("index label path", {"label": 1, "path": 2}, 3)
    if len(cells) > 1 and is_video(cells[0]) and not any(map(is_video, cells[1:])):
        width = None if delimiter == SPACE else 2
        return Columns("path label", {"path": 0, "label": 1}, width)
    if delimiter == SINGLE_COLUMN and is_video(cells[0]) and not _LEADING_CELL.match(cells[0]):
        return Columns("path", {"path": 0}, 1)
    for first in (1, 0):
        tail = cells[first:]
        has_times = integers[first + 1 : first + 4] == [True, True, False]
        if len(tail) in (4, 5) and _YOUTUBE_ID.fullmatch(tail[0]) and has_times:
            roles = ["label", "path", "start", "end", "split"][1 - first :]
            positions = {role: position for position, role in enumerate(roles)}
            return Columns("Kinetics", positions, len(cells), is_kinetics=True)
    return None


def match_identifier_form(cells: list[str], delimiter: str) -> Columns | None:
    """Match the headerless forms that name a video without a suffix."""
    integers = [parse_integer(cell) is not None for cell in cells]
    if delimiter == SPACE and integers[1:] == [True, True]:
        return Columns("directory frame_count label", {"path": 0, "count": 1, "label": 2}, 3)
    is_identifier = _IDENTIFIER.fullmatch(cells[0]) or ("/" in cells[0] and delimiter != SPACE)
    if is_identifier and len(cells) == 2:
        return Columns("id label", {"path": 0, "label": 1}, 2)
    if delimiter == SINGLE_COLUMN and "/" in cells[0] and _IDENTIFIER.fullmatch(cells[0]):
        return Columns("path", {"path": 0}, 1)
    return None


def build_column_error(
    location: str, problem: str, cells: list[str], example: ColumnMap | None = None
) -> DataError:
    example = example or {"path": 0, "label": 1}
    return DataError(
        f"{location}: {problem}. The row is {format_cells(cells)}. State the columns by name or "
        f'0-based position, as in --set "column_map={example}".'
    )
