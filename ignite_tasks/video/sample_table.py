"""Reads the timestamps and keyframes of an MP4 or MOV track from the file's header.

FFmpeg's index has each packet's offset and size, but not its presentation time.
"""

import os
import struct
from typing import Any, NamedTuple

import numpy as np

# The boxes that enclose the sample tables, in ISO/IEC 14496-12.
PARENT_BOXES = (b"edts", b"mdia", b"minf", b"stbl")
MAX_TOP_LEVEL_BOXES = 64  # before `moov`
MAX_HEADER_BYTES = 256 * 2**20


class SampleTable(NamedTuple):
    pts: np.ndarray  # of the packets in decoding order, with an arbitrary origin
    keyframes: np.ndarray  # positions in `pts`


def read_sample_table(descriptor: int, stream: Any) -> SampleTable | None:
    """Return the table of `stream`, or None unless it lists exactly the frames that are displayed.

    Fragments, edit lists that hide frames, and truncation all give None.

    Args:
        descriptor: The open file.
        stream: PyAV's video stream of the same file.
    """
    entries = stream.index_entries
    try:
        table = _parse_track(_read_track_boxes(descriptor, stream.id), entries)
    except (KeyError, IndexError, ValueError, struct.error):  # a box is missing or too short
        return None
    if table is None or entries[-1].pos + entries[-1].size > os.fstat(descriptor).st_size:
        return None
    # One edit is an interval, so it hides the first or the last frame if it hides any.
    ends = int(table.pts.argmin()), int(table.pts.argmax())
    return None if any(entries[position].is_discard for position in ends) else table


def _parse_track(boxes: dict[bytes, memoryview], entries: Any) -> SampleTable | None:
    constant_size, count = struct.unpack_from(">4xII", boxes[b"stsz"])
    edit_count = _get_row_count(boxes[b"elst"]) if b"elst" in boxes else 0
    if not 0 < count == len(entries) or edit_count > 1 or _get_row_count(boxes[b"stsd"]) != 1:
        return None
    if not constant_size and not np.frombuffer(boxes[b"stsz"], ">u4", count, 12).all():
        return None  # an empty packet is not a frame
    durations = _expand_runs(boxes[b"stts"], count)
    pts = durations.cumsum() - durations
    if pts[-1] != entries[-1].timestamp - entries[0].timestamp:
        return None  # FFmpeg has corrected the durations
    if b"ctts" in boxes:
        pts += _expand_runs(boxes[b"ctts"], count)
    keyframes = _parse_rows(boxes[b"stss"], 1)[:, 0] - 1
    is_valid = keyframes[0] == 0 and keyframes[-1] < count and (np.diff(keyframes) > 0).all()
    return SampleTable(pts, keyframes) if is_valid else None


def _get_row_count(box: memoryview) -> int:
    return struct.unpack_from(">4xI", box)[0]


def _parse_rows(box: memoryview, column_count: int) -> np.ndarray:
    values = np.frombuffer(box, ">i4", _get_row_count(box) * column_count, 8)
    return values.astype(np.int64).reshape(-1, column_count)


def _expand_runs(box: memoryview, count: int) -> np.ndarray:
    """Return one value per packet from rows of a run length and a value."""
    lengths, values = _parse_rows(box, 2).T
    if lengths.sum() != count:
        raise ValueError(f"The runs cover {lengths.sum()} packets, expected {count}.")
    return values.repeat(lengths)


def _read_track_boxes(descriptor: int, track_id: int) -> dict[bytes, memoryview]:
    for kind, track in _split_boxes(_read_movie_box(descriptor)):
        if kind == b"trak":
            boxes = _collect_leaf_boxes(track)
            layout = ">20xI" if boxes[b"tkhd"][0] else ">12xI"  # by the box's version
            if struct.unpack_from(layout, boxes[b"tkhd"])[0] == track_id:
                return boxes
    raise KeyError(track_id)


def _read_movie_box(descriptor: int) -> memoryview:
    offset = 0
    for _ in range(MAX_TOP_LEVEL_BOXES):
        kind, header_size, size = _parse_box_header(os.pread(descriptor, 16, offset), 0)
        if kind == b"moov" and size <= MAX_HEADER_BYTES:
            return memoryview(os.pread(descriptor, size - header_size, offset + header_size))
        offset += size
    raise KeyError("moov")


def _parse_box_header(data: bytes | memoryview, offset: int) -> tuple[bytes, int, int]:
    """Return the box's type, the size of its header, and its total size."""
    size, kind = struct.unpack_from(">I4s", data, offset)
    header_size = 8
    if size == 1:
        header_size, size = 16, struct.unpack_from(">Q", data, offset + 8)[0]
    if not header_size <= size < 2**56:
        raise ValueError(f"The box {kind!r} has size={size}.")
    return kind, header_size, size


def _split_boxes(data: memoryview) -> list[tuple[bytes, memoryview]]:
    boxes, offset = [], 0
    while offset + 8 <= len(data):
        kind, header_size, size = _parse_box_header(data, offset)
        boxes.append((kind, data[offset + header_size : offset + size]))
        offset += size
    return boxes


def _collect_leaf_boxes(track: memoryview) -> dict[bytes, memoryview]:
    boxes = dict(_split_boxes(track))
    for parent in PARENT_BOXES:
        if parent in boxes:
            boxes.update(_split_boxes(boxes.pop(parent)))
    return boxes
