"""Reads lists of videos in the forms that data sets and toolkits publish."""

import itertools
import json
import re
import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ignite_tasks.core.errors import DataError
from ignite_tasks.data import tables
from ignite_tasks.data.files import read_json, read_text
from ignite_tasks.data.tables import Row, Table, format_cells
from ignite_tasks.video import columns as roles
from ignite_tasks.video.columns import ColumnMap, Columns, build_column_error
from ignite_tasks.video.files import VIDEO_SUFFIXES, is_video

JSON_SUFFIXES = (".json", ".jsonl")
_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)")
_VIDEO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, VIDEO_SUFFIXES))})\b", re.IGNORECASE)


@dataclass
class VideoList:
    """The rows of a list or of class directories, stored by column. An absent column is empty.

    `paths` are as written, so they may lack directories or a suffix. Without `labels`, the class
    is the name of the file's directory. `lines` is empty for class directories.
    """

    source: Path
    description: str
    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    lines: array = field(default_factory=lambda: array("q"))
    starts: array = field(default_factory=lambda: array("d"))
    ends: array = field(default_factory=lambda: array("d"))
    splits: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    frame_counts: list[str] = field(default_factory=list)
    columns: Columns = Columns("directories", {})
    delimiter: str = ","
    label_name: str = "label"
    joined_labels: set[str] = field(default_factory=set)  # of unquoted words in a spaced list

    def format_location(self, index: int) -> str:
        return f"{self.source}, line {self.lines[index]}" if self.lines else str(self.source)


def read_list(path: Path, column_map: ColumnMap) -> VideoList:
    """Read a text or JSON list, and refuse it if a column's role is uncertain."""
    if path.suffix.lower() in JSON_SUFFIXES:
        names, rows = _read_json_rows(path)
        delimiter = ","
    else:
        table = _open_table(path, column_map)
        names, rows, delimiter = table.column_names, table.iterate_rows(), table.delimiter
    if (first_row := next(rows, None)) is None:
        raise DataError(f"{path} lists no videos.")
    columns = _resolve_columns(path, names, first_row, delimiter, column_map)
    by_position = {position: role for role, position in columns.positions.items()}
    described = (
        f"{name}: {by_position.get(position, 'ignored')}"
        for position, name in enumerate(names or map(str, range(len(first_row.cells))))
    )
    description = f"{columns.form} ({', '.join(described)})"
    videos = VideoList(path, description, columns=columns, delimiter=delimiter)
    if names and "label" in columns.positions:
        videos.label_name = names[columns.positions["label"]]
    _append_rows(videos, itertools.chain([first_row], rows))
    return videos


def _open_table(path: Path, column_map: ColumnMap) -> Table:
    table = Table(path, read_text(path), roles.split_words)
    positions = [column for column in column_map.values() if isinstance(column, int)]
    leading_lines = table.list_leading_lines()
    if any(isinstance(column, str) for column in column_map.values()):
        tests: list[tables.RowTest] = []
    elif positions:
        tests = [
            lambda cells, _: len(cells) > max(*positions, 1) and any(map(is_video, cells)),
            lambda cells, delimiter: len(cells) > max(*positions, 1) and delimiter != tables.SPACE,
            lambda cells, _: len(cells) > max(positions),
        ]
    else:
        tests = [lambda *row: bool(roles.match_video_form(*row))]
        if not any(_VIDEO_NAME.search(text) for _, text in leading_lines):
            tests += [
                lambda *row: bool(roles.match_identifier_form(*row)) and row[1] != tables.SPACE,
                lambda *row: bool(roles.match_identifier_form(*row)),
            ]
    has_header = table.detect_header(lambda names: roles.is_header(names, column_map))
    is_detected = has_header or any(map(table.detect_first_record, tests))
    # A damaged first record must not pass for a title or a header.
    skipped = table.titles + (table.header.cells if table.header else [])
    is_damaged = any(_VIDEO_NAME.search(text) or text.count('"') % 2 for text in skipped)
    if leading_lines and (not is_detected or is_damaged):
        line, text = leading_lines[0]
        problem = "the row is in no known form"
        if column_map:
            problem = f"the columns of column_map={dict(column_map)} are not in the first rows"
        raise build_column_error(f"{path}, line {line}", problem, [text])
    return table


def _resolve_columns(
    path: Path, names: list[str], row: Row, delimiter: str, column_map: ColumnMap
) -> Columns:
    if names:
        return roles.resolve_header(names, row.cells, column_map, f"{path}, line {row.line - 1}")
    positions = {role: column for role, column in column_map.items() if isinstance(column, int)}
    if not positions:
        columns = roles.match_video_form(row.cells, delimiter)
        columns = columns or roles.match_identifier_form(row.cells, delimiter)
        assert columns  # the table starts at a row that matches
        kept = {r: i for r, i in columns.positions.items() if r not in column_map}
        return Columns(columns.form, kept, columns.width, columns.is_kinetics and "start" in kept)
    if "path" not in positions or ("start" in positions) != ("end" in positions):
        problem = "without a header, column_map needs `path`, and `start` and `end` as a pair"
        raise build_column_error(f"{path}, line {row.line}", problem, row.cells)
    return Columns("column_map", positions, len(row.cells))


