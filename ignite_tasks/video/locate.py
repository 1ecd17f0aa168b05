"""Finds the files that a list names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from ignite_tasks.core.errors import BadSample, DataError, format_truncated_list
from ignite_tasks.data.classes import ClassTable, normalize_class_name
from ignite_tasks.video.columns import build_column_error
from ignite_tasks.video.files import get_parent_name, get_stem, is_video, list_videos
from ignite_tasks.video.layout import match_split_directories
from ignite_tasks.video.lists import VideoList
from ignite_tasks.video.stream import decode_timed_frames


class Locator:
    """Resolves paths that omit leading directories or have another suffix than the file.

    Args:
        root: The data directory.
        table: The classes, which tell class directories from other directories.
    """

    def __init__(self, root: Path, table: ClassTable) -> None:
        self._root, self._table = root, table
        self._get_split = lru_cache(maxsize=None)(self._find_split)

    def find_file(self, path: str, bases: Sequence[str], label: int, split: str) -> str | None:
        """Return the file's path relative to the root, or None if it is missing.

        Args:
            path: The path as the list gives it.
            bases: Directories, relative to the root, in which `path` is tried first.
            label: The class index, which selects among files of one name.
            split: The row's split. A file in another split's directory is another video.
        """
        for base in bases:
            candidate = os.path.join(base, path)
            if os.path.exists(os.path.join(self._root, candidate)):
                return os.path.normpath(candidate)
        stem = get_stem(path)
        matches = self._paths_by_stem.get(stem)
        matches = matches or self._paths_by_stem.get(re.sub(r"_\d{6}_\d{6}$", "", stem), [])
        if split in self._directory_splits:
            matches = [m for m in matches if self._get_split(m.rpartition("/")[0]) in (None, split)]
        if directory := normalize_class_name(get_parent_name(path)):
            same = [m for m in matches if normalize_class_name(get_parent_name(m)) == directory]
            # The files may be in one flat directory, but not in another class's directory.
            flat = [m for m in matches if self._find_class(m) is None]
            matches = same or (flat if self._table.find_index(directory) is not None else [])
        elif len(matches) > 1:
            matches = [match for match in matches if self._find_class(match) == label] or matches
        if len(matches) > 1:
            raise DataError(
                f"{path} could be any of {format_truncated_list(matches)}. Give its directories "
                "in the list."
            )
        return matches[0] if matches else None

    def _find_class(self, path: str) -> int | None:
        return self._table.find_index(get_parent_name(path))

    def _find_split(self, directory: str) -> str | None:
        names = [name for name in directory.split("/") if self._table.find_index(name) is None]
        return next(iter(match_split_directories(names).values()), None)

    @cached_property
    def _directory_splits(self) -> set[str | None]:
        groups = self._paths_by_stem.values()
        return {self._get_split(path.rpartition("/")[0]) for paths in groups for path in paths}

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in list_videos(self._root):
            index[get_stem(path)].append(path)
        return index


def check_frame_counts(root: Path, videos: VideoList, paths: list[str], mask: np.ndarray) -> None:
    """Refuse `id number number` rows that name video files, unless the first number is a count.

    The form is that of frame directories. With video files it could be `id label duration`.
    """
    indices = [index for index in np.flatnonzero(mask)[:3].tolist() if is_video(paths[index])]
    for index in indices:
        with suppress(BadSample):
            count = sum(1 for _ in decode_timed_frames(root / paths[index]))
            if abs(count - float(videos.frame_counts[index])) <= 1 + 0.05 * count:
                return
    if indices:
        cells = [
            values[indices[0]] for values in (videos.paths, videos.frame_counts, videos.labels)
        ]
        problem = f"the second cell is not the frame count of {paths[indices[0]]}"
        raise build_column_error(videos.format_location(indices[0]), problem, cells)
