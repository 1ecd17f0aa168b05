"""Computes and plots a confusion matrix."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

MAX_PLOTTED_CLASSES = 720
MAX_LABELLED_CLASSES = 40  # classes on a matrix's axes; more get their numbers
MAX_ANNOTATED_CLASSES = 12  # classes whose values fit in the cells


def compute_confusion_matrix(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Row i is how the samples of class i were predicted. It sums to 1, or to 0 without samples."""
    counts = np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1)
    return counts / counts.sum(1, keepdims=True).clip(min=1)


def plot_confusion_matrix(
    matrix: np.ndarray, classes: Sequence[str], class_indices: list[int], title: str
) -> Figure:
    """Plot the rows and columns `class_indices` of a matrix over all `classes`."""
    submatrix = matrix[np.ix_(class_indices, class_indices)]
    return plot_submatrix(submatrix, classes, class_indices, title)


def count_predictions(labels: np.ndarray, predictions: np.ndarray) -> dict[int, Counter[int]]:
    """Return the sparse confusion matrix: the counts of predictions for each true class."""
    rows: dict[int, Counter[int]] = defaultdict(Counter)
    for label, prediction in sorted(zip(labels.tolist(), predictions.tolist())):
        rows[label][prediction] += 1
    return dict(rows)


def plot_class_group(
    rows: dict[int, Counter[int]], classes: Sequence[str], class_indices: list[int], title: str
) -> Figure:
    positions = {index: position for position, index in enumerate(class_indices)}
    matrix = np.zeros((len(positions), len(positions)))
    for label in positions.keys() & rows.keys():
        for prediction in positions.keys() & rows[label].keys():
            fraction = rows[label][prediction] / rows[label].total()
            matrix[positions[label], positions[prediction]] = fraction
    return plot_submatrix(matrix, classes, class_indices, title)


def select_plotted_classes(
    rows: dict[int, Counter[int]], class_count: int
) -> tuple[list[int], str]:
    """Return all classes, or the MAX_PLOTTED_CLASSES with the most errors, and a title."""
    if class_count <= MAX_PLOTTED_CLASSES:
        return list(range(class_count)), "All classes"
    ranked = sorted(rows, key=lambda label: rows[label][label] - rows[label].total())
    plotted = sorted(ranked[:MAX_PLOTTED_CLASSES])
    return plotted, f"The {len(plotted)} of {class_count} classes with the most errors"


def plot_submatrix(
    submatrix: np.ndarray, classes: Sequence[str], class_indices: list[int], title: str
) -> Figure:
    """Plot a matrix over `class_indices`. A row sums to less than 1 if other classes occur."""
    names = [truncate_class_name(classes[index]) for index in class_indices]
    named = len(class_indices) <= MAX_LABELLED_CLASSES
    side = min(4 + 0.15 * len(class_indices), 12) + named * 0.06 * max(map(len, names))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted class", ylabel="True class")
    axes.set_title(title, parse_math=False)
    image = axes.imshow(submatrix, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, label="Fraction of the true class's samples", shrink=0.7)
    tick_indices = range(
        0, len(class_indices), 1 if named else math.ceil(len(class_indices) / MAX_LABELLED_CLASSES)
    )
    ticks = names if named else [str(class_indices[index]) for index in tick_indices]
    axes.set_xticks(tick_indices, ticks, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(tick_indices, ticks, fontsize=8, parse_math=False)
    if len(class_indices) <= MAX_ANNOTATED_CLASSES:
        for (row, column), share in np.ndenumerate(submatrix):
            color = "white" if share > 0.5 else "black"
            axes.text(column, row, f"{share:.2f}", ha="center", va="center", color=color, size=8)
    return figure


def truncate_class_name(name: str) -> str:
    """Remove the middle of a long name, because such names tend to differ at their ends."""
    return name if len(name) <= 58 else f"{name[:30]}...{name[-25:]}"
