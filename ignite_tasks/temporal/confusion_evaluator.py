"""Validation that also plots the confusion matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from extensions.evaluator import Evaluator
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer, Trigger


class ConfusionEvaluator(Evaluator):
    """Replaces the default evaluator, and plots the confusion matrix of the same forward passes.

    Each validation writes `val_confusion_<epoch>.png` to the run directory and to TensorBoard.

    Args:
        classes: The class names, in label order.
        trigger: When to validate.
    """

    read_only = True
    reads_checkpoints = False

    def __init__(self, classes: Sequence[str], trigger: Trigger = EVERY_EPOCH) -> None:
        self.classes, self._recorder = classes, _PredictionRecorder()
        super().__init__(trigger=trigger, metrics={"confusion": self._recorder})

    def __call__(self, trainer: Trainer) -> None:
        super().__call__(trainer)
        if trainer.rank != 0 or not self._recorder.batches:
            return
        # matplotlib is imported here, because it would delay every command that loads the task.
        from extensions.confusion_matrix import compute_confusion_matrix, plot_confusion_matrix
        from extensions.pictures import save_picture

        labels, predictions = torch.cat(self._recorder.batches, 1).numpy()
        matrix = compute_confusion_matrix(labels, predictions, len(self.classes))
        title = f"Validation after {trainer.iteration} updates"
        figure = plot_confusion_matrix(matrix, self.classes, list(range(len(matrix))), title)
        save_picture(trainer, f"val_confusion_{trainer.epoch_detail:g}", figure)


class _PredictionRecorder:
    """A metric that logs nothing, and stores the labels and predicted classes of each batch."""

    def __init__(self) -> None:
        self.batches: list[Tensor] = []

    def reset(self) -> None:
        self.batches.clear()

    def update(self, output: tuple[Tensor, Tensor]) -> None:
        logits, labels = output
        if labels.ndim != 1 or labels.is_floating_point():
            raise UserError(
                f"ConfusionEvaluator requires class indices, got {labels.dtype} labels of shape "
                f"{list(labels.shape)}."
            )
        self.batches.append(torch.stack([labels, logits.argmax(1)]))

    def compute(self) -> dict[str, float]:
        return {}
