"""Writes a feature directory from a directory of videos."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ignite_tasks.captioning.extractor import Extractor
from ignite_tasks.captioning.feature_files import DESCRIPTION, read_description
from ignite_tasks.core.atomic_io import write_atomically, write_json
from ignite_tasks.core.errors import (
    BadSample,
    DataError,
    UserError,
    format_truncated_list,
    print_note,
)
from ignite_tasks.core.processes import count_usable_cores
from ignite_tasks.data.files import walk_directory
from ignite_tasks.video.files import is_video
from ignite_tasks.video.manifest import Manifest, SourceState, read_source_state

MAX_THREADS = 16


def videos_by_id(source: Path) -> dict[str, Path]:
    """A video's id is its file name without the suffix."""
    if not source.is_dir():
        raise DataError(f"{source} is not a directory of videos.")
    videos: dict[str, Path] = {}
    for prefix, names in walk_directory(source):
        for path in (source / prefix / name for name in names if is_video(name)):
            if (other := videos.setdefault(path.stem, path)) != path:
                raise DataError(f"{other} and {path} would share {path.stem}.npy. Rename one.")
    if not videos:
        raise DataError(f"{source} holds no video files.")
    return videos


def write_features(
    videos: dict[str, Path], target: Path, extractor: Extractor, source: Path | None = None
) -> list[BadSample]:
    """Write the feature files that are missing or out of date, and return the failures.

    Args:
        videos: The video files by id.
        target: The feature directory, which may also hold features of other directories.
        extractor: Computes the features.
        source: The directory of `videos`. Features of videos that have left it are removed.
    """
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the directory {target}: {error.strerror}.") from None
    earlier = read_description(target)
    differs = any(earlier.get(key) != extractor.description[key] for key in ("digest", "rate"))
    if differs and any(target.rglob("*.npy")):
        raise UserError(
            f"{target} holds features from other weights or at another rate. Use a new directory."
        )
    write_json(target / DESCRIPTION, extractor.description)
    manifest, paths = Manifest(target), {f"{video}.npy": path for video, path in videos.items()}
    pending = [name for name, path in paths.items() if _needs_extraction(manifest, name, path)]
    stale = {
        name
        for name, state in manifest.entries.items()
        if state and source and name not in paths
        if Path(state.path).is_relative_to(os.path.abspath(source))
    }
    if removed := sorted(stale.intersection(manifest.remove_outputs([*stale, *pending]))):
        print_note(f"Removed the features of missing videos: {format_truncated_list(removed)}")

    def write_file(name: str) -> SourceState | BadSample:
        state = read_source_state(paths[name])
        try:
            features, _ = extractor(paths[name])
        except BadSample as failure:
            return failure
        with write_atomically(target / name) as partial, partial.open("wb") as file:
            np.save(file, features)
        return state

    failures = []
    pool = ThreadPoolExecutor(min(count_usable_cores(), MAX_THREADS))  # decoding releases the GIL
    try:
        outcomes = pool.map(write_file, pending)
        for outcome, name in zip(tqdm(outcomes, total=len(pending), disable=None), pending):
            if isinstance(outcome, BadSample):
                failures.append(outcome)
            else:
                manifest.add_entry(name, outcome)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def _needs_extraction(manifest: Manifest, name: str, path: Path) -> bool:
    output, recorded = manifest.directory / name, manifest.entries.get(name)
    if not output.exists():
        return True
    state = read_source_state(path)
    if name not in manifest.entries:  # written before the manifest, or just before a kill
        is_current = path.exists() and output.stat().st_mtime >= path.stat().st_ctime
        manifest.add_entry(name, state if is_current else None)
        return not is_current
    if recorded and recorded.path != state.path:
        if recorded.fingerprint == state.fingerprint:
            manifest.add_entry(name, state)
        elif Path(recorded.path).exists():
            raise UserError(f"{recorded.path} and {path} would share {output}. Rename one.")
    if manifest.is_current(name, path):
        return False
    if not manifest.is_own_file(name):
        raise UserError(f"{path} has changed, but `features` did not write {output}. Remove it.")
    return True
