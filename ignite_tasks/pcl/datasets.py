"""Pairs of augmented views from image directories, and myPCL's labelled warm-up."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tasks.core.errors import DataError, UserError
from ignite_tasks.data.image_files import read_random_crops
from ignite_tasks.data.image_folder import ImageSplit
from ignite_tasks.data.image_views import (
    View,
    denormalize_pixels,
    normalize_pixels,
    resolve_view,
    rotate_randomly,
    to_unit,
)
from ignite_tasks.data.sampler import Order, build_shuffled_batches


def build_pair_preview(queries: Tensor, keys: Tensor) -> Tensor:
    """Convert normalised views to B x 2 x 3 x H x W pixels from 0 to 255."""
    pairs = torch.stack([denormalize_pixels(queries), denormalize_pixels(keys)], dim=1)
    return 255 * pairs.expand(-1, -1, 3, -1, -1)


class ViewPairs:
    """A dataset whose samples are two independent views of an image, and the image's index.

    Loader processes only decode and crop. The remaining augmentation runs in `on_device`.

    Args:
        images: The training images. Their labels are not used.
        views: "v1", "v2", "rotate", or a function that augments a B x 3 x H x W batch in [0, 1].
        size: The side of the square crops, in pixels.
        min_area: The smallest fraction of the image's area that a crop covers.
    """

    fixed_files = True

    def __init__(
        self, images: ImageSplit, views: str | View = "v2", size: int = 224, min_area: float = 0.2
    ) -> None:
        self.images, self.view = images, resolve_view(views)
        self.size, self.min_area = size, min_area

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return *read_random_crops(self.images.paths[index], self.size, self.min_area, 2), index

    def describe(self, index: Any) -> str:
        return self.images.paths[index]

    def on_device(self, queries: Tensor, keys: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        return (
            normalize_pixels(self.view(to_unit(queries))),
            normalize_pixels(self.view(to_unit(keys))),
            *rest,
        )

    def preview(self, queries: Tensor, keys: Tensor, *rest: Tensor) -> tuple[Tensor, list[str]]:
        return build_pair_preview(queries, keys), self._build_captions(*rest)

    def _build_captions(self, indices: Tensor, labels: Tensor | None = None) -> list[str]:
        return [Path(self.images.paths[index]).name for index in indices.tolist()]


class LabelledWarmUp(ViewPairs):
    """ViewPairs that begins with a supervised phase, which pairs two images of the same class.

    In both phases `batchsize` counts views, so a batch has `batchsize // 2` pairs.

    Args:
        images: The unlabelled images of the epochs after the warm-up.
        labelled: The labelled images of the warm-up.
        warmup: The number of warm-up epochs.
        views: As for ViewPairs. "rotate" is not applied during the warm-up.
        size: The side of the square crops, in pixels.
        min_area: The smallest fraction of the image's area that a crop covers.
    """

    def __init__(
        self,
        images: ImageSplit,
        labelled: ImageSplit,
        warmup: int,
        views: str | View = "rotate",
        size: int = 224,
        min_area: float = 0.2,
    ) -> None:
        super().__init__(images, views, size, min_area)
        self.labelled, self.warmup = labelled, warmup

    def order(self, epoch: int, batchsize: int, rng: np.random.Generator) -> Order:
        if epoch < self.warmup:
            return self._sample_class_pairs(batchsize, rng)
        if batchsize < 2:
            raise UserError(
                "LabelledWarmUp: batchsize counts two views per image and must be >= 2, "
                f"got batchsize={batchsize}."
            )
        return build_shuffled_batches(len(self), batchsize // 2, rng)

    def _sample_class_pairs(self, batchsize: int, rng: np.random.Generator) -> Order:
        labels, directory = self.labelled.labels, self.labelled.folder
        members = {label: np.flatnonzero(labels == label) for label in sorted(set(labels))}
        class_count = len(members)
        if class_count < 2:
            raise DataError(
                f"The labelled warm-up needs at least 2 classes, but {directory} has {class_count}."
            )
        images_per_class = batchsize // class_count
        if images_per_class < 2 or images_per_class % 2:
            raise UserError(
                f"batchsize={batchsize} gives {images_per_class} images for each of the "
                f"{class_count} classes in {directory}, but the labelled warm-up needs an even "
                f"number. Use a multiple of {2 * class_count}, such as "
                f"--set batchsize={(images_per_class // 2 + 1) * 2 * class_count}."
            )
        smallest = min(members, key=lambda label: len(members[label]))
        if not (batch_count := len(members[smallest]) // images_per_class):
            raise DataError(
                f"A warm-up batch takes {images_per_class} images of each class, but "
                f"{self.labelled.classes[smallest]!r} in {directory} has {len(members[smallest])}. "
                f"Add images, or lower batchsize={batchsize}."
            )
        sampled = [
            rng.permutation(indices)[: batch_count * images_per_class]
            for indices in members.values()
        ]
        batches = np.concatenate([indices.reshape(batch_count, -1, 2) for indices in sampled], 1)
        # In class order, a BN group would contain a single class and its statistics would leak it.
        return [[tuple(pair) for pair in rng.permutation(batch).tolist()] for batch in batches]

    def __getitem__(self, key: Any) -> tuple[Any, ...]:
        if not isinstance(key, tuple):
            return super().__getitem__(key)
        paths = [self.labelled.paths[index] for index in key]
        crops = [read_random_crops(path, self.size, self.min_area)[0] for path in paths]
        return *crops, key[0], int(self.labelled.labels[key[0]])

    def describe(self, key: Any) -> str:
        if isinstance(key, tuple):
            return " and ".join(self.labelled.paths[index] for index in key)
        return super().describe(key)

    def on_device(self, queries: Tensor, keys: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        has_labels = len(rest) == 2
        if has_labels and self.view is rotate_randomly:
            return normalize_pixels(to_unit(queries)), normalize_pixels(to_unit(keys)), *rest
        return super().on_device(queries, keys, *rest)

    def _build_captions(self, indices: Tensor, labels: Tensor | None = None) -> list[str]:
        if labels is None:
            return super()._build_captions(indices)
        return [self.labelled.classes[label] for label in labels.tolist()]
