"""Reads HCN's CSV: a header, then one event per row."""

from pathlib import Path

from ignite_tasks.captioning.events import Timeline, checked_duration, checked_event, plain
from ignite_tasks.core.errors import DataError
from ignite_tasks.data.tables import (
    MISSING_VALUE,
    SPREADSHEET_ERROR,
    SUMMARY_LABEL,
    Table,
    parse_float,
)

COLUMNS = {"video_id": 2, "caption": 3, "text": 4, "start": 5, "end": 6, "duration": 7}
LAYOUT = f"Name the columns {', '.join(COLUMNS)}, or keep them in that order as columns 3 to 8."


def read_event_table(path: Path, content: str) -> dict[str, Timeline]:
    """Return the events by video id. `content` is the text of the file `path`."""
    table = Table(path, content)
    if not table.detect_header(lambda names: "caption" in names and len(names) > 3):
        raise DataError(f"{path} has no header row with a column named 'caption'. {LAYOUT}")
    columns = _resolve_columns(f"{path}, line {table.first_line - 1}", table.column_names)
    videos: dict[str, Timeline] = {}
    for line, cells in table.iterate_rows():
        location = f"{path}, line {line}"
        row = {name: plain(cells[i]) if i < len(cells) else "" for name, i in columns.items()}
        video = row["video_id"]
        if not video or MISSING_VALUE.fullmatch(video):
            raise DataError(
                f"{location}: the video id is {video!r}. A spreadsheet takes an id that begins "
                "with '-' for a formula, unless its column is imported as text."
            )
        if SUMMARY_LABEL.fullmatch(video) and not row["caption"]:
            raise DataError(f"{location}: {video!r} is a summary row, not a video. Remove it.")
        if SPREADSHEET_ERROR.fullmatch(row["caption"]):
            raise DataError(f"{location}: the caption is the spreadsheet error {row['caption']}.")
        start, end, length = (
            row[name] if (value := parse_float(row[name], table.delimiter)) is None else value
            for name in ("start", "end", "duration")
        )
        duration = checked_duration(location, length)
        timeline = videos.setdefault(video, Timeline(duration, []))
        if abs(timeline.duration - duration) > 0.01 * duration:
            raise DataError(
                f"{location}: {video} lasts {duration:g} s here and {timeline.duration:g} s "
                "above. The duration is the whole video's, not the event's."
            )
        event = checked_event(location, (start, end), row["caption"], row.get("text"))
        timeline.events.append(event)
    return videos


def _resolve_columns(location: str, header: list[str]) -> dict[str, int]:
    """Use the names if the header has all of them, and otherwise HCN's positions."""
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise DataError(f"{location}: the header has several columns named {repeated[0]!r}.")
    named = {name: header.index(name) for name in COLUMNS if name in header}
    if named.keys() | {"text"} == COLUMNS.keys():
        return named
    if len(header) <= max(COLUMNS.values()) or not named.items() <= COLUMNS.items():
        missing = ", ".join(name for name in COLUMNS if name not in named)
        raise DataError(f"{location}: the header lacks {missing}. {LAYOUT}")
    return COLUMNS
