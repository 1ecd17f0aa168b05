"""A contact sheet of what the model is fed."""

import textwrap
from collections.abc import Sequence

from torch import Tensor

from extensions.extension import PRIORITY_REPORT, Extension
from extensions.pictures import (
    CHARACTERS_PER_INCH,
    FRAME_WIDTH,
    MAX_FRAMES,
    draw_contact_sheet,
    save_picture,
    select_sheet_frames,
)
from ignite_tasks.core.protocols import Trainer


class InputSheet(Extension):
    """Saves `inputs.png` from the first augmented batch, if the training set defines `preview`.

    `preview(*batch)` gives RGB images in 0-255, N x T x 3 x H x W, and N captions. T counts a
    clip's frames or an image's views. For a batch that has no pixels, it gives None.

    Args:
        pictures: The maximum number of frames or views on the sheet.
    """

    priority = PRIORITY_REPORT
    read_only = True
    reads_checkpoints = False

    def __init__(self, pictures: int = 64) -> None:
        self.pictures = pictures

    def trigger(self, trainer: Trainer) -> bool:
        return trainer.iteration == 1 and trainer.train_members.preview is not None

    def __call__(self, trainer: Trainer) -> None:
        preview = trainer.train_members.preview
        if trainer.rank != 0 or preview is None:
            return
        if result := preview(*trainer.get_last_batch()):
            save_input_sheet(trainer, *result, self.pictures)


def save_input_sheet(
    trainer: Trainer, samples: Tensor, captions: Sequence[str], frame_count: int = 64
) -> None:
    """Write `inputs.png` from the result of a dataset's `preview`, with `frame_count` frames."""
    samples = samples[: max(1, frame_count // min(samples.shape[1], MAX_FRAMES))]
    frames = [select_sheet_frames(sample) for sample in samples]
    width = round(CHARACTERS_PER_INCH * FRAME_WIDTH * len(frames[0]))
    lines = [textwrap.fill(str(text), width, max_lines=2, placeholder="...") for text in captions]
    save_picture(trainer, "inputs", draw_contact_sheet(frames, lines))
