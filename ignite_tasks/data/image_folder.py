"""Image data in `<root>/<split>/<class>/<file>`. Directories are listed on first use."""

import itertools
import os
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np

from ignite_tasks.core.errors import DataError, format_truncated_list, print_note
from ignite_tasks.data.classes import ClassTable
from ignite_tasks.data.duplicates import match_same_files, select_unshared_files
from ignite_tasks.data.experiment_classes import register_classes
from ignite_tasks.data.files import is_hidden, list_subdirectories
from ignite_tasks.data.image_files import SUFFIXES, UNSUPPORTED_SUFFIXES, list_images
from ignite_tasks.data.learned import Learned

CLASS_FILE = "classes.txt"
NO_LABEL = -1


def _list_class_directories(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise DataError(
            f"The directory {directory} does not exist. Images go in "
            f"<data>/{directory.name}/<class>/; select <data> with --set data=DIRECTORY."
        )
    return list_subdirectories(directory)


def _report_unsupported(paths: list[str]) -> None:
    if paths:
        counts = Counter(os.path.splitext(path)[1].lower() for path in paths)
        print_note(
            f"{len(paths)} images are skipped, because their format cannot be read "
            f"({', '.join(f'{count} {suffix}' for suffix, count in counts.items())}): "
            f"{format_truncated_list(paths)}. Convert them to JPEG or PNG."
        )


def find_image_classes(root: Path, source: Path) -> list[str]:
    """Return the classes of `root`/classes.txt, or else the directories of images in `source`."""
    if (root / CLASS_FILE).is_file():
        names = [path.name for path in list_subdirectories(source)] if source.is_dir() else []
        table = ClassTable.read(root / CLASS_FILE, names)
        used = {index for name in names if (index := table.find_index(name)) is not None}
        table.check_heading(used, by_number=False)
        return table.names
    unsupported: list[str] = []
    names = [d.name for d in _list_class_directories(source) if list_images(d, unsupported)]
    if not names:
        _report_unsupported(unsupported)
        raise DataError(f"{source} has no classes: each needs a directory of images.")
    return ClassTable(names, str(source)).names


def find_training_images(root: str | Path) -> str:
    """Return the split of unlabelled training images: "." if `root` itself holds images."""
    root = Path(root).expanduser()
    names = os.listdir(root) if root.is_dir() and not (root / "train").is_dir() else []
    return "." if any(name.lower().endswith(SUFFIXES) for name in names) else "train"


class ImageFolders:
    """An image data set with one class table for all splits.

    Args:
        root: The data directory. Its `classes.txt`, if present, defines the classes.
        classes_from: The split whose sorted directories are the classes otherwise.
    """

    def __init__(self, root: str | Path, classes_from: str = "train") -> None:
        self.root = Path(root).expanduser()
        self._classes = Learned(
            "classes", lambda: find_image_classes(self.root, self.root / classes_from)
        )
        register_classes(lambda: self.classes)

    @property
    def classes(self) -> list[str]:
        return self._classes.value

    def split(self, name: str, labelled: bool = True, optional: bool = False) -> "ImageSplit":
        """Return the images of one split.

        Args:
            name: The split's directory, relative to the root.
            labelled: If False, the split needs no class directories.
            optional: If True, a missing directory gives an empty split.
        """
        return ImageSplit(self, name, labelled, optional)


class ImageSplit:
    """The paths and labels of one split; see `ImageFolders.split`."""

    def __init__(self, dataset: ImageFolders, name: str, labelled: bool, optional: bool) -> None:
        self.folder = dataset.root / name
        self.dataset, self._labelled, self._optional = dataset, labelled, optional

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    @property
    def paths(self) -> list[str]:
        return self._listing[0]

    @property
    def labels(self) -> np.ndarray:
        return self._listing[1]

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def _listing(self) -> tuple[list[str], np.ndarray]:
        if self._optional and not self.folder.exists():
            return [], np.zeros(0, np.int64)
        directories = _list_class_directories(self.folder)
        unsupported: list[str] = []
        if self._labelled:
            paths, labels = self._list_by_class(directories, unsupported)
        else:
            paths = list_images(self.folder, unsupported)
            labels = [NO_LABEL] * len(paths)
        _report_unsupported(unsupported)
        if not paths:
            expected = "class directories with images" if self._labelled else "images"
            raise DataError(f"{self.folder} has no {expected} ({' '.join(SUFFIXES)}).")
        is_kept = select_unshared_files(self._find_shared_images(paths), paths)
        return list(itertools.compress(paths, is_kept)), np.array(labels, np.int64)[is_kept]

    def _find_shared_images(self, paths: list[str]) -> np.ndarray:
        """Return the mask of validation images that are also in train/."""
        is_shared, train = np.zeros(len(paths), bool), self.dataset.root / "train"
        if self.folder == self.dataset.root / "val" and train.is_dir():
            # Comparing names first avoids a stat call for each of a million training images.
            targets = (os.path.realpath(path) for path in paths if os.path.islink(path))
            names = set(map(os.path.basename, itertools.chain(paths, targets)))
            namesakes = (path for path in list_images(train) if os.path.basename(path) in names)
            for indices, _ in match_same_files(paths, namesakes):
                is_shared[indices] = True
        return is_shared

    def _list_by_class(
        self, directories: list[Path], unsupported: list[str]
    ) -> tuple[list[str], list[int]]:
        paths: list[str] = []
        labels: list[int] = []
        table = ClassTable(self.classes, f"the classes ({format_truncated_list(self.classes)})")
        for directory in directories:
            if images := list_images(directory, unsupported):
                paths += images
                labels += [table.get_index(directory.name, directory)] * len(images)
        names = sorted(path.name for path in self.folder.iterdir() if not is_hidden(path.name))
        loose = [name for name in names if name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES)]
        if paths and loose:
            print_note(
                f"{len(loose)} images are skipped, because they are in no class directory of "
                f"{self.folder}: {format_truncated_list(loose)}"
            )
        return paths, labels
