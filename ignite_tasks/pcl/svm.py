"""One-vs-rest linear SVMs on frozen features, and their scores."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ignite_tasks.core.errors import UserError, import_extra
from ignite_tasks.core.protocols import Run
from ignite_tasks.pcl.knn import extract_labelled_features

FOLD_COUNT = 3


def extract_svm_features(run: Run, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    features, labels = extract_labelled_features(run, dataset)
    return (features / (features.norm(dim=1, keepdim=True) + 1e-5)).double().numpy(), labels.numpy()


def compute_average_precision(targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the precision envelope, evaluated at every recall step."""
    metrics = import_extra("sklearn.metrics", "pcl")
    precision, recall, _ = metrics.precision_recall_curve(targets, scores)  # recall decreases
    return float(-np.diff(recall) @ np.maximum.accumulate(precision)[:-1])


def find_scorable_classes(targets: np.ndarray) -> np.ndarray:
    """Return the classes with positives and negatives. `targets` is boolean, samples x classes."""
    return np.flatnonzero(targets.any(0) & ~targets.all(0))


def compute_mean_average_precision(targets: np.ndarray, scores: np.ndarray) -> float:
    precisions = [
        compute_average_precision(targets[:, column], scores[:, column])
        for column in find_scorable_classes(targets)
    ]
    return float(np.mean(precisions))


def compute_decision_scores(
    train: np.ndarray, targets: np.ndarray, test: np.ndarray, cost: float, positive_weight: float
) -> np.ndarray:
    """Return test samples x classes. A class without training examples has the lowest score."""
    svm, errors = (import_extra(f"sklearn.{name}", "pcl") for name in ("svm", "exceptions"))
    scores = np.full((len(test), targets.shape[1]), np.finfo(np.float32).min, np.float64)
    classifier = svm.LinearSVC(
        C=cost, class_weight={1: positive_weight, 0: 1}, tol=1e-4, max_iter=2000, random_state=0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.ConvergenceWarning)  # the protocol fixes max_iter
        for column in find_scorable_classes(targets):
            fitted = classifier.fit(train, targets[:, column].astype(int))
            scores[:, column] = fitted.decision_function(test)
    return scores


def choose_cost(
    train: np.ndarray, targets: np.ndarray, costs: Sequence[float], positive_weight: float
) -> float:
    """Return the cost with the highest cross-validated mAP on the training samples."""
    if not costs or min(costs) <= 0:
        raise UserError(f"svm_costs must be a list of numbers > 0, got svm_costs={costs}.")
    if len(costs) == 1:
        return costs[0]
    # Round-robin assignment in class order stratifies the folds.
    folds = np.argsort(np.argsort(targets.argmax(1), kind="stable")) % FOLD_COUNT

    def compute_validation_map(cost: float) -> float:
        scores = np.zeros(targets.shape)
        for fold in np.unique(folds):
            in_fold = folds == fold
            scores[in_fold] = compute_decision_scores(
                train[~in_fold], targets[~in_fold], train[in_fold], cost, positive_weight
            )
        return compute_mean_average_precision(targets, scores)

    return max(costs, key=compute_validation_map)
