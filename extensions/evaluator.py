"""Validation."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from extensions.extension import PRIORITY_WRITER, Extension
from extensions.metrics import MetricSet
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.core.batches import call_with_batch
from ignite_tasks.core.errors import UserError, format_truncated_list, print_note
from ignite_tasks.core.observation import (
    Summary,
    extract_scalars,
    extract_scalars_with_loss,
    is_loss_summed,
    scale_summed_loss,
)
from ignite_tasks.core.protocols import Count, Run, Trainer, Trigger
from ignite_tasks.core.tensors import has_forward


def validate(run: Run, dataset: Any, name: str = "val") -> dict[str, float]:
    """The means of the model's values, with each sample counted once.

    Args:
        run: The trainer, or the argument of an experiment's `evaluate`.
        dataset: The samples to score.
        name: The result's keys are `<name>/main/<key>`.
    """
    return Evaluator(name=name).compute_scores(run, dataset)


class Evaluator(Extension):
    """Logs the means of the model's values as `<name>/main/<key>`, and metrics as `<name>/<key>`.

    Args:
        dataset: The samples to score. The default is the validation set.
        name: The prefix of its keys. One with another name runs beside the default evaluator.
        trigger: When to evaluate.
        metrics: Whole-set metrics of Ignite or torchmetrics, by key.
        output_fn: `output_fn(model, *batch)` gives the metrics' prediction and target.
            `Classifier` needs none.
        model_values: Whether the model is also called with the batch, for its own values. The
            default is True, unless the experiment has `update_model` and there is an `output_fn`.
    """

    priority = PRIORITY_WRITER
    read_only = True
    reads_checkpoints = False
    scores_model = True

    def __init__(
        self,
        dataset: Any = None,
        name: str = "val",
        trigger: Trigger = EVERY_EPOCH,
        *,
        metrics: Mapping[str, Any] | None = None,
        output_fn: Callable[..., Any] | None = None,
        model_values: bool | None = None,
    ) -> None:
        if output_fn and not metrics:
            raise UserError("Evaluator: output_fn feeds `metrics`, but there are none.")
        self.dataset, self.name, self.trigger = dataset, name, trigger
        self.metrics, self.output_fn = MetricSet(metrics or {}), output_fn
        self.model_values = model_values
        self._reported_keys: set[str] = set()

    def get_dataset(self, run: Run) -> Any:
        return run.val_set if self.dataset is None else self.dataset

    def initialize(self, trainer: Trainer) -> None:
        if self.get_dataset(trainer) is None:
            if self.metrics:
                raise UserError("Evaluator has `metrics`, but there is no validation set.")
        elif not self.output_fn:
            if not has_forward(trainer.model):
                raise UserError(
                    "The model has no forward() to validate. Define one that returns a loss, list "
                    "Evaluator(metrics=..., output_fn=...), or set `dataset = train_set, None`."
                )
            if self.metrics and not hasattr(trainer.model, "forward_with_predictions"):
                raise UserError(
                    "Evaluator's `metrics` need output_fn(model, *batch), which returns the "
                    "prediction and the target. Only Classifier needs none."
                )

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        return not has_run

    def __call__(self, trainer: Trainer) -> None:
        if (dataset := self.get_dataset(trainer)) is None:
            return
        scores = self.compute_scores(trainer, dataset)
        for key, value in scores.items():
            is_count = key.endswith("/bad_samples")  # the log sums a Count over the ranks
            trainer.observation[key] = Count(value * (trainer.rank == 0)) if is_count else value
        keys = [key for key, value in scores.items() if not math.isfinite(value)]
        if set(keys) - self._reported_keys and trainer.rank == 0:
            self._reported_keys.update(keys)
            print_note(
                f"{format_truncated_list(keys)} is not finite at update {trainer.iteration}, so it "
                "cannot select the best weights. Check the validation data for NaN or infinity."
            )

    def compute_scores(self, run: Run, dataset: Any) -> dict[str, float]:
        """The scores on `dataset`, each sample counted once. All ranks must call it."""
        summary = Summary()
        self.metrics.reset_metrics()
        has_values = self.model_values
        if has_values is None:
            has_values = not (run.has_custom_update and self.output_fn)

        def run_model(model: Any, *batch: Any) -> tuple[dict[str, Any], Any]:
            if not self.metrics:
                return extract_scalars_with_loss(call_with_batch(model, batch)), None
            if not self.output_fn:
                output, prediction = model.forward_with_predictions(*batch)
                return extract_scalars(output) if has_values else {}, prediction
            values = extract_scalars(call_with_batch(model, batch)) if has_values else {}
            return values, self.output_fn(model, *batch)

        def accumulate_batch(size: int, output: tuple[dict[str, Any], Any]) -> None:
            values, prediction = output
            if is_loss_summed(run.model):
                values = scale_summed_loss(values, size, run.batchsize)
            summary.add_values(values, size)
            self.metrics.update_metrics(prediction)

        failures = run.reduce_batches(dataset, run_model, accumulate_batch)
        scores = {f"main/{key}": mean for key, mean in summary.compute_means().items()}
        scores |= self.metrics.compute_values() | (
            {"bad_samples": len(failures)} if failures else {}
        )
        return {f"{self.name}/{key}": value for key, value in scores.items()}
