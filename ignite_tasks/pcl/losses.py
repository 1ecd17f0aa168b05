"""The logits of InfoNCE and ProtoNCE. Shapes never depend on values: masked columns are -inf."""

import torch
from torch import Tensor


def compute_instance_logits(
    queries: Tensor, keys: Tensor, queue: Tensor, temperature: float, mask: Tensor | None = None
) -> Tensor:
    """Return B x (1 + r) logits whose target is column 0. `queue` is D x r, `mask` B x r."""
    negatives = queries @ queue
    if mask is not None:
        negatives = negatives.masked_fill(mask, -torch.inf)
    return torch.cat([(queries * keys).sum(1, keepdim=True), negatives], dim=1) / temperature


def sample_negative_clusters(positives: Tensor, cluster_count: int, sample_count: int) -> Tensor:
    """Sample distinct clusters that are not in `positives`. If too few remain, -1 pads them."""
    priorities = torch.rand(cluster_count + 1, device=positives.device)
    # The extra first element absorbs the writes of unassigned samples, whose cluster is -1.
    priorities = priorities.index_fill(0, positives + 1, -1.0)[1:]
    highest, clusters = priorities.topk(min(sample_count, cluster_count), sorted=False)
    return clusters.where(highest >= 0, -1)


def compute_prototype_logits(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    prototypes: Tensor,
    concentrations: Tensor,
    mask_duplicates: bool = True,
) -> Tensor:
    """Return logits in which row i's target is column i. Cluster -1 is masked in other rows."""
    clusters = torch.cat([positives, negatives])
    indices = clusters.clamp_min(0)
    logits = queries @ (prototypes[indices] / concentrations[indices, None]).T
    mask = clusters < 0
    if mask_duplicates:
        mask = mask | (clusters == positives[:, None])
    columns = torch.arange(len(clusters), device=clusters.device)
    return logits.masked_fill(mask & (columns != columns[: len(positives), None]), -torch.inf)


def compute_loss_and_accuracy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy, and 1.0 where no logit exceeds the target's, else 0.0."""
    target_logits = logits.gather(1, targets[:, None])[:, 0]
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses, (target_logits >= logits.amax(1)).float()
