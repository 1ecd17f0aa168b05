"""Reads one clip from each interval of a long video, in a single sequential decode."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ignite_tasks.core.errors import UserError
from ignite_tasks.video.decode import VideoFile
from ignite_tasks.video.display import convert_to_upright_rgb
from ignite_tasks.video.records import Segment
from ignite_tasks.video.stream import translate_decode_errors
from ignite_tasks.video.timeline import TimedFrames


class ClipSampler(Protocol):
    """The members of `ClipDataset` that select and transform frames."""

    views: int

    def select_timeline(self, video: TimedFrames, segment: Segment | None) -> Sequence[int]: ...

    def frame_indices(self, count: int, view: int) -> list[int]: ...

    def transform(self, clip: Tensor, view: int) -> Tensor: ...


def split_duration(duration: float, interval: float) -> list[Segment]:
    """Return consecutive segments. A remainder below half of `interval` joins the last one."""
    count = max(1, math.floor(duration / interval + 0.5))
    bounds = [round(index * interval, 6) for index in range(count)] + [round(duration, 6)]
    return list(map(Segment, bounds, bounds[1:]))


def iterate_interval_clips(
    dataset: ClipSampler, path: Path, interval: float
) -> Iterator[tuple[Segment, Tensor]]:
    """Yield each interval with its transformed views, as `dataset.load` would give them."""
    with VideoFile(path) as video:
        if interval * video.rate < 0.99:
            raise UserError(f"interval={interval:g} is shorter than a frame at {video.rate:g} fps")
        frames = enumerate(video.frames())
        position, frame = next(frames)
        for segment in split_duration(float(video.times[-1]) + 1 / video.rate, interval):
            timeline, decoded = dataset.select_timeline(video, segment), {}
            views = [
                [timeline[index] for index in dataset.frame_indices(len(timeline), view)]
                for view in range(dataset.views)
            ]
            for index in sorted({index for view in views for index in view}):
                while position < index:  # a frame that lasts long may serve several intervals
                    position, frame = next(frames)
                decoded[index] = frame
            with translate_decode_errors(path):
                clips = [convert_to_upright_rgb([decoded[i] for i in view]) for view in views]
            transformed = [dataset.transform(torch.from_numpy(c), i) for i, c in enumerate(clips)]
            yield segment, torch.stack(transformed)
