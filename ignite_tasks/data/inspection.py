"""The parts of `inspect` that all data sets have in common, and its report on images."""

import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ignite_tasks.core.errors import BadSample, format_truncated_list
from ignite_tasks.core.processes import count_usable_cores
from ignite_tasks.data.classes import ClassTable
from ignite_tasks.data.duplicates import group_identical_files
from ignite_tasks.data.files import list_subdirectories
from ignite_tasks.data.image_files import open_image
from ignite_tasks.data.image_folder import ImageFolders

SAMPLE_SIZE = 20
MAX_PRINTED_CLASSES = 1000


def format_range(values: Sequence[float]) -> str:
    return f"{min(values):.5g} to {max(values):.5g}, median {statistics.median(values):.5g}"


def format_counts(values: Iterable[str]) -> str:
    return format_truncated_list(f"{value} ({n})" for value, n in Counter(values).most_common())


def select_sample(count: int) -> list[int]:
    """Return up to SAMPLE_SIZE evenly spaced indices."""
    return np.linspace(0, count - 1, min(count, SAMPLE_SIZE)).round().astype(int).tolist()


def print_class_counts(table: ClassTable, labels_by_split: Mapping[str, np.ndarray]) -> None:
    """Print one row per class. Labels are class indices or multi-hot rows."""
    class_count = len(table.names)
    print(f"Classes: {class_count} ({table.origin}), numbered from {table.first} in lists")
    counts = {
        split: np.bincount(y[y >= 0], minlength=class_count) if y.ndim == 1 else y.sum(0)
        for split, y in labels_by_split.items()
    }
    print("  index", *(f"{split:>8}" for split in counts), " name")
    for index, name in enumerate(table.names[:MAX_PRINTED_CLASSES]):
        print(f"  {index:5}", *(f"{column[index]:8}" for column in counts.values()), f" {name!r}")
    if class_count > MAX_PRINTED_CLASSES:
        print(f"  ... and {class_count - MAX_PRINTED_CLASSES} more")
    for split, column in counts.items():
        if empty := [table.names[index] for index in np.flatnonzero(column == 0)]:
            print(f"  {len(empty)} classes have no {split} sample: {format_truncated_list(empty)}")


def print_identical_files(train_paths: Iterable[str], split: str, paths: Iterable[str]) -> None:
    """Print the files of `split` whose size and sampled content equal a training file's."""
    all_paths = list(train_paths)
    train_count = len(all_paths)
    all_paths += paths
    pairs = [
        f"{all_paths[index]} = {all_paths[indices[0]]}"
        for indices in group_identical_files(all_paths)
        for index in indices
        if indices[0] < train_count <= index
    ]
    print(f"Identical files in train and {split}: {len(pairs)} {format_truncated_list(pairs)}")


def verify_files(paths: Sequence[str], decode: Callable[[str], object]) -> int:
    """Print each file for which `decode` raises BadSample, and return their number."""

    def try_decode(path: str) -> BadSample | None:
        try:
            decode(path)
        except BadSample as error:
            return error
        return None

    failure_count, thread_count = 0, count_usable_cores()
    with ThreadPoolExecutor(thread_count) as pool:
        for batch in batched(tqdm(paths, unit="file", disable=None), 16 * thread_count):
            for error in filter(None, pool.map(try_decode, batch)):
                print(f"  {error}")
                failure_count += 1
    print(f"Decoded {len(paths)} files: {failure_count} unreadable or damaged")
    return failure_count


def inspect_class_file(path: Path) -> None:
    print_class_counts(ClassTable.read(path), {})


def inspect_images(root: Path, verify_decode: bool) -> int:
    """Print the report on an image data set, and return the number of unreadable files."""
    has_splits = (root / "train").is_dir()
    dataset = ImageFolders(root, "train" if has_splits else ".")
    directories = list_subdirectories(root) if has_splits else [root]
    print(f"Images in {root}" + ("" if has_splits else ", which has no train/ directory"))
    splits = {}
    labels: dict[str, np.ndarray] = {}
    for directory in directories:
        name, is_labelled = directory.name if has_splits else "all", list_subdirectories(directory)
        splits[name] = dataset.split(os.path.relpath(directory, root), bool(is_labelled))
        layout = "in class directories" if is_labelled else "without labels"
        print(f"{name}: {len(splits[name])} images {layout}")
        labels |= {name: splits[name].labels} if is_labelled else {}
    if labels:
        print_class_counts(ClassTable(dataset.classes, str(root)), labels)
    for name in sorted(splits.keys() - {"train", "all"}):
        print_identical_files(splits["train"].paths, name, splits[name].paths)
    paths = [path for split in splits.values() for path in split.paths]
    sizes = []
    for index in select_sample(len(paths)):
        try:
            sizes.append("{}x{}".format(*open_image(paths[index]).size))
        except BadSample as error:
            print(f"  {error}")
    print(f"Sizes of {len(sizes)} sampled images: {format_counts(sizes)}")
    return verify_files(paths, open_image) if verify_decode else 0
