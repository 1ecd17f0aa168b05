"""PNG plots of the log."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from extensions.log_reader import LogReader
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.log_table import TIMINGS
from ignite_tasks.core.protocols import Trainer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_REDRAW_INTERVAL = 30.0  # seconds; drawing takes longer than a small model's epoch
MAX_REDRAW_TIME_FRACTION = 0.02
MAX_AXES_COUNT = 24  # per-class scores can number thousands
MAX_SHARED_SCALE_RATIO = 10.0
LOSS_FILE, ACCURACY_FILE = DEFAULT_PLOT_FILES = ("loss.png", "accuracy.png")
Log = Sequence[dict[str, Any]]


class PlotReport(LogReader):
    """Plots logged values during training and at its end.

    Args:
        y_keys: The log keys to plot. Keys whose magnitudes differ more than tenfold get separate
            axes. By default, loss.png has the losses and accuracy.png has the accuracies and
            every other validation score, with one axes per score.
        x_key: The log key of the x axis.
        filename: The file for `y_keys`, in the run directory.
    """

    read_only = True
    reads_checkpoints = False

    def __init__(
        self,
        y_keys: str | Sequence[str] | None = None,
        x_key: str = "iteration",
        filename: str = "plot.png",
    ) -> None:
        self.y_keys = [y_keys] if isinstance(y_keys, str) else y_keys
        self.x_key, self.filename = x_key, filename
        self._next_draw_time = 0.0
        self._trainer: Trainer | None = None

    def initialize(self, trainer: Trainer) -> None:
        super().initialize(trainer)
        self._trainer = trainer
        self._next_draw_time = time.monotonic() + MIN_REDRAW_INTERVAL / 10

    def show_entry(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        start_time = time.monotonic()
        if start_time >= self._next_draw_time:
            self._write_plots(trainer)
            end_time = time.monotonic()
            interval = max(MIN_REDRAW_INTERVAL, (end_time - start_time) / MAX_REDRAW_TIME_FRACTION)
            self._next_draw_time = end_time + interval

    def finalize(self) -> None:
        if self._trainer and self._trainer.rank == 0:
            self._write_plots(self._trainer)

    def _write_plots(self, trainer: Trainer) -> None:
        for filename, key_groups in self._select_key_groups(trainer.log).items():
            if key_groups:
                figure = _build_figure(trainer.out.name, trainer.log, self.x_key, key_groups)
                with write_atomically(trainer.out / filename, durable=False) as partial_path:
                    figure.savefig(partial_path, format="png")

    def _select_key_groups(self, log: Log) -> dict[str, list[list[str]]]:
        """Map each file name to the keys of each of its axes."""
        logged_keys = list(dict.fromkeys(key for entry in log for key in entry))
        if self.y_keys:
            keys = [key for key in self.y_keys if key in logged_keys]
            return {self.filename: _group_by_scale(keys, log)}
        plots: dict[str, list[list[str]]] = {LOSS_FILE: [], ACCURACY_FILE: []}
        for name, keys in _group_by_score_name(logged_keys).items():
            is_validated = any(key.startswith("val/") for key in keys)
            if name.endswith("loss"):
                plots[LOSS_FILE].append(keys)
            elif name.endswith("accuracy") or (is_validated and not name.endswith(TIMINGS)):
                plots[ACCURACY_FILE].append(keys)
        return plots


def _group_by_score_name(keys: Sequence[str]) -> dict[str, list[str]]:
    """Pair the training and validation keys of each score."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(key.removeprefix("val/").removeprefix("main/"), []).append(key)
    return groups


def _group_by_scale(keys: Sequence[str], log: Log) -> list[list[str]]:
    groups: list[tuple[float, list[str]]] = []
    for score_keys in _group_by_score_name(keys).values():
        values = (entry.get(key) for entry in log for key in score_keys)
        scale = max((abs(v) for v in values if v is not None and math.isfinite(v)), default=0.0)
        for group_scale, group_keys in groups:
            if max(scale, group_scale) <= MAX_SHARED_SCALE_RATIO * min(scale, group_scale):
                group_keys.extend(score_keys)
                break
        else:
            groups.append((scale, score_keys))
    return [group_keys for _, group_keys in groups]


def _build_figure(title: str, log: Log, x_key: str, key_groups: list[list[str]]) -> "Figure":
    from matplotlib.figure import Figure  # the import takes 0.5 s, and a short run may not need it

    if len(key_groups) > MAX_AXES_COUNT:
        title += f" (the first {MAX_AXES_COUNT} of {len(key_groups)} scores)"
        key_groups = key_groups[:MAX_AXES_COUNT]
    column_count = min(math.ceil(math.sqrt(len(key_groups))), 4)
    row_count = math.ceil(len(key_groups) / column_count)
    width, height = (7, 4.2) if len(key_groups) == 1 else (4.8 * column_count, 3.4 * row_count)
    figure = Figure(figsize=(width, height))
    # Fixed margins, in inches: a layout engine would double the time of a redraw.
    margins = {"left": 0.8 / width, "right": 1 - 0.2 / width}
    margins |= {"bottom": 0.55 / height, "top": 1 - 0.45 / height}
    grid = figure.add_gridspec(row_count, column_count, wspace=0.22, hspace=0.25, **margins)
    figure.suptitle(title, y=1 - 0.12 / height, parse_math=False)
    for index, keys in enumerate(key_groups):
        _draw_curves(figure.add_subplot(grid[index]), log, x_key, keys)
    return figure


def _draw_curves(axes: "Axes", log: Log, x_key: str, keys: list[str]) -> None:
    from matplotlib.ticker import MaxNLocator

    for key in keys:
        entries = [entry for entry in log if key in entry and x_key in entry]
        x, y = [entry[x_key] for entry in entries], [entry[key] for entry in entries]
        axes.plot(x, y, marker="." if len(x) < 60 else None)
    axes.set_xlabel(x_key, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.3)
    labels = [key.replace("$", r"\$") for key in keys]
    # loc="best" tests every point against every candidate position.
    axes.legend(axes.lines, labels, loc="best" if len(log) <= 1000 else "upper right")
