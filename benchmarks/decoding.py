"""A clip of 8 frames at stride 8 on one core, against PyAV's seek and decode."""

import random
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.inputs import Inputs
from benchmarks.peers.clips import read_windows
from benchmarks.peers.pyav import SHORT_SIDE, read_header_frame_count, seek_and_decode, write_mpeg4
from benchmarks.timing import Row, time_call
from ignite_tasks.video import ClipDataset, Video, VideoFolder, frame_count, read_frames
from ignite_tasks.video.encode import transcode_video
from ignite_tasks.video.sampling import compute_clip_indices, compute_clip_span, sample_clip_start

FRAMES, STRIDE, CLIPS_PER_VIDEO = 8, 8, 20
CROP, MAX_SHORT_SIDE = 224, 340
PLAIN_TRANSFORM = v2.Compose(
    [
        v2.RandomResize(CROP, MAX_SHORT_SIDE + 1, antialias=False),
        v2.RandomCrop(CROP),
        v2.RandomHorizontalFlip(),
    ]
)


def read_plane_values(frame) -> np.ndarray:
    """All YUV values as floats. Unlike `to_ndarray`, this accepts an odd width."""
    planes = (
        np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]
        for plane in frame.planes
    )
    return np.concatenate([plane.ravel() for plane in planes], dtype=np.float32)


def compute_psnr(original: Path, copy: Path) -> float:
    """The mean over frames, each over all its YUV values at the copy's size."""
    values = []
    with Video(original) as first, Video(copy) as second:
        for a, b in zip(first.frames(), second.frames(), strict=True):
            a = a.reformat(b.width, b.height, b.format.name, interpolation="BICUBIC")
            error = np.mean((read_plane_values(a) - read_plane_values(b)) ** 2)
            values.append(10 * np.log10(255**2 / max(error, 0.01)))
    return float(np.mean(values))


def load_plain_clip(path: Path, count: int) -> torch.Tensor:
    """A uint8 training clip from PyAV and torchvision, without the change of aspect."""
    start = sample_clip_start(count, compute_clip_span(FRAMES, STRIDE))
    window = np.array([compute_clip_indices(count, FRAMES, STRIDE, start)])
    return PLAIN_TRANSFORM(read_windows(path, window)[0])


def time_training_clips(original: Path, dataset: ClipDataset, peer_copy: Path) -> np.ndarray:
    """CPU seconds per clip: the peer's on the copy that GloRe advises, and ours on our copy."""
    write_mpeg4(original, peer_copy)
    len(dataset)  # lists the directory
    count = read_header_frame_count(peer_copy)
    loaders = lambda: load_plain_clip(peer_copy, count), lambda: dataset[0][0]
    seconds = np.zeros(2)
    for _ in range(CLIPS_PER_VIDEO):
        for index, load_clip in enumerate(loaders):
            started = time.process_time()
            load_clip()
            seconds[index] += time.process_time() - started
    return seconds / CLIPS_PER_VIDEO


def run_suite(inputs: Inputs):
    random.seed(0)
    copy = inputs.directory / "prepared" / "train" / "class" / "copy.mp4"
    copy.parent.mkdir(parents=True)
    dataset = ClipDataset(VideoFolder(copy.parents[2], 0), "train", FRAMES, STRIDE, CROP)
    for size, paths in inputs.by_size.items():
        times, training_times, qualities, sizes = [], [], [], np.zeros(2)
        for path in paths:
            transcode_video(path, copy, SHORT_SIDE)
            qualities.append(compute_psnr(path, copy))
            sizes += copy.stat().st_size, path.stat().st_size
            training_times.append(time_training_clips(path, dataset, inputs.directory / "peer.mp4"))
            count = frame_count(path)
            readers = [(seek_and_decode, path), (read_frames, path), (read_frames, copy)]
            for _ in range(CLIPS_PER_VIDEO):
                start = sample_clip_start(count, compute_clip_span(FRAMES, STRIDE))
                indices = compute_clip_indices(count, FRAMES, STRIDE, start)
                times.append([time_call(read, file, indices)[0] for read, file in readers])
        plain, original, prepared = np.mean(times, 0)
        yield Row(f"A clip from the original files, {size}", plain, original, "1.4x")
        yield Row(f"A clip from prepared files, {size}", plain, prepared, "10x")
        yield Row(f"A training clip from prepared files, {size}", *np.mean(training_times, 0))
        yield (
            f"Prepared from {size}: {np.mean(qualities):.1f} dB (at least 38), "
            f"{sizes[0] / sizes[1]:.2f} times the size (at most 1.5)."
        )
