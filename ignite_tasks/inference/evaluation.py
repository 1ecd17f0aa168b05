"""The `evaluate` command's work."""

from pathlib import Path
from typing import Any

from extensions.evaluator import Evaluator
from extensions.pictures import save_picture
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.core.errors import UserError
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.inference.error_analysis import PredictionRecorder, analyze_errors
from ignite_tasks.inference.run_classes import check_label_classes, get_run_classes
from ignite_tasks.inference.runner import InferenceRunner
from ignite_tasks.inference.trained_run import TrainedRun


def evaluate_run(
    trained: TrainedRun,
    worker_count: int | None,
    context: DistributedContext,
    split: str | None = None,
    data: Path | None = None,
) -> None:
    """Print the scores, and write them to evaluation.json.

    Args:
        trained: The run and its weights.
        worker_count: Loader processes, or None for a number that fits the cores.
        context: The device and the ranks.
        split: The split that replaces the validation set.
        data: The absolute path of a list or directory that replaces it.
    """
    with trained.open_runner(context, worker_count, InferenceRunner) as run:
        if split or data:
            _select_samples(run, split, data)
        scores = _compute_scores(run)
        if context.rank == 0:
            path = run.output("evaluation.json")
            write_json(path, scores)
            width = max(map(len, scores), default=0)
            print(*(f"{name:{width}}  {value:g}" for name, value in scores.items()), sep="\n")
            print(f"Result: {Path(trained.run.display_path) / path.name}")


def _select_samples(run: InferenceRunner, split: str | None, data: Path | None) -> None:
    """Switch the dataset in place, because the experiment's `evaluate` refers to that object."""
    adapter = None if run.val_set is None else DatasetAdapter(run.val_set)
    if adapter is None or adapter.select_samples is None:
        raise UserError(
            "--split and --data need a validation set with a method select_samples(split, data), "
            f"got {type(run.val_set).__name__}."
        )
    adapter.select_samples(split, data)


def _compute_scores(run: InferenceRunner) -> dict[str, float]:
    """The experiment's `evaluate`, or else validation; and the metrics of its evaluators."""
    entries = (
        item[0] if isinstance(item, tuple | list) else item for item in run.experiment.extension
    )
    evaluators = [entry for entry in entries if isinstance(entry, Evaluator) and entry.metrics]
    scores: dict[str, float] = {}
    has_predictions = hasattr(run.model, "forward_with_predictions")
    validator = next((evaluator for evaluator in evaluators if evaluator.name == "val"), None)
    if protocol := run.experiment.evaluate:
        scores = _convert_scores(protocol(run))
    elif run.val_set is not None and not validator and has_predictions:
        scores = _validate_classifier(run, run.val_set)
    elif run.val_set is not None and not validator:
        scores = Evaluator().compute_scores(run, run.val_set)
    elif not evaluators:
        raise UserError("The experiment has neither a validation set nor an `evaluate(run)`.")
    for evaluator in evaluators:
        if (dataset := evaluator.get_dataset(run)) is not None:
            scores = scores | evaluator.compute_scores(run, dataset) | scores
    if validator and not protocol and has_predictions and "val/main/accuracy" in scores:
        scores = _validate_classifier(run, validator.get_dataset(run)) | scores
    return scores


def _validate_classifier(run: InferenceRunner, dataset: Any) -> dict[str, float]:
    """Validation, and the error analysis of the same forward passes if each target is a class."""
    adapter, recorder = DatasetAdapter(dataset), PredictionRecorder()
    check_label_classes(run, adapter.classes)
    metrics = {**(adapter.metrics or {}), "predictions": recorder}
    scores = Evaluator(metrics=metrics).compute_scores(run, dataset)
    keys = [key for batch_keys in run.last_pass_keys for key in batch_keys]
    if "val/main/accuracy" not in scores or not (result := recorder.build_predictions(keys)):
        return scores
    predictions, keys = result
    classes = get_run_classes(run) or []
    classes += map(str, range(len(classes), recorder.class_count))  # outputs without a name
    if run.rank == 0:
        # Imported here, because matplotlib would delay the evaluation of other models.
        from extensions import confusion_matrix as plots

        rows = plots.count_predictions(
            predictions.labels.numpy(), predictions.top_classes[:, 0].numpy()
        )
        plotted, title = plots.select_plotted_classes(rows, len(classes))
        save_picture(run, "confusion", plots.plot_class_group(rows, classes, plotted, title))
    return analyze_errors(run, dataset, keys, predictions, classes) | scores


def _convert_scores(scores: Any) -> dict[str, float]:
    try:
        return {
            key: value if isinstance(value, int) else float(value) for key, value in scores.items()
        }
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"`evaluate` must return names and numbers, not {scores!r}.") from None
