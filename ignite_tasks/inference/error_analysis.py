"""The files that show what a classifier gets wrong."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from extensions.pictures import draw_contact_sheet, save_picture
from ignite_tasks.core.csv_files import write_csv
from ignite_tasks.core.errors import format_truncated_list
from ignite_tasks.core.predictions import expand_binary_logits
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.inference.classification_scores import (
    RankedPredictions,
    compute_classification_scores,
    count_by_class,
    rank_predictions,
)
from ignite_tasks.inference.sample_frames import read_sample_frames

MAX_SHEET_ERRORS, FRAMES_PER_ERROR = 24, 4
MAX_REPEATED_ERRORS = 3  # per pair of true and predicted class, while other pairs have errors
PREDICTION_COLUMNS = ("sample", "label", "prediction", "correct", "score", "label_score")
RECALL_COLUMNS = ("class", "samples", "correct", "recall", "precision", "confused_with", "count")


class PredictionRecorder:
    """A metric for `Evaluator` that logs nothing, and keeps each sample's ranked predictions."""

    def __init__(self) -> None:
        self.class_count = 0
        self._batches: list[RankedPredictions] = []
        self._masks: list[Tensor] = []

    def reset(self) -> None:
        self._batches, self._masks = [], []

    def update(self, output: tuple[Tensor, Tensor]) -> None:
        if not all(isinstance(item, Tensor) and item.ndim for item in output):
            return
        logits, labels = expand_binary_logits(output[0]), output[1]
        if logits.ndim == 2 and labels.shape == logits.shape and labels.is_floating_point():
            labels = labels.argmax(1)  # class probabilities
        if logits.ndim != 2 or labels.numel() != len(logits):
            return
        labels, self.class_count = labels.flatten().double().round().long(), logits.shape[1]
        mask = (labels >= 0) & (labels < self.class_count)  # the loss ignores any other label
        self._masks.append(mask)
        self._batches.append(rank_predictions(logits[mask].double().softmax(1), labels[mask]))

    def compute(self) -> dict[str, float]:
        return {}

    def build_predictions(self, keys: Sequence[Any]) -> tuple[RankedPredictions, list[Any]] | None:
        """The predictions and their `keys`, or None unless each sample has one class."""
        if not keys or sum(map(len, self._masks)) != len(keys):
            return None
        kept_keys = [key for key, is_kept in zip(keys, torch.cat(self._masks).tolist()) if is_kept]
        predictions = RankedPredictions(*map(torch.cat, zip(*self._batches)))
        return (predictions, kept_keys) if kept_keys else None


def analyze_errors(
    run: Run,
    dataset: Any,
    keys: Sequence[Any],
    predictions: RankedPredictions,
    classes: Sequence[str],
) -> dict[str, float]:
    """Return the scores, and write predictions.csv, class_recall.csv and errors.png on rank 0.

    Args:
        run: Provides the device and the output paths.
        dataset: The evaluated samples.
        keys: The key in `dataset` of each row of `predictions`.
        predictions: The model's answers.
        classes: The name of each class.
    """
    adapter = DatasetAdapter(dataset)
    all_groups = adapter.list_groups and adapter.list_groups()
    groups = [all_groups[key] for key in keys] if all_groups else None
    if run.rank == 0:
        names = [adapter.describe(key) for key in keys]
        _write_predictions(run.output("predictions.csv"), names, predictions, classes)
        _write_class_recall(run.output("class_recall.csv"), predictions, classes)
        _save_error_sheet(run, adapter, keys, predictions, classes)
    return compute_classification_scores(predictions, len(classes), groups)


