"""Scales a window of decoded frames to a square, without converting the rest of each frame."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from ignite_tasks.video.display import get_geometry, has_plain_colors

# The window is rounded to whole chroma samples, which is under 1% of a side of this many pixels.
MIN_WINDOW_SIDE = 112
# Beyond this reduction, subsampling the chroma of the output would lose the source's detail, and
# FAST_BILINEAR's alignment would shift the window.
MAX_REDUCTION = 1.65
# Unlike BILINEAR, FAST_BILINEAR does not antialias, so it matches `resize_clip`.
SCALE_OPTIONS: dict[str, Any] = {"interpolation": Interpolation.FAST_BILINEAR, "threads": 1}
PLANAR_FORMAT = "yuv420p"


class _Converters(threading.local):
    """A converter keeps its tables from one clip to the next, and is not thread-safe."""

    def __init__(self) -> None:
        self.scaler, self.to_rgb = VideoReformatter(), VideoReformatter()


_CONVERTERS = _Converters()


class Window(NamedTuple):
    """A square of `side` pixels in a frame that has been resized to `height` x `width`."""

    height: int
    width: int
    top: int
    left: int
    side: int
    is_flipped: bool


def can_scale_window(frames: Sequence[av.VideoFrame], window: Window) -> bool:
    """Whether the frames are upright, of one size, in plain colors, and of a suitable scale."""
    geometry, size = get_geometry(frames[0]), (frames[0].height, frames[0].width)
    scales = size[0] / window.height, size[1] / window.width
    return (
        not (geometry.quarter_turns or geometry.is_mirrored)
        and window.side % 2 == 0
        and window.side * min(scales) >= MIN_WINDOW_SIDE
        and max(scales) <= MAX_REDUCTION
        and all(
            (frame.height, frame.width) == size
            and has_plain_colors(frame)
            and not frame.interlaced_frame
            for frame in frames
        )
    )


def scale_window(frames: Sequence[av.VideoFrame], window: Window) -> np.ndarray:
    """Return uint8 RGB, T x side x side x 3: bilinear and without antialiasing.

    The frames are cropped in place. `can_scale_window` must hold.
    """
    side = window.side
    top, bottom = _compute_margins(frames[0].height, window.height, window.top, side)
    left, right = _compute_margins(frames[0].width, window.width, window.left, side)
    for frame in {id(frame): frame for frame in frames}.values():
        frame.crop_top, frame.crop_bottom = top, bottom
        frame.crop_left, frame.crop_right = left, right
        frame.apply_cropping(unaligned=True)
    planes: np.ndarray = np.empty((side * 3 // 2, side), np.uint8)
    clip = np.empty((len(frames), side, side, 3), np.uint8)
    # PyAV writes into an array only in some formats, with planes of a multiple of 16 pixels.
    is_zero_copy = side % 32 == 0
    planar = av.VideoFrame.from_numpy_buffer(planes, PLANAR_FORMAT) if is_zero_copy else None
    scaler, converter = _CONVERTERS.scaler, _CONVERTERS.to_rgb
    # Two steps are faster than one, because swscale vectorizes RGB output best when unscaled.
    for image, frame in zip(clip, frames):
        if planar:
            scaler.reformat_to(frame, planar, **SCALE_OPTIONS)
        else:
            planes = scaler.reformat(frame, side, side, PLANAR_FORMAT, **SCALE_OPTIONS).to_ndarray()
        if window.is_flipped:
            _flip_planes(planes, side)
        if planar:
            converter.reformat_to(planar, av.VideoFrame.from_numpy_buffer(image), threads=1)
        else:
            scaled = av.VideoFrame.from_ndarray(planes, PLANAR_FORMAT)
            scaled.colorspace = frame.colorspace
            image[:] = converter.reformat(scaled, format="rgb24", threads=1).to_ndarray()
    return clip


def _compute_margins(stored: int, resized: int, offset: int, side: int) -> tuple[int, int]:
    """Return the stored pixels before and after the window on one axis, for an even window."""
    scale, limit = stored / resized, stored - stored % 2
    length = min(limit, 2 * round(side * scale / 2))
    before = min(limit - length, max(0, 2 * round(((offset + side / 2) * scale - length / 2) / 2)))
    return before, stored - before - length


def _flip_planes(planes: np.ndarray, side: int) -> None:
    """Mirror a square 4:2:0 frame in place. `planes` has rows of `side` bytes."""
    for rows in (planes[:side], planes[side:].reshape(side, -1)):
        # Reversing words and their byte order is several times as fast as reversing bytes.
        word_size = math.gcd(rows.shape[-1], 8)
        rows.view(f">u{word_size}")[:] = rows.view(f"<u{word_size}")[..., ::-1].copy()
