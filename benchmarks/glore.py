"""A GloRe update on clips that are already on the device, against two Conv3d networks in bf16.

The plain peer is eager. The expert's has `channels_last_3d` and `torch.compile`.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import stem
from benchmarks.commands import time_our_update, time_peer_update
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import ON_GPU, Row

CLASSES, CROP = 400, 224
CLOCK = (8, 50) if ON_GPU else (2, 4)  # graph capture ends within the warm-up
CASES = [("ResNet-50", 4, ""), ("ResNet-50", 1, ""), ("ResNet-101", 2, "")]
if ON_GPU:
    CASES = [("ResNet-50", 64, "2.6x; 4.7x"), ("ResNet-50", 8, "2.4x"), ("ResNet-101", 64, "")]
EXPERT_TARGET = "1.5x; 2x"  # for the first case on a GPU

RESIDENT = """
from benchmarks.resident import build_resident_clips

dataset = build_resident_clips(batchsize, crop, torch.randint(400, (batchsize,))), None
"""


def build_settings(layout: str, batchsize: int, crop: int) -> dict[str, object]:
    """Return the overrides of kinetics_r50.py for a network layout, batch size and crop."""
    return {
        "depth": 101 if layout == "ResNet-101" else 50,
        "weights": None,
        "lr": 0.005,
        "batchsize": batchsize,
        "crop": crop,
        "train_short_side": (crop, crop * 340 // 224),
        "test_short_side": crop * 256 // 224,
    }


def should_compile_expert(overrides: dict[str, object]) -> bool:
    """The expert compiles where we do: on a GPU, and on a CPU under --compile."""
    return ON_GPU or "compile" in overrides


def build_timers(
    inputs: Inputs, layout: str, batchsize: int, clock: tuple[int, int] = CLOCK
) -> dict[str, Callable[[], float]]:
    """Map each variant's name to a function that times its update in a new process, in seconds."""
    directory = Path(tempfile.mkdtemp(dir=inputs.directory))
    data = write_video_dataset(directory / "data", inputs.by_size["340x256"], 1, 1, CLASSES)
    settings = build_settings(layout, batchsize, CROP) | inputs.settings | {"data": data}
    time_ours = partial(time_our_update, directory, "kinetics_r50", RESIDENT, clock, **settings)
    options = {"layout": layout, "batchsize": batchsize, "crop": CROP}
    time_peer = partial(time_peer_update, directory, clock=clock, **options)
    return {
        "plain": partial(time_peer, "steps.train_conv3d"),
        "expert": partial(
            time_peer, "expert.train_conv3d", compile=should_compile_expert(inputs.settings)
        ),
        "default": time_ours,
        "fused": partial(time_ours, fused_kernels=True),
    }


def run_suite(inputs: Inputs) -> Iterator[Row]:
    for index, (layout, batchsize, target) in enumerate(CASES):
        timers = build_timers(inputs, layout, batchsize)
        job, our_time = f"{layout} update, batch {batchsize}", timers["default"]()
        yield Row(job, timers["plain"](), our_time, target)
        expert_target = EXPERT_TARGET if ON_GPU and index == 0 else ""
        yield Row(f"{job}, against the expert's", timers["expert"](), our_time, expert_target)
        if ON_GPU:
            yield Row(f"{job}, `fused_kernels` against our default", our_time, timers["fused"]())
    if ON_GPU:
        yield from stem.compare_layouts(CASES[0][1], CROP, CLOCK)
