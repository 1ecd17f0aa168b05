"""The demo's data: textures that drift. No single frame tells the classes apart."""

from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np

from ignite_tasks.data.cache import build_once

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
VIDEOS_PER_CLASS = {"train": 48, "val": 16}
SIDE, FRAMES, BLOB_SIZE = 64, 32, 3.0


def motion_clips() -> Path:
    """Return a data directory of H.264 files, which is generated on the first call."""
    return build_once("motion-clips-1", _generate_clips)


def _generate_clips(root: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in VIDEOS_PER_CLASS.items():
        for name, direction in DIRECTIONS.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                texture, speed = _generate_texture(rng), rng.uniform(0.5, 1.0)
                shifts = np.outer(np.arange(FRAMES) * speed, direction).round().astype(int)
                frames = (np.roll(texture, shift, axis=(0, 1)) for shift in shifts)
                write_video(root / split / name / f"{number:03d}.mp4", frames)


def _generate_texture(rng: np.random.Generator) -> np.ndarray:
    """Smooth color noise that wraps around, so that a shifted copy has no seam."""
    frequencies = np.fft.fftfreq(SIDE) ** 2
    blur = np.exp(-2 * (np.pi * BLOB_SIZE) ** 2 * np.add.outer(frequencies, frequencies))
    noise = np.fft.ifft2(np.fft.fft2(rng.normal(size=(3, SIDE, SIDE))) * blur).real
    return (128 + 55 * noise / noise.std()).clip(0, 255).astype(np.uint8).transpose(1, 2, 0)


def write_video(path: Path, frames: Iterable[np.ndarray], **options: str) -> None:
    """H.264 at 25 frames a second, from uint8 H x W x 3 with even sides."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", 25, {"preset": "veryfast", "threads": "1"} | options
        )
        for index, rgb in enumerate(frames):
            if not index:
                stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))))
        container.mux(stream.encode())
