"""Labelled crops of image files, for classifiers and for feature extraction."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.predictions import get_top_predictions
from ignite_tasks.core.protocols import Run
from ignite_tasks.core.tensors import get_network
from ignite_tasks.data import image_views as views
from ignite_tasks.data.image_files import (
    MAX_RESIZED_ASPECT,
    SUFFIXES,
    crop_center,
    read_image,
    read_random_crops,
)
from ignite_tasks.data.image_folder import NO_LABEL, ImageSplit

CROP_FRACTION = 224 / 256


class LabelledFiles(Protocol):
    @property
    def paths(self) -> Sequence[str]: ...

    @property
    def labels(self) -> np.ndarray: ...

    @property
    def classes(self) -> Sequence[str]: ...


class CenterCrops:
    """The evaluation transform: resize the short side to 256 / 224 of `size`, and crop the center.

    Args:
        images: The files, such as a split of `ImageFolders`.
        size: The side of the crop, in pixels.
    """

    suffixes = SUFFIXES
    fixed_files = True

    def __init__(self, images: LabelledFiles, size: int = 224) -> None:
        self.images, self.size, self.short_side = images, size, round(size / CROP_FRACTION)
        self.preprocessing = {
            "layout": "B x 3 x H x W, RGB",
            "short_side": self.short_side,
            "crop": size,
            "max_aspect": MAX_RESIZED_ASPECT,
            "antialias": True,
            "crop_rounding": "round",
            "formula": "(pixel in 0-1 - mean) / std",
            "mean": list(views.MEAN),
            "std": list(views.STD),
        }

    def __len__(self) -> int:
        return len(self.images.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        return self.crop(self.images.paths[index]), self.images.labels[index]

    def crop(self, path: str | Path) -> Tensor:
        return crop_center(read_image(path, 2 * self.short_side), self.short_side, self.size)

    def select_samples(self, split: str | None, data: Path | None) -> None:
        """Serve another split, or the class directories in `data`, with this transform."""
        if not isinstance(self.images, ImageSplit):
            raise UserError("--split and --data need images that come from ImageFolders.")
        self.images = self.images.dataset.split(str(Path(data or "", split or "")))

    def list_labels(self) -> np.ndarray:
        return self.images.labels

    def describe(self, index: int) -> str:
        return self.images.paths[index]

    def on_device(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return views.normalize_pixels(views.to_unit(pixels)), labels

    def preview(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[str]]:
        captions = [self.images.classes[i] if i != NO_LABEL else "" for i in labels.tolist()]
        return 255 * views.denormalize_pixels(images)[:, None], captions

    def _read_center_crop(self, path: Path) -> Tensor:
        return CenterCrops.crop(self, path)

    def model_input(self, run: Run, path: Path) -> Tensor:
        return views.normalize_pixels(
            views.to_unit(run.read_input(self._read_center_crop, path)[None])
        )

    def predict(self, run: Run, path: Path) -> dict[str, Any]:
        images = self.model_input(run, path)
        with run.autocast():
            return get_top_predictions(get_network(run.model)(images), self.images.classes)


class RandomCrops(CenterCrops):
    """Random resized crops with flips. Predictions still use the center crop.

    Args:
        images: The files, such as a split of `ImageFolders`.
        size: The side of the crop, in pixels.
        min_area: The smallest crop, as a fraction of the image's area.
    """

    def __init__(self, images: LabelledFiles, size: int = 224, min_area: float = 0.08) -> None:
        super().__init__(images, size)
        self.min_area = min_area

    def crop(self, path: str | Path) -> Tensor:
        return read_random_crops(path, self.size, self.min_area)[0]

    def on_device(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return views.normalize_pixels(views.flip_randomly(views.to_unit(pixels))), labels
