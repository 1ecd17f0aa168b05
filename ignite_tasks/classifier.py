"""The loss wrapper for networks that give logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.core.errors import UserError
from ignite_tasks.data.labels import read_labels
from ignite_tasks.losses import (
    BINARY_LOSSES,
    CATEGORICAL_LOSSES,
    REGRESSION_LOSSES,
    CrossEntropyOptions,
    Loss,
    add_class_weights,
    call_loss,
    check_accepts_weights,
    compute_balanced_weights,
    get_loss_option,
    is_loss_among,
    is_single_logit,
    parse_class_weights,
    select_default_loss,
)
from ignite_tasks.mixing import mix_batch


class Classifier(nn.Module):
    """Called as `model(*inputs, labels)`, it gives `loss` and `accuracy`, from 0 to 1.

    Labels are class indices or class probabilities. Other targets, as in regression or multi-label
    classification, give no accuracy. Class weights and ignored labels of torch's cross entropy are
    reported as `loss/weight` and `accuracy/weight`, so that no result depends on how a batch is
    split.

    Args:
        network: Maps the inputs to logits.
        loss: A function of the logits and labels. The default depends on the labels: binary
            cross entropy for bool B x C (multi-label), mean squared error for float B x 1
            (regression), and binary cross entropy for any other labels of a single logit.
        topk: With 5, `top5_accuracy` is given too.
        mixup: Blends pairs of training samples, with a ratio from Beta(mixup, mixup). 0 is off.
        cutmix: Likewise, but pastes a box. With both, each is used for half of the batches.
        class_weights: Each class's factor in the training loss, which must be cross entropy.
            "balanced" makes them inversely proportional to the training set's class counts.
    """

    loss_weights: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        loss: Loss = functional.cross_entropy,
        topk: int | None = None,
        *,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        class_weights: Sequence[float] | Tensor | str | None = None,
    ) -> None:
        super().__init__()
        self.network, self.loss, self.topk = network, loss, topk
        for name, value in (("mixup", mixup), ("cutmix", cutmix)):
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise UserError(f"Classifier: {name} must be a number >= 0, got {name}={value!r}.")
        self.mixup, self.cutmix = mixup, cutmix
        self.is_balanced = isinstance(class_weights, str) and class_weights == "balanced"
        if class_weights is not None:
            check_accepts_weights(loss)
        weights = None if self.is_balanced else parse_class_weights(class_weights)
        self.register_buffer("loss_weights", weights, persistent=False)

    def prepare_training(self, train_set: Any) -> None:
        """Count the labels for class_weights="balanced". The trainer calls it."""
        if self.is_balanced:
            weights = compute_balanced_weights(read_labels(train_set))
            self.loss_weights = weights.to(next(self.parameters()).device)

    @property
    def loss_reduction(self) -> str:
        return get_loss_option(self.loss, "reduction", "mean")

    def forward(self, *batch: Tensor) -> dict[str, Tensor]:
        *inputs, labels = batch
        if not inputs:
            raise UserError("Classifier takes batches of (*inputs, labels), but got a single item.")
        kept_fraction = None
        if self.training and (self.mixup or self.cutmix):
            if len(inputs) > 1:
                raise UserError(f"mixup and cutmix need one input, got {len(inputs)} and labels.")
            inputs[0], kept_fraction = mix_batch(inputs[0], self.mixup, self.cutmix)
        logits = self.network(*inputs)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        values = self._score_logits(logits, labels)
        if kept_fraction is None:
            return values
        others = self._score_logits(logits, labels.roll(1, 0))
        return {
            key: torch.lerp(others[key], value, kept_fraction.to(value.dtype))
            for key, value in values.items()
        }

    def _get_loss(self, logits: Tensor, labels: Tensor) -> Loss:
        weights = self.loss_weights
        if not self.training or weights is None and not self.is_balanced:
            return self.loss
        if weights is None:
            raise UserError('class_weights="balanced" needs a call of prepare_training(train_set).')
        if is_single_logit(logits) or labels.dtype == torch.bool:
            raise UserError("class_weights needs one logit per class, and one class per sample.")
        if (missing_count := logits.shape[1] - len(weights)) > 0 and self.is_balanced:
            weights = functional.pad(weights, (0, missing_count), value=1.0)
        elif missing_count:
            raise UserError(
                f"class_weights has {len(weights)} values for {logits.shape[1]} logits."
            )
        return add_class_weights(self.loss, weights.to(logits.dtype))

    def _score_logits(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        loss = self._get_loss(logits, labels)
        has_target_per_logit = is_single_logit(logits) or labels.shape == logits.shape
        if not has_target_per_logit:
            value, options = call_loss(loss, logits, labels)
            return {"loss": value} | self._score_class_indices(logits, labels, options)
        if is_default_loss := loss is functional.cross_entropy:
            loss = select_default_loss(logits, labels)
        needs_conversion = is_default_loss or labels.dtype == torch.bool
        targets = labels.reshape(logits.shape).to(logits.dtype) if needs_conversion else labels
        return {"loss": loss(logits, targets)} | self._score_float_targets(logits, labels, loss)

    def forward_with_predictions(self, *batch: Tensor) -> tuple[Any, tuple[Tensor, Tensor]]:
        """The output of `forward`, and the logits and labels for whole-set metrics."""
        outputs: list[Tensor] = []
        with self.network.register_forward_hook(lambda _, __, output: outputs.append(output)):
            values = self(*batch)
        return values, (outputs[-1], batch[-1])

    def _score_class_indices(
        self, logits: Tensor, labels: Tensor, options: CrossEntropyOptions | None
    ) -> dict[str, Tensor]:
        if options and options.logits.shape != logits.shape and options.logits.ndim > 1:
            logits, labels = options.logits, options.labels
        if labels.is_floating_point() or labels.numel() != logits.numel() // logits.shape[1]:
            return {}
        labels = labels.reshape(logits.shape[0], *logits.shape[2:])
        if options:
            is_counted = labels != options.ignore_index
        else:  # a label that is no class index can only be one that the loss ignores
            is_counted = (labels >= 0) & (labels < logits.shape[1])
        count = is_counted.sum(dtype=torch.float32)
        can_hit_ignored = options and options.ignore_index >= 0
        values = {}
        for name, hits in _find_hits(logits, labels, self.topk).items():
            values[name] = (hits & is_counted if can_hit_ignored else hits).sum() / count
            values[f"{name}/weight"] = count
        if options and options.reduction == "mean":
            if options.weight is not None:
                count = (options.weight[(labels * is_counted).long()] * is_counted).sum()
            values["loss/weight"] = count
        return values

    def _score_float_targets(self, logits: Tensor, labels: Tensor, loss: Loss) -> dict[str, Tensor]:
        has_one_logit, is_binary = is_single_logit(logits), is_loss_among(loss, BINARY_LOSSES)
        is_multilabel = not has_one_logit and (is_binary or labels.dtype == torch.bool)
        if (
            is_multilabel
            or is_loss_among(loss, REGRESSION_LOSSES)
            or labels.numel() != logits.numel()
        ):
            return {}
        values = compute_accuracies(logits, labels, self.topk)
        if is_binary or is_loss_among(loss, CATEGORICAL_LOSSES):
            return values
        # With any other loss, a batch counts only if its targets are classes or distributions.
        if has_one_logit:
            is_class = (labels == 0) | (labels == 1)
        else:
            is_class = (labels.amin(1) >= 0) & ((labels.sum(1) - 1).abs() < 1e-3)
        count = is_class.all() * float(len(labels))
        return values | {f"{name}/weight": count for name in values}


def compute_accuracies(
    logits: Tensor, labels: Tensor, topk: int | None = None
) -> dict[str, Tensor]:
    """The fractions of samples whose label scores highest, and among the `topk` highest."""
    return {name: hits.float().mean() for name, hits in _find_hits(logits, labels, topk).items()}


def _find_hits(logits: Tensor, labels: Tensor, topk: int | None) -> dict[str, Tensor]:
    logits = logits.detach()
    if is_single_logit(logits):
        return {"accuracy": (logits.flatten() > 0) == (labels.flatten() > 0.5)}
    if labels.shape == logits.shape:
        labels = labels.argmax(1)
    hits = {"accuracy": logits.argmax(1) == labels}
    if topk:
        highest = logits.topk(min(topk, logits.shape[1]), dim=1).indices
        hits[f"top{topk}_accuracy"] = (highest == labels.unsqueeze(1)).any(1)
    return hits
