"""Builds a network's input for an event: its frames, its transcript and its neighbours."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ignite_tasks.captioning.events import Event, Timeline
from ignite_tasks.captioning.feature_files import FeatureFolder
from ignite_tasks.captioning.vocabulary import Vocabulary
from ignite_tasks.core.errors import BadSample, DataError, UserError, check_choice
from ignite_tasks.data.learned import Learned

STREAMS = {"v": "video", "t": "text", "a": "audio"}
MODALITIES = ("vt", "v", "va", "a", "t")
SPECIAL_TOKEN_COUNT = 2  # START and END
PREVIOUS, NEXT = 1, 2
SIDES = {0: (), 1: (PREVIOUS,), 2: (NEXT,), 3: (PREVIOUS, NEXT)}  # the neighbours of each mode

Streams = dict[str, tuple[Tensor, Tensor]]  # padded values, and a mask that is False at padding


class Layout(NamedTuple):
    """The context that a network reads around an event.

    Args:
        context: "seg_frame", "frame" or None; see `build_network`.
        context_len: The number of frames on each side in the "frame" context.
        prefix: The number of video frames before the event that precede its own frames.
    """

    context: str | None = None
    context_len: int = 0
    prefix: int = 0


class Sample(NamedTuple):
    event: dict[str, np.ndarray]
    prefix: np.ndarray | None
    neighbours: list[dict[str, np.ndarray]]


class Sources:
    """The input streams of a caption network.

    Args:
        modality: "v", "vt", "va", "a" or "t", for video, transcript and audio.
        vocabulary: The vocabulary of captions and transcripts.
        video: The directory of video features. It is read only if `modality` uses it.
        audio: The directory of audio features. It is read only if `modality` uses it.
        seq_len: The maximum length of each sequence: the frames of an event, and the tokens of a
            caption or transcript including its start and end tokens.
        long_events: How an event with more than `seq_len` frames is shortened: "subsample" takes
            evenly spaced frames, and "truncate" takes the first frames, as the published code does.
    """

    def __init__(
        self,
        modality: str,
        vocabulary: Vocabulary,
        video: str | Path | None = None,
        audio: str | Path | None = None,
        *,
        seq_len: int = 80,
        long_events: str = "truncate",
    ) -> None:
        check_choice("modality", modality, MODALITIES)
        check_choice("long_events", long_events, ("subsample", "truncate"))
        if seq_len <= SPECIAL_TOKEN_COUNT:
            raise UserError(f"Sources: seq_len must be >= 3, got seq_len={seq_len}.")
        self.seq_len, self.max_words = seq_len, seq_len - SPECIAL_TOKEN_COUNT
        self.long_events = long_events
        self.vocabulary, self.streams = vocabulary, [STREAMS[letter] for letter in modality]
        self.folders: dict[str, FeatureFolder] = {}
        for name, path in {"video": video, "audio": audio}.items():
            if name in self.streams:
                if not path:
                    raise UserError(
                        f"modality={modality!r} requires {name} features, got {name}={path!r}."
                    )
                self.folders[name] = FeatureFolder(path)
        self._descriptions = Learned(
            "features", lambda: {name: folder.describe() for name, folder in self.folders.items()}
        )

    def get_description(self, name: str) -> dict[str, Any]:
        if name not in self._descriptions.value:
            raise UserError(f"This run was trained without {name} features.")
        return self._descriptions.value[name]

    @property
    def sizes(self) -> dict[str, int]:
        """The channel count of each feature stream, and the vocabulary size for the text stream."""
        return {
            name: len(self.vocabulary) if name == "text" else self.get_description(name)["channels"]
            for name in self.streams
        }

    def encode_text(self, text: str) -> np.ndarray:
        """Return the token ids of a caption or transcript, at most `seq_len` of them."""
        return np.array(self.vocabulary.encode_text(text, self.max_words))

    def list_truncated_texts(self, event: Event) -> list[str]:
        """Return those of "caption" and "transcript" that `seq_len` truncates for `event`."""
        transcript = event.transcript if "text" in self.streams else None
        texts = {"caption": event.sentence, "transcript": transcript or ""}
        return [
            name
            for name, text in texts.items()
            if len(self.vocabulary.split_text(text)) > self.max_words
        ]

    def build_sample(
        self,
        video: str,
        features: Mapping[str, np.ndarray],
        timeline: Timeline,
        index: int,
        layout: Layout,
        mode: int,
        long_events: str | None = None,
    ) -> Sample:
        """Build the input of `timeline.events[index]`. `long_events` overrides the attribute."""
        subsample = (long_events or self.long_events) == "subsample"
        event = timeline.events[index]
        sample = Sample({}, None, [{} for _ in SIDES[mode]])
        for name in self.streams:
            if name == "text":
                sample.event[name] = self.encode_text(event.transcript or "")
                continue
            frames, channels = features[name], self.get_description(name)["channels"]
            if frames.shape[1] != channels:
                raise DataError(
                    f"The {name} features of {video} have {frames.shape[1]} channels, but the "
                    f"model reads {channels}. Use features from one extractor throughout."
                )
            start, stop = compute_frame_span(event, timeline.duration, len(frames))
            sample.event[name] = _check_finite(
                video, _shorten_frames(frames[start:stop], self.seq_len, subsample)
            )
            if name == "video" and layout.prefix:
                prefix = _check_finite(video, frames[max(0, start - layout.prefix) : start])
                sample = sample._replace(prefix=prefix)
            for side, streams in zip(SIDES[mode], sample.neighbours):
                context = _slice_context(frames, timeline, index, side, layout)
                if layout.context != "frame":
                    context = _shorten_frames(context, self.seq_len, subsample)
                _check_finite(video, context)
                streams[name] = context if len(context) else np.zeros((1, channels), np.float32)
        return sample


def compute_frame_span(event: Event, duration: float, count: int) -> tuple[int, int]:
    """Return the event's [start, stop) among `count` frames. The range has at least one frame."""
    start, stop = (math.floor(count * time / duration) for time in (event.start, event.end))
    start = min(max(start, 0), count - 1)
    return start, min(max(stop, start + 1), count)


