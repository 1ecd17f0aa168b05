"""Greyscale datasets that are kept on the device: scikit-learn's digits and Fashion-MNIST."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ignite_tasks.core.protocols import Run
from ignite_tasks.data import image_views as views
from ignite_tasks.data.image_files import SUFFIXES, crop_center, read_image
from ignite_tasks.data.small_formats import read_digits, read_mnist
from ignite_tasks.pcl.datasets import build_pair_preview

LoadFunction = Callable[[], tuple[Tensor, Tensor]]  # uint8 images, N x H x W x 1, and their labels
DIGITS_TRAIN_COUNT = 1200


def digits(train: bool) -> tuple[Tensor, Tensor]:
    """LoadFunction scikit-learn's digits as N x 8 x 8 x 1 uint8 images, and their labels.

    Args:
        train: True selects the first 1,200 images, and False the remaining 597.
    """
    images, labels = read_digits("pcl")
    rows = slice(DIGITS_TRAIN_COUNT) if train else slice(DIGITS_TRAIN_COUNT, None)
    return images[rows].movedim(1, -1), labels[rows]


def fashion_mnist(folder: str, split: str, count: int | None = None) -> tuple[Tensor, Tensor]:
    """LoadFunction Fashion-MNIST as N x 28 x 28 x 1 uint8 images, and their labels.

    Args:
        folder: The directory of the IDX files.
        split: "train" or "t10k".
        count: The number of images, from the first. None loads all.
    """
    images, labels = read_mnist(Path(folder).expanduser(), split)
    return images[:count].movedim(1, -1), labels[:count]


class SmallImages(TensorDataset):
    """A dataset of normalised greyscale images and their labels.

    Args:
        load: Returns N x H x W x 1 uint8 images and their labels. It is called on first use.
        size: The side of the images, to which `predict` resizes its inputs.
    """

    suffixes = SUFFIXES

    def __init__(self, load: LoadFunction, size: int) -> None:
        self.load, self.size = load, size
        self.preprocessing = {"size": size, "mean": views.MEAN[:1], "std": views.STD[:1]}

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.load()

    def on_device(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return views.normalize_pixels(views.to_unit(pixels)), labels

    def model_input(self, run: Run, path: Path) -> Tensor:
        pixels = crop_center(read_image(path), self.size, self.size)
        return views.normalize_pixels(
            views.to_greyscale(views.to_unit(pixels[None].to(run.device)))
        )


class SmallViewPairs(TensorDataset):
    """A dataset of two views of each image, and its index. Views are cropped and jittered.

    Args:
        images: The training images.
        min_area: The smallest fraction of the image's area that a crop covers.
        flip: Whether views are also flipped horizontally with probability 0.5.
    """

    def __init__(self, images: SmallImages, min_area: float, flip: bool = False) -> None:
        self.images, self.min_area, self.flip = images, min_area, flip

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.images.tensors[0], torch.arange(len(self.images))

    def on_device(self, pixels: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
        pairs = views.crop_resized_randomly(views.to_unit(pixels).repeat(2, 1, 1, 1), self.min_area)
        pairs = views.apply_colour_jitter(
            views.flip_randomly(pairs) if self.flip else pairs, 0.4, hue=0.0
        )
        return *views.normalize_pixels(pairs).chunk(2), indices

    def preview(self, queries: Tensor, keys: Tensor, indices: Tensor) -> tuple[Tensor, list[Any]]:
        return build_pair_preview(queries, keys), indices.tolist()
