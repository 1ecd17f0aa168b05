"""Class directories of images, split and checked in the same way as those of videos."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite_tasks.core.errors import DataError, UserError
from ignite_tasks.data.classes import ClassTable
from ignite_tasks.data.image_folder import ImageSplit, find_image_classes
from ignite_tasks.video.columns import SPLIT_PATTERNS
from ignite_tasks.video.folder import VideoFolder
from ignite_tasks.video.layout import Layout
from ignite_tasks.video.records import Records


@dataclass
class _ImageReader:
    """The members of `DatasetReader` that `VideoFolder` uses, and those that `ImageSplit` does."""

    root: Path
    paths: dict[str, Path]
    stored_classes: Sequence[str]

    def find_rows(self, split: str) -> Path | None:
        """Return the split's directory. Without split directories, the root is the train split."""
        directories = {
            name: Layout(self.root).find_split_directory(name) for name in SPLIT_PATTERNS
        }
        if not any(directories.values()):
            directories["train"] = self.root
        return (directories | self.paths)[split]

    @cached_property
    def validation_split(self) -> str | None:
        return next((split for split in ("val", "test") if self.find_rows(split)), None)

    @cached_property
    def classes(self) -> list[str]:
        if self.stored_classes:
            return list(self.stored_classes)
        return find_image_classes(self.root, self._require_directory("train"))

    @property
    def table(self) -> ClassTable:
        return ClassTable(self.classes, str(self.root))

    def _require_directory(self, split: str) -> Path:
        if not (directory := self.find_rows(split)):
            raise DataError(f"{self.root} has no {split} directory. Set {split}_path.")
        return directory

    def read_split(self, split: str) -> Records:
        images = ImageSplit(self, str(self._require_directory(split)), True, False)  # type: ignore[arg-type]
        names = [os.path.relpath(path, self.root) for path in images.paths]
        return Records(self.root, names, images.labels)


class ImageDirectory(VideoFolder):
    """Images in `<data>/<class>/` or `<data>/<split>/<class>/`.

    It takes the arguments of `VideoFolder`, except for those that describe lists.
    """

    def __init__(self, data: str | Path, **options: Any) -> None:
        defaults = {"class_names": None, "column_map": None, "label_type": "class"}
        for name, default in defaults.items():
            if options.get(name, default) != default:
                raise UserError(f"`{name}` applies to videos, but {data} holds images.")
        super().__init__(data, **options)

    def open_reader(self, stored_classes: Sequence[str] | None = None) -> Any:
        paths = {s: self._resolve_path(f"{s}_path", p) for s, p in self._paths.items() if p}
        classes = self.classes if stored_classes is None else stored_classes
        return _ImageReader(self.root, paths, classes)

    def read_samples(self, data: str | Path, split: str | None = None) -> Records:
        """Return all images of another directory, with this data set's class indices."""
        if not (root := Path(data).expanduser().absolute()).is_dir():
            raise DataError(f"{root} is not a directory. Images go in {root.stem}/<class>/.")
        reader = _ImageReader(root, {}, self.classes)
        present = [name for name in SPLIT_PATTERNS if reader.find_rows(name)]
        if len(present) > 1 and not split:
            raise UserError(f"{root} has the splits {present}. Select one with --split.")
        return reader.read_split(split or present[0])
