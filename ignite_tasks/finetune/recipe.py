"""The choices that `experiments/finetune.py` makes for the machine and the data at hand."""

from typing import Any

import torch

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.import_context import get_import_context
from ignite_tasks.data.learned import Learned
from ignite_tasks.finetune.datasets import SnippetDataset
from ignite_tasks.finetune.network import FinetuneNetwork

FRAME_BUDGET = 6000  # training frames that a frozen backbone encodes, if one view fits in it
MAX_VIEWS = 4
BACKBONE_WEIGHT_DECAY = 0.05


def select_freezing(freeze_backbone: bool | None) -> bool:
    """Return the setting, or for None whether the run has started without a GPU.

    The run stores the choice, so that it also holds for a resume on another device.
    """
    if freeze_backbone not in (None, True, False):
        raise UserError(f"freeze_backbone must be True, False or None, got {freeze_backbone!r}.")
    if freeze_backbone is not None:
        return bool(freeze_backbone)
    return Learned("freeze_backbone", lambda: not get_import_context().uses_gpu).value


def select_view_count(
    views: int | None, train_set: SnippetDataset, network: FinetuneNetwork
) -> int | None:
    """Return the setting, or for None as many views as fit in FRAME_BUDGET, up to MAX_VIEWS."""

    def divide_budget() -> int:
        frame_count = train_set.snippets * (network.encoder.backbone.clip_length or 1)
        return max(1, min(MAX_VIEWS, FRAME_BUDGET // (frame_count * len(train_set))))

    if not network.is_frozen and views is not None:
        raise UserError("`views` counts cached views, so it needs freeze_backbone=True.")
    return Learned("views", divide_budget).value if network.is_frozen and views is None else views


def build_optimizers(
    network: FinetuneNetwork,
    label_type: str,
    lr: float,
    weight_decay: float,
    backbone_lr: float,
    layer_decay: float,
) -> dict[str, torch.optim.Optimizer]:
    """Build SGD for the head, and AdamW with layer-wise rates for a backbone that is not frozen.

    Unlike Adam, SGD preserves the weights that the network gives its blocks of features.

    Args:
        network: The model to train.
        label_type: Scales the head's steps to the curvature of its loss.
        lr: The head's learning rate.
        weight_decay: The head's. The backbone's matrices get BACKBONE_WEIGHT_DECAY.
        backbone_lr: The learning rate of the backbone's last block.
        layer_decay: The first block's learning rate, as a fraction of the last one's. The rates
            between them form a geometric series, whatever the depth.
    """
    if not 0 < layer_decay <= 1:
        raise UserError(f"layer_decay must be > 0 and <= 1, got layer_decay={layer_decay}.")
    head = network.head
    # Binary cross entropy is a mean over the classes, and a squared error is steeper than either.
    factor = {"class": 1, "multilabel": head.out_features, "regression": 0.1}[label_type]
    groups: list[dict[str, Any]] = [
        {"params": [head.weight], "weight_decay": weight_decay / factor},
        {"params": [head.bias]},
    ]
    optimizers: dict[str, Any] = {"head": torch.optim.SGD(groups, lr * factor, momentum=0.9)}
    if network.is_frozen:
        return optimizers
    layers, groups = network.encoder.backbone.list_layers(), []
    for depth, layer in enumerate(reversed(layers)):
        rate = backbone_lr * layer_decay ** (depth / max(1, len(layers) - 1))
        for is_matrix in (True, False):
            if parameters := [p for p in layer if (p.ndim > 1) == is_matrix]:
                decay = BACKBONE_WEIGHT_DECAY * is_matrix
                groups.append({"params": parameters, "lr": rate, "weight_decay": decay})
    return optimizers | {"backbone": torch.optim.AdamW(groups)}
