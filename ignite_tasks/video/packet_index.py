"""Maps frames to packets, so that a frame is decoded from its nearest keyframe."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from ignite_tasks.video.display import set_pixel_aspect
from ignite_tasks.video.sample_table import SampleTable, read_sample_table
from ignite_tasks.video.stream import PREPARED_HANDLER, open_stream

# With these, a packet is one frame and its timestamp is correct. Packed B-frames break both.
INDEXED_FORMATS = ("mov", "matroska")
INDEXED_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg4")
PACKED_B_FRAMES = re.compile(rb"\x00\x00\x01\xb2DivX\d+(b|Build)\d+p")  # MPEG-4 user data
# In these, only B-frames are reordered, and nothing refers to them. In H.264, the decoder knows
# which frames to skip. In HEVC, higher layers may refer to a "non-reference" frame.
SIMPLE_B_FRAME_CODECS = ("mpeg4", "mpeg2video")
NAL_LENGTH_OFFSETS = {"h264": 4, "hevc": 21}  # of lengthSizeMinusOne in the codec's extradata


class PacketIndex(ABC):
    """The packets of a video stream. A position counts packets in decoding order.

    Args:
        stream: PyAV's stream, whose container stays open.
        pts: Each packet's presentation time.
        keyframes: The positions of the keyframes, ascending.
        is_discarded: For each packet, whether an edit list hides its frame.
    """

    has_verified_keyframes = True

    def __init__(
        self, stream: Any, pts: np.ndarray, keyframes: np.ndarray, is_discarded: np.ndarray
    ) -> None:
        self._stream, self._pts, self._keyframes = stream, pts, keyframes
        self._codec = stream.codec_context.codec.canonical_name
        order = pts.argsort(kind="stable")
        self._positions = order[~is_discarded[order]]  # each frame's packet
        self.frame_pts = pts[self._positions]
        # The decoder drops frames that precede the first keyframe.
        starts_with_keyframe = len(keyframes) > 0 and keyframes[0] == order[0] == 0
        has_unique_pts = np.diff(pts[order]).all()
        self.is_regular = starts_with_keyframe and has_unique_pts and len(self._positions) > 0

    @abstractmethod
    def read_packets(self, positions: list[int]) -> Iterator[Any]:
        """Yield the packets at ascending `positions`."""

    def decode_frames(self, indices: list[int]) -> dict[int, av.VideoFrame] | None:
        """Return the frames by index, or None if only a sequential decode can give them."""
        requested = self._positions[indices]
        index_by_pts = dict(zip(self._pts[requested].tolist(), indices))
        runs = self._plan_runs(requested)
        packets = self.read_packets([position for run in runs for position in run])
        context, frames = self._stream.codec_context, {}
        try:
            for run in runs:
                keyframe_pts, has_keyframe = int(self._pts[run[0]]), False
                for packet in itertools.chain(itertools.islice(packets, len(run)), [None]):
                    if packet is not None and self._codec == "h264":
                        context.skip_frame = "DEFAULT" if packet.pts in index_by_pts else "NONREF"
                    for frame in context.decode(packet):
                        has_keyframe |= frame.pts == keyframe_pts and frame.key_frame
                        if frame.pts in index_by_pts:
                            frames[index_by_pts[frame.pts]] = set_pixel_aspect(frame, self._stream)
                context.flush_buffers()
                if run[0] > 0 and not (has_keyframe or self.has_verified_keyframes):
                    return None
        except (av.FFmpegError, EOFError):  # the sequential decode skips the damaged packet
            context.flush_buffers()
            return None
        return frames if len(frames) == len(indices) else None

    def _plan_runs(self, requested: np.ndarray) -> list[list[int]]:
        """Return the positions to decode for those `requested`, in runs that start at keyframes."""
        rows = self._keyframes.searchsorted(requested, "right") - 1
        # A frame that is displayed before its keyframe also refers to the previous GOP.
        while (is_leading := self._pts[self._keyframes[rows]] > self._pts[requested]).any():
            rows -= is_leading
        spans: list[list[int]] = []
        for first, last in sorted(zip(self._keyframes[rows].tolist(), requested.tolist())):
            if spans and first <= spans[-1][1] + 1:
                spans[-1][1] = max(spans[-1][1], last)
            else:
                spans.append([first, last])
        is_needed = np.ones(len(self._pts), bool)
        if self._codec in SIMPLE_B_FRAME_CODECS:
            is_needed = self._pts == np.maximum.accumulate(self._pts)
            is_needed[requested] = is_needed[self._keyframes] = True
        return [
            (first + is_needed[first : last + 1].nonzero()[0]).tolist() for first, last in spans
        ]


class DemuxedIndex(PacketIndex):
    """An index from one pass over all packets.

    Args:
        path: The video file.
        stream: Its video stream.
        headers: Each packet's `pts`, `is_keyframe` and `is_discard`, N x 3.
        packets: All packets, or none if the file is too large to keep in memory.
    """

    def __init__(self, path: Path, stream: Any, headers: np.ndarray, packets: list[Any]) -> None:
        super().__init__(stream, headers[:, 0], np.flatnonzero(headers[:, 1]), headers[:, 2] != 0)
        self._path, self._packets = path, packets

    def read_packets(self, positions: list[int]) -> Iterator[Any]:
        if self._packets:
            yield from (self._packets[position] for position in positions)
            return
        container, stream = open_stream(self._path)
        with container:
            selected = set(positions)
            packets = zip(range(positions[-1] + 1), (p for p in container.demux(stream) if p.size))
            yield from (packet for position, packet in packets if position in selected)


class HeaderIndex(PacketIndex):
    """An index from an MP4's sample table. A packet is read only when it is decoded.

    Args:
        descriptor: The open file.
        stream: Its video stream.
        table: The stream's sample table.
        first_pts: The demuxer's `pts` of the first packet.
    """

    has_verified_keyframes = False  # some muxers list other frames as keyframes

    def __init__(self, descriptor: int, stream: Any, table: SampleTable, first_pts: int) -> None:
        pts = table.pts + (first_pts - table.pts[0])
        super().__init__(stream, pts, table.keyframes, np.zeros(len(pts), bool))
        self._descriptor, self._entries = descriptor, stream.index_entries

    def read_packets(self, positions: list[int]) -> Iterator[Any]:
        time_base = self._stream.time_base
        for position, pts in zip(positions, self._pts[positions].tolist()):
            entry = self._entries[position]
            packet: Any = av.Packet(entry.size)
            if os.preadv(self._descriptor, [packet], entry.pos) < entry.size:
                raise EOFError
            packet.pts, packet.time_base = pts, time_base
            yield packet


def build_packet_index(
    path: Path, descriptor: int, stream: Any, keep_packets: bool
) -> PacketIndex | None:
    """Return an index, or None if the packets do not correspond to the decoded frames.

    Args:
        path: The video file.
        descriptor: The same file, open for as long as the index is used.
        stream: Its video stream, from which nothing has been read.
        keep_packets: Whether a file that has to be demuxed may be kept in memory.
    """
    context, format_name = stream.codec_context, stream.container.format.name
    codec, extradata = context.codec.canonical_name, context.extradata or b""
    # In MPEG-2 from other encoders, a skipped frame may change the quantizer matrices.
    is_prepared = codec == "mpeg2video" and stream.metadata.get("handler_name") == PREPARED_HANDLER
    if not ((is_prepared or codec in INDEXED_CODECS) and format_name.startswith(INDEXED_FORMATS)):
        return None
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    if (first := next(packets, None)) is None or first.pts is None:
        return None
    if codec == "mpeg4" and PACKED_B_FRAMES.search(extradata + memoryview(first)[:256]):
        return None
    offset = NAL_LENGTH_OFFSETS.get(codec, 0)
    has_lengths = 0 < offset < len(extradata) and extradata[0] == 1 and extradata[offset] & 3 == 3
    index: PacketIndex | None
    if format_name.startswith("mov") and (table := read_sample_table(descriptor, stream)):
        entries = stream.index_entries if has_lengths else ()
        if not all(_has_valid_length(os.pread(descriptor, 4, e.pos), e.size) for e in entries):
            return None
        index = HeaderIndex(descriptor, stream, table, first.pts)
    else:
        all_packets = itertools.chain([first], packets)
        index = _index_packets(path, stream, all_packets, has_lengths, keep_packets)
    return index if index and index.is_regular else None


def _index_packets(
    path: Path, stream: Any, packets: Iterable[Any], has_lengths: bool, keep_packets: bool
) -> DemuxedIndex | None:
    kept, headers = [], []
    for packet in packets:
        if packet.pts is None or packet.is_corrupt:
            return None
        if has_lengths and not _has_valid_length(memoryview(packet)[:4], packet.size):
            return None
        headers.append((packet.pts, packet.is_keyframe, packet.is_discard))
        if keep_packets:
            kept.append(packet)
    return DemuxedIndex(path, stream, np.array(headers, np.int64), kept)


def _has_valid_length(prefix: bytes | memoryview, packet_size: int) -> bool:
    """Whether the first NAL unit fits. Otherwise the decoder gives no frame for the packet."""
    return 0 < int.from_bytes(prefix) <= packet_size - 4
