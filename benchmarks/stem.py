"""The GloRe stem's forward and backward passes with other input layouts, against its own.

The stem's convolution has 9 input channels: RGB of three frames. cuDNN's fastest kernels need a
multiple of 8, so each layout computes the same function from more channels.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.timing import DEVICE, ON_GPU, Row, read_clock, use_autocast
from ignite_tasks.glore import resnet50

# The side of the pixel blocks that become channels, and the channel count after zero padding.
LAYOUTS = [(1, 16), (2, 40), (2, 64)]


def run_stem(stem: nn.Module, clips: Tensor, block_side: int, channel_count: int) -> Tensor:
    """Return `stem(clips)` for clips of B x 3 x T x H x W, with even H and W."""
    frame_count = clips.shape[2]
    padded = functional.pad(clips, (0, 0, 0, 0, 1, 1))
    neighbors = torch.cat([padded[:, :, start : start + frame_count] for start in range(3)], 1)
    frames = neighbors.transpose(1, 2).flatten(0, 1)
    weight = stem.conv.weight.transpose(1, 2).flatten(1, 2)
    # With blocks of 2 x 2, the 5 x 5 kernel of stride 2 becomes a 3 x 3 kernel of stride 1.
    weight = functional.pad(weight, (0, block_side - 1) * 2)

    def convert_layout(images: Tensor) -> Tensor:
        images = functional.pixel_unshuffle(images, block_side)
        images = functional.pad(images, (0, 0, 0, 0, 0, channel_count - images.shape[1]))
        return images.contiguous(memory_format=torch.channels_last)

    step = 2 // block_side
    maps = functional.conv2d(convert_layout(frames), convert_layout(weight), None, step, step)
    return functional.max_pool2d(stem.bn(maps), 3, 2, 1).relu()


def time_passes(
    forward: Callable[[Tensor], Tensor], clips: Tensor, clock: tuple[int, int]
) -> float:
    """Return the seconds per forward and backward pass. `clock` is the warm-up and timed counts."""
    forward = use_autocast()(torch.compile(forward, dynamic=False) if ON_GPU else forward)
    gradient = torch.randn_like(forward(clips))
    for count in clock:
        start_time = read_clock()
        for _ in range(count):
            forward(clips).backward(gradient)
    return (read_clock() - start_time) / clock[1]


def compare_layouts(batchsize: int, crop: int, clock: tuple[int, int]) -> Iterator[Row]:
    stem = resnet50(1).conv1.to(DEVICE)
    clips = torch.randn(batchsize, 8, crop, crop, 3, device=DEVICE).movedim(-1, 1)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        default_time = time_passes(stem, clips, clock)
        for block_side, channel_count in LAYOUTS:
            forward = partial(run_stem, stem, block_side=block_side, channel_count=channel_count)
            yield Row(
                f"Stem, batch {batchsize}: {channel_count} channels from {block_side} x "
                f"{block_side} pixels, against our 9",
                default_time,
                time_passes(forward, clips, clock),
            )
