"""What a loss function says about its targets and about the weight of its mean."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ignite_tasks.core.errors import UserError

type Loss = Callable[[Tensor, Tensor], Tensor]

DEFAULT_OPTIONS = (("weight", None), ("ignore_index", -100), ("reduction", "mean"))
CATEGORICAL_PARAMETERS = (
    *("input", "target", "weight", "size_average"),
    *("ignore_index", "reduce", "reduction"),
)
CATEGORICAL_FUNCTIONS = (functional.cross_entropy, functional.nll_loss)
CATEGORICAL_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, *CATEGORICAL_FUNCTIONS)
BINARY_LOSSES = (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits)
REGRESSION_LOSSES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)


class CrossEntropyOptions(NamedTuple):
    logits: Tensor  # as the cross entropy got them, which may be flattened or shifted
    labels: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str


class _CrossEntropyRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[CrossEntropyOptions] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in CATEGORICAL_FUNCTIONS:
            arguments: Any = dict(zip(CATEGORICAL_PARAMETERS, args)) | (kwargs or {})
            options = [arguments.get(*pair) for pair in DEFAULT_OPTIONS]
            self.calls.append(
                CrossEntropyOptions(arguments["input"], arguments["target"], *options)
            )
        return function(*args, **(kwargs or {}))


def call_loss(
    loss: Loss, logits: Tensor, labels: Tensor
) -> tuple[Tensor, CrossEntropyOptions | None]:
    """The loss, and the options of torch's cross entropy if it is that or calls it exactly once."""
    if is_loss_among(loss, CATEGORICAL_LOSSES):
        return loss(logits, labels), CrossEntropyOptions(
            logits, labels, *[get_loss_option(loss, *pair) for pair in DEFAULT_OPTIONS]
        )
    recorder = _CrossEntropyRecorder()
    with recorder:
        value = loss(logits, labels)
    return value, recorder.calls[0] if len(recorder.calls) == 1 else None


def select_default_loss(logits: Tensor, labels: Tensor) -> Loss:
    """Cross entropy, except for labels on which it is meaningless, such as those of one logit."""
    has_one_logit, is_per_logit = (
        is_single_logit(logits),
        labels.ndim == 2 and labels.shape == logits.shape,
    )
    if has_one_logit and is_per_logit and labels.is_floating_point():
        return functional.mse_loss
    if has_one_logit or is_per_logit and not labels.is_floating_point():
        return functional.binary_cross_entropy_with_logits
    return functional.cross_entropy


def is_single_logit(logits: Tensor) -> bool:
    return logits.ndim == 1 or logits.shape[1] == 1


def is_loss_among(loss: Any, candidates: tuple[Any, ...]) -> bool:
    function = loss.func if isinstance(loss, functools.partial) else loss
    return any(function is candidate or type(function) is candidate for candidate in candidates)


def get_loss_option(loss: Any, name: str, default: Any) -> Any:
    if isinstance(loss, functools.partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def parse_class_weights(values: Any) -> Tensor | None:
    if values is None:
        return None
    try:
        weights = torch.as_tensor(values, dtype=torch.float32).clone()
    except (TypeError, ValueError):
        weights = torch.zeros(())
    if weights.ndim != 1 or not (weights.isfinite() & (weights >= 0)).all() or not weights.any():
        raise UserError(
            f'class_weights must be "balanced" or a number >= 0 for each class, got {values!r}.'
        )
    return weights


def compute_balanced_weights(labels: Tensor) -> Tensor:
    """samples / (present classes x the class's samples), and 1 for a class without samples."""
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise UserError(f'class_weights="balanced" needs class indices, got {labels.dtype} labels.')
    counts = labels[labels >= 0].bincount()
    return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 1.0)


def check_accepts_weights(loss: Loss) -> None:
    is_cross_entropy = is_loss_among(loss, (functional.cross_entropy, nn.CrossEntropyLoss))
    if not is_cross_entropy or get_loss_option(loss, "weight", None) is not None:
        raise UserError("class_weights needs torch's cross entropy, without a `weight` of its own.")


def add_class_weights(loss: Loss, weights: Tensor) -> Loss:
    """Cross entropy with the options of `loss`, which `check_accepts_weights` has accepted."""
    defaults: Any = (*DEFAULT_OPTIONS, ("label_smoothing", 0.0))
    options = {name: get_loss_option(loss, name, default) for name, default in defaults}
    options["weight"] = weights
    return functools.partial(functional.cross_entropy, **options)
