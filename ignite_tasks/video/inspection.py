"""The report of `inspect` on a video data set."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ignite_tasks.core.errors import BadSample, DataError, format_truncated_list
from ignite_tasks.data import inspection
from ignite_tasks.data.files import walk_directory
from ignite_tasks.data.image_files import SUFFIXES
from ignite_tasks.video import splits
from ignite_tasks.video.columns import SPLIT_PATTERNS
from ignite_tasks.video.decode import VideoFile, open_video
from ignite_tasks.video.display import convert_to_upright_rgb
from ignite_tasks.video.files import is_video
from ignite_tasks.video.folder import VideoFolder
from ignite_tasks.video.layout import Layout
from ignite_tasks.video.lists import VideoList
from ignite_tasks.video.records import Records
from ignite_tasks.video.stream import decode_timed_frames
from ignite_tasks.video.timeline import select_frames


def is_image_dataset(root: Path) -> bool:
    """Whether images lie directly in class directories. A video's frames lie one level deeper."""
    train_source = Layout(root).find_source("train")
    if train_source and train_source.is_file():
        return False
    for prefix, names in walk_directory(train_source or root):
        if any(is_video(name) and not name.lower().endswith(".gif") for name in names):
            return False
        if (prefix or train_source) and any(name.lower().endswith(SUFFIXES) for name in names):
            return prefix.count("/") <= 1 and not all(map(is_video, names))
    return False


def inspect_videos(path: Path, settings: dict[str, Any], verify_decode: bool) -> int:
    """Print the report, and return the number of files that fail `verify_decode`."""
    folder = VideoFolder(path, **settings)
    reader = folder.open_reader(stored_classes=())
    print(f"Videos in {folder.root}, with label_type={folder.label_type!r}")
    listed: dict[str, np.ndarray] = {}
    records: dict[str, Records] = {}
    for split in SPLIT_PATTERNS:
        if not (rows := reader.find_rows(split)):
            continue
        videos, mask = rows
        name = "list" if path.is_file() and mask.all() else split
        print(f"{name}: {mask.sum()} rows in {os.path.relpath(videos.source, folder.root)}")
        _print_first_row(videos, int(mask.argmax()))
        if not videos.labels and not any("/" in listed_path for listed_path in videos.paths):
            print("  The list has no labels, so it cannot be trained on or scored.")
            continue
        listed[name] = reader.build_targets(videos)[mask]
        if present := reader.read_records(videos, mask, split):
            records[split] = present
        missing = reader.missing.get(split, [])
        print(f"  Missing files: {len(missing)} {format_truncated_list(missing)}")
    if not listed:
        if not reader.find_rows("train"):
            raise DataError(f"{path} has no labelled split.")
        return 0
    table, validation_split = reader.table, reader.validation_split
    if "train" in records and (validation_split in records or not validation_split):
        records |= {split: folder.split(split) for split in ("train", "val")}
        source = f"the {validation_split} split" if validation_split else "held out by group"
        print(f"Training uses {len(records['train'])} videos.")
        print(f"Validation uses {len(records['val'])} videos ({source}).")
        listed = {split: samples.labels for split, samples in records.items()}
    if folder.label_type == "regression":
        for split, targets in listed.items():
            if len(targets):
                print(f"Targets in {split}: {inspection.format_range(targets[:, 0].tolist())}")
    else:
        inspection.print_class_counts(table, listed)
    for split in sorted(records.keys() - {"train"}) if "train" in records else ():
        train, other = records["train"], records[split]
        groups = splits.find_shared_groups(train, other, folder.group_pattern)
        print(f"Groups in train and {split}: {len(groups)} {format_truncated_list(groups)}")
        inspection.print_identical_files(train.iterate_paths(), split, other.iterate_paths())
    if records:
        _print_sample(next(iter(records.values())))
    if not verify_decode:
        return 0
    paths = dict.fromkeys(path for samples in records.values() for path in samples.iterate_paths())
    return inspection.verify_files(list(paths), _decode_whole_video)


def _print_first_row(videos: VideoList, index: int) -> None:
    print(f"  Read as: {videos.description}")
    columns = {"path": videos.paths, "label": videos.labels, "start": videos.starts}
    columns |= {"end": videos.ends, "split": videos.splits, "group": videos.groups}
    print("  First row:", ", ".join(f"{r}={v[index]!r}" for r, v in columns.items() if v))


def _print_sample(records: Records) -> None:
    counts, sizes, rates, durations = [], [], [], []
    for index in inspection.select_sample(len(records)):
        try:
            with open_video(records.path(index)) as video:
                frames = select_frames(video, records.get_segment(index), None)
                sizes.append("{2}x{1}".format(*video.read(frames[:1]).shape))
                counts.append(len(frames))
                if isinstance(video, VideoFile):
                    rates.append(video.rate)
                    durations.append(len(frames) / video.rate)
        except BadSample as error:
            print(f"  {error}")
    print(f"A sample of {len(counts)} videos:")
    for name, values in (("Frames", counts), ("Seconds", durations), ("Frame rates", rates)):
        if values:
            print(f"  {name}: {inspection.format_range(values)}")
    print(f"  Sizes: {inspection.format_counts(sizes)}")


def _decode_whole_video(path: str) -> None:
    if os.path.isdir(path):
        with open_video(path) as video:
            for index in range(video.count):
                video.read([0, index])
        return
    errors: list[str] = []
    count = 0
    for count, (_, frame) in enumerate(decode_timed_frames(Path(path), errors), start=1):
        if count == 1:
            convert_to_upright_rgb([frame])
    if errors:
        raise BadSample(path, f"{len(errors)} damaged packets, {count} usable frames")
