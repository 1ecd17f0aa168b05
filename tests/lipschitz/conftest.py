import gzip
import struct

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch import nn


@pytest.fixture
def toy_problem():
    """A network, an input and its label. The logits are (3, 1, -3)."""
    network = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 3, bias=False))
    network[0].weight.data = torch.tensor([[3.0, 0], [0, 1]])
    network[2].weight.data = torch.tensor([[1.0, 0], [0, 1], [-1, 0]])
    return network, torch.ones(1, 2), torch.tensor([0])


@pytest.fixture
def write_mnist():
    def write_idx_files(directory, name="{}-{}-idx{}-ubyte", zipped=False):
        directory.mkdir(parents=True, exist_ok=True)
        images = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
        labels = np.arange(20, dtype=np.uint8) % 10
        for prefix, count in (("train", 20), ("t10k", 6)):
            for kind, array in (("images", images[:count]), ("labels", labels[:count])):
                content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
                content += array.tobytes()
                path = directory / name.format(prefix, kind, array.ndim)
                path.write_bytes(gzip.compress(content) if zipped else content)
        return torch.tensor(images)

    return write_idx_files


@pytest.fixture
def svhn_directory(tmp_path):
    directory, rng = tmp_path / "svhn", np.random.default_rng(0)
    directory.mkdir()
    for part, count in (("train", 5), ("extra", 3), ("test", 2)):
        images = rng.integers(0, 256, (32, 32, 3, count), np.uint8)
        labels = 10 - np.arange(count, dtype=np.uint8)[:, None]
        savemat(directory / f"{part}_32x32.mat", {"X": images, "y": labels})
    return directory
