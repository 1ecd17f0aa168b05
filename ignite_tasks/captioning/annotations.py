"""Reads YouCook2 and ActivityNet Captions JSON, HCN's CSV and timed words."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite_tasks.captioning.event_table import read_event_table
from ignite_tasks.captioning.events import (
    Event,
    Timeline,
    checked_duration,
    checked_event,
    find_id,
    plain,
)
from ignite_tasks.core.errors import DataError, format_truncated_list
from ignite_tasks.data.files import read_json, read_text

MISSING_FILE_HINT = " Name the data with --set; docs/captioning.md lists the files."


class Annotations:
    """The events of an annotation file, which is read on first use.

    Args:
        path: A YouCook2 or ActivityNet Captions JSON file, or a table in HCN's CSV layout.
        subset: The subset of a YouCook2 file, such as "training"; None selects all. Other formats
            have no subsets.
        words: A JSON file of timed words from which the transcripts are taken, or None.
    """

    def __init__(
        self, path: str | Path, subset: str | None = None, words: str | Path | None = None
    ) -> None:
        self.path, self.subset, self.words = Path(path).expanduser(), subset, words

    @cached_property
    def videos(self) -> dict[str, Timeline]:
        """The timeline of each video, by video id."""
        content = read_text(self.path, MISSING_FILE_HINT)
        if self.path.suffix.lower() == ".json" or content.lstrip().startswith("{"):
            videos = self._parse_json(_read_json_object(self.path))
        else:
            videos = read_event_table(self.path, content)
        if not any(timeline.events for timeline in videos.values()):
            raise DataError(f"{self.path} holds no events.")
        return attach_transcripts(videos, self.words) if self.words else videos

    def _parse_json(self, content: dict[str, Any]) -> dict[str, Timeline]:
        is_youcook = isinstance(content.get("database"), dict)
        videos, subsets = {}, set()
        for video, entry in (content["database"] if is_youcook else content).items():
            with _translate_field_errors(location := f"{self.path}, video {video}"):
                if is_youcook:
                    subsets.add(subset := entry["subset"].strip().lower())
                    if self.subset not in (None, subset):
                        continue
                    pairs = [(e["segment"], e.get("sentence", "")) for e in entry["annotations"]]
                else:
                    pairs = _read_timed_texts(location, entry, "sentences")
                events = [checked_event(location, *pair) for pair in pairs]
                videos[plain(video)] = Timeline(
                    checked_duration(location, entry["duration"]), events
                )
        if subsets and not videos:
            raise DataError(
                f"{self.path} has no subset {self.subset!r}, only "
                f"{format_truncated_list(sorted(subsets))}."
            )
        return videos


def attach_transcripts(videos: dict[str, Timeline], words: str | Path) -> dict[str, Timeline]:
    """Set each event's transcript to the words in the file `words` that start within it."""
    path = Path(words).expanduser()
    entries = {plain(video): entry for video, entry in _read_json_object(path).items()}
    if not any(find_id(video, entries) for video in videos):
        raise DataError(
            f"{path} has words for none of the videos {format_truncated_list(videos, 3)}."
        )
    result = {}
    for video, (duration, events) in videos.items():
        timed_words: list[Event] = []
        if key := find_id(video, entries):
            with _translate_field_errors(location := f"{path}, video {key}"):
                timed_words = [
                    checked_event(location, *pair)
                    for pair in _read_timed_texts(location, entries[key], "words")
                ]
        transcripts = (
            " ".join(w.sentence for w in timed_words if e.start <= w.start <= e.end) for e in events
        )
        result[video] = Timeline(
            duration, [e._replace(transcript=t) for e, t in zip(events, transcripts)]
        )
    return result


def _read_timed_texts(location: str, entry: dict[str, Any], field: str) -> list[tuple[Any, Any]]:
    spans = entry["timestamps"]
    texts = entry[field] if field == "words" else entry.get(field, [""] * len(spans))
    if not isinstance(texts, list) or len(texts) != len(spans):
        raise DataError(
            f"{location}: `{field}` must be a list as long as the {len(spans)} timestamps."
        )
    return list(zip(spans, texts))


@contextmanager
def _translate_field_errors(location: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f"{location} has no field {error}.") from None
    except (TypeError, AttributeError):
        raise DataError(
            f"{location} does not have the structure that docs/captioning.md describes."
        ) from None


def _read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path, MISSING_FILE_HINT)
    if not isinstance(value, dict):
        raise DataError(f"{path} must hold one JSON object, with an entry for each video.")
    return value
