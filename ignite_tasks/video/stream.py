"""Sequential decoding of a file's video stream. This module does not import torch."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av

from ignite_tasks.core.errors import BadSample
from ignite_tasks.video.display import convert_to_upright_rgb as convert_to_upright_rgb
from ignite_tasks.video.display import set_pixel_aspect

# FFmpeg decodes the first frames of a file to learn what an MP4's header already states.
SELF_DESCRIBING_SUFFIXES = (".mp4", ".m4v", ".mov")
NO_PROBE_OPTIONS = {"codec_whitelist": "none", "probesize": "32"}
MAX_STREAM_GAP = 10.0  # seconds; a longer gap in an MPEG stream is a timestamp discontinuity
DEFAULT_FRAME_RATE = 25
PREPARED_HANDLER = "ignite-tasks prepare"  # the name of a prepared file's video track


@contextmanager
def translate_decode_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise BadSample(path, error.strerror or error) from None


def open_stream(path: Path, skip_probe: bool = False) -> tuple[Any, Any]:
    """Return the container and its first video stream that is not cover art.

    With `skip_probe`, the stream's frame rate may be unknown.
    """
    name = str(path.absolute())  # FFmpeg would read a relative name with a colon as a protocol
    container = None
    if skip_probe and path.suffix.lower() in SELF_DESCRIBING_SUFFIXES:
        with suppress(av.FFmpegError):  # the suffix may be wrong
            container = av.open(name, format="mov", container_options=NO_PROBE_OPTIONS)
        if container and not container.streams.video:
            container.close()
            container = None
    container = container or av.open(name)
    cover_art = av.stream.Disposition.attached_pic
    stream = next((s for s in container.streams.video if not s.disposition & cover_art), None)
    if stream is None or stream.codec_context is None:
        container.close()
        raise BadSample(path, "it has no video stream that can be decoded")
    for other in container.streams:
        if other is not stream:
            other.discard = av.stream.Discard.all
    stream.codec_context.thread_count = 1  # loaders are processes, and threads do not fork
    return container, stream


def _get_frame_rate(stream: Any) -> float:
    rates = (stream.average_rate, stream.guessed_rate)
    return next((float(r) for r in rates if r and r.denominator), DEFAULT_FRAME_RATE)


def read_frame_rate(path: Path) -> float:
    """Return the average frame rate that the header states."""
    with translate_decode_errors(path):
        container, stream = open_stream(path)
        with container:
            return _get_frame_rate(stream)


def decode_timed_frames(
    path: Path, errors: list[str] | None = None, is_exact: bool = True
) -> Generator[tuple[float, av.VideoFrame], None, None]:
    """Yield each frame with its time in seconds since the first frame.

    Args:
        path: The video file.
        errors: Receives a message for each damaged packet. As in a player, those are skipped.
        is_exact: False skips H.264's deblocking filter in frames that no other frame refers to.
    """
    errors = [] if errors is None else errors
    with translate_decode_errors(path):
        container, stream = open_stream(path)
        with container:
            if not is_exact and stream.codec_context.name == "h264":
                stream.codec_context.options = {"skip_loop_filter": "noref"}
            nominal_step = 1 / _get_frame_rate(stream)
            has_timestamps = container.format.name != "avi"  # packed B-frames reorder them
            is_mpeg = container.format.name in ("mpeg", "mpegts")
            max_step = MAX_STREAM_GAP if is_mpeg else float("inf")
            time, previous = None, None
            for frame in _decode_packets(container, stream, errors):
                current = frame.time if has_timestamps else None
                step = 0.0 if current is None or previous is None else current - previous
                step = step if 0 < step < max_step else nominal_step
                time, previous = 0.0 if time is None else time + step, current
                yield time, set_pixel_aspect(frame, stream)
    if time is None:
        raise BadSample(path, errors[0] if errors else "it has no frames")


def _decode_packets(container: Any, stream: Any, errors: list[str]) -> Iterator[av.VideoFrame]:
    try:
        for packet in container.demux(stream):
            try:
                # In Theora, an empty packet repeats a frame, and the decoder rejects it.
                yield from stream.decode(packet) if packet.size else ()
            except av.FFmpegError as error:
                errors.append(error.strerror or str(error))
    except (av.InvalidDataError, av.EOFError) as error:  # the file is truncated
        errors.append(error.strerror or str(error))
    try:
        for frame in stream.decode(None):
            frame.time_base = stream.time_base  # PyAV takes it from the packet
            yield frame
    except av.FFmpegError as error:
        errors.append(error.strerror or str(error))
