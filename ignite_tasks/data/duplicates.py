"""Finds files that occur more than once in a data set."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from ignite_tasks.core.errors import format_truncated_list, print_note
from ignite_tasks.data.files import compute_fingerprint


def _get_file_identity(path: str) -> tuple[int, int, int]:
    """Return the device, the inode and the size."""
    try:
        status = os.stat(path)
    except OSError:  # a broken link is reported when it is decoded
        return hash(path), -1, 0
    return status.st_dev, status.st_ino or hash(os.path.realpath(path)), status.st_size


def _has_same_content(path: str, other: str) -> bool:
    try:
        if os.path.isdir(path):
            names = sorted(os.listdir(path))
            return filecmp.cmpfiles(path, other, names, shallow=False)[0] == names != []
        return filecmp.cmp(path, other, shallow=False)
    except OSError:
        return False


def match_same_files(
    indexed: Iterable[str], scanned: Iterable[str]
) -> Iterator[tuple[list[int], int]]:
    """Yield the positions in `indexed` of one file, with a position of that file in `scanned`.

    The same file is the same path, a link, or a copy under the same name. Only `indexed` is kept
    in memory, and the time is linear even if many paths share a file or a name.
    """
    by_inode: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    by_name: dict[tuple[str, int], dict[tuple[int, int, int], str]] = defaultdict(dict)
    for index, path in enumerate(indexed):
        identity = _get_file_identity(path)
        by_inode[identity].append(index)
        if size := identity[2]:
            by_name[path.rpartition("/")[2], size][identity] = path

    @cache
    def index_namesakes(key: tuple[str, int]) -> dict[str, list[tuple[int, int, int]]]:
        by_fingerprint = defaultdict(list)
        for identity, path in by_name[key].items():
            by_fingerprint[_compute_content_key(path)].append(identity)
        return by_fingerprint

    for position, path in enumerate(scanned):
        identity = _get_file_identity(path)
        if identity in by_inode:
            yield by_inode[identity], position
        key = path.rpartition("/")[2], identity[2]
        if key in by_name and (len(by_name[key]) > 1 or identity not in by_name[key]):
            for other in index_namesakes(key).get(_compute_content_key(path), ()):
                if other != identity and _has_same_content(path, by_name[key][other]):
                    yield by_inode[other], position


def _compute_content_key(path: str) -> str:
    """A directory of frames is represented by its first file."""
    names = sorted(os.listdir(path)) if os.path.isdir(path) else []
    return compute_fingerprint(os.path.join(path, names[0]) if names else path)


def group_identical_files(paths: Iterable[str]) -> list[list[int]]:
    """Return the positions of each set of non-empty files with the same fingerprint."""
    by_size, by_fingerprint = defaultdict(list), defaultdict(list)
    for index, path in enumerate(paths):
        by_size[_get_file_identity(path)[2]].append((index, path))
    for size, files in by_size.items():
        for index, path in files if size and len(files) > 1 else ():
            by_fingerprint[compute_fingerprint(path)].append(index)
    return [indices for key, indices in by_fingerprint.items() if key and len(indices) > 1]


def select_unshared_files(is_shared: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """Name the validation files that training also uses, and return the mask of those to keep."""
    if is_shared.any():
        listed = format_truncated_list((n for n, shared in zip(names, is_shared) if shared), 20)
        print_note(
            f"{is_shared.sum()} of {len(is_shared)} validation files are also training files, and "
            f"are left out of validation: {listed}"
        )
    return ~is_shared
