"""Small image datasets, which are kept on the device as uint8."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ignite_tasks.core.errors import DataError, check_choice
from ignite_tasks.data import Learned, build_once
from ignite_tasks.data.image_files import SUFFIXES
from ignite_tasks.data.small_formats import find_file, read_digits, read_mnist, read_svhn

DIGIT_CLASSES = tuple("0123456789")
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
MNIST_SOURCES = {
    "mnist": ("MNIST", DIGIT_CLASSES),
    "fashion-mnist": ("FashionMNIST", FASHION_CLASSES),
}
DIGITS_TEST_STRIDE = 5

ImagesAndLabels = tuple[Tensor, Tensor]


class ByteImages(TensorDataset):
    """A dataset that is read on first use, and gives the model pixels in [0, 1].

    Args:
        name: Identifies the dataset in error messages.
        read: Returns N x C x H x W uint8 images and their labels.
        shape: The expected shape of one image.
        classes: The class names.
    """

    suffixes = SUFFIXES

    def __init__(
        self,
        name: str,
        read: Callable[[], ImagesAndLabels],
        shape: Sequence[int],
        classes: Sequence[str],
    ) -> None:
        self.name, self._read, self.shape, self.classes = name, read, tuple(shape), list(classes)
        self.preprocessing = {"shape": list(shape), "divide_by": 255}

    @cached_property
    def tensors(self) -> ImagesAndLabels:  # type: ignore[override]
        images, labels = self._read()
        if len(images) != len(labels) or not len(labels):
            raise DataError(f"{self.name} has {len(images)} images and {len(labels)} labels.")
        if images.shape[1:] != self.shape:
            raise DataError(
                f"{self.name} has images of shape {tuple(images.shape[1:])}, expected {self.shape}."
            )
        if labels.max() >= len(self.classes):
            raise DataError(
                f"{self.name} has the label {int(labels.max())}, but {len(self.classes)} classes."
            )
        return images.contiguous(), labels

    def on_device(self, images: Tensor, labels: Tensor) -> ImagesAndLabels:
        return images / 255, labels

    def preview(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[str]]:
        pixels = (images * 255).round().expand(-1, 3, -1, -1).unsqueeze(1)
        return pixels, [self.classes[label] for label in labels.tolist()]


Splits = tuple[ByteImages, ByteImages]


def mnist(data: str | Path | None = None, source: str = "mnist") -> Splits:
    """Return the training and test sets of MNIST or Fashion-MNIST.

    Args:
        data: A directory of IDX files. None downloads them through torchvision.
        source: "mnist" or "fashion-mnist". It selects the class names and the download.
    """
    dataset_name, classes = MNIST_SOURCES[check_choice("source", source, MNIST_SOURCES)]

    def read_split(training: bool) -> ImagesAndLabels:
        return read_mnist(_resolve_directory(data, dataset_name), "train" if training else "t10k")

    return _build_splits(data or dataset_name, read_split, (1, 28, 28), classes)


def svhn(data: str | Path | None = None, extra: bool = True) -> Splits:
    """Return the training and test sets of SVHN's cropped digits.

    Args:
        data: A directory of `*_32x32.mat` files. None downloads them through torchvision.
        extra: Whether the training set includes `extra_32x32.mat`.
    """

    def read_part(part: str) -> ImagesAndLabels:
        advice = " To train without it: --set extra=False" if part == "extra" else ""
        return read_svhn(
            find_file(_resolve_directory(data, "SVHN", split=part), f"{part}_32x32.mat", advice)
        )

    def read_split(training: bool) -> ImagesAndLabels:
        parts = ["test"] if not training else ["train", "extra"] if extra else ["train"]
        images, labels = zip(*map(read_part, parts))
        return torch.cat(images), torch.cat(labels)

    return _build_splits(data or "SVHN", read_split, (3, 32, 32), DIGIT_CLASSES)


def digits() -> Splits:
    """Return scikit-learn's 8 x 8 digits as a training set and a test set of every fifth image."""

    def read_split(training: bool) -> ImagesAndLabels:
        images, labels = read_digits("lipschitz")
        mask = (torch.arange(len(images)) % DIGITS_TEST_STRIDE > 0) == training
        return images[mask], labels[mask]

    return _build_splits("digits", read_split, (1, 8, 8), DIGIT_CLASSES)


def _build_splits(
    name: object,
    read: Callable[[bool], ImagesAndLabels],
    shape: Sequence[int],
    classes: Sequence[str],
) -> Splits:
    names = Learned("classes", lambda: list(classes)).value
    return (
        ByteImages(f"The training set of {name}", partial(read, True), shape, names),
        ByteImages(f"The test set of {name}", partial(read, False), shape, names),
    )


def _resolve_directory(data: str | Path | None, dataset_name: str, **options: Any) -> Path:
    """Return `data`, or for None the cached download of the torchvision dataset."""
    if data is not None:
        return Path(data).expanduser()

    def download_dataset(path: Path) -> None:
        from torchvision import datasets

        try:
            getattr(datasets, dataset_name)(str(path), download=True, **options)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"Could not download {dataset_name}: {error}\nUse --set data=DIRECTORY."
            ) from None

    return build_once("-".join([dataset_name, *options.values()]), download_dataset)