def _read_json_rows(path: Path) -> tuple[list[str], Iterator[Row]]:
    """Present JSON records as a table whose header is the union of their keys."""
    if path.suffix.lower() == ".jsonl":
        try:
            content: Any = [json.loads(s) for s in read_text(path).split("\n") if s.strip()]
        except ValueError as error:
            raise DataError(f"{path} is not valid JSON Lines: {error}.") from None
    else:
        content = read_json(path)
    if isinstance(content, dict):
        lists = [v for v in content.values() if v and isinstance(v, list) and type(v[0]) is dict]
        if len(lists) == 1:
            content = lists[0]
        else:
            content = [
                {"id": key} | (value if isinstance(value, dict) else {"label": value})
                for key, value in content.items()
            ]
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise DataError(f'{path} must be a list of records such as {{"path": ..., "label": ...}}.')
    keys = list(dict.fromkeys(key for record in content for key in record))
    rows = (
        Row(number, [_format_json_value(record.get(key)) for key in keys])
        for number, record in enumerate(content, start=1)
    )
    return [tables.normalize_column_name(key) for key in keys], rows


def _format_json_value(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def _append_rows(videos: VideoList, rows: Iterable[Row]) -> None:
    columns, delimiter = videos.columns, videos.delimiter
    path_column, label_column = columns.positions["path"], columns.positions.get("label")
    start_column, end_column = columns.positions.get("start"), columns.positions.get("end")
    optional = {"split": videos.splits, "group": videos.groups, "count": videos.frame_counts}
    text_columns = [(optional[r], i) for r, i in columns.positions.items() if r in optional]
    min_width = max(columns.positions.values()) + 1
    has_label_words = columns.form == "path label" and delimiter == tables.SPACE
    is_frame_list, has_suffix = "frame" in columns.positions, None
    for line, cells in rows:
        if columns.width and len(cells) > columns.width:
            problem = f"the form `{columns.form}` has {columns.width} cells, got {len(cells)}"
            raise build_column_error(f"{videos.source}, line {line}", problem, cells)
        if has_label_words and len(cells) > 2:
            cells = [cells[0], " ".join(cells[1:])]
            videos.joined_labels.add(cells[1])
        cells += [""] * (min_width - len(cells))
        path = cells[path_column].replace("\\", "/")
        if is_frame_list:
            path = path.rpartition("/")[0]
            if videos.paths and path == videos.paths[-1]:
                continue
        has_suffix = is_video(path) if has_suffix is None else has_suffix
        if not (has_suffix and is_video(path)) and not _is_video_identifier(path, has_suffix):
            raise DataError(
                f"{videos.source}, line {line}: {path!r} does not name a video, in the row "
                f"{format_cells(cells)}. The first row has the form {videos.description}. Remove "
                "totals and notes, and import ids as text."
            )
        if start_column is not None and end_column is not None:
            start, end = _parse_segment(videos, line, cells[start_column], cells[end_column])
            videos.starts.append(start)
            videos.ends.append(end)
            if columns.is_kinetics:
                path = f"{path}_{int(start):06d}_{int(end):06d}.mp4"
        videos.paths.append(path)
        videos.lines.append(line)
        if label_column is not None:
            videos.labels.append(sys.intern(cells[label_column]))
        for values, position in text_columns:
            values.append(sys.intern(cells[position]))


def _is_video_identifier(path: str, has_suffix: bool) -> bool:
    """In a list of file names, a path without a video suffix must at least have a directory."""
    if not path or tables.MISSING_VALUE.fullmatch(path) or tables.SUMMARY_LABEL.fullmatch(path):
        return False
    return not has_suffix or ("/" in path and not _VIDEO_NAME.search(path))


def _parse_segment(videos: VideoList, line: int, *cells: str) -> tuple[float, float]:
    if not any(cells) and not videos.columns.is_kinetics:
        return 0.0, float("inf")
    start, end = (_parse_time(cell, videos.delimiter) for cell in cells)
    if start is None or end is None or not 0 <= start < end:
        raise DataError(
            f"{videos.source}, line {line}: expected 0 <= start < end, as numbers or H:MM:SS, got "
            f"start={cells[0]!r} and end={cells[1]!r}."
        )
    return (start / 1000, end / 1000) if videos.columns.time_unit == "ms" else (start, end)


def _parse_time(cell: str, delimiter: str) -> float | None:
    if match := _CLOCK_TIME.fullmatch(cell):
        hours, minutes, seconds = map(float, match.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    return tables.parse_float(cell, delimiter)
