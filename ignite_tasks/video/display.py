"""Converts decoded frames to what a player shows: upright SDR RGB with square pixels."""

import math
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
# Values of FFmpeg's AVColorSpace. swscale implements neither YCgCo nor those above BT2020_NCL.
UNSPECIFIED, RESERVED, YCGCO, BT2020_NCL, BT2020_CL = 2, 3, 8, 9, 10
SUBSTITUTE_MATRICES = {RESERVED: UNSPECIFIED, BT2020_CL: BT2020_NCL}
BT709, BT601 = 1, (UNSPECIFIED, 5, 6)  # swscale reads an unspecified matrix as BT.601
ASPECT_TOLERANCE = 0.01  # encoders state ratios such as 1280:1281 after rounding a size
MAX_PIXEL_ASPECT = 10  # a larger ratio is a damaged header
TILE_SIDE = 256
_TONE_MAP_LOCK = threading.Lock()


class Geometry(NamedTuple):
    """The steps from a stored frame to the displayed one, in order."""

    width: int  # with square pixels
    height: int
    quarter_turns: int  # counter-clockwise
    is_mirrored: bool  # left to right

    @property
    def display_shape(self) -> tuple[int, int]:
        return (self.width, self.height) if self.quarter_turns % 2 else (self.height, self.width)


def set_pixel_aspect(frame: av.VideoFrame, stream: Any) -> av.VideoFrame:
    """Store a non-square pixel aspect in `frame.opaque`, because PyAV's frames do not expose it."""
    ratio = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
    if ratio and ratio.numerator != ratio.denominator and ratio.denominator:
        aspect = float(ratio)
        if abs(aspect - 1) > ASPECT_TOLERANCE and 1 / MAX_PIXEL_ASPECT < aspect < MAX_PIXEL_ASPECT:
            frame.opaque = aspect
    return frame


def get_geometry(frame: av.VideoFrame) -> Geometry:
    width = frame.width
    if isinstance(frame.opaque, float):
        width = max(1, round(width * frame.opaque))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Geometry(width, frame.height, 0, False)
    # The matrix maps (x, y) to (a x + c y, b x + d y), where y points down.
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    is_mirrored = a * d < b * c
    turns = round(math.atan2(-b, -a if is_mirrored else a) / (math.pi / 2)) % 4
    return Geometry(width, frame.height, turns, is_mirrored)


def has_plain_colors(frame: av.VideoFrame) -> bool:
    """Whether the frame is 8-bit 4:2:0 SDR with a limited range, in BT.601 or BT.709."""
    return (
        frame.format.name == "yuv420p"
        and frame.colorspace in (BT709, *BT601)
        and frame.color_range != ColorRange.JPEG
        and frame.color_trc not in HDR_TRANSFERS
    )


def convert_to_upright_rgb(frames: Sequence[av.VideoFrame]) -> np.ndarray:
    """Return uint8 T x H x W x 3, with the geometry of the first frame."""
    geometry, converter = get_geometry(frames[0]), VideoReformatter()
    clip = np.empty((len(frames), *geometry.display_shape, 3), np.uint8)
    for image, frame in zip(clip, frames):
        if frame.colorspace == YCGCO:
            frame = _convert_ycgco(frame)
        elif frame.colorspace in SUBSTITUTE_MATRICES:
            frame.colorspace = SUBSTITUTE_MATRICES[frame.colorspace]
        elif frame.colorspace > BT2020_CL:
            frame.colorspace = BT2020_NCL if frame.color_trc in HDR_TRANSFERS else UNSPECIFIED
        is_hdr = frame.color_trc in HDR_TRANSFERS
        pixel_format = "rgb48le" if is_hdr else "rgb24"
        rgb = converter.reformat(frame, geometry.width, geometry.height, pixel_format, threads=1)
        pixels = _apply_tone_mapping(rgb.to_ndarray(), frame) if is_hdr else rgb.to_ndarray()
        pixels = np.rot90(pixels, geometry.quarter_turns)
        image[:] = pixels[:, ::-1] if geometry.is_mirrored else pixels
    return clip


def _convert_ycgco(frame: av.VideoFrame) -> av.VideoFrame:
    frame.colorspace = (
        UNSPECIFIED  # so that swscale only resamples the planes and expands the range
    )
    try:
        full_range = frame.reformat(format="yuv444p", dst_color_range=ColorRange.JPEG, threads=1)
    finally:
        frame.colorspace = YCGCO
    luma, green, orange = full_range.to_ndarray().astype(np.int16) - [[[0]], [[128]], [[128]]]
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], -1)
    converted = av.VideoFrame.from_ndarray(rgb.clip(0, 255).astype(np.uint8))
    converted.color_trc, converted.color_primaries = frame.color_trc, frame.color_primaries
    return converted


@cache
def _get_tone_mapper(transfer: int, primaries: int) -> VideoReformatter:
    return VideoReformatter()


def _apply_tone_mapping(pixels: np.ndarray, source: av.VideoFrame) -> np.ndarray:
    """Map uint16 HDR RGB to uint8 BT.709.

    swscale takes seconds to build its lookup table, and rebuilds it when the frame size changes.
    So the pixels pass through one converter per process, in tiles of one size.
    """
    is_unspecified = source.color_primaries == ColorPrimaries.UNSPECIFIED
    primaries = ColorPrimaries.BT2020 if is_unspecified else source.color_primaries
    tile_count = math.ceil(pixels.size / (3 * TILE_SIDE**2))
    tiles = np.resize(pixels, (tile_count, TILE_SIDE, TILE_SIDE, 3))
    mapped = np.empty(tiles.shape, np.uint8)
    with _TONE_MAP_LOCK:
        converter = _get_tone_mapper(int(source.color_trc), int(primaries))
        for index, tile in enumerate(tiles):
            frame = av.VideoFrame.from_ndarray(tile, "rgb48le")
            frame.color_trc, frame.color_primaries = source.color_trc, primaries
            mapped[index] = converter.reformat(
                frame,
                format="rgb24",
                dst_color_trc=ColorTrc.BT709,
                dst_color_primaries=ColorPrimaries.BT709,
                threads=1,
            ).to_ndarray()
    return mapped.reshape(-1)[: pixels.size].reshape(pixels.shape)
