"""Resizing and cropping, in the loader; colour and noise, batched on the training device."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ignite_tasks.video.decode import VideoFile
from ignite_tasks.video.display import get_geometry
from ignite_tasks.video.stream import translate_decode_errors
from ignite_tasks.video.window import Window, can_scale_window, scale_window

HLS_OFFSETS = (15, 35, 25)  # in OpenCV's 8-bit units, where hue spans 0 to 180
NOISE = 20.0
MAX_ASPECT = 16
RESIZE_RULE = {"max_aspect": MAX_ASPECT, "antialias": False, "crop_rounding": "floor"}


def resize_clip(clip: Tensor, height: int, width: int) -> Tensor:
    """Bilinear and without antialiasing, on uint8 T x H x W x 3."""
    if clip.shape[1:3] == (height, width):
        return clip
    planes = functional.interpolate(clip.permute(0, 3, 1, 2), (height, width), mode="bilinear")
    return planes.permute(0, 2, 3, 1)


def limit_aspect(clip: Tensor, get_position: Callable[[], float]) -> Tensor:
    """Crop an extremely elongated clip, which would take gigabytes at the target short side."""
    limit, axis = MAX_ASPECT * min(clip.shape[1:3]), 1 if clip.shape[1] > clip.shape[2] else 2
    if (excess := clip.shape[axis] - limit) <= 0:
        return clip
    return clip.narrow(axis, round(excess * get_position()), limit)


def sample_window(
    shape: Sequence[int], crop: int, short_side: tuple[float, float], flip: bool
) -> Window:
    """Draw an aspect, scale, crop and horizontal flip for frames of `shape`, (height, width)."""
    aspect = (random.uniform(0.8, 1.25) + random.uniform(0.8, 1.25)) / 2
    aspect = aspect if random.random() < 0.5 else 1 / aspect
    sides = shape[0] / aspect, shape[1] * aspect
    scale = random.uniform(*short_side) / min(sides)
    height, width = (max(crop, int(side * scale) + 1) for side in sides)
    top, left = random.randint(0, height - crop), random.randint(0, width - crop)
    return Window(height, width, top, left, crop, flip and random.random() < 0.5)


def crop_window(clip: Tensor, window: Window) -> Tensor:
    height, width, top, left, side, is_flipped = window
    clip = resize_clip(clip, height, width)[:, top : top + side, left : left + side]
    return clip.flip(2) if is_flipped else clip


def crop_clip_randomly(
    clip: Tensor, crop: int, short_side: tuple[float, float], flip: bool
) -> Tensor:
    """Apply one random aspect, scale, crop and horizontal flip to all frames."""
    clip = limit_aspect(clip, random.random)
    return crop_window(clip, sample_window(clip.shape[1:3], crop, short_side, flip))


def read_random_crop(
    video: VideoFile, indices: list[int], crop: int, short_side: tuple[float, float], flip: bool
) -> Tensor:
    """`crop_clip_randomly` of `video.read(indices)`, converting only the crop where possible."""
    frames = video.decode_frames(indices)
    shape = get_geometry(frames[0]).display_shape
    if max(shape) > MAX_ASPECT * min(shape):
        return crop_clip_randomly(video.convert_frames(frames), crop, short_side, flip)
    window = sample_window(shape, crop, short_side, flip)
    if not can_scale_window(frames, window):
        return crop_window(video.convert_frames(frames), window)
    with translate_decode_errors(video.path):
        return torch.from_numpy(scale_window(frames, window))


def resize_short_side(clip: Tensor, short_side: int) -> Tensor:
    clip = limit_aspect(clip, lambda: 0.5)
    shorter = min(clip.shape[1:3])
    return resize_clip(clip, *(side * short_side // shorter for side in clip.shape[1:3]))


def crop_clip_center(clip: Tensor, crop: int, short_side: int) -> Tensor:
    clip = resize_short_side(clip, short_side)
    top, left = ((side - crop) // 2 for side in clip.shape[1:3])
    return clip[:, top : top + crop, left : left + crop]


def shift_hls(rgb: Tensor, offsets: Tensor) -> Tensor:
    """Add B x 3 offsets to the hue, lightness and saturation of float B x T x H x W x 3, 0-255."""
    red, green, blue = rgb.unbind(-1)
    high = torch.maximum(torch.maximum(red, green), blue)
    low = torch.minimum(torch.minimum(red, green), blue)
    chroma, lightness = high - low, (high + low) / 2
    divisor = chroma.clamp(min=1)
    other = torch.where(high == green, (blue - red) / divisor + 2, (red - green) / divisor + 4)
    sextant = torch.where(high == red, (green - blue) / divisor, other)
    saturation = chroma / (255 - (2 * lightness - 255).abs()).clamp(min=1)

    hue_offset, lightness_offset, saturation_offset = offsets.view(-1, 1, 1, 1, 3).unbind(-1)
    twelfths = 2 * sextant + hue_offset / 15
    lightness = (lightness + lightness_offset).clamp(0, 255)
    saturation = (saturation + saturation_offset / 255).clamp(0, 1)
    amplitude = saturation * torch.minimum(lightness, 255 - lightness)
    phases = ((twelfths + turn) % 12 for turn in (0, 8, 4))
    return torch.stack(
        [lightness - amplitude * (3 - (k - 6).abs()).clamp(-1, 1) for k in phases], -1
    )


def apply_jitter(rgb: Tensor, hls_offsets: Sequence[int], max_noise: float) -> Tensor:
    """Add HLS offsets and unclamped uniform noise. Their amounts are drawn once per clip."""
    draws = torch.rand(5, len(rgb), device=rgb.device)
    offsets = [(draw * (2 * limit + 1)).floor() - limit for draw, limit in zip(draws, hls_offsets)]
    low, high = (max_noise * draws[3:]).view(2, -1, 1, 1, 1, 1)
    noise = torch.rand(rgb.shape, device=rgb.device) * (low + high) - low
    return shift_hls(rgb, torch.stack(offsets, 1)) + noise
