"""Checks that event times and feature lengths agree with a video's annotated duration."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ignite_tasks.captioning.events import Event, Timeline
from ignite_tasks.captioning.feature_files import DESCRIPTION, FeatureFolder, read_description
from ignite_tasks.core.errors import BadSample, DataError, format_truncated_list, print_note

TIME_TOLERANCE = 1.0  # seconds; durations are often rounded to whole seconds
STATED_RATE_TOLERANCE = 0.02  # relative to the duration
INFERRED_RATE_TOLERANCE = 0.1
MAX_OUTLIER_RATIO = 0.1  # with more outliers, the features have no common rate
MIN_ANNOTATED_RATIO = 0.02  # times in minutes reach at most 1/60 of the duration


def is_outside_video(event: Event, duration: float) -> bool:
    """Whether `event` starts after the video's end, or most of it lies outside the video."""
    inside = min(event.end, duration) - max(event.start, 0)
    outside = event.end - event.start - inside
    return event.start >= duration or event.end < 0 or outside > max(inside, TIME_TOLERANCE)


def remove_outside_events(videos: Mapping[str, Timeline], path: Path) -> dict[str, Timeline]:
    """Return `videos` without the events outside their video. Refuse if those are the majority."""
    valid_videos, problems = {}, []
    for video, (duration, events) in videos.items():
        valid_videos[video] = Timeline(duration, [])
        for event in events:
            if is_outside_video(event, duration):
                problems.append(f"{video} ({event.start:g} to {event.end:g} s of {duration:g} s)")
            else:
                valid_videos[video].events.append(event)
    event_count = sum(len(timeline.events) for timeline in videos.values())
    if problems:
        message = (
            f"{len(problems)} of the {event_count} events in {path} lie outside their video: "
            f"{format_truncated_list(problems)}."
        )
        if len(problems) > event_count / 2:
            raise DataError(f"{message} Event times and durations must both be in seconds.")
        print_note(f"{message} They are left out.")
    elif all(
        event.end <= MIN_ANNOTATED_RATIO * duration
        for duration, events in videos.values()
        for event in events
    ):
        print_note(
            f"All events in {path} end within the first {MIN_ANNOTATED_RATIO:.0%} of their video. "
            "Check that event times and durations are both in seconds."
        )
    return valid_videos


def is_length_consistent(
    frame_count: int, rate: float, duration: float, tolerance: float = STATED_RATE_TOLERANCE
) -> bool:
    """Whether `frame_count` features at `rate` per second span `duration` seconds."""
    allowed_difference = max(tolerance * duration, TIME_TOLERANCE + 1 / rate)
    return abs(frame_count / rate - duration) <= allowed_difference


def find_length_mismatches(folder: FeatureFolder, durations: Mapping[str, float]) -> list[str]:
    """Return the videos whose feature count contradicts their duration, and print a note.

    The rate comes from `features.json`, where null disables the check, or else from the median
    video. If most videos contradict a stated rate, this raises DataError.
    """
    description, description_path = read_description(folder.path), folder.path / DESCRIPTION
    is_stated, rate = "rate" in description, description.get("rate")
    if is_stated and rate is None:
        return []
    if is_stated and not (isinstance(rate, int | float) and 0 < rate < math.inf):
        raise DataError(f"{description_path}: rate must be > 0 or null, got rate={rate!r}.")
    frame_counts = {}
    for video in durations:
        with suppress(BadSample):  # the loader reports an unreadable file
            frame_counts[video] = len(folder.frames(video))
    if rate is None:
        if not frame_counts or _has_fixed_length(frame_counts, durations):
            return []
        rate = statistics.median(count / durations[video] for video, count in frame_counts.items())
    tolerance = STATED_RATE_TOLERANCE if is_stated else INFERRED_RATE_TOLERANCE
    mismatches = {
        video: f"{video} ({count / rate:.1f} s of features, annotated as {durations[video]:g} s)"
        for video, count in frame_counts.items()
        if not is_length_consistent(count, rate, durations[video], tolerance)
    }
    if not mismatches:
        return []
    message = (
        f"At {rate:.3g} features per second, {len(mismatches)} of {len(durations)} videos in "
        f"{folder.path} do not have their annotated duration: "
        f"{format_truncated_list(mismatches.values())}."
    )
    if is_stated and len(mismatches) > len(frame_counts) / 2:
        raise DataError(f"{message} Correct the durations, or the rate in {description_path}.")
    if not is_stated and len(mismatches) > max(1, MAX_OUTLIER_RATIO * len(frame_counts)):
        # Features that are taken every N frames have a different rate for each frame rate.
        print_note(
            f'{message} They are kept, because the rate may vary. Write {{"rate": R}} to '
            f'{description_path} to leave them out, or {{"rate": null}} to skip this check.'
        )
        return []
    hint = "" if is_stated else f' To keep them, write {{"rate": null}} to {description_path}.'
    print_note(f"{message} They are left out.{hint}")
    return list(mismatches)


def _has_fixed_length(frame_counts: Mapping[str, int], durations: Mapping[str, float]) -> bool:
    """Whether the features were resampled to one length, regardless of the duration."""
    ((length, video_count),) = Counter(frame_counts.values()).most_common(1)
    seconds = [durations[video] for video, count in frame_counts.items() if count == length]
    durations_differ = max(seconds) > (1 + INFERRED_RATE_TOLERANCE) * min(seconds)
    is_majority = video_count > len(frame_counts) / 2
    return video_count == len(frame_counts) or (is_majority and durations_differ)