def _write_predictions(
    path: Path, names: Sequence[str], predictions: RankedPredictions, classes: Sequence[str]
) -> None:
    ranks = range(2, predictions.top_classes.shape[1] + 1)
    header = [*PREDICTION_COLUMNS, *(f"{c}_{r}" for r in ranks for c in ("prediction", "score"))]

    def build_row(name: str, label: int, label_score: float, top: Any, scores: Any) -> list[Any]:
        pairs = [(classes[index], round(score, 6)) for index, score in zip(top, scores)]
        row = [name, classes[label], pairs[0][0], int(top[0] == label), pairs[0][1]]
        return [*row, round(label_score, 6), *(cell for pair in pairs[1:] for cell in pair)]

    write_csv(path, header, map(build_row, names, *(column.tolist() for column in predictions)))


def _write_class_recall(path: Path, predictions: RankedPredictions, classes: Sequence[str]) -> None:
    """One row per class that has samples or predictions, with the lowest recall first."""
    confusions: dict[int, Counter[int]] = defaultdict(Counter)
    for label, predicted in _list_class_pairs(predictions, ~predictions.is_correct):
        confusions[label][predicted] += 1
    rows: list[list[Any]] = []
    counts = (column.tolist() for column in count_by_class(predictions, len(classes)))
    for index, (sample_count, correct_count, prediction_count) in enumerate(zip(*counts)):
        if any(totals := (sample_count, prediction_count)):
            ratios = [round(correct_count / total, 6) if total else None for total in totals]
            confusion = [(classes[i], count) for i, count in confusions[index].most_common(1)]
            row = [classes[index], sample_count, correct_count, *ratios]
            rows.append([*row, *(confusion[0] if confusion else (None, None))])
    rows.sort(key=lambda row: math.inf if row[3] is None else row[3])
    write_csv(path, RECALL_COLUMNS, rows)
    if weakest := [f"{row[0]} {row[2]}/{row[1]}" for row in rows if row[2] < row[1]]:
        print(f"Lowest recall: {format_truncated_list(weakest)}")


def _list_class_pairs(predictions: RankedPredictions, rows: Tensor) -> list[tuple[int, int]]:
    return list(zip(predictions.labels[rows].tolist(), predictions.top_classes[rows, 0].tolist()))


def select_confident_errors(predictions: RankedPredictions) -> list[int]:
    """The rows for the sheet, by descending score. One frequent confusion cannot fill it."""
    rows = predictions.top_scores[:, 0].argsort(descending=True, stable=True)
    rows = rows[~predictions.is_correct[rows]]
    counts: Counter[tuple[int, int]] = Counter()
    is_repeated = []
    for pair in _list_class_pairs(predictions, rows):
        counts[pair] += 1
        is_repeated.append(counts[pair] > MAX_REPEATED_ERRORS)
    positions = sorted(range(len(rows)), key=is_repeated.__getitem__)[:MAX_SHEET_ERRORS]
    return rows[sorted(positions)].tolist()


def _save_error_sheet(
    run: Run,
    adapter: DatasetAdapter,
    keys: Sequence[Any],
    predictions: RankedPredictions,
    classes: Sequence[str],
) -> None:
    run.output("errors.png").unlink(missing_ok=True)  # an earlier evaluation's
    samples, captions = [], []
    for row in select_confident_errors(predictions):
        if (frames := read_sample_frames(adapter, keys[row], run.device, FRAMES_PER_ERROR)) is None:
            return
        label, predicted = int(predictions.labels[row]), int(predictions.top_classes[row, 0])
        samples.append(frames)
        captions.append(
            f"{os.path.basename(adapter.describe(keys[row]))}\n"
            f"label: {classes[label]} ({predictions.label_scores[row]:.0%})\n"
            f"predicted: {classes[predicted]} ({predictions.top_scores[row, 0]:.0%})"
        )
    if samples:
        error_count = int((~predictions.is_correct).sum())
        title = (
            f"The most confident errors: {len(samples)} of {error_count}, in {len(keys)} samples"
        )
        sheet = draw_contact_sheet(samples, captions, title, min_cell_width=2.6)
        save_picture(run, "errors", sheet)
