"""Plots of the multi-view test: confusion matrices, and the frequent predictions per class."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from extensions.confusion_matrix import (
    MAX_PLOTTED_CLASSES,
    count_predictions,
    plot_class_group,
    select_plotted_classes,
    truncate_class_name,
)
from extensions.pictures import save_picture
from ignite_tasks.core.errors import DataError
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.classes import ClassTable
from ignite_tasks.data.files import read_json, read_lines

MAX_BAR_COUNT = 10
COLUMNS, PANELS_PER_PAGE = 4, 24


def read_groups(path: str | Path, classes: Sequence[str]) -> dict[str, list[int]]:
    """Return the class indices of each group that gets a separate matrix.

    The file has a class name on each line, or is JSON: a list of names, or parents to lists.
    """
    path = Path(path).expanduser()
    is_json = path.suffix.lower() == ".json"
    content = read_json(path) if is_json else [line for _, line in read_lines(path)]
    table = ClassTable(classes, "the run's classes")
    groups = content if isinstance(content, dict) and content else {"subset": content}
    for group, names in groups.items():
        if not (names and isinstance(names, list) and all(isinstance(n, str) for n in names)):
            raise DataError(f"In {path}, {group!r} must be a list of one class name or more.")
    if (size := max(map(len, groups.values()))) > MAX_PLOTTED_CLASSES:
        raise DataError(f"In {path}, a group may have {MAX_PLOTTED_CLASSES} classes, got {size}.")
    return {
        group: list(dict.fromkeys(table.get_index(name, path) for name in names))
        for group, names in groups.items()
    }


def save_confusion(
    run: Run,
    labels: np.ndarray,
    predictions: np.ndarray,
    classes: Sequence[str],
    groups: dict[str, list[int]],
) -> None:
    """Write `confusion.png`, one matrix per group, and the pages `class_predictions_<N>.png`.

    Above MAX_PLOTTED_CLASSES, the plots show the classes with the most errors, so that time and
    memory stay linear in the number of classes.
    """
    rows = count_predictions(labels, predictions)
    plotted, title = select_plotted_classes(rows, len(classes))
    save_picture(run, "confusion", plot_class_group(rows, classes, plotted, title))
    for number, (group, class_indices) in enumerate(groups.items(), start=1):
        name = re.sub(r"\W+", "_", group, flags=re.ASCII)[:40]
        figure = plot_class_group(rows, classes, class_indices, group)
        save_picture(run, f"confusion_{number}_{name}", figure)
    pages = plot_prediction_pages({i: rows[i] for i in plotted if i in rows}, classes)
    for number, figure in enumerate(pages, start=1):
        save_picture(run, f"class_predictions_{number}", figure)


def plot_prediction_pages(
    rows: dict[int, Counter[int]], classes: Sequence[str]
) -> Iterator[Figure]:
    """Yield pages with a panel of the most frequent predictions per class. Green is correct."""
    bar_count = min(MAX_BAR_COUNT, max(map(len, rows.values())))
    style: dict[str, Any] = {"va": "center", "size": 8, "parse_math": False}
    for page in itertools.batched(rows, PANELS_PER_PAGE):
        column_count = min(COLUMNS, len(page))
        height = math.ceil(len(page) / COLUMNS) * (bar_count + 2)
        figure = Figure(figsize=(4.5 * column_count, 0.2 * height))
        # One Axes per class would take most of the time.
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.03, column_count), ylim=(height, -1))
        axes.set_axis_off()
        for panel_index, label in enumerate(page):
            left, top = panel_index % column_count, panel_index // column_count * (bar_count + 2)
            heading = f"{label}: {truncate_class_name(classes[label])}"
            axes.text(left, top, heading, weight="bold", **style)
            ranked, counts = zip(*rows[label].most_common(bar_count))
            lines, fractions = (
                top + 1 + np.arange(len(ranked)),
                np.array(counts) / rows[label].total(),
            )
            colors = ["#a1d99b" if other == label else "#fdd0a2" for other in ranked]
            axes.barh(lines, 0.94 * fractions, left=left, color=colors)
            for line, fraction, other in zip(lines.tolist(), fractions, ranked):
                text = f"{fraction:.0%}  {truncate_class_name(classes[other])}"
                axes.text(left + 0.01, line, text, **style)
        yield figure
