import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def write_images():
    """Return a function that writes noisy images, with one dominant colour per class."""

    def write_class_directories(directory, **sizes):
        rng = np.random.default_rng(len(directory.name))
        for channel, (name, count) in enumerate(sizes.items()):
            (directory / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 100, (20, 24, 3), np.uint8)
                pixels[..., channel % 3] += 150
                Image.fromarray(pixels).save(directory / name / f"{index:02}.png")

    return write_class_directories
