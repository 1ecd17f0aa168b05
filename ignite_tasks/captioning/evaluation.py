"""Captions the validation events, and scores them."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from extensions.evaluator import Evaluator, validate
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.captioning.annotations import Annotations
from ignite_tasks.captioning.consistency import remove_outside_events
from ignite_tasks.captioning.dataset import CaptionDataset
from ignite_tasks.captioning.decoding import Search
from ignite_tasks.captioning.events import Event, find_id
from ignite_tasks.captioning.meteor_data import load_lexicon
from ignite_tasks.captioning.metrics import THRESHOLDS, Scores, check_thresholds, score, score_dense
from ignite_tasks.captioning.recipe import get_last_epoch
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.core.errors import DataError, format_truncated_list
from ignite_tasks.core.protocols import Run, Trainer, Trigger
from ignite_tasks.core.tensors import build_loaded_mask

EventsByVideo = dict[str, list[Event]]


class CaptionEvaluator(Evaluator):
    """Logs the loss and the dense protocol's scores, and writes the captions to `inferences/`.

    Args:
        dataset: The events to caption.
        search: The decoding method; the default is greedy decoding.
        references: The annotation files to score against; the default is the dataset's.
        name: The prefix of the logged keys.
        trigger: When to evaluate.
        tious: The tIoU thresholds of the dense protocol.
    """

    read_only = True
    reads_checkpoints = False

    def __init__(
        self,
        dataset: CaptionDataset,
        search: Search | None = None,
        references: Sequence[str | Path] | str | Path | None = None,
        name: str = "val",
        trigger: Trigger = EVERY_EPOCH,
        tious: Sequence[float] = THRESHOLDS,
    ) -> None:
        super().__init__(dataset, name, trigger)
        check_thresholds("tious", tious)
        self.search, self.tious = search or Search(), tious
        files = [references] if isinstance(references, str | Path) else references or []
        self._files = [Annotations(file, dataset.annotations.subset) for file in files]

    @cached_property
    def references(self) -> list[EventsByVideo]:
        """The valid events of each reference file, keyed by the dataset's video ids."""
        known_ids, references = self.dataset.annotations.videos, []
        for file in self._files or [self.dataset.annotations]:
            timelines = {
                find_id(v, known_ids) or v: timeline for v, timeline in file.videos.items()
            }
            if known_ids.keys().isdisjoint(timelines):
                raise DataError(
                    f"{file.path} has none of the videos to score: "
                    f"{format_truncated_list(known_ids, 3)}."
                )
            if file.path == self.dataset.annotations.path:  # the dataset has already checked it
                timelines |= self.dataset.timelines
            else:
                timelines = remove_outside_events(timelines, file.path)
            references.append(
                {
                    video: timeline.events
                    for video, timeline in timelines.items()
                    if not self.dataset.is_inconsistent(video)
                }
            )
        return references

    def initialize(self, trainer: Trainer) -> None:
        """Load the references and the lexicon, so that a missing file fails before training."""
        super().initialize(trainer)
        if self.references and trainer.rank == 0:
            load_lexicon()

    def __call__(self, trainer: Trainer) -> None:
        super().__call__(trainer)
        stem = "result" if self.name == "val" else self.name
        captions, _ = self._generate_captions(
            trainer, f"{stem}_e{get_last_epoch(trainer):02d}.json"
        )
        scores = _compute_on_rank_zero(trainer, lambda: self._score_captions(captions))
        trainer.observation.update(_add_prefix(self.name, scores))

    def evaluate(self, run: Run) -> Scores:
        """Return the loss and both protocols' scores. Use it as the experiment's `evaluate`."""
        loss = validate(run, self.dataset, self.name)
        captions, pairs = self._generate_captions(run, "result.json")
        dense = _compute_on_rank_zero(run, lambda: self._score_captions(captions))
        micro = _compute_on_rank_zero(run, lambda: score(*zip(*pairs)))
        return loss | _add_prefix("dense", dense) | _add_prefix("micro", micro)

    def _score_captions(self, captions: EventsByVideo) -> Scores:
        return score_dense(captions, self.references, self.tious)

    def _generate_captions(
        self, run: Run, filename: str
    ) -> tuple[EventsByVideo, list[tuple[str, list[str]]]]:
        """Return the predicted events, and each predicted caption paired with its reference."""

        def decode_batch(model: Any, event: Any, neighbours: Any, caption: Any, mode: int) -> Any:
            return self.search(model.network, event, neighbours, mode)

        dataset = self.dataset
        decoded, failures = run.map(dataset, decode_batch)
        loaded = itertools.compress(
            dataset.events, build_loaded_mask(len(dataset), failures).tolist()
        )
        captions: EventsByVideo = {}
        pairs = []
        for (video, index), ids in zip(loaded, decoded):  # --check decodes only the first few
            truth = dataset.timelines[video].events[index]
            sentence = dataset.sources.vocabulary.decode_ids(ids)
            captions.setdefault(video, []).append(Event(truth.start, truth.end, sentence))
            pairs.append((sentence, [truth.sentence]))
        if run.rank == 0:
            path = run.output(f"inferences/{filename}")
            path.parent.mkdir(exist_ok=True)
            results = {video: format_results(events) for video, events in captions.items()}
            write_json(path, {"results": results})
        return captions, pairs


def format_results(events: Sequence[Event]) -> list[dict[str, Any]]:
    return [{"sentence": event.sentence, "timestamp": [event.start, event.end]} for event in events]


def _compute_on_rank_zero(run: Run, compute: Callable[[], Scores]) -> Scores:
    return run.gather(compute() if run.rank == 0 else None)[0]


def _add_prefix(prefix: str, scores: Scores) -> Scores:
    return {f"{prefix}/{name}": value for name, value in scores.items()}
