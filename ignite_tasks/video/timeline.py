"""Selects the stored frames that a segment or a frame rate refers to."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ignite_tasks.core.errors import BadSample
from ignite_tasks.video.records import Segment

TIME_TOLERANCE = 1e-3  # seconds; Matroska rounds timestamps to milliseconds
TRIM_TOLERANCE = 1.0  # seconds by which a source video may be shorter than its annotation
MAX_TRIMMED_RATIO = 1.5  # cuts at keyframes make a trimmed file longer than its segment
MAX_RESAMPLED_FRAMES = 50_000_000


class TimedFrames(Protocol):
    path: Path

    @property
    def count(self) -> int: ...

    @property
    def times(self) -> np.ndarray: ...

    @property
    def rate(self) -> float: ...


def select_frames(video: TimedFrames, segment: Segment | None, fps: float | None) -> Sequence[int]:
    """Return the indices of the frames in `segment`, resampled to `fps` if that is set."""
    first, last = _find_frame_range(video, segment) if segment else (0, video.count)
    if first >= last:
        assert segment
        raise BadSample(
            video.path,
            f"it has no frame between start={segment.start:g} and end={segment.end:g}",
        )
    if fps is None:
        return range(first, last)
    times, period = video.times[first:last], 1 / video.rate
    count = max(1, round((times[-1] + period - times[0]) * fps))
    if count > MAX_RESAMPLED_FRAMES:
        raise BadSample(video.path, f"its timestamps span {count:,} frames at fps={fps:g}")
    # Sampling in the middle of a frame's interval makes the result immune to rounded timestamps.
    instants = times[0] + np.arange(count) / fps + min(period, 1 / fps) / 2
    return (first + np.searchsorted(times, instants, "right") - 1).tolist()


def _find_frame_range(video: TimedFrames, segment: Segment) -> tuple[int, int]:
    start, end, unit = segment
    if unit == "frame" or (start, end) == (0, math.inf):
        return math.ceil(start), math.ceil(min(end, video.count))
    duration = video.times[-1] + 1 / video.rate
    is_trimmed = duration < end - TRIM_TOLERANCE and duration <= MAX_TRIMMED_RATIO * (end - start)
    if unit == "source" and is_trimmed:
        return 0, video.count
    first, last = np.searchsorted(video.times, np.array([start, end]) - TIME_TOLERANCE).tolist()
    if first == last and start < duration:  # the segment is within one frame's interval
        return max(0, first - 1), max(1, first)
    return first, last
