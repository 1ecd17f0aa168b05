"""Events and timelines, independent of the annotation format."""

import math
import unicodedata
from collections.abc import Container
from typing import Any, NamedTuple

from ignite_tasks.core.errors import DataError


class Event(NamedTuple):
    """A captioned time span of a video.

    Attributes:
        start: The start time in seconds.
        end: The end time in seconds.
        sentence: The caption.
        transcript: The speech during the event, or None if the annotations have no transcripts.
    """

    start: float
    end: float
    sentence: str = ""
    transcript: str | None = None


class Timeline(NamedTuple):
    """The duration in seconds and the events of one video."""

    duration: float
    events: list[Event]  # in file order


def checked_event(
    location: str, span: Any, sentence: Any = "", transcript: str | None = None
) -> Event:
    if not isinstance(span, list | tuple) or len(span) != 2:
        raise DataError(f"{location}: an event must be [start, end] in seconds, got {span!r}.")
    if not isinstance(sentence, str):
        raise DataError(f"{location}: a sentence must be a string, got {sentence!r}.")
    start, end = sorted(parse_seconds(location, value) for value in span)
    return Event(start, end, plain(sentence), transcript)


def plain(text: str) -> str:
    """Collapse whitespace and normalize to NFC, because macOS file names are in NFD."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def checked_duration(location: str, value: Any) -> float:
    if (duration := parse_seconds(location, value)) <= 0:
        raise DataError(f"{location}: duration must be > 0, got duration={value!r}.")
    return duration


def parse_seconds(location: str, value: Any) -> float:
    try:
        if math.isfinite(number := float(value)) and not isinstance(value, bool):
            return number
    except (TypeError, ValueError):
        pass
    raise DataError(f"{location}: {value!r} is not a number of seconds, such as 12.5.")


def find_id(video: str, known_ids: Container[str]) -> str | None:
    """Return the form of the id in `known_ids`: unchanged, or else with or without `v_`."""
    spellings = (video, f"v_{video}", video.removeprefix("v_"))
    return next((spelling for spelling in spellings if spelling in known_ids), None)
