"""Each family of bundled experiments, at its own sizes, on generated data."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.inputs import (
    Inputs,
    write_caption_dataset,
    write_digit_dataset,
    write_photo_dataset,
    write_video_dataset,
)

BATCH_COUNT = 6


class Family(NamedTuple):
    experiment: str
    memory_gib: float  # reserved for it while checks run concurrently
    settings: dict[str, object]


def list_families(directory: Path) -> list[Family]:
    """Write the data into `directory`. The families that take longest come first."""
    sources = Inputs(directory, [], [], None, {}).by_size["340x256"]
    kinetics = write_video_dataset(directory / "kinetics", sources, 16, 64 * BATCH_COUNT, 400)
    ssv2 = write_video_dataset(directory / "ssv2", sources, 16, 64 * BATCH_COUNT, 174)
    photos = write_photo_dataset(directory / "photos", 256 * BATCH_COUNT)
    video = {"data": kinetics, "weights": None}
    return [
        Family("ssv2_motionformer", 22, {"data": ssv2, "weights": None}),
        Family("kinetics_r50", 24, video),
        Family(
            "imagenet_pcl_v2",
            14,
            {"data": photos, "warmup": 0, "clusters": [32, 64, 128], "negatives": 1024},
        ),
        Family("ssv2_timesformer", 14, {"data": ssv2, "weights": None}),
        Family("ssv2_xvit", 12, {"data": ssv2, "weights": None}),
        Family("finetune_r2plus1d", 12, video),
        Family("youcook2_hcn", 4, {"data": write_caption_dataset(directory / "captions", 200)}),
        Family(
            "svhn_lmt_01", 2, {"data": write_svhn_dataset(directory / "svhn", 128 * BATCH_COUNT)}
        ),
        Family("mnist_lmt", 1, {"data": write_digit_dataset(directory / "digits", 1000, 200)}),
    ]


def write_svhn_dataset(root: Path, count: int) -> Path:
    """Random pixels and labels, in SVHN's files."""
    from scipy.io import savemat

    root.mkdir()
    rng = np.random.default_rng(0)
    content = {
        "X": rng.integers(0, 256, (32, 32, 3, count), np.uint8),
        "y": rng.integers(1, 11, (count, 1)),
    }
    savemat(root / "train_32x32.mat", content)
    for split in ("extra", "test"):
        os.link(root / "train_32x32.mat", root / f"{split}_32x32.mat")
    return root
