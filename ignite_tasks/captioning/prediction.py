"""Captions the given events of a video file, or of its feature file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ignite_tasks.captioning.annotations import Annotations, attach_transcripts
from ignite_tasks.captioning.consistency import is_length_consistent, is_outside_video
from ignite_tasks.captioning.dataset import CaptionDataset
from ignite_tasks.captioning.decoding import Search
from ignite_tasks.captioning.evaluation import format_results
from ignite_tasks.captioning.events import Timeline, checked_event, find_id
from ignite_tasks.captioning.extractor import Extractor, RunOpener
from ignite_tasks.captioning.feature_files import feature_id, open_features
from ignite_tasks.captioning.sources import collate_sources
from ignite_tasks.core.errors import DataError, UserError, print_note
from ignite_tasks.core.protocols import Run


class EventCaptions:
    """Captions the events of a video or feature file. Use it as the experiment's `predict`.

    An event with more than `seq_len` frames is subsampled, so its caption covers its whole span.

    Args:
        dataset: A dataset of the run, which supplies the vocabulary and the input streams.
        search: The decoding method; the default is greedy decoding.
        events: A list of [start, end] in seconds, an annotation file that contains the video, or
            None to treat the whole video as one event.
        open_run: `captioning.open_run`. It is required if a trained run extracted the features.
    """

    def __init__(
        self,
        dataset: CaptionDataset,
        search: Search | None = None,
        events: Any = None,
        open_run: RunOpener | None = None,
    ) -> None:
        self.dataset, self.search, self.events = dataset, search or Search(), events
        self._file = Annotations(events) if isinstance(events, str | Path) else None
        self._open_run = open_run
        self._extractor: Extractor | None = None

    def __call__(self, run: Run, path: Path) -> dict[str, Any]:
        dataset, sources, video = self.dataset, self.dataset.sources, feature_id(path)
        features, duration = self._load_features(run, path, video)
        timeline = self._build_timeline(video, duration)
        self._check_timeline(video, timeline, features)
        if "text" in sources.streams:
            if dataset.annotations.words and all(e.transcript is None for e in timeline.events):
                timeline = attach_transcripts({video: timeline}, dataset.annotations.words)[video]
            if not any(event.transcript for event in timeline.events):
                print_note(
                    f"{video} has no transcript, which this run reads. Give --set words=FILE."
                )
        for event in timeline.events:
            if "transcript" in sources.list_truncated_texts(event):
                print_note(
                    f"seq_len={sources.seq_len} truncates the transcript of {video} from "
                    f"{event.start:g} to {event.end:g} s. Give shorter events to use all of it."
                )
        samples = [
            sources.build_sample(
                video, features, timeline, index, dataset.layout, dataset.mode, "subsample"
            )
            for index in range(len(timeline.events))
        ]
        model: Any = run.model
        decoded = []
        for start in range(0, len(samples), run.batchsize):
            batch = collate_sources(samples[start : start + run.batchsize], dataset.layout)
            streams, neighbours = tree_map_only(torch.Tensor, lambda t: t.to(run.device), batch)
            decoded += self.search(model.network, streams, neighbours, dataset.mode)
        sentences = map(sources.vocabulary.decode_ids, decoded)
        events = [event._replace(sentence=text) for event, text in zip(timeline.events, sentences)]
        return {"events": format_results(events)}

    def _load_features(
        self, run: Run, path: Path, video: str
    ) -> tuple[dict[str, np.ndarray], float | None]:
        """Read the first feature stream from `path`, and any other from its directory."""
        sources = self.dataset.sources
        if not sources.folders:
            return {}, None
        first, *others = sources.folders
        description = sources.get_description(first)
        if path.suffix.lower() == ".npy":
            frames = open_features(path)
            duration = len(frames) / description["rate"] if description.get("rate") else None
        else:
            self._extractor = self._extractor or self._load_extractor(description, run.device)
            frames, duration = self._extractor(path)
        return {first: frames} | {n: sources.folders[n].frames(video) for n in others}, duration

    def _load_extractor(self, description: dict[str, Any], device: torch.device) -> Extractor:
        if "network" not in description:
            raise UserError(
                "this run's features were not written by `ignite-tasks features`, so they cannot "
                "be extracted from a video. Give a .npy file from the same extractor."
            )
        extractor = Extractor(
            description["network"],
            description["weights"],
            description["rate"],
            device,
            self._open_run,
        )
        if extractor.description["digest"] != description["digest"]:
            raise DataError(
                f"{description['weights']} has changed since it made this run's features."
            )
        return extractor

    def _build_timeline(self, video: str, duration: float | None) -> Timeline:
        if self._file:
            key = find_id(video, self._file.videos)
            if key is None or not self._file.videos[key].events:
                raise DataError(f"{self._file.path} has no events for the video {video}.")
            return self._file.videos[key]
        if duration is None:
            raise UserError(
                "the video's duration is unknown. Give it and the events in an annotation file: "
                "--set events=FILE"
            )
        spans = [(0, duration)] if self.events is None else self.events
        if not isinstance(spans, list | tuple) or not spans:
            raise UserError(
                f"events must be a file or a list like [[0, 5], [5, 9]], got events={spans!r}."
            )
        return Timeline(duration, [checked_event("events", span) for span in spans])

    def _check_timeline(
        self, video: str, timeline: Timeline, features: dict[str, np.ndarray]
    ) -> None:
        for name, frames in features.items():
            rate = self.dataset.sources.get_description(name).get("rate")
            if rate and not is_length_consistent(len(frames), rate, timeline.duration):
                raise DataError(
                    f"{video} has {len(frames) / rate:g} s of {name} features, but its duration "
                    f"is given as {timeline.duration:g} s."
                )
        for event in timeline.events:
            if is_outside_video(event, timeline.duration):
                raise UserError(
                    f"the event from {event.start:g} to {event.end:g} s lies outside the video, "
                    f"which lasts {timeline.duration:g} s."
                )
