"""Turns logits into the result that `predict` prints."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional


def get_top_predictions(logits: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """The most probable label and all scores, from the logits of one input's views."""
    logits = expand_binary_logits(logits) if len(classes) == 2 else logits
    scores = rank_scores(logits.float().softmax(1).mean(0), classes)
    return {"label": next(iter(scores)), "scores": scores}


def rank_scores(probabilities: Tensor, classes: Sequence[str]) -> dict[str, float]:
    """Each class's probability, in descending order. Ties keep the order of `classes`."""
    values, indices = probabilities.sort(descending=True, stable=True)
    return {classes[index]: value for index, value in zip(indices.tolist(), values.tolist())}


def expand_binary_logits(logits: Tensor) -> Tensor:
    """B x 2 logits for a network with a single one, which is that of class 1. Others stay."""
    logits = logits[:, None] if logits.ndim == 1 else logits
    return functional.pad(logits, (1, 0)) if logits.shape[1:] == (1,) else logits