def _slice_context(
    frames: np.ndarray, timeline: Timeline, index: int, side: int, layout: Layout
) -> np.ndarray:
    duration, events = timeline
    if layout.context == "frame":
        start, stop = compute_frame_span(events[index], duration, len(frames))
        before = frames[max(0, start - layout.context_len) : start]
        return before if side == PREVIOUS else frames[stop : stop + layout.context_len]
    time_order = sorted(range(len(events)), key=lambda i: (events[i].start, events[i].end))
    position = time_order.index(index) + (-1 if side == PREVIOUS else 1)
    if not 0 <= position < len(events):
        return frames[:0]
    start, stop = compute_frame_span(events[time_order[position]], duration, len(frames))
    return frames[start:stop]


def _shorten_frames(frames: np.ndarray, max_count: int, subsample: bool) -> np.ndarray:
    if subsample and len(frames) > max_count:
        return frames[(2 * np.arange(max_count) + 1) * len(frames) // (2 * max_count)]
    return frames[:max_count]


def _check_finite(video: str, frames: np.ndarray) -> np.ndarray:
    if not np.isfinite(frames).all():
        raise BadSample(video, "its features contain NaN or infinity")
    return frames


def collate_sources(
    samples: Sequence[Sample], layout: Layout, multiple: int = 1
) -> tuple[Streams, list[Streams]]:
    """Batch the streams of the events and of each neighbour, padded to multiples of `multiple`."""
    event: Streams = {}
    neighbours: list[Streams] = [{} for _ in samples[0].neighbours]
    for name in samples[0].event:
        event_arrays = [sample.event[name] for sample in samples]
        neighbour_arrays = [
            [sample.neighbours[side][name] for sample in samples]
            for side in range(len(neighbours) if name != "text" else 0)
        ]
        offset = layout.prefix if name == "video" else 0
        event[name] = values, mask = pad_arrays(
            event_arrays, compute_padded_length(event_arrays, multiple), offset
        )
        for row, sample in enumerate(samples if offset else ()):
            assert sample.prefix is not None
            values.numpy()[row, : len(sample.prefix)] = sample.prefix
            mask.numpy()[row, : len(sample.prefix)] = True
        for streams, arrays in zip(neighbours, neighbour_arrays):
            # Both sides get the same length, because they are encoded as one batch.
            length = compute_padded_length(sum(neighbour_arrays, []), multiple)
            streams[name] = pad_arrays(arrays, length)
    return event, neighbours


def compute_padded_length(arrays: Sequence[np.ndarray], multiple: int) -> int:
    return math.ceil(max(map(len, arrays)) / multiple) * multiple


def pad_arrays(arrays: Sequence[np.ndarray], length: int, offset: int = 0) -> tuple[Tensor, Tensor]:
    shape = len(arrays), offset + length, *arrays[0].shape[1:]
    values = np.zeros(shape, np.float32 if arrays[0].ndim == 2 else np.int64)
    mask = np.zeros(shape[:2], bool)
    for row, array in enumerate(arrays):
        values[row, offset : offset + len(array)] = array
        mask[row, offset : offset + len(array)] = True
    return torch.from_numpy(values), torch.from_numpy(mask)
