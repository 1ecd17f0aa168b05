"""The class names of a run, whether or not its dataset is one of this project's."""

from collections.abc import Collection, Sequence
from typing import Any

from ignite_tasks.core.errors import DataError, format_truncated_list
from ignite_tasks.inference.runner import InferenceRunner

DATASET_CLASSES = "dataset_classes"  # in learned.json, for a dataset that does not use `Learned`


def store_dataset_classes(learned: dict[str, Any], classes: Any) -> None:
    """Add the training set's `classes` to `learned`, because its directories may change later."""
    if "classes" not in learned and isinstance(classes, list | tuple):
        learned.setdefault(DATASET_CLASSES, list(map(str, classes)))


def get_run_classes(run: InferenceRunner) -> list[str] | None:
    """The names of the classes that the run was trained on, or None if they have none."""
    learned = run.experiment.learned
    classes = learned.get("classes", learned.get(DATASET_CLASSES))
    if classes is None:
        candidates = (adapter.classes for adapter in run.list_adapters())
        classes = next((names for names in candidates if names is not None), None)
    return list(map(str, classes)) if isinstance(classes, Collection) else None


def check_label_classes(run: InferenceRunner, classes: Sequence[Any] | None) -> None:
    """Refuse a dataset whose labels are indices into other `classes` than the run's."""
    expected = run.experiment.learned.get(DATASET_CLASSES)
    if expected is None or not isinstance(classes, list | tuple):
        return
    if list(map(str, classes)) != expected[: len(classes)]:
        raise DataError(
            f"The evaluated dataset has the classes {format_truncated_list(classes, 10)}, but the "
            f"run was trained on {format_truncated_list(expected, 10)}, so their labels differ."
        )
