"""Whole-set scores for multi-label and regression targets."""

import torch
from torch import Tensor


def compute_target_scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Return `map` for bool targets, and `mae`, `rmse` and `spearman` for float targets."""
    outputs, targets = outputs.cpu().double(), targets.cpu()
    if targets.dtype == torch.bool:
        return {"map": compute_mean_average_precision(outputs, targets)}
    outputs, targets = outputs.flatten(), targets.flatten().double()
    ranks = torch.stack([_compute_ranks(outputs), _compute_ranks(targets)])
    is_defined = len(targets) > 1 and outputs.isfinite().all()
    return {
        "mae": (outputs - targets).abs().mean().item(),
        "rmse": (outputs - targets).square().mean().sqrt().item(),
        "spearman": torch.corrcoef(ranks)[0, 1].item() if is_defined else float("nan"),
    }


def compute_mean_average_precision(scores: Tensor, targets: Tensor) -> float:
    """Average, over the classes that have a positive, the precision at each positive's score."""
    precisions = []
    for index in targets.any(0).nonzero()[:, 0].tolist():
        ordered = scores[:, index].sort().values
        positives = scores[targets[:, index], index].sort().values
        retrieved_counts = len(ordered) - torch.searchsorted(ordered, positives)
        hit_counts = len(positives) - torch.searchsorted(positives, positives)
        precisions.append((hit_counts.double() / retrieved_counts).mean())
    return torch.stack(precisions).mean().item() if precisions else float("nan")


def _compute_ranks(values: Tensor) -> Tensor:
    """Tied values get the mean of their ranks."""
    ordered = values.sort().values
    bounds = [torch.searchsorted(ordered, values, right=right) for right in (False, True)]
    return (bounds[0] + bounds[1]).double() / 2


class TargetScore:
    """One score of `compute_target_scores`, as a metric for `Evaluator`.

    Args:
        name: "map", "mae", "rmse" or "spearman".
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._batches: list[tuple[Tensor, Tensor]] = []

    def reset(self) -> None:
        self._batches = []

    def update(self, batch: tuple[Tensor, Tensor]) -> None:
        self._batches.append(batch)

    def compute(self) -> float:
        outputs, targets = (torch.cat(tensors) for tensors in zip(*self._batches))
        return compute_target_scores(outputs, targets)[self.name]


def build_target_metrics(label_type: str) -> dict[str, TargetScore]:
    """Return the whole-set metrics of a label type. Single classes need none."""
    names = {"multilabel": ["map"], "regression": ["mae", "rmse", "spearman"]}.get(label_type, [])
    return {name: TargetScore(name) for name in names}
