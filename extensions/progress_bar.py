"""The bar on the terminal, and the file from which `report` reads a live run's progress."""

import math
import sys
import time

from tqdm import tqdm

from extensions.extension import PRIORITY_REPORT, Extension
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.core.protocols import Trainer

FILE_INTERVAL = 5.0  # seconds


class ProgressBar(Extension):
    """Shows the position, the rate and the time left. It is quiet unless output is a terminal.

    Args:
        interval: Seconds between redraws.
    """

    priority = PRIORITY_REPORT - 1  # redrawn below the table's new row
    read_only = True
    reads_checkpoints = False

    def __init__(self, interval: float = 0.2) -> None:
        self.interval = interval
        self._trainer: Trainer | None = None
        self._bar: tqdm | None = None
        self._next_draw_time = self._next_write_time = 0.0
        self._start: tuple[float, float, int] | None = None

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # The bar bypasses sys.stderr, which is copied into train.log.
        terminal = sys.__stderr__
        if trainer.rank == 0 and terminal and terminal.isatty() and sys.stdout.isatty():
            self._bar = tqdm(
                total=1,
                file=terminal,
                leave=False,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
            )

    def __call__(self, trainer: Trainer) -> None:
        now = time.monotonic()
        if now < self._next_draw_time or trainer.rank != 0:
            return
        self._next_draw_time = now + self.interval
        fraction = trainer.completed_fraction
        rate, seconds_left = self._estimate_remaining_time(trainer, fraction or 0.0, now)
        if self._bar is not None:
            self._bar.n = fraction or 0
            parts = [f"update {trainer.iteration:,}"]
            if math.isfinite(trainer.max_epoch):
                parts = [f"epoch {trainer.epoch_detail:.2f}/{trainer.max_epoch}"]
            parts += [f"{rate:,.0f} samples/s"] if rate else []
            parts += [f"{tqdm.format_interval(seconds_left)} left"] if seconds_left else []
            self._bar.set_description_str(", ".join(parts))
        if now >= self._next_write_time:
            self._next_write_time = now + FILE_INTERVAL
            self._write_progress(trainer, seconds_left)

    def _estimate_remaining_time(
        self, trainer: Trainer, fraction: float, now: float
    ) -> tuple[float, float | None]:
        """Samples per second and seconds left, measured after the first update, which compiles."""
        self._start = self._start or (now, fraction, trainer.progress.sample)
        start_time, start_fraction, start_sample = self._start
        seconds = now - start_time
        rate = (trainer.progress.sample - start_sample) / seconds if seconds else 0.0
        if fraction == start_fraction:
            return rate, None
        return rate, seconds * (1 - fraction) / (fraction - start_fraction)

    def _write_progress(self, trainer: Trainer, seconds_left: float | None) -> None:
        progress = {"epoch": trainer.epoch_detail, "seconds_left": seconds_left}
        write_json(trainer.out / "progress.json", progress, durable=False)

    def finalize(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._trainer and self._trainer.rank == 0:
            self._write_progress(self._trainer, None)
