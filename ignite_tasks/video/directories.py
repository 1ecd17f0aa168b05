"""Reads videos whose classes are given by directories, or by HMDB-51's per-class files."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from ignite_tasks.core.errors import DataError, format_truncated_list, print_note
from ignite_tasks.data.classes import normalize_class_name
from ignite_tasks.video import layout
from ignite_tasks.video.files import list_videos
from ignite_tasks.video.lists import VideoList, read_list

LAYOUT_ADVICE = (
    "Use --set data=DIRECTORY, with class directories in train/ and val/, or train and val "
    "lists, or one directory of videos per class."
)
HMDB_SPLITS = {"1": "train", "2": "test", "0": None}


def read_class_directories(root: Path, source: Path, known_names: Collection[str]) -> VideoList:
    """List the videos under `source`, with paths relative to `root`.

    Args:
        root: The data directory.
        source: The directory that contains the class directories, possibly below other levels.
        known_names: Class names from a class file, a stored run or the training split.
    """
    known = set(map(normalize_class_name, known_names))
    skipped: list[str] = []
    paths_by_parent: dict[tuple[str, ...], list[str]] = defaultdict(list)
    paths = list(list_videos(source, skipped))
    for path in paths:
        paths_by_parent[tuple(path.split("/")[:-1])].append(path)
    classes = _assign_classes(source, {p: p for p in paths_by_parent if p}, known, None)
    if not classes:
        raise DataError(f"{source} has no class directories with videos. {LAYOUT_ADVICE}")
    videos = VideoList(source, "class directories")
    prefix = "" if source == root else f"{os.path.relpath(source, root)}/"
    has_splits = any(split for _, split in classes.values())
    for path in paths:
        if (assigned := classes.get(tuple(path.split("/")[:-1]))) is None:
            skipped.append(path)
            continue
        videos.paths.append(prefix + path)
        videos.labels.append(assigned[0])
        videos.splits += [assigned[1] or "train"] * has_splits
    if skipped:
        print_note(
            f"{len(skipped)} files in {source} are not videos in a class directory, and are "
            f"skipped: {format_truncated_list(skipped)}"
        )
    return videos


Parents = dict[tuple[str, ...], tuple[str, ...]]  # each directory, and its unassigned components


def _assign_classes(
    source: Path, parents: Parents, known: set[str], split: str | None
) -> dict[tuple[str, ...], tuple[str, str | None]]:
    """Map each directory that contains videos to its class and its split."""
    first_names = {parts[0] for parts in parents.values()}
    is_nested = all(len(parts) > 1 for parts in parents.values())
    unknown_names = [name for name in first_names if normalize_class_name(name) not in known]
    splits = {} if split else layout.match_split_directories(unknown_names)
    if len(set(splits.values())) > 1:
        if len(set(splits.values())) < len(splits):
            raise _build_level_error(source, f"the directories {sorted(splits)} repeat a split")
        return {
            parent: assigned
            for name, inner_split in splits.items()
            for parent, assigned in _assign_classes(
                source, _enter_directory(parents, name), known, inner_split
            ).items()
        }
    if len(first_names) == len(unknown_names) == 1 and is_nested:
        return _assign_classes(source, _enter_directory(parents, unknown_names[0]), known, split)
    children: dict[str, set[str]] = defaultdict(set)
    for parts in parents.values():
        children[parts[0]].update(parts[1:2])
    second_names = set().union(*children.values())
    inner_splits = layout.match_split_directories(second_names) if is_nested else {}
    if second_names and inner_splits.keys() == second_names:
        if any(len(parts) > 2 for parts in parents.values()) and unknown_names:
            raise _build_level_error(source, f"{sorted(first_names)[:5]} each contain splits")
        return {parent: (parts[0], inner_splits[parts[1]]) for parent, parts in parents.items()}
    level = 0
    if is_nested and len(unknown_names) == len(first_names):
        if all(normalize_class_name(name) in known for name in second_names):
            level = 1
        elif len(second_names) > 1 and sum(map(len, children.values())) >= 2 * len(second_names):
            raise _build_level_error(
                source,
                f"the classes could be {sorted(first_names)[:5]} or, one level below, "
                f"{sorted(second_names)[:5]}",
            )
    return {parent: (sys.intern(parts[level]), split) for parent, parts in parents.items()}


def _enter_directory(parents: Parents, name: str) -> Parents:
    return {
        parent: parts[1:] for parent, parts in parents.items() if parts[0] == name and parts[1:]
    }


def _build_level_error(source: Path, problem: str) -> DataError:
    return DataError(
        f"In {source}, {problem}. State the classes with class_names, or the directories with "
        "train_path and val_path."
    )


def read_hmdb_split(path: Path) -> VideoList:
    """Read all `<class>_test_split<N>.txt` files beside `path` that have the same N."""
    suffix = path.name.rpartition("_")[2]
    videos = VideoList(path, f"HMDB-51 split files (*_test_{suffix})")
    for class_path in sorted(path.parent.glob(f"[!.]*_test_{suffix}")):
        label = class_path.name.removesuffix(f"_test_{suffix}")
        rows = read_list(class_path, {})
        for index, (name, code) in enumerate(zip(rows.paths, rows.labels or [""])):
            if code not in HMDB_SPLITS:
                raise DataError(f"{rows.format_location(index)}: expected 0, 1 or 2, got {code!r}.")
            if split := HMDB_SPLITS[code]:
                videos.paths.append(f"{label}/{name}")
                videos.labels.append(label)
                videos.splits.append(split)
                videos.lines.append(rows.lines[index])
    return videos
