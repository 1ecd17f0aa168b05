"""What the benchmarks read: the user's files where they are given, and generated ones otherwise."""

import itertools
import os
import shutil
import struct
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from ignite_tasks.captioning import Annotations
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.video import read_frames
from ignite_tasks.video.motion import write_video

SIZES = {"340x256": (340, 256), "720p": (1280, 720)}
LARGEST_SMALL_SIDE = 360
GENERATED_FRAMES, PHOTO_CUTS = 300, 64
WORDS, CHANNELS, MEDIAN_FRAMES, MEDIAN_WORDS = 2309, 1024, 14, 8  # as in YouCook2
YOUCOOK2_FILE = "youcookii_annotations_trainval.json"


@dataclass
class Inputs:
    directory: Path  # for scratch files
    videos: list[Path]
    segment_videos: list[Path]
    captions: Path | None
    settings: dict[str, object]  # for each of our runs that a GPU would compile

    @cached_property
    def by_size(self) -> dict[str, list[Path]]:
        results = {name: [] for name in SIZES}
        for path in self.videos:
            is_small = min(read_frames(path, [0]).shape[1:3]) <= LARGEST_SMALL_SIDE
            results["340x256" if is_small else "720p"].append(path)
        return {name: results[name] or [self._write_panned_photo(*SIZES[name])] for name in SIZES}

    def _write_panned_photo(self, width: int, height: int) -> Path:
        photo = np.asarray(_load_photos()[0].resize((width + GENERATED_FRAMES, height)))
        path = self.directory / f"{width}x{height}.mp4"
        write_video(path, (photo[:, at : at + width] for at in range(GENERATED_FRAMES)))
        return path


def _load_photos() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(item) for item in load_sample_images().images]


def write_video_dataset(
    root: Path, videos: list[Path], files: int, samples: int, classes: int
) -> Path:
    """Validation lists `files` links to `videos`. Training lists as many others, `samples` times.

    The training links lead to copies, because a file that both splits share is not validated.
    """
    root.mkdir()
    (copies := root.with_name(f"{root.name}-copies")).mkdir()
    splits = {
        "val": (videos, files),
        "train": ([Path(shutil.copy(video, copies)).absolute() for video in videos], samples),
    }
    for split, (sources, row_count) in splits.items():
        rows = []
        for index, video in zip(range(min(files, row_count)), itertools.cycle(sources)):
            (root / (name := f"{split}{index}{video.suffix}")).symlink_to(video)
            rows.append(f"{name} {index % classes}\n")
        (root / f"{split}.txt").write_text(
            "".join(itertools.islice(itertools.cycle(rows), row_count))
        )
    (root / "classes.txt").write_text("".join(f"c{index}\n" for index in range(classes)))
    return root


def write_photo_dataset(root: Path, count: int) -> Path:
    """Photographs of ImageNet's usual size."""
    (directory := root / "train" / "photos").mkdir(parents=True)
    photos = _load_photos()
    for number in range(count):
        path, shift = directory / f"{number}.jpg", number % PHOTO_CUTS
        if number < PHOTO_CUTS:
            photos[number % 2].crop((shift, 0, shift + 500, 375)).save(path, quality=92)
        else:
            os.link(directory / f"{shift}.jpg", path)
    return root


def write_digit_dataset(root: Path, train: int, test: int) -> Path:
    """scikit-learn's digits at MNIST's size, in its files."""
    from sklearn.datasets import load_digits

    root.mkdir()
    digits = load_digits()
    small = (Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images)
    images = np.stack([image.resize((28, 28), Image.Resampling.BILINEAR) for image in small])
    for prefix, count in (("train", train), ("t10k", test)):
        rows = np.arange(count) % len(images)
        for kind, values in (("images-idx3", images[rows]), ("labels-idx1", digits.target[rows])):
            header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            (root / f"{prefix}-{kind}-ubyte").write_bytes(header + values.astype("u1").tobytes())
    return root


def write_caption_dataset(root: Path, videos: int) -> Path:
    """Random features and words, with YouCook2's vocabulary size and lengths."""
    (root / "features").mkdir(parents=True)
    rng, database = np.random.default_rng(0), {}
    words = (f"w{number}" for number in itertools.cycle(range(WORDS)))
    for video in range(videos):
        ends = (MEDIAN_FRAMES * rng.lognormal(0, 0.8, 8)).clip(1, 80).astype(int).cumsum().tolist()
        lengths = (MEDIAN_WORDS * rng.lognormal(0, 0.45, 8)).astype(int).clip(1)
        events = [
            {"segment": [start, end], "sentence": " ".join(itertools.islice(words, length))}
            for start, end, length in zip([0, *ends], ends, lengths)
        ]
        subset = "training" if video else "validation"
        database[f"v{video}"] = {"duration": ends[-1], "subset": subset, "annotations": events}
        np.save(root / "features" / f"v{video}", rng.standard_normal((ends[-1], CHANNELS), "f4"))
    write_json(root / YOUCOOK2_FILE, {"database": database})
    return root


def write_sentence_features(root: Path, annotations: Path, channels: int = 128) -> None:
    """A stand-in for real features: each second of an event shows one of its words, with noise."""
    (root / "features").mkdir(parents=True)
    shutil.copyfile(annotations, root / YOUCOOK2_FILE)
    rng = np.random.default_rng(0)
    codes = defaultdict(lambda: rng.normal(size=channels))
    for name, video in Annotations(annotations).videos.items():
        frames = rng.normal(0, 0.5, (round(video.duration), channels)).astype(np.float32)
        for event in video.events:
            for frame in frames[round(event.start) : round(event.end)]:
                frame += codes[rng.choice(event.sentence.split())]
        np.save(root / "features" / name, frames)
