"""A data directory: its classes, and the labelled videos of each split."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ignite_tasks.core.errors import (
    DataError,
    UserError,
    check_choice,
    format_truncated_list,
    print_note,
)
from ignite_tasks.data.classes import ClassTable, normalize_class_name
from ignite_tasks.data.experiment_classes import register_classes
from ignite_tasks.data.learned import Learned
from ignite_tasks.video import splits
from ignite_tasks.video.columns import SPLIT_PATTERNS, ColumnMap, check_column_map
from ignite_tasks.video.directories import LAYOUT_ADVICE
from ignite_tasks.video.files import strip_video_suffix
from ignite_tasks.video.labels import LABEL_TYPES
from ignite_tasks.video.reader import DatasetReader
from ignite_tasks.video.records import Records

UNGROUPED_SPLIT, GROUPED_SPLIT = 1, 2  # runs of version 0.1.0 stored classes, but no split format


class VideoFolder:
    """A video data set. It is read on first use, and `classes` needs no data in a trained run.

    Args:
        data: The data directory, or a list in it.
        val_share: The fraction of each class that is held out if there is no validation split.
        split_seed: Selects which groups are held out.
        train_path: The list or directory of the training split, relative to `data`.
        val_path: Likewise for the validation split.
        test_path: Likewise for the test split.
        class_names: The class names in index order, or the path of a class file.
        column_map: Maps the roles path, label, start, end, split and group to column names or
            0-based positions. None as a value ignores the role.
        label_type: "class", "multilabel" or "regression".
        group_pattern: A regular expression that is searched in each file name. Files with equal
            capture groups, or equal matches, are on the same side of a held-out split.
        allow_changed_split: Continue although videos of the run's held-out split are gone.
    """

    def __init__(
        self,
        data: str | Path,
        val_share: float = 0.2,
        split_seed: int = 0,
        *,
        train_path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        class_names: Sequence[str] | str | Path | None = None,
        column_map: ColumnMap | None = None,
        label_type: str = "class",
        group_pattern: str | None = None,
        allow_changed_split: bool = False,
    ) -> None:
        if not data:
            raise DataError(f"`data` is not set. {LAYOUT_ADVICE}")
        if not 0 <= val_share < 1:
            raise UserError(f"val_share must be >= 0 and < 1, got val_share={val_share}.")
        self.root = Path(data).expanduser().absolute()
        self._is_single_list = self.root.is_file()
        if self._is_single_list:
            self.root, train_path = self.root.parent, train_path or self.root
        self.val_share, self.split_seed = val_share, split_seed
        self.label_type = check_choice("label_type", label_type, LABEL_TYPES)
        self._paths = {"train": train_path, "val": val_path, "test": test_path}
        self._class_names, self._allow_changed_split = class_names, allow_changed_split
        self._column_map = {} if column_map is None else column_map
        check_column_map(self._column_map)
        try:
            self.group_pattern = re.compile(group_pattern) if group_pattern else None
        except (re.error, TypeError) as error:
            raise UserError(f"group_pattern={group_pattern!r} is invalid: {error}.") from None
        self._has_new_classes = False
        self._classes = Learned("classes", self._read_classes)
        register_classes(lambda: self.classes)
        self._split_format = Learned(
            "split_format", lambda: GROUPED_SPLIT if self._has_new_classes else UNGROUPED_SPLIT
        )
        self._recorded_split = Learned("validation_split", self._record_split)
        self._reader: DatasetReader | None = None
        self._train_source: Records | None = None
        self._records: dict[str, Records] = {}

    @property
    def classes(self) -> list[str]:
        """The class names. For regression, the one name of the target."""
        classes = self._classes.value
        if self._has_new_classes:
            _ = self._split_format.value  # stored together, even if no split is read
        return classes

    @cached_property
    def has_mirrored_classes(self) -> bool:
        """Whether two class names differ only in "left" and "right"."""
        names = {normalize_class_name(name) for name in self.classes}
        swap = {"left": "right", "right": "left"}
        mirrored = {re.sub("left|right", lambda side: swap[side[0]], name): name for name in names}
        return any(image != name and image in names for image, name in mirrored.items())

    def split(self, name: str) -> Records:
        """Return the samples of "train", "val" or "test"."""
        if check_choice("split", name, SPLIT_PATTERNS) not in self._records:
            if name == "test":
                self._records[name] = self._read_split(name)
            else:
                self._records = self._read_training_splits(name) | self._records
            self._reader = self._train_source = None  # the parsed lists take far more memory
        return self._records[name]

    def replace_split(self, name: str, records: Records) -> None:
        """Make `split(name)` return `records` from now on."""
        self._records[name] = records

    def read_samples(self, data: str | Path, split: str | None = None) -> Records:
        """Return all samples of another list or directory, with this data set's class indices."""
        path = Path(data).expanduser().absolute()
        if not path.exists():
            raise DataError(f"There is no list or directory {path}.")
        # A list inside the data directory names its files and its classes as the other lists do.
        if path.is_relative_to(self.root) and path != self.root and not split:
            reader = self.open_reader()
            return self._remap_labels(reader, reader.read_whole_source(path))
        root, paths = (path.parent, {"train": path}) if path.is_file() else (path, {})
        reader = DatasetReader(
            root, paths, None, self._column_map, self.label_type, self.classes, bool(paths)
        )
        reader.use_stored_classes()
        present = [name for name in SPLIT_PATTERNS if not paths and reader.find_rows(name)]
        if len(present) > 1 and not split:
            raise UserError(f"{path} has the splits {present}. Select one with --split.")
        if split or present:
            return self._remap_labels(reader, reader.read_split(split or present[0]))
        return self._remap_labels(reader, reader.read_whole_source(path))

    def open_reader(self, stored_classes: Sequence[str] | None = None) -> DatasetReader:
        """Return the reader of the published splits."""
        classes = self.classes if stored_classes is None else stored_classes
        if self._reader is None:
            paths = {s: self._resolve_path(f"{s}_path", p) for s, p in self._paths.items() if p}
            names: Any = self._class_names
            if isinstance(names, str | Path):
                names = self._resolve_path("class_names", names)
            elif names is not None:
                names = [str(name) for name in names]
            self._reader = DatasetReader(
                self.root,
                paths,
                names,
                self._column_map,
                self.label_type,
                classes,
                self._is_single_list,
            )
        return self._reader

    def _resolve_path(self, setting: str, value: str | Path) -> Path:
        for path in (self.root / Path(value).expanduser(), Path(value).absolute()):
            if path.exists():
                return path
        raise DataError(f"{setting}={str(value)!r} does not exist in {self.root}.")

    def _read_classes(self) -> list[str]:
        self._has_new_classes = True
        return self.open_reader(stored_classes=()).table.names

    def _read_split(self, name: str) -> Records:
        reader = self.open_reader()
        return self._remap_labels(reader, reader.read_split(name))

    def _remap_labels(self, reader: DatasetReader, records: Records) -> Records:
        names, labels = reader.table.names, records.labels
        if self.label_type == "regression" or names == self.classes:
            return records
        run_table = ClassTable(self.classes, "the classes that this run was trained on")
        used = np.unique(labels) if labels.ndim == 1 else np.flatnonzero(labels.any(0))
        mapping = np.zeros(len(names), np.int64)
        mapping[used] = [run_table.get_index(names[index], reader.root) for index in used]
        if labels.ndim == 1:
            records.labels = mapping[labels]
        else:
            records.labels = np.zeros((len(labels), len(self.classes)), bool)
            records.labels[:, mapping[used]] = labels[:, used]
        return records

    def _read_train_source(self) -> Records:
        if self._train_source is None:
            self._train_source = self._read_split("train")
        return self._train_source

    def _read_training_splits(self, requested: str) -> dict[str, Records]:
        reader = self.open_reader()
        published = reader.validation_split
        if published and not reader.find_rows("train") and requested == "val":
            return {"val": self._read_split(published)}
        train = self._read_train_source()
        if self._split_format.value == UNGROUPED_SPLIT:
            if published:
                return {"train": train, "val": self._read_split(published)}
            keys = [strip_video_suffix(name) for name in train.iterate_names()]
            mask = self._select_validation(train, range(len(train)), keys)
            return {"train": train.select_rows(~mask), "val": train.select_rows(mask)}
        recorded = self._recorded_split.value
        is_same_root = recorded and recorded["root"] == splits.hash_text(str(self.root))
        if published and not is_same_root:
            validation = splits.remove_shared_files(train, self._read_split(published))
            if groups := splits.find_shared_groups(train, validation, self.group_pattern):
                print_note(
                    f"{len(groups)} groups are in both the train and the {published} split, so "
                    f"validation scores may be too high: {format_truncated_list(groups)}"
                )
            return {"train": train, "val": validation}
        if not recorded:
            raise DataError(
                f"The run has a validation split of its own, but {self.root} has none. Set "
                "val_path. To score a directory of classes, use `evaluate --data PATH`."
            )
        if recorded["settings"] != self._split_settings:
            raise UserError(
                f"The run's validation split was drawn with {recorded['settings']}, got "
                f"{self._split_settings}. Start a new run to change the split."
            )
        is_strict = not self._allow_changed_split
        pair = splits.apply_recorded_split(train, recorded, self.group_pattern, is_strict)
        return dict(zip(("train", "val"), pair))

    @property
    def _split_settings(self) -> dict[str, Any]:
        pattern = self.group_pattern and self.group_pattern.pattern
        return {
            "val_share": self.val_share,
            "split_seed": self.split_seed,
            "group_pattern": pattern,
        }

    def _select_validation(self, records: Records, groups: Any, keys: list[str]) -> np.ndarray:
        fraction, seed = self.val_share, self.split_seed
        return splits.select_validation(records.labels, groups, keys, fraction, seed)

    def _record_split(self) -> dict[str, Any] | None:
        if self.open_reader().validation_split:
            return None
        records = self._read_train_source()
        keys = splits.list_group_keys(records, self.group_pattern)
        mask = self._select_validation(records, splits.merge_duplicate_groups(records, keys), keys)
        if self.val_share and not mask.any():
            print_note(f"No video is held out: each class in {self.root} has only one group.")
        recorded = splits.record_split(records.select_rows(mask), self.group_pattern)
        root = splits.hash_text(str(self.root))
        return recorded | {"root": root, "settings": self._split_settings}
