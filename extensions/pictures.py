"""Figures that go into the run directory and into TensorBoard."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tensorboardX.proto.summary_pb2 import Summary
from torch import Tensor

from extensions.tensorboard import EventFile
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.protocols import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FRAMES = 8
SHEET_WIDTH, FRAME_WIDTH, LINE_HEIGHT, GAP, TITLE_HEIGHT = 11, 1.3, 0.18, 0.1, 0.35  # inches
CHARACTERS_PER_INCH = 14


def save_picture(run: Run, name: str, figure: Figure) -> None:
    """Write `<name>.png` on rank 0.

    Args:
        run: The trainer, or the argument of an experiment's `evaluate`.
        name: The file's stem, and its tag in TensorBoard.
        figure: The matplotlib figure to save.
    """
    if run.rank != 0:
        return
    path = run.output(f"{name}.png")
    write_figure(path, figure)
    width, height = (round(side) for side in figure.get_size_inches() * figure.dpi)
    image = Summary.Image(height=height, width=width, encoded_image_string=path.read_bytes())
    with closing(EventFile(run.out)) as events:
        events.write_event(0, summary=Summary(value=[Summary.Value(tag=path.stem, image=image)]))


def write_figure(path: Path, figure: Figure) -> None:
    """Write a PNG file, with fonts that cover the figure's text."""
    from extensions.fonts import apply_font_fallback

    apply_font_fallback(figure)
    with write_atomically(path, durable=False) as partial:
        figure.savefig(partial, format="png")


def select_sheet_frames(sample: Tensor, frame_count: int = MAX_FRAMES) -> Tensor:
    """Return up to `frame_count` evenly spaced frames of T x 3 x H x W, as uint8 on the CPU."""
    indices = torch.linspace(0, len(sample) - 1, min(len(sample), frame_count)).long()
    return sample[indices].float().clamp(0, 255).byte().cpu()


def draw_contact_sheet(
    samples: Sequence[Tensor], captions: Sequence[str], title: str = "", min_cell_width: float = 0
) -> Figure:
    """Draw a grid of samples, each with its caption above it.

    Args:
        samples: Results of `select_sheet_frames`.
        captions: Plain text. A line that is wider than its sample loses its middle.
        title: Plain text above the grid.
        min_cell_width: The least width of a sample and its caption, in inches.
    """
    from matplotlib.figure import Figure

    frame_count = max(map(len, samples))
    aspect = min(2, max(sample.shape[2] / sample.shape[3] for sample in samples))
    lines = [str(caption).split("\n") for caption in captions[: len(samples)]]
    caption_height = LINE_HEIGHT * max(map(len, lines))
    cell_width = max(FRAME_WIDTH * frame_count, min_cell_width) + GAP
    cell_height = FRAME_WIDTH * aspect + caption_height + GAP
    column_count = max(1, round(SHEET_WIDTH / cell_width))
    top_margin = TITLE_HEIGHT if title else GAP
    width = GAP + column_count * cell_width
    height = top_margin + math.ceil(len(samples) / column_count) * cell_height
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1))  # one Axes per sample would take most of the time
    axes.set_axis_off()
    axes.text(GAP, TITLE_HEIGHT / 2, title, va="center", size=11, weight="bold", parse_math=False)
    for index, (sample, caption_lines) in enumerate(zip(samples, lines)):
        row, column = divmod(index, column_count)
        left, top = GAP + column * cell_width, top_margin + row * cell_height + caption_height
        strip = sample.permute(2, 0, 3, 1).flatten(1, 2).numpy()
        scale = FRAME_WIDTH * min(1 / sample.shape[3], aspect / sample.shape[2])
        extent = left, left + scale * strip.shape[1], top + scale * strip.shape[0], top
        axes.imshow(strip, extent=extent, interpolation="nearest" if scale > 0.01 else "auto")
        for offset, line in enumerate(reversed(caption_lines)):
            text = _truncate_middle(line, round(CHARACTERS_PER_INCH * (cell_width - GAP)))
            axes.text(left, top - 0.05 - offset * LINE_HEIGHT, text, size=8, parse_math=False)
    axes.set(xlim=(0, width), ylim=(height, 0))
    return figure


def _truncate_middle(text: str, max_width: int) -> str:
    """A wide character, as in Chinese, counts twice."""
    width = len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    if width <= max_width:
        return text
    kept_count = max(1, (max_width - 2) * len(text) // width // 2)
    return f"{text[:kept_count]}…{text[-kept_count:]}"
