"""A dataset of captioned events."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ignite_tasks.captioning.annotations import Annotations
from ignite_tasks.captioning.consistency import find_length_mismatches, remove_outside_events
from ignite_tasks.captioning.events import Timeline
from ignite_tasks.captioning.feature_files import ADVICE
from ignite_tasks.captioning.sources import (
    SIDES,
    Layout,
    Sample,
    Sources,
    collate_sources,
    compute_frame_span,
    compute_padded_length,
    pad_arrays,
)
from ignite_tasks.captioning.vocabulary import PAD
from ignite_tasks.core.errors import (
    BadSample,
    DataError,
    UserError,
    format_truncated_list,
    print_note,
)
from ignite_tasks.core.protocols import Batch
from ignite_tasks.data.sampler import build_shuffled_batches

Item = tuple[Sample, np.ndarray, int]


class CaptionDataset:
    """The captioned events of an annotation file. Batches are (event, neighbours, caption, mode).

    A key is an index, or a pair of an index and a context mode. Events outside their video, and
    videos whose features contradict their duration, are reported and left out.

    Args:
        annotations: The events.
        sources: The input streams.
        layout: The `layout` attribute of the network.
        mode: The neighbours to read: 0 none, 1 the previous, 2 the next, 3 both.
        warm_up: In epochs 0 to `warm_up`, each batch is repeated in modes 0 to 3. None disables it.
        in_memory: Whether to load all features once instead of memory-mapping them on demand.
        skip_missing: Whether to leave out videos without features instead of raising DataError.
        pad_to: Lengths are padded to a multiple of this, so that few CUDA graphs cover all batches.
    """

    def __init__(
        self,
        annotations: Annotations,
        sources: Sources,
        layout: Layout,
        *,
        mode: int = 3,
        warm_up: int | None = None,
        in_memory: bool = False,
        skip_missing: bool = False,
        pad_to: int = 1,
    ) -> None:
        if mode not in SIDES:
            raise UserError(f"CaptionDataset: mode must be 0, 1, 2 or 3, got mode={mode!r}.")
        if pad_to < 1:
            raise UserError(f"CaptionDataset: pad_to must be >= 1, got pad_to={pad_to}.")
        self.annotations, self.sources, self.layout = annotations, sources, layout
        self.mode, self.warm_up = (mode, warm_up) if layout.context else (0, None)
        self.in_memory, self.skip_missing, self.pad_to = in_memory, skip_missing, pad_to

    @cached_property
    def timelines(self) -> dict[str, Timeline]:
        """The videos and events that the dataset contains, by video id."""
        self._check_text()
        timelines = remove_outside_events(self.annotations.videos, self.annotations.path)
        videos = self._select_videos_with_features([v for v in timelines if timelines[v].events])
        for folder in self.sources.folders.values():
            durations = {video: timelines[video].duration for video in videos}
            mismatches = set(find_length_mismatches(folder, durations))
            videos = [video for video in videos if video not in mismatches]
        for folder in self.sources.folders.values() if self.in_memory else ():
            folder.hold(videos)
        timelines = {video: timelines[video] for video in videos}
        self._report_truncation(timelines)
        return timelines

    @cached_property
    def events(self) -> list[tuple[str, int]]:
        """The video id of each sample, and its index among that video's events."""
        return [
            (video, index)
            for video, timeline in self.timelines.items()
            for index in range(len(timeline.events))
        ]

    def is_inconsistent(self, video: str) -> bool:
        """Whether `video` is left out because its event times or its feature length are wrong."""
        timeline = self.annotations.videos.get(video)
        has_features = all(video in folder for folder in self.sources.folders.values())
        return bool(timeline and timeline.events) and has_features and video not in self.timelines

    def _check_text(self) -> None:
        videos = {video: timeline.events for video, timeline in self.annotations.videos.items()}
        path = self.annotations.path
        if blank := [v for v, events in videos.items() if not all(e.sentence for e in events)]:
            raise DataError(
                f"{path} has events without a caption, in {format_truncated_list(blank)}."
            )
        transcripts = (event.transcript for events in videos.values() for event in events)
        if "text" in self.sources.streams and not any(transcripts):
            raise DataError(
                f"{path} has no transcripts. Give a file of timed words with --set words=FILE, "
                "or use the video alone with --set modality=v."
            )

    def _report_truncation(self, timelines: dict[str, Timeline]) -> None:
        sources = self.sources
        truncated: dict[str, list[str]] = defaultdict(list)
        for video, (duration, events) in timelines.items():
            for event in events:
                for name in sources.list_truncated_texts(event):
                    truncated[name].append(video)
            for name, folder in (
                sources.folders.items() if sources.long_events == "truncate" else ()
            ):
                with suppress(BadSample):  # the loader reports an unreadable file
                    frame_count = len(folder.frames(video))
                    for event in events:
                        start, stop = compute_frame_span(event, duration, frame_count)
                        if stop - start > sources.seq_len:
                            truncated[f"{name} features (long_events='truncate')"].append(video)
        for name, videos in truncated.items():
            print_note(
                f"seq_len={sources.seq_len} truncates the {name} of {len(videos)} events in "
                f"{self.annotations.path}: {format_truncated_list(dict.fromkeys(videos), 3)}."
            )

    def _select_videos_with_features(self, videos: list[str]) -> list[str]:
        for folder in self.sources.folders.values():
            if missing := [video for video in videos if video not in folder]:
                problem = (
                    f"{folder.path} has no features for {len(missing)} of the {len(videos)} "
                    f"videos in {self.annotations.path}: {format_truncated_list(missing)}."
                )
                if not self.skip_missing or missing == videos:
                    raise DataError(
                        f"{problem} {ADVICE} To leave them out: --set skip_missing=true"
                    )
                print_note(f"{problem} They are left out, and score 0 in validation.")
                videos = [video for video in videos if video in folder]
        return videos

    def __len__(self) -> int:
        return len(self.events)

    def order(self, epoch: int, batchsize: int, rng: np.random.Generator) -> list[list[Any]]:
        modes = SIDES if self.warm_up is not None and epoch <= self.warm_up else [self.mode]
        batches = build_shuffled_batches(len(self), batchsize, rng).tolist()
        return [[(index, mode) for index in batch] for batch in batches for mode in modes]

    def __getitem__(self, key: int | tuple[int, int]) -> Item:
        position, mode = key if isinstance(key, tuple) else (key, self.mode)
        video, index = self.events[position]
        timeline = self.timelines[video]
        features = {name: folder.frames(video) for name, folder in self.sources.folders.items()}
        sample = self.sources.build_sample(video, features, timeline, index, self.layout, mode)
        return sample, self.sources.encode_text(timeline.events[index].sentence), mode

    def collate(self, items: Sequence[Item]) -> Batch:
        samples, captions, modes = zip(*items)
        words, mask = pad_arrays(captions, compute_padded_length(captions, self.pad_to))
        streams = collate_sources(samples, self.layout, self.pad_to)
        return *streams, words.masked_fill(~mask, PAD), modes[0]

    def describe(self, key: int | tuple[int, int]) -> str:
        video, index = self.events[key[0] if isinstance(key, tuple) else key]
        event = self.timelines[video].events[index]
        return f"{video}, {event.start:g} to {event.end:g} s"

    @property
    def preprocessing(self) -> dict[str, Any]:
        settings = {
            "streams": self.sources.streams,
            "max_frames": self.sources.seq_len,
            "long_events": self.sources.long_events,
            "mode": self.mode,
        }
        return settings | self.layout._asdict()
