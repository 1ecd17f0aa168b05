"""BLEU-4, METEOR, ROUGE-L and CIDEr, over one corpus (micro) or video by video (dense)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from statistics import fmean
from typing import Any

from ignite_tasks.captioning.events import Event
from ignite_tasks.captioning.meteor import compute_meteor
from ignite_tasks.captioning.ptb import tokenize_ptb
from ignite_tasks.captioning.scripts import is_english, remove_stray_non_ascii
from ignite_tasks.core.errors import UserError, import_extra

METRICS = ("bleu4", "meteor", "rouge_l", "cider")
THRESHOLDS = (0.3, 0.5, 0.7, 0.9)
MAX_PREDICTIONS = 1000  # per video
UNMATCHABLE = "qzxjkvwq"

Scores = dict[str, float]


def score(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Score sentences as one corpus (the micro protocol).

    Args:
        candidates: The predicted sentences, as raw text.
        references: One list of reference sentences for each candidate.

    Returns:
        `bleu4`, `meteor` and `rouge_l` in [0, 1], and `cider` in [0, 10].
    """
    if isinstance(candidates, str) or not all(isinstance(text, str) for text in candidates):
        raise UserError(f"candidates must be a list of sentences, got {candidates!r:.80}.")
    if len(candidates) != len(references) or not len(candidates):
        raise UserError(
            f"There are {len(candidates)} candidates and {len(references)} lists of references. "
            "Give at least one candidate, and one list for each."
        )
    for index, options in enumerate(references):
        if isinstance(options, str) or not options or not all(isinstance(s, str) for s in options):
            raise UserError(f"references[{index}] must be a list of sentences, got {options!r}.")
    return score_ptb(
        [tokenize_ptb(sentence) for sentence in candidates],
        [[tokenize_ptb(sentence) for sentence in options] for options in references],
    )


def score_ptb(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Score text that is already tokenized; otherwise the same as `score`."""
    if not any(sentence for options in references for sentence in options):
        return dict.fromkeys(METRICS, 0.0)  # pycocoevalcap's CIDEr would crash
    pair = (
        {index: list(options) for index, options in enumerate(references)},
        {index: [sentence] for index, sentence in enumerate(candidates)},
    )
    return {
        "bleu4": float(_load_coco_scorer("bleu").compute_score(*pair, verbose=0)[0][3]),
        "meteor": compute_meteor(candidates, references),
        "rouge_l": float(_load_coco_scorer("rouge").compute_score(*pair)[0]),
        "cider": float(_load_coco_scorer("cider").compute_score(*pair)[0]),
    }


def score_dense(
    predictions: Mapping[str, Sequence[Event]],
    references: Sequence[Mapping[str, Sequence[Event]]],
    thresholds: Sequence[float] = THRESHOLDS,
) -> Scores:
    """Score events with the ActivityNet Captions protocol (the dense protocol).

    If the references are English, non-ASCII characters become spaces, as in the published
    evaluator. Text in other languages keeps them.

    Args:
        predictions: The predicted events of each video id.
        references: One mapping from video id to events for each reference file.
        thresholds: The tIoU thresholds over which the scores are averaged.

    Returns:
        The metrics of `score`, averaged over the thresholds and the reference videos.
    """
    check_thresholds("thresholds", thresholds)
    truths: dict[str, list[Event]] = {}
    for file in references:
        for video, events in file.items():
            truths.setdefault(video, []).extend(events)
    if not truths:
        raise UserError("score_dense: references contains no videos.")
    sentences = [event.sentence for events in truths.values() for event in events]
    tokenize = _tokenize_english if is_english(sentences) else tokenize_ptb
    return _average_scores(
        _score_video(predictions.get(video, ())[:MAX_PREDICTIONS], events, thresholds, tokenize)
        for video, events in truths.items()
    )


def check_thresholds(name: str, thresholds: Sequence[float]) -> None:
    """Raise UserError unless the parameter `name` is a non-empty list of tIoU thresholds."""
    # The epsilon in the tIoU's denominator keeps it below 1, so a threshold of 1 matches nothing.
    values = list(thresholds) if isinstance(thresholds, Iterable) else []
    if not values or not all(isinstance(value, Real) and 0 <= float(value) < 1 for value in values):
        raise UserError(f"{name} must be a list of numbers in [0, 1), got {name}={thresholds!r}.")


def _score_video(
    predictions: Sequence[Event],
    references: Sequence[Event],
    thresholds: Sequence[float],
    tokenize: Callable[[str], str],
) -> Scores:
    truths = [tokenize(event.sentence) for event in references]
    overlaps = [
        (tokenize(event.sentence), [_compute_tiou(event, other) for other in references])
        for event in predictions
    ]

    @cache  # with ground-truth spans, most thresholds give the same pairs
    def score_pairs(*pairs: tuple[str, str]) -> Scores:
        return score_ptb([candidate for candidate, _ in pairs], [[truth] for _, truth in pairs])

    def iterate_pairs(threshold: float) -> Iterable[tuple[str, str]]:
        for candidate, tious in overlaps:
            overlapping = [truth for truth, tiou in zip(truths, tious) if tiou >= threshold]
            yield from ((candidate, truth) for truth in overlapping or [UNMATCHABLE])

    return _average_scores(score_pairs(*iterate_pairs(threshold)) for threshold in thresholds)


def _tokenize_english(sentence: str) -> str:
    return tokenize_ptb(remove_stray_non_ascii(sentence))


def _compute_tiou(a: Event, b: Event) -> float:
    intersection = max(0.0, min(a.end, b.end) - max(a.start, b.start))
    union = min(max(a.end, b.end) - min(a.start, b.start), a.end - a.start + b.end - b.start)
    return intersection / (union + 1e-8)


def _average_scores(scores: Iterable[Scores]) -> Scores:
    rows = list(scores)
    return {name: fmean(row[name] for row in rows) for name in METRICS}


@cache
def _load_coco_scorer(name: str) -> Any:
    return getattr(import_extra(f"pycocoevalcap.{name}.{name}", "captioning"), name.capitalize())()
