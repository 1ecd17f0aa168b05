"""Scores whole videos from several views of each."""

from pathlib import Path
from typing import Any

import torch

from ignite_tasks.core import tensors
from ignite_tasks.core.errors import DataError, check_choice
from ignite_tasks.core.predictions import expand_binary_logits
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.metrics import compute_target_scores
from ignite_tasks.inference.classification_scores import rank_predictions
from ignite_tasks.inference.error_analysis import analyze_errors
from ignite_tasks.video.clips import ClipDataset, compute_class_logits

POOLS = {
    "softmax": lambda logits: logits.softmax(2).mean(1),
    "sum": lambda logits: logits.sum(1),
    "max": lambda logits: logits.amax(1),
}


def evaluate_views(
    run: Run, dataset: ClipDataset, pool: str = "softmax", class_groups: str | Path | None = None
) -> dict[str, float]:
    """Score each video from its views, and write the outputs to `scores.pt`.

    Classes get the scores and files of `analyze_errors`, multi-label targets `map`, and regression
    `mae`, `rmse` and `spearman`. A video with an unreadable view counts in `bad_videos` only.

    Args:
        run: The run that `evaluate` receives.
        dataset: The videos, with one or more views of each.
        pool: How logits are combined over the views: "softmax" (the mean probability), "sum" or
            "max". Regression outputs are averaged.
        class_groups: A file of the classes that get a separate confusion matrix.
    """
    # Imported here, because matplotlib would delay every command that loads the experiment.
    from ignite_tasks.video.confusion import read_groups, save_confusion

    check_choice("pool", pool, POOLS)
    groups = read_groups(class_groups, dataset.classes) if class_groups else {}
    logits, failures = run.map(dataset, _compute_logits)
    is_loaded = tensors.build_loaded_mask(len(dataset), failures)
    is_complete = is_loaded.view(-1, dataset.views).all(1)
    if not is_complete.any():
        raise DataError("No video of the evaluated split can be read in all its views.")
    logits = logits[is_complete.repeat_interleave(dataset.views)[is_loaded]]
    labels = torch.from_numpy(dataset.records.labels)[is_complete]
    logits = expand_binary_logits(logits) if labels.ndim == 1 else logits
    logits = logits.unflatten(0, (-1, dataset.views))
    if labels.is_floating_point():
        scores = logits.mean(1)
    elif labels.dtype == torch.bool and pool == "softmax":
        scores = logits.sigmoid().mean(1)
    else:
        scores = POOLS[pool](logits)
    if run.rank == 0:
        videos = [dataset.records.name(index) for index in is_complete.nonzero()[:, 0].tolist()]
        content = {"videos": videos, "labels": labels, "scores": scores, "classes": dataset.classes}
        tensors.save_checkpoint(run.output("scores.pt"), content)
        if labels.ndim == 1:
            save_confusion(run, labels.numpy(), scores.argmax(1).numpy(), dataset.classes, groups)
    if labels.ndim == 1:
        divisor = dataset.views if pool == "sum" else 1
        probabilities = scores if pool == "softmax" else (scores.double() / divisor).softmax(1)
        keys = (is_complete.nonzero()[:, 0] * dataset.views).tolist()
        predictions = rank_predictions(probabilities, labels)
        results = analyze_errors(run, dataset, keys, predictions, dataset.classes)
    else:
        results = compute_target_scores(scores, labels)
    return results | {"videos": len(labels), "bad_videos": int((~is_complete).sum())}


def _compute_logits(model: Any, clips: torch.Tensor, *rest: Any) -> torch.Tensor:
    return compute_class_logits(model, clips).float()
