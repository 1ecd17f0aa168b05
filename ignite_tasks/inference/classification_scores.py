"""A classifier's ranked predictions for a set of samples, and the scores that follow from them."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

TOP_COUNT = 5
CONFIDENCE_LEVEL = 0.95


class RankedPredictions(NamedTuple):
    """One row per sample. The memory does not grow with the number of classes.

    Attributes:
        labels: The true class indices, N.
        label_scores: The probabilities of those classes, N.
        top_classes: The most probable classes, N x min(TOP_COUNT, classes), in descending order.
        top_scores: Their probabilities.
    """

    labels: Tensor
    label_scores: Tensor
    top_classes: Tensor
    top_scores: Tensor

    @property
    def is_correct(self) -> Tensor:
        return self.top_classes[:, 0] == self.labels


def rank_predictions(probabilities: Tensor, labels: Tensor) -> RankedPredictions:
    """Rank N x C `probabilities`. Ties go to the lower class index, as with argmax."""
    scores, classes = probabilities.sort(dim=1, descending=True, stable=True)
    label_scores = probabilities.gather(1, labels[:, None])[:, 0]
    return RankedPredictions(
        labels, label_scores, classes[:, :TOP_COUNT].clone(), scores[:, :TOP_COUNT].clone()
    )


def count_by_class(predictions: RankedPredictions, class_count: int) -> list[Tensor]:
    """The numbers of each class's samples, of its correct ones, and of its predictions."""
    labels, predicted = predictions.labels, predictions.top_classes[:, 0]
    selections = labels, labels[predictions.is_correct], predicted
    return [torch.bincount(indices, minlength=class_count) for indices in selections]


def compute_classification_scores(
    predictions: RankedPredictions, class_count: int, groups: Sequence[Any] | None = None
) -> dict[str, float]:
    """Top-1 and top-5 accuracy with their intervals, and the mean recall of the present classes."""
    is_in_top = (predictions.top_classes == predictions.labels[:, None]).any(1)
    hits = {"top1": predictions.is_correct.numpy(), "top5": is_in_top.numpy()}
    scores = {name: float(values.mean()) for name, values in hits.items()}
    sample_counts, correct_counts, _ = count_by_class(predictions, class_count)
    recalls = (correct_counts.double() / sample_counts)[sample_counts > 0]
    scores["mean_class_accuracy"] = recalls.mean().item()
    for name, values in hits.items():
        scores[f"{name}_low"], scores[f"{name}_high"] = compute_confidence_interval(values, groups)
    return scores


def compute_confidence_interval(
    hits: np.ndarray, groups: Sequence[Any] | None = None
) -> tuple[float, float]:
    """The Wilson interval of the mean of the booleans `hits`.

    Samples of one group are correlated, so the sample count is divided by the design effect: the
    ratio of the cluster-robust variance to the binomial one. Where no variance can be estimated,
    each group counts as one sample.
    """
    mean, count = float(hits.mean()), float(len(hits))
    if groups is not None:
        indices = np.unique(np.asarray(groups), return_inverse=True)[1]
        residuals = np.bincount(indices, hits - mean)
        if 0 < mean < 1 and len(residuals) > 1:
            count /= max(1.0, float((residuals**2).sum()) / (count * mean * (1 - mean)))
        else:
            count = len(residuals)
    ratio = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2) ** 2 / count
    center, radius = mean + ratio / 2, math.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4)
    return max(0.0, (center - radius) / (1 + ratio)), min(1.0, (center + radius) / (1 + ratio))
