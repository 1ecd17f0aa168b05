"""Writes the prepared form of a video: the same frames and times, in an MP4 that seeks cheaply."""

import errno
import itertools
import math
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from ignite_tasks.core.errors import BadSample
from ignite_tasks.video.display import BT709, convert_to_upright_rgb, get_geometry, has_plain_colors
from ignite_tasks.video.stream import PREPARED_HANDLER, decode_timed_frames, read_frame_rate

# MPEG-2 decodes and encodes faster than MPEG-4 part 2, and twice as fast as the simplest H.264.
# Nothing refers to its B-frames, so the reader skips those that it does not need.
CODEC = "mpeg2video"
REFERENCE_QUANTIZER, B_FRAME_QUANTIZER = 5, 9
LAMBDA_PER_QUANTIZER = 118  # FFmpeg's FF_QP2LAMBDA
OPTIONS = {
    "g": "24",
    "bf": "11",
    # Equal limits turn the rate control off.
    "lmin": str(REFERENCE_QUANTIZER * LAMBDA_PER_QUANTIZER),
    "lmax": str(REFERENCE_QUANTIZER * LAMBDA_PER_QUANTIZER),
    "i_qfactor": "1",
    "b_qfactor": str(B_FRAME_QUANTIZER / REFERENCE_QUANTIZER),
    "b_qoffset": "0",
    "bidir_refine": "0",
    "intra_vlc": "1",
    "strict": "experimental",  # allows any frame rate and size
}
MAX_TICKS = 65535  # per second
MIN_TICKS = 240  # per second, for a variable frame rate
STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EACCES, errno.EFBIG)


def transcode_video(source: Path, target: Path, short_side: int) -> None:
    """Write every frame as a player shows it, no larger than `short_side` unless that is 0."""
    try:
        _encode_frames(source, target, short_side)
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        if getattr(error, "errno", None) in STORAGE_ERRORS:
            raise
        raise BadSample(source, f"it cannot be converted ({error})") from None


def _choose_time_base(rate: Fraction) -> Fraction:
    """Return a tick that divides the frame period, so that a constant rate stays exact."""
    return 1 / (rate * math.ceil(MIN_TICKS / rate))


def _encode_frames(source: Path, target: Path, short_side: int) -> None:
    with (
        closing(decode_timed_frames(source, is_exact=False)) as frames,
        av.open(str(target.absolute()), "w", format="mp4") as container,
    ):
        first = next(frames)
        geometry = get_geometry(first[1])
        scale = min(1, short_side / min(geometry.display_shape)) if short_side else 1
        height, width = (round(side * scale) for side in geometry.display_shape)
        if scale < 1:
            height, width = height + height % 2, width + width % 2
        rate = Fraction(min(max(read_frame_rate(source), 0.1), 1000))
        rate = rate.limit_denominator(min(1001, MAX_TICKS // math.ceil(rate)))
        time_base = _choose_time_base(rate).limit_denominator(MAX_TICKS)
        stream = container.add_stream(CODEC, rate, OPTIONS)
        assert isinstance(stream, av.VideoStream)
        stream.metadata["handler_name"] = PREPARED_HANDLER
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
        encoder.thread_count, encoder.time_base = 1, time_base
        # A tag preserves BT.709, which would otherwise take a conversion through RGB.
        is_bt709 = first[1].colorspace == BT709
        if is_bt709:
            encoder.colorspace = BT709
        converter, pts, tick = VideoReformatter(), -1, float(time_base)
        duration = round(1 / rate / tick)
        is_upright = not (geometry.quarter_turns or geometry.is_mirrored)
        for time, frame in itertools.chain([first], frames):
            conversion: dict[str, Any] = {}
            has_same_matrix = (frame.colorspace == BT709) == is_bt709
            if not (is_upright and has_same_matrix and has_plain_colors(frame)):
                frame = av.VideoFrame.from_ndarray(convert_to_upright_rgb([frame])[0])
                matrix = Colorspace.ITU709 if is_bt709 else Colorspace.ITU601
                conversion = {"dst_colorspace": matrix, "dst_color_range": ColorRange.MPEG}
            # Bicubic luma and bilinear chroma
            frame = converter.reformat(
                frame, width, height, "yuv420p", interpolation="BICUBLIN", threads=1, **conversion
            )
            pts = max(pts + 1, round(time / tick))
            frame.pts, frame.time_base, frame.duration = pts, time_base, duration
            frame.pict_type = av.video.frame.PictureType.NONE  # or the source's would be forced
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
