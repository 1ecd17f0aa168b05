"""The label and the certified radius of an image file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.image_files import open_image
from ignite_tasks.lipschitz.certificate import Certifier
from ignite_tasks.lipschitz.input_range import UNIT_RANGE, check_input_range
from ignite_tasks.lipschitz.operators import check_method

IMAGE_MODES = {1: "L", 3: "RGB"}


class CertifiedPrediction:
    """An experiment's `predict`. The radius is around the network's input, after `transform`.

    Args:
        classes: The class names. None reports class indices.
        method: How convolutions are bounded: "fourier", "exact" or "power".
        transform: Maps a C x H x W image in [0, 1] to the network's input. It is required if the
            model's `input_range` is not (0, 1).
    """

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        method: str = "fourier",
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.classes, self.method, self.transform = classes, check_method(method), transform
        self._certifier: Certifier | None = None

    def __call__(self, run: Run, path: Path) -> dict[str, Any]:
        model: Any = run.model
        input_range = getattr(model, "input_range", UNIT_RANGE)
        if self.transform is None and input_range != UNIT_RANGE:
            raise UserError(
                f"The model has {input_range=}, but image files are read into [0, 1]. Pass the "
                "training set's normalisation as CertifiedPrediction(..., transform=FUNCTION)."
            )
        image, size = read_image(path, model.input_shape)
        if self.transform is not None:
            image = self.transform(image)
            check_input_range(image, input_range, "LipschitzClassifier")
        if self._certifier is None:
            self._certifier = Certifier(model.network, model.input_shape, self.method)
        logits = self._certifier.logits(image.unsqueeze(0).to(run.device))
        prediction = logits.argmax(1)
        result = {
            "label": self.classes[int(prediction)] if self.classes else int(prediction),
            "radius": float(self._certifier.radius(logits, prediction)),
            "method": self.method,
        }
        _, height, width = model.input_shape
        if size != (width, height):
            result["note"] = (
                f"resized from {size[0]}x{size[1]} to {width}x{height}; "
                "the radius holds for the resized image"
            )
        return result


def read_image(path: Path, shape: Sequence[int]) -> tuple[Tensor, tuple[int, int]]:
    """Return the image resized to `shape`, in [0, 1] and over black, and its original size."""
    if len(shape) != 3 or shape[0] not in IMAGE_MODES:
        raise UserError(
            f"To read image files, input_shape must be (1 or 3, height, width), "
            f"got input_shape={tuple(shape)}."
        )
    channels, height, width = shape
    image = open_image(path, backdrop="black")
    resized = image.convert(IMAGE_MODES[channels]).resize(
        (width, height), Image.Resampling.BILINEAR
    )
    pixels = torch.tensor(np.asarray(resized)).view(height, width, channels)
    return pixels.permute(2, 0, 1) / 255, image.size
