"""Frame-exact random access. Frame i is the i-th frame of a sequential decode."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from pathlib import Path

import av
import numpy as np
import torch

from ignite_tasks.core.errors import BadSample
from ignite_tasks.video import timeline
from ignite_tasks.video.display import convert_to_upright_rgb
from ignite_tasks.video.frame_folder import FrameDirectory
from ignite_tasks.video.packet_index import PacketIndex, build_packet_index
from ignite_tasks.video.stream import (
    decode_timed_frames,
    open_stream,
    read_frame_rate,
    translate_decode_errors,
)

MAX_CACHED_BYTES = 256 * 2**20  # of packets or frames; a larger video is read from its file again


class VideoFile(AbstractContextManager["VideoFile"]):
    """The frames that a file stores. A file that cannot be decoded raises BadSample.

    Args:
        path: The video file.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._frames: list[av.VideoFrame] | None = None
        self._index: PacketIndex | None = None
        self._times: np.ndarray | None = None
        with translate_decode_errors(self.path), ExitStack() as resources:
            container, self._stream = open_stream(self.path, skip_probe=True)
            resources.enter_context(container)
            descriptor = resources.enter_context(self.path.open("rb", buffering=0)).fileno()
            keep_packets = container.size <= MAX_CACHED_BYTES
            # A sequential decode recovers the frames before the damage.
            with suppress(av.InvalidDataError, av.EOFError):
                self._index = build_packet_index(self.path, descriptor, self._stream, keep_packets)
            if self._index:
                ticks = self._index.frame_pts - self._index.frame_pts[0]
                self._times = ticks * float(self._stream.time_base)
            self._resources = resources.pop_all()

    @property
    def times(self) -> np.ndarray:
        """Each frame's time in seconds since the first frame."""
        if self._times is None:
            times: list[float] = []
            frames: list[av.VideoFrame] | None = []
            for time, frame in decode_timed_frames(self.path):
                times.append(time)
                fits = len(times) * frame.width * frame.height * 2 <= MAX_CACHED_BYTES
                if frames is not None and fits:
                    frames.append(frame)
                else:
                    frames = None
            self._times, self._frames = np.array(times), frames
        return self._times

    @property
    def count(self) -> int:
        """The number of frames, whatever the header states."""
        return len(self.times)

    @cached_property
    def rate(self) -> float:
        """The average frame rate."""
        if self.count == 1:
            return read_frame_rate(self.path)
        return round((self.count - 1) / float(self.times[-1]), 6)

    @property
    def frame_bytes(self) -> int:
        """The size of a frame as RGB."""
        return 3 * self._stream.codec_context.width * self._stream.codec_context.height

    def frames(self) -> Iterator[av.VideoFrame]:
        """Decode sequentially. A frame that is indexed but damaged repeats its predecessor."""
        if self._index is None:
            yield from self._frames or (frame for _, frame in decode_timed_frames(self.path))
            return
        expected, index, previous = self._index.frame_pts.tolist(), 0, None
        for _, frame in decode_timed_frames(self.path):
            while index < len(expected) and (frame.pts is None or expected[index] <= frame.pts):
                is_lost = frame.pts is not None and expected[index] < frame.pts
                yield previous if is_lost and previous is not None else frame
                index += 1
                if not is_lost:
                    break
            previous = frame
        assert previous is not None  # a file without frames has raised BadSample
        yield from [previous] * (len(expected) - index)

    def read(self, indices: Iterable[int]) -> torch.Tensor:
        """Return upright uint8 RGB, T x H x W x 3. Indices may repeat and come in any order."""
        return self.convert_frames(self.decode_frames(indices))

    def convert_frames(self, frames: list[av.VideoFrame]) -> torch.Tensor:
        """Return the result of `decode_frames` as upright uint8 RGB, T x H x W x 3."""
        with translate_decode_errors(self.path):
            return torch.from_numpy(convert_to_upright_rgb(frames))

    def decode_frames(self, indices: Iterable[int]) -> list[av.VideoFrame]:
        """Return the frames as they are stored. Indices may repeat and come in any order."""
        indices = [int(index) for index in indices]
        requested = sorted(set(indices))
        if not requested:
            raise ValueError("`indices` is empty.")
        frames = None
        if self._index and 0 <= requested[0] <= requested[-1] < self.count:
            with translate_decode_errors(self.path):
                frames = self._index.decode_frames(requested)
        if frames is None:
            selected = set(requested)
            numbered = zip(range(requested[-1] + 1), self.frames())
            frames = {index: frame for index, frame in numbered if index in selected}
        if missing := [index for index in requested if index not in frames]:
            if 0 <= missing[0] < self.count:
                raise BadSample(self.path, f"frame {missing[0]} cannot be decoded")
            raise IndexError(f"{self.path} has {self.count} frames, got index {missing[0]}.")
        return [frames[index] for index in indices]

    def close(self) -> None:
        self._index = self._frames = None
        self._resources.close()

    def __exit__(self, *error: object) -> None:
        self.close()


class Video(AbstractContextManager["Video"]):
    """A file at a constant frame rate, so that frame i is what a player shows at i / `rate` s.

    The rate is the file's average. A file with a variable rate has frames repeated and dropped.

    Args:
        path: The video file.
    """

    def __init__(self, path: str | Path) -> None:
        self.path, self._file = Path(path), VideoFile(path)

    @property
    def rate(self) -> float:
        return self._file.rate

    @property
    def count(self) -> int:
        return len(self._stored_indices)

    @cached_property
    def _stored_indices(self) -> np.ndarray:
        return np.asarray(timeline.select_frames(self._file, None, self.rate))

    def frames(self) -> Iterator[av.VideoFrame]:
        """Decode sequentially."""
        for count, frame in zip(np.bincount(self._stored_indices).tolist(), self._file.frames()):
            yield from [frame] * count

    def read(self, indices: Iterable[int]) -> torch.Tensor:
        """Return upright uint8 RGB, T x H x W x 3."""
        return self._file.read(self._stored_indices[list(indices)])

    def __exit__(self, *error: object) -> None:
        self._file.close()


def open_video(path: str | Path) -> VideoFile | FrameDirectory:
    return FrameDirectory(path) if Path(path).is_dir() else VideoFile(path)


def frame_count(path: str | Path) -> int:
    """Return the number of frames in a video file or a directory of frames."""
    with open_video(path) as video:
        return video.count


def read_frames(path: str | Path, indices: Iterable[int]) -> torch.Tensor:
    """Return frames as a player shows them: uint8 RGB, T x H x W x 3.

    Args:
        path: A video file or a directory of frames.
        indices: Positions in a sequential decode. They may repeat and come in any order.
    """
    with open_video(path) as video:
        return video.read(indices)
