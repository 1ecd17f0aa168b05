"""The samples of a split, in flat arrays that forked loaders share without copying."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    """A half-open interval of a video.

    `unit` is "s", "frame", or "source": seconds in a source video to which the file may already
    have been trimmed, as in Kinetics.
    """

    start: float
    end: float
    unit: str = "s"


class Records:
    """Paths with their targets.

    Args:
        root: The directory to which `paths` are relative.
        paths: One path per sample.
        labels: int64 class indices (N), bool multi-label targets (N x C) or float32 regression
            targets (N x 1).
        segments: The start and end of each sample (N x 2), or None for whole videos.
        time_unit: The `Segment.unit` of `segments`.
        groups: The list's group column, if it has one.
    """

    def __init__(
        self,
        root: Path,
        paths: Sequence[str],
        labels: np.ndarray,
        segments: np.ndarray | None = None,
        time_unit: str = "s",
        groups: np.ndarray | None = None,
    ) -> None:
        self.root, self.labels, self.groups = root, labels, groups
        self.segments, self.time_unit = segments, time_unit
        self._paths = os.fsencode("\0".join([*paths, ""]))
        terminators = np.flatnonzero(np.frombuffer(self._paths, np.uint8) == 0)
        self._offsets = np.concatenate([[0], terminators + 1])

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The path relative to the root."""
        return os.fsdecode(self._paths[self._offsets[index] : self._offsets[index + 1] - 1])

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def iterate_names(self) -> Iterator[str]:
        chunk_size = 2**16
        for start in range(0, len(self), chunk_size):
            first, last = self._offsets[[start, min(start + chunk_size, len(self))]]
            yield from os.fsdecode(self._paths[first : last - 1]).split("\0")

    def iterate_paths(self) -> Iterator[str]:
        prefix = os.path.join(self.root, "")
        return (name if name[0] == "/" else prefix + name for name in self.iterate_names())

    def get_segment(self, index: int) -> Segment | None:
        if self.segments is None:
            return None
        start, end = self.segments[index].tolist()
        return Segment(start, end, self.time_unit)

    def describe(self, index: int) -> str:
        """The path, and the bounds of a segment that is not the whole file."""
        segment = self.get_segment(index)
        is_whole = segment is None or segment[:2] == (0, np.inf)
        bounds = "" if is_whole or not segment else f" [{segment.start:g}, {segment.end:g})"
        return f"{self.path(index)}{bounds}"

    def select_rows(self, mask: np.ndarray) -> "Records":
        """Return the samples where the boolean `mask` is set."""
        if mask.all():
            return self
        paths = [name for name, is_kept in zip(self.iterate_names(), mask.tolist()) if is_kept]
        segments, groups = (a if a is None else a[mask] for a in (self.segments, self.groups))
        return Records(self.root, paths, self.labels[mask], segments, self.time_unit, groups)
