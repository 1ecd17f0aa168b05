"""Which frames make a clip."""

import random


def compute_clip_span(frames: int, stride: int) -> int:
    return (frames - 1) * stride + 1


def compute_clip_indices(count: int, frames: int, stride: int, start: int) -> list[int]:
    """A video that is too short for the stride has its frames spread evenly, with repeats."""
    if count < compute_clip_span(frames, stride):
        return [index * (count - 1) // (frames - 1) for index in range(frames)]
    return list(range(start, start + compute_clip_span(frames, stride), stride))


def sample_clip_start(count: int, length: int) -> int:
    return random.randint(0, max(0, count - length))


def compute_view_start(count: int, length: int, view: int, views: int) -> int:
    """Views lie apart with equal gaps where they fit, and overlap evenly where they do not."""
    gap = count - views * length
    if gap >= 0:
        return -(-(view + 1) * gap // (views + 1)) + view * length
    return view * max(0, count - length) // max(1, views - 1)
