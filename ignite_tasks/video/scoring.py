"""Presents targets and predictions for each label type."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ignite_tasks.core.predictions import get_top_predictions, rank_scores


def format_targets(targets: Tensor, classes: Sequence[str]) -> list[str]:
    if targets.ndim == 1:
        return [classes[label] for label in targets.tolist()]
    if targets.is_floating_point():
        return [f"{value:g}" for (value,) in targets.tolist()]
    return [", ".join(classes[i] for i in row.nonzero()[:, 0].tolist()) for row in targets]


def build_prediction(logits: Tensor, classes: Sequence[str], label_type: str) -> dict[str, Any]:
    """Return what `predict` prints, from the outputs for one video's views."""
    if label_type == "class":
        return get_top_predictions(logits, classes)
    if label_type == "regression":
        return {"value": logits.float().mean().item()}
    probabilities = logits.float().sigmoid().mean(0)
    positive_count = int((probabilities > 0.5).sum())
    scores = rank_scores(probabilities, classes)
    return {"labels": list(scores)[:positive_count], "scores": scores}
