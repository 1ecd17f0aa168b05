"""Finds the lists, the class file and the split directories of a data directory."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from ignite_tasks.core.errors import DataError, format_truncated_list, print_note
from ignite_tasks.data.files import is_hidden, list_subdirectories
from ignite_tasks.video.columns import COLUMN_PATTERNS, SPLIT_PATTERNS, parse_split_name
from ignite_tasks.video.files import LIST_SUFFIXES, VIDEO_SUFFIXES, list_videos

HMDB_FILE = re.compile(r"(?P<label>.+)_test_split(?P<number>\d+)\.txt")
_CLASS_FILE = re.compile(
    r"(.*[-_])?(class(es|_?ind|_?names|_?list)|labels|categories|vocab)|.*label_?map.*|mapping_table"
)
_LIST_DIRECTORY = re.compile(r".*(annotation|label|list|split).*|meta(data)?|raw")
_NEUTRAL_AFFIX = re.compile(r"([-_ .]|videos?|clips?|(raw)?frames|set|data|split|rgb|\d+(px|p)?)*")
_VIDEO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, VIDEO_SUFFIXES))})\b")
_PATH_COLUMN = re.compile(rf"\b({'|'.join(COLUMN_PATTERNS['path'][:-1])})[\"']?[,;|\t:]")
_SPLIT_COLUMN = re.compile(rf"\b({'|'.join(COLUMN_PATTERNS['split'])})\b")
_LABEL_COLUMN = re.compile(rf"\b({'|'.join(COLUMN_PATTERNS['label'])})\b")
PREFIX_BYTES = 2048


def _search_split(name: str, split: str) -> re.Match[str] | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.search(rf"(?<![a-z])({SPLIT_PATTERNS[split]})(list|set)?(?![a-z])", words)


def match_split_directories(names: Iterable[str]) -> dict[str, str]:
    """Map each name that denotes a split to that split.

    An affix must be neutral ("train_256") or common to two splits ("k400_train", "k400_val"),
    because a class may be called "training dog".
    """
    matches = [(n, s, m) for n in names for s in SPLIT_PATTERNS if (m := _search_split(n, s))]
    affixes = [match.string[: match.start()] + match.string[match.end() :] for *_, match in matches]
    return {
        name: split
        for (name, split, _), affix in zip(matches, affixes)
        if _NEUTRAL_AFFIX.fullmatch(affix) or affixes.count(affix) > 1
    }


def read_text_prefix(path: Path) -> str:
    """Return the start of the file in lower case."""
    try:
        with path.open("rb") as file:
            return file.read(PREFIX_BYTES).decode(errors="replace").lower()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def is_video_list(path: Path) -> bool:
    """Whether the file starts with a video name or with a header that has a path column."""
    text = read_text_prefix(path)
    return bool(_VIDEO_NAME.search(text) or _PATH_COLUMN.search(text))


def is_class_file(path: Path) -> bool:
    return bool(_CLASS_FILE.fullmatch(path.stem.lower())) and not is_video_list(path)


class Layout:
    """The files and directories from which the splits of `root` are read."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _subdirectories(self) -> list[Path]:
        return list_subdirectories(self.root) if self.root.is_dir() else []

    @cached_property
    def _text_files(self) -> list[Path]:
        directories = [d for d in self._subdirectories if _LIST_DIRECTORY.fullmatch(d.name.lower())]
        nested = [child for directory in directories for child in list_subdirectories(directory)]
        directories += [child for child in nested if _LIST_DIRECTORY.fullmatch(child.name.lower())]
        directories += [self.root] if self.root.is_dir() else []
        return sorted(
            directory / name
            for directory in directories
            for name in (path.name for path in directory.iterdir())
            if name.lower().endswith(LIST_SUFFIXES) and not is_hidden(name)
        )

    @cached_property
    def _unsplit_files(self) -> list[Path]:
        return [
            path
            for path in self._text_files
            if not any(_search_split(path.stem, split) for split in SPLIT_PATTERNS)
        ]

    def find_class_file(self) -> Path | None:
        paths = list(filter(is_class_file, self._unsplit_files))
        return self._select_one(paths, "class files", "class_names")

    def find_split_directory(self, split: str) -> Path | None:
        splits = match_split_directories(directory.name for directory in self._subdirectories)
        paths = [
            self.root / name
            for name in splits
            if splits[name] == split
            if not _LIST_DIRECTORY.fullmatch(name.lower()) or any(list_videos(self.root / name))
        ]
        paths = [path for path in paths if parse_split_name(path.name)] or paths
        return self._select_one(paths, f"{split} directories", f"{split}_path")

    def find_source(self, split: str) -> Path | None:
        """Return the split's list, or its directory of class directories.

        A list named exactly for the split precedes class directories, which precede a list with
        a longer name.
        """
        hmdb_files = [path for path in self._text_files if HMDB_FILE.fullmatch(path.name)]
        if len({path.name.rpartition("_")[0] for path in hmdb_files}) > 1:
            return hmdb_files[0] if split == "train" else None
        lists = [path for path in self._text_files if _search_split(path.stem, split)]
        exact = [path for path in lists if parse_split_name(path.stem)]
        directory = self.find_split_directory(split)
        if not exact and directory and list_subdirectories(directory):
            return directory
        if directory and not lists:
            return Layout(directory).find_common_list(has_column_map=False) or directory
        lists = exact or lists
        for preferred in (".json", "videos"):  # over the frame lists that were derived from them
            lists = [path for path in lists if preferred in path.name] or lists
        if len(lists) > 1 and len({re.sub(r"\d+", "", path.name) for path in lists}) == 1:
            print_note(f"Using {lists[0].name}, the first of {len(lists)} {split} lists.")
            return lists[0]
        return self._select_one(lists, f"{split} lists", f"{split}_path")

    def find_common_list(self, has_column_map: bool) -> Path | None:
        """Return the one list that is not named for a split."""
        lists = [path for path in self._unsplit_files if is_video_list(path)]
        lists = [path for path in lists if not path.stem.lower().startswith(("readme", "licen"))]
        headers = {path: " ".join(read_text_prefix(path).split("\n")[:2]) for path in lists}
        with_split = [path for path in lists if _SPLIT_COLUMN.search(headers[path])]
        populated = (d for d in self._subdirectories if next(list_videos(d), None))
        if lists and not has_column_map and next(populated, None) and next(populated, None):
            # Beside class directories, a list must state that it holds labels.
            lists = [path for path in lists if _LABEL_COLUMN.search(f"{path.stem} {headers[path]}")]
        return self._select_one(with_split or lists, "video lists", "train_path")

    def _select_one(self, paths: list[Path], kind: str, setting: str) -> Path | None:
        if len(paths) > 1:
            names = [path.relative_to(self.root) for path in paths]
            raise DataError(
                f"{self.root} has several {kind}: {format_truncated_list(names)}. Select one, as "
                f"in --set {setting}={names[0]}."
            )
        return paths[0] if paths else None
