"""A directory with one .npy file of frames x channels for each video."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ignite_tasks.captioning.events import find_id, plain
from ignite_tasks.core.errors import BadSample, DataError

DESCRIPTION = "features.json"  # how the `features` command wrote the directory
ADVICE = "`ignite-tasks features VIDEOS FOLDER` writes video features."


class FeatureFolder:
    """The feature files of a data set.

    Args:
        path: The directory, which is searched recursively.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._cached: dict[str, np.ndarray] = {}

    @cached_property
    def files(self) -> dict[str, Path]:
        """The files by video id. YouCook2 keeps them in subdirectories."""
        paths_by_id: dict[str, Path] = {}
        for file in sorted(self.path.rglob("*")):
            if file.suffix.lower() == ".npy" and not file.name.startswith("."):
                other = paths_by_id.setdefault(feature_id(file), file)
                if other != file:
                    raise DataError(f"{other} and {file} are features of one video. Remove one.")
        if not paths_by_id:
            problem = "contains no .npy files" if self.path.is_dir() else "does not exist"
            raise DataError(f"The feature folder {self.path} {problem}. {ADVICE}")
        return paths_by_id

    def __contains__(self, video: str) -> bool:
        return find_id(video, self.files) is not None

    def describe(self) -> dict[str, Any]:
        """Return the number of `channels` and the record of the `features` command."""
        for file in self.files.values():
            try:
                return read_description(self.path) | {"channels": open_features(file).shape[1]}
            except BadSample as error:
                failure = error
        raise failure

    def hold(self, videos: Iterable[str]) -> None:
        """Cache the features of `videos`. Loader processes that fork later share the memory."""
        for video in videos:
            try:
                self._cached[video] = np.array(self.frames(video))
            except BadSample:
                continue  # reported when a batch needs it

    def frames(self, video: str) -> np.ndarray:
        if video in self._cached:
            return self._cached[video]
        if (key := find_id(video, self.files)) is None:
            raise DataError(f"{self.path} has no features for the video {video}.")
        return open_features(self.files[key])


def feature_id(file: Path) -> str:
    return plain(file.stem.removesuffix("_features"))


def read_description(folder: Path) -> dict[str, Any]:
    file = folder / DESCRIPTION
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError):
        raise DataError(f"{file} is damaged. Remove it, or write the features again.") from None


def open_features(file: Path) -> np.ndarray:
    """Memory-map the array, so that only the frames that are used are read."""
    try:
        frames = np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise BadSample(file, f"not a whole .npy file of numbers ({error})") from None
    if frames.ndim != 2 or not frames.size or frames.dtype.kind not in "fiu":
        raise BadSample(file, f"{frames.dtype} of shape {frames.shape}, not frames x channels")
    return np.asarray(frames)
