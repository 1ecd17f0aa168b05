"""myPCL's test: SVMs fitted on the labelled images, with a confusion matrix and curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from extensions.pictures import save_picture
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.core.errors import DataError, import_extra
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.pcl import svm

MAX_LEGEND_ENTRIES = 20


def svm_report(
    run: Run, labelled: CenterCrops, tested: CenterCrops, costs: Sequence[float] = (0.5,)
) -> dict[str, float]:
    """Fit one-vs-rest SVMs on frozen features, and return their scores on the test images.

    It also writes svm_report.json, confusion.png, pr_curves.png and roc_curves.png.

    Args:
        run: Provides the model and the output directory.
        labelled: The images on which the SVMs are fitted.
        tested: The images on which they are scored.
        costs: Candidates for the SVM's C. Cross-validation on `labelled` selects one.
    """
    from extensions.confusion_matrix import compute_confusion_matrix, plot_confusion_matrix

    metrics, classes = import_extra("sklearn.metrics", "pcl"), list(labelled.images.classes)
    for name, dataset in (("labelled", labelled), ("tested", tested)):
        if (class_count := len(set(dataset.images.labels))) < 2:
            raise DataError(f"svm_report: `{name}` must have >= 2 classes, got {class_count}.")
    (train, labels), (test, test_labels) = (
        svm.extract_svm_features(run, dataset) for dataset in (labelled, tested)
    )
    class_indices = np.arange(len(classes))
    train_targets, test_targets = (
        labels[:, None] == class_indices,
        test_labels[:, None] == class_indices,
    )
    cost = svm.choose_cost(train, train_targets, costs, positive_weight=1)
    scores = svm.compute_decision_scores(train, train_targets, test, cost, positive_weight=1)
    predictions = scores.argmax(1)

    columns = {
        classes[index]: (test_targets[:, index], scores[:, index])
        for index in svm.find_scorable_classes(test_targets)
    }
    ap = {name: svm.compute_average_precision(*column) for name, column in columns.items()}
    auc = {name: float(metrics.roc_auc_score(*column)) for name, column in columns.items()}
    confusion = metrics.confusion_matrix(test_labels, predictions, labels=class_indices)
    if run.rank == 0:
        report = {"classes": classes, "confusion": confusion.tolist(), "ap": ap, "roc_auc": auc}
        write_json(run.output("svm_report.json"), report)
        fractions = compute_confusion_matrix(test_labels, predictions, len(classes))
        save_picture(
            run,
            "confusion",
            plot_confusion_matrix(fractions, classes, class_indices.tolist(), "SVMs"),
        )
        pr = {
            name: metrics.precision_recall_curve(*column)[1::-1] for name, column in columns.items()
        }
        save_picture(run, "pr_curves", _plot_curves(pr, ap, "Recall", "Precision", "steps-post"))
        roc = {name: metrics.roc_curve(*column)[:2] for name, column in columns.items()}
        rates = "False positive rate", "True positive rate"
        save_picture(run, "roc_curves", _plot_curves(roc, auc, *rates, "default"))
    precision, _, f1, _ = metrics.precision_recall_fscore_support(
        test_labels, predictions, average="weighted", zero_division=0
    )
    return {
        "svm/accuracy": float(np.mean(predictions == test_labels)),
        "svm/precision": precision,
        "svm/f1": f1,
        "svm/map": float(np.mean(list(ap.values()))),
        "svm/roc_auc": float(np.mean(list(auc.values()))),
        "svm/cost": cost,
    }


def _plot_curves(
    curves: dict[str, Any], areas: dict[str, float], xlabel: str, ylabel: str, style: str
) -> Any:
    from matplotlib.figure import Figure

    axes: Any = Figure(figsize=(7, 5.5), layout="constrained").add_subplot(
        xlabel=xlabel, ylabel=ylabel
    )
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    lines = [axes.plot(*curve, drawstyle=style)[0] for curve in curves.values()]
    if len(curves) <= MAX_LEGEND_ENTRIES:
        names = [f"{name} ({areas[name]:.3f})".replace("$", r"\$") for name in curves]
        axes.figure.legend(lines, names, loc="outside right upper", title="Class (area)")
    return axes.figure
