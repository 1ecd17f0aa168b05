"""Reads MNIST, SVHN and scikit-learn's digits as uint8 images, N x C x H x W, and labels."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ignite_tasks.core.errors import DataError, format_truncated_list, import_extra

DIGITS_LEVELS = 16
GZIP_MAGIC = b"\x1f\x8b"
SEARCH_PATTERNS = ("*", "*/*", "*/*/*")  # torchvision keeps its files in MNIST/raw


def find_file(directory: Path, name: str, advice: str = "") -> Path:
    """Find `name` up to two levels below `directory`, ignoring case, separators and .gz."""
    if not directory.is_dir():
        raise DataError(f"The data directory {directory} does not exist. Use --set data=DIRECTORY.")
    name_pattern = re.compile(re.sub(r"[-._]", "[-._]", name) + r"(\.gz)?", re.IGNORECASE)
    for pattern in SEARCH_PATTERNS:
        matches = sorted(
            path
            for path in directory.glob(pattern)
            if name_pattern.fullmatch(path.name) and path.is_file()
        )
        if len(parents := dict.fromkeys(path.parent for path in matches)) > 1:
            raise DataError(
                f"There is a {name} in each of {format_truncated_list(parents)}. Set `data` to one."
            )
        if matches:
            return matches[0]
    raise DataError(f"The data directory {directory} contains no {name}.{advice}")


def read_idx(path: Path, dimension_count: int) -> Tensor:
    try:
        content = path.read_bytes()
        if content.startswith(GZIP_MAGIC):  # a browser may decompress a file and keep .gz
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    header = 4 + 4 * dimension_count
    if len(content) < header or content[:4] != bytes([0, 0, 8, dimension_count]):
        raise DataError(f"{path} is not an IDX file of {dimension_count}-dimensional uint8 data.")
    shape = struct.unpack(f">{dimension_count}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise DataError(
            f"{path} should contain {math.prod(shape)} values but has {len(content) - header}. "
            "The file may be truncated."
        )
    return torch.tensor(np.frombuffer(content, np.uint8, offset=header).reshape(shape))


def read_mnist(directory: Path, prefix: str) -> tuple[Tensor, Tensor]:
    """Read the IDX files of the split `prefix`, which is "train" or "t10k"."""
    images = read_idx(find_file(directory, f"{prefix}-images-idx3-ubyte"), 3)
    labels = read_idx(find_file(directory, f"{prefix}-labels-idx1-ubyte"), 1)
    return images.unsqueeze(1), labels.long()


def read_digits(extra: str) -> tuple[Tensor, Tensor]:
    """Read the 1,797 8 x 8 digits. `extra` is the pip extra to suggest without scikit-learn."""
    bunch = import_extra("sklearn.datasets", extra).load_digits()
    images = torch.tensor(bunch.images * 255 / DIGITS_LEVELS).round().byte().unsqueeze(1)
    return images, torch.tensor(bunch.target).long()


def read_svhn(path: Path) -> tuple[Tensor, Tensor]:
    """Read one .mat file of cropped digits, and map the label 10 to 0."""
    io = import_extra("scipy.io", "lipschitz")
    try:
        content = io.loadmat(str(path))
    except Exception as error:  # scipy's exception type depends on how the file is corrupt
        raise DataError(f"Cannot read {path} as a MATLAB file: {error}") from None
    images, labels = content.get("X"), content.get("y")
    if images is None or labels is None or images.shape[:3] != (32, 32, 3) or images.dtype != "u1":
        raise DataError(f"{path} must contain `X` (32 x 32 x 3 x N, uint8) and `y`.")
    if not np.isin(labels, range(1, 11)).all():
        raise DataError(f"The labels in {path} must be from 1 to 10, with 10 for the digit 0.")
    images = torch.from_numpy(images.reshape(32, 32, 3, -1)).permute(3, 2, 0, 1)
    return images, torch.from_numpy(labels.astype(np.int64).ravel() % 10)
