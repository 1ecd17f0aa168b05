"""A video that is stored as a directory of numbered images."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch

from ignite_tasks.core.errors import BadSample, UserError
from ignite_tasks.data.image_files import open_image
from ignite_tasks.video.files import FRAME_SUFFIXES


class FrameDirectory(AbstractContextManager["FrameDirectory"]):
    """The counterpart of `VideoFile` for extracted frames.

    Args:
        path: The directory. Its images are ordered by the numbers in their names.
    """

    frame_bytes = None  # unknown

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        names = sorted(
            entry.name
            for entry in self.path.iterdir()
            if entry.suffix.lower() in FRAME_SUFFIXES and not entry.name.startswith((".", "flow_"))
        )
        self._names = sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        self.count = len(names)
        if not names:
            raise BadSample(self.path, "it has no frames")

    @property
    def rate(self) -> float:
        raise UserError(
            f"{self.path} is a directory of frames and has no frame rate. Unset `fps`, and give "
            "segments in the columns start_frame and end_frame."
        )

    @property
    def times(self) -> np.ndarray:
        return np.arange(self.count) / self.rate

    def read(self, indices: Iterable[int]) -> torch.Tensor:
        """Return upright uint8 RGB, T x H x W x 3."""
        images = [np.asarray(open_image(self.path / self._names[index])) for index in indices]
        if len(shapes := {image.shape[:2] for image in images}) > 1:
            raise BadSample(self.path, f"its frames have different sizes: {sorted(shapes)}")
        return torch.from_numpy(np.stack(images))

    def __exit__(self, *error: object) -> None:
        """No file stays open."""
