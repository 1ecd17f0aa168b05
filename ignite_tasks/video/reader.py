"""Reads the classes and the published splits of a data directory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ignite_tasks.core.errors import DataError, format_truncated_list, print_note
from ignite_tasks.data.classes import ClassTable
from ignite_tasks.data.files import list_subdirectories
from ignite_tasks.video import labels as labelling
from ignite_tasks.video.columns import ColumnMap, parse_split_name
from ignite_tasks.video.directories import LAYOUT_ADVICE, read_class_directories, read_hmdb_split
from ignite_tasks.video.files import get_stem
from ignite_tasks.video.labels import UNLABELLED, ListLabels
from ignite_tasks.video.layout import HMDB_FILE, Layout
from ignite_tasks.video.lists import VideoList, read_list
from ignite_tasks.video.locate import Locator, check_frame_counts
from ignite_tasks.video.records import Records


@dataclass
class DatasetReader:
    """Holds the parsed lists, so it is discarded once the records are built.

    Args:
        root: The data directory.
        paths: The list or directory of each split that the user has stated.
        class_names: The class names, or the path of a class file.
        column_map: See `VideoFolder`.
        label_type: See `VideoFolder`.
        stored_classes: The classes of a stored run, which resolve ambiguous layouts.
        is_single_source: Read only `paths`, and search for no other split.
    """

    root: Path
    paths: dict[str, Path]
    class_names: Sequence[str] | Path | None
    column_map: ColumnMap
    label_type: str
    stored_classes: Sequence[str] = ()
    is_single_source: bool = False
    missing: dict[str, list[str]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            raise DataError(f"There is no data directory {self.root}. {LAYOUT_ADVICE}")
        self._layout = Layout(self.root)
        self._sources: dict[str, Path | None] = {}
        self._lists: dict[Path, VideoList] = {}
        self._labels: dict[Path, ListLabels] = {}

    def _find_source(self, split: str) -> Path | None:
        if split not in self._sources:
            self._sources[split] = self.paths.get(split) or self._detect_source(split)
        return self._sources[split]

    def _detect_source(self, split: str) -> Path | None:
        if self.is_single_source or self.paths.get("train") == self.root:
            return None
        source = self._layout.find_source(split)
        if split == "train":
            source = source or self._layout.find_common_list(bool(self.column_map))
            is_whole = not source and (self.paths.get("val") or not self._find_source("val"))
            return self.root if is_whole and not self._find_source("test") else source
        is_unlabelled = source and source.is_dir() and not list_subdirectories(source)
        return None if is_unlabelled and split == "test" and self._find_source("train") else source

    def _read_source(self, source: Path) -> VideoList:
        if source not in self._lists:
            if source.is_dir():
                known = [*(self._declared_table.names if self._declared_table else ())]
                known += self.stored_classes
                known += {label for other in self._lists.values() for label in other.labels}
                self._lists[source] = read_class_directories(self.root, source, known)
            elif HMDB_FILE.fullmatch(source.name) and self._has_hmdb_siblings(source):
                self._lists[source] = read_hmdb_split(source)
            else:
                self._lists[source] = read_list(source, self.column_map)
        return self._lists[source]

    @staticmethod
    def _has_hmdb_siblings(source: Path) -> bool:
        return len(list(source.parent.glob(f"*_test_{source.name.rpartition('_')[2]}"))) > 1

    def find_rows(self, split: str) -> tuple[VideoList, np.ndarray] | None:
        """Return the list that contains `split` and the mask of its rows, or None."""
        train_source = self._find_source("train")
        if train_source and split != "train":
            self._read_source(train_source)  # its class names resolve the other splits' layouts
        source = self._find_source(split)
        if not (path := source or train_source):
            return None
        videos = self._read_source(path)
        is_dedicated = bool(source) and (split == "train" or source != train_source)
        values = {value: parse_split_name(value) for value in set(videos.splits)}
        if len(values) <= 1:
            if not values and not is_dedicated and source:
                raise DataError(
                    f"{source} would serve as both the train and the {split} split, but has no "
                    "`split` column. Set column_map={'split': NAME}, or train_path and val_path."
                )
            return (videos, np.ones(len(videos.paths), bool)) if is_dedicated else None
        if unknown := sorted(value for value in values if not values[value]):
            raise DataError(
                f"{videos.format_location(videos.splits.index(unknown[0]))}: the split is "
                f"{unknown[0]!r}, expected train, val or test. To ignore that column, set "
                "column_map={'split': None}."
            )
        mask = np.array([values[value] == split for value in videos.splits])
        return (videos, mask) if mask.any() else None

    @cached_property
    def validation_split(self) -> str | None:
        """The published split that validates: "val", else "test", else None."""
        return next((split for split in ("val", "test") if self.find_rows(split)), None)

    @cached_property
    def _declared_table(self) -> ClassTable | None:
        if self.class_names is not None and not isinstance(self.class_names, Path):
            return ClassTable(self.class_names, "class_names")
        if not (path := self.class_names or self._layout.find_class_file()):
            return None
        parents = [self.root, *filter(None, [self._layout.find_split_directory("train")])]
        names = [child.name for parent in parents for child in list_subdirectories(parent)]
        names = [name for name in names if name not in ("labels", "classes", path.parent.name)]
        return ClassTable.read(path, names)

    def _parse_labels(self, videos: VideoList) -> ListLabels:
        if videos.source not in self._labels:
            self._labels[videos.source] = ListLabels(videos, self.label_type, self._declared_table)
        return self._labels[videos.source]

    @cached_property
    def _main_lists(self) -> list[VideoList]:
        splits = ["train", self.validation_split]
        selections = [rows for split in splits if split and (rows := self.find_rows(split))]
        if not selections:
            raise DataError(f"{self.root} has no train split. {LAYOUT_ADVICE}")
        return [videos for videos, _ in selections]

    @cached_property
    def table(self) -> ClassTable:
        first_list = self._main_lists[0]
        if self.label_type == "regression":
            return self._declared_table or ClassTable([first_list.label_name], "the target")
        if not (table := self._declared_table):
            return self._parse_labels(first_list).infer_table(f"the classes of {first_list.source}")
        parsed = [self._parse_labels(videos) for videos in self._main_lists]
        used = {
            index
            for labels in parsed
            for indices in labels.resolve_indices(table, self._find_offset(labels, table)).values()
            for index in indices
        }
        by_number = any(p.numbers and p.find_directory_offset(table) is None for p in parsed)
        if table.names != list(self.stored_classes):
            table.check_heading(used - {UNLABELLED}, by_number)
        return table

    def _find_offset(self, labels: ListLabels, table: ClassTable) -> int:
        """Return the number that `labels` uses for the first class of `table`."""
        if (offset := labels.find_directory_offset(table)) is not None:
            return offset
        numbers = set().union(*(self._parse_labels(v).numbers for v in self._main_lists))
        # Numbers that fill exactly one of the two ranges have only that reading.
        is_complete = len(numbers) == len(table.names) == max(numbers) - min(numbers) + 1
        return min(numbers) if is_complete and min(numbers) in (0, 1) else table.first

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self.root, self.table)

    def read_records(self, videos: VideoList, mask: np.ndarray, split: str) -> Records:
        """Return the rows in `mask` whose files exist, with indices into `table` as labels."""
        targets = self.build_targets(videos)
        paths = videos.paths
        if videos.lines:
            directory = split != "listed" and self._layout.find_split_directory(split)
            bases = ["", directory.name if directory else ""]
            bases = list(dict.fromkeys([*bases, os.path.relpath(videos.source.parent, self.root)]))
            classes = targets.tolist() if targets.ndim == 1 else [UNLABELLED] * len(targets)
            mask, paths, self.missing[split] = mask.copy(), list(paths), []
            for index, label in enumerate(classes):
                if mask[index]:
                    if path := self._locator.find_file(paths[index], bases, label, split):
                        paths[index] = path
                    else:
                        self.missing[split].append(paths[index])
                        mask[index] = False
            if videos.frame_counts:
                check_frame_counts(self.root, videos, paths, mask)
        if targets.ndim == 1:
            if unlabelled_count := int((mask & (targets == UNLABELLED)).sum()):
                print_note(f"{unlabelled_count} {split} videos have the label -1, and are skipped.")
            mask = mask & (targets != UNLABELLED)
        segments = np.stack([videos.starts, videos.ends], 1) if videos.starts else None
        if segments is not None and videos.columns.is_kinetics:
            # A file that has the times in its name is trimmed already.
            is_trimmed = [get_stem(a) == get_stem(b) for a, b in zip(paths, videos.paths)]
            segments[is_trimmed] = 0, np.inf
        unit = (
            "source" if videos.columns.is_kinetics else videos.columns.time_unit.replace("ms", "s")
        )
        groups = np.array([g.encode() for g in videos.groups]) if videos.groups else None
        return Records(self.root, paths, targets, segments, unit, groups).select_rows(mask)

    def build_targets(self, videos: VideoList) -> np.ndarray:
        """Return each row's target, in the form of `Records.labels`."""
        if self.label_type == "regression":
            return labelling.parse_regression_targets(videos)
        labels = self._parse_labels(videos)
        indices = labels.resolve_indices(self.table, self._find_offset(labels, self.table))
        if self.label_type == "class":
            return np.array([indices[cell][0] for cell in labels.cells], np.int64)
        rows = [[i for i in indices[cell] if i != UNLABELLED] for cell in labels.cells]
        return labelling.build_multi_hot(rows, len(self.table.names))

    def read_split(self, split: str) -> Records:
        """Read a published split, and report its missing files."""
        if not (rows := self.find_rows(split)):
            raise DataError(f"{self.root} has no {split} split. Set {split}_path. {LAYOUT_ADVICE}")
        return self._read_rows(*rows, split)

    def read_whole_source(self, source: Path) -> Records:
        """Read every row of a list or directory, whatever its split."""
        videos = self._read_source(source)
        return self._read_rows(videos, np.ones(len(videos.paths), bool), "listed")

    def use_stored_classes(self) -> None:
        """Without a class file, read numeric labels as indices into the stored classes."""
        if self.label_type == "regression" or self._layout.find_class_file():
            return
        labels = self._parse_labels(self._main_lists[0])
        if labels.numbers:
            names = list(self.stored_classes)
            is_numeric = names == [str(number) for number in range(1, len(names) + 1)]
            self.table = ClassTable(names, "the run's classes", first=int(is_numeric))

    def _read_rows(self, videos: VideoList, mask: np.ndarray, split: str) -> Records:
        records = self.read_records(videos, mask, split)
        missing = self.missing.get(split, [])
        if not records:
            raise DataError(
                f"None of the labelled videos in {videos.source} is in {self.root}: "
                f"{format_truncated_list(missing)}. The list was read as {videos.description}."
            )
        if missing:
            print_note(
                f"{len(missing)} of {mask.sum()} {split} videos are missing: "
                + format_truncated_list(missing, 1000)
            )
        return self._merge_repeated_rows(records)

    def _merge_repeated_rows(self, records: Records) -> Records:
        """Multi-label lists may have one row per label."""
        if self.label_type != "multilabel":
            return records
        first_rows: dict[object, int] = {}
        for index, name in enumerate(records.iterate_names()):
            first_row = first_rows.setdefault((name, records.get_segment(index)), index)
            records.labels[first_row] |= records.labels[index]
        return records.select_rows(np.isin(np.arange(len(records)), list(first_rows.values())))
