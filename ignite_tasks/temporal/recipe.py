"""Builds the network, optimizer and learning rate curve from an experiment's settings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from extensions.curves import Cosine, Curve, Steps, WarmUp
from ignite_tasks.core.errors import UserError, check_choice
from ignite_tasks.temporal.backbone import Backbone
from ignite_tasks.temporal.motionformer import Motionformer
from ignite_tasks.temporal.timesformer import TimeSformer
from ignite_tasks.temporal.vit import Shape
from ignite_tasks.temporal.xvit import XViT

BACKBONES: dict[str, Callable[..., Backbone]] = {
    "timesformer": TimeSformer,
    "motionformer": Motionformer,
    "xvit": XViT,
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, amsgrad=True),
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}


def build_network(
    backbone: str, classes: int, shape: Shape, drop_path: float, legacy_values: bool = True
) -> Backbone:
    """Build a video transformer by name.

    Args:
        backbone: "timesformer", "motionformer" or "xvit".
        classes: The number of classes.
        shape: The dimensions of the network and its input.
        drop_path: The stochastic depth rate of the last block.
        legacy_values: Passed to `Motionformer`; the other backbones have no such option.
    """
    check_choice("backbone", backbone, BACKBONES)
    options: dict[str, Any] = {"legacy_values": legacy_values} if backbone == "motionformer" else {}
    return BACKBONES[backbone](classes, shape, drop_path, **options)


def build_optimizer(
    model: nn.Module, method: str, lr: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Build an optimizer that applies no weight decay to biases and normalization layers.

    Args:
        model: The module whose parameters are optimized.
        method: "adamw" (with AMSGrad), "adam" or "sgd" (with Nesterov momentum 0.9).
        lr: The learning rate.
        weight_decay: The weight decay of matrices, embeddings and class tokens.
    """
    check_choice("method", method, OPTIMIZERS)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return OPTIMIZERS[method](groups, lr=lr)


def lr_curve(
    policy: str,
    epochs: int,
    steps: Sequence[float] = (),
    end: float = 0.0,
    warmup_epochs: float = 0.0,
    warmup_start: float = 0.01,
) -> Curve:
    """Build a learning rate curve for `extensions.Schedule`.

    Args:
        policy: "steps" or "cosine".
        epochs: The length of the cosine in epochs.
        steps: The epochs at which the "steps" policy multiplies the learning rate by 0.1.
        end: The final value of the cosine, as a fraction of the base learning rate.
        warmup_epochs: The length of the linear warm-up; 0 disables it.
        warmup_start: The first value of the warm-up, as a fraction of the base learning rate.
    """
    check_choice("lr_policy", policy, ("steps", "cosine"))
    if not 0 <= warmup_start <= 1:
        raise UserError(
            f"warmup_start must be a fraction of lr in [0, 1], got warmup_start={warmup_start}."
        )
    curve: Curve = Steps(steps, "epoch") if policy == "steps" else Cosine(epochs, "epoch", end=end)
    return WarmUp(warmup_epochs, "epoch", warmup_start, then=curve) if warmup_epochs else curve
