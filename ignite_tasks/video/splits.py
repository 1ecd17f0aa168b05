"""Holds out a validation split by group, records it, and finds files that two splits share."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ignite_tasks.core.errors import DataError, print_note
from ignite_tasks.data.classes import normalize_class_name
from ignite_tasks.data.duplicates import (
    group_identical_files,
    match_same_files,
    select_unshared_files,
)
from ignite_tasks.data.files import compute_fingerprint
from ignite_tasks.video.files import get_stem, strip_video_suffix
from ignite_tasks.video.manifest import PREPARED_MARKER, Manifest
from ignite_tasks.video.records import Records

# File names that identify the source video.
KNOWN_GROUPS = re.compile(
    r"(.*_g\d\d)_c\d\d"  # UCF-101
    r"|(v_[a-z_]+_\d\d)_\d\d$"  # UCF11
    r"|([\w-]{11})_\d{6}_\d{6}"  # Kinetics
    r"|(.+)_[fuhl]_(?:cm|nm)_np\d_(?:fr|ba|le|ri)_(?:goo|med|bad)_\d+$"  # HMDB-51
)


def iterate_groups(
    records: Records, pattern: re.Pattern[str] | None, is_strict: bool = True
) -> Iterator[str | None]:
    """Yield each sample's group, or None if only its own file belongs to it."""
    for index, name in enumerate(records.iterate_names()):
        if pattern and (match := pattern.search(name.rpartition("/")[2])):
            yield "/".join(match.groups("")) if match.groups() else match[0]
        elif pattern and is_strict:
            raise DataError(f"group_pattern={pattern.pattern!r} does not match {name}.")
        elif records.groups is not None and records.groups[index]:
            yield records.groups[index].decode()
        elif match := KNOWN_GROUPS.match(get_stem(name)):
            yield match[match.lastindex or 0]
        else:
            yield None


def list_group_keys(
    records: Records, pattern: re.Pattern[str] | None, is_strict: bool = True
) -> list[str]:
    """Paths count without their suffixes, so that a prepared copy is split identically."""
    pairs = zip(iterate_groups(records, pattern, is_strict), records.iterate_names())
    return [strip_video_suffix(name) if group is None else group for group, name in pairs]


def merge_duplicate_groups(records: Records, keys: list[str]) -> list[str]:
    """Give one key to groups that contain identical files. UCF-101 has such groups.

    A class keeps its own groups if merging would leave it only one, and so nothing to hold out.
    """
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    for indices in group_identical_files(records.iterate_paths()):
        first, *others = sorted({find_root(keys[index]) for index in indices})
        parents |= dict.fromkeys(others, first)
    roots, strata = list(map(find_root, keys)), _list_strata(records.labels)
    group_counts = Counter(label for label, _ in set(zip(strata, roots)))
    return [r if group_counts[label] > 1 else k for k, r, label in zip(keys, roots, strata)]


def _list_strata(labels: np.ndarray) -> list[int]:
    return labels.tolist() if labels.ndim == 1 else [0] * len(labels)


def select_validation(
    labels: np.ndarray, groups: Sequence[Any], keys: Sequence[str], fraction: float, seed: int
) -> np.ndarray:
    """Return the mask of held-out samples: whole groups, nearest to `fraction` of each class.

    Every class keeps a training sample. Groups are taken in the order of the hashes of `keys`.
    """
    strata = _list_strata(labels)
    members, indices_by_class = defaultdict(list), defaultdict(list)
    for index, (group, label) in enumerate(zip(groups, strata)):
        members[group].append(index)
        indices_by_class[label].append(index)

    def hash_key(index: int) -> bytes:
        return hashlib.sha256(os.fsencode(f"{seed}/{keys[index]}")).digest()

    mask = np.zeros(len(labels), bool)
    selected: Counter[int] = Counter()
    for label, indices in indices_by_class.items():
        target = max(fraction > 0, round(fraction * len(indices)))
        for group in dict.fromkeys(groups[index] for index in sorted(indices, key=hash_key)):
            if selected[label] >= target:
                break
            counts = Counter(strata[index] for index in members[group])
            overshoots = selected[label] and counts[label] >= 2 * (target - selected[label])
            exhausts = any(selected[c] + n >= len(indices_by_class[c]) for c, n in counts.items())
            if not (overshoots or exhausts or mask[members[group][0]]):
                mask[members[group]] = True
                selected += counts
    return mask


def hash_text(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=8).hexdigest()


def _hash_samples(records: Records) -> list[str]:
    return [
        hash_text(f"{normalize_class_name(strip_video_suffix(name))} {records.get_segment(index)}")
        for index, name in enumerate(records.iterate_names())
    ]


def _read_fingerprints(records: Records) -> Iterator[str]:
    """A prepared copy has the fingerprint of its source, or "-" if that is not recorded."""
    manifest = Manifest(records.root) if (records.root / PREPARED_MARKER).exists() else None
    for name in records.iterate_names():
        path = records.root / name
        if path.is_dir():
            yield compute_fingerprint(min(path.iterdir(), default=path)) or "-"
        elif manifest:
            yield state.fingerprint if (state := manifest.entries.get(name)) else "-"
        else:
            yield compute_fingerprint(path) or "-"


def record_split(validation: Records, pattern: re.Pattern[str] | None) -> dict[str, str]:
    """Describe a validation set by hashes of names and contents, which disclose no path."""
    entries = zip(_hash_samples(validation), _read_fingerprints(validation))
    return {
        "samples": " ".join(f"{key}:{fingerprint}" for key, fingerprint in entries),
        "groups": " ".join(sorted(set(map(hash_text, list_group_keys(validation, pattern))))),
    }


def apply_recorded_split(
    records: Records, recorded: dict[str, Any], pattern: re.Pattern[str] | None, is_strict: bool
) -> tuple[Records, Records]:
    """Return the training and validation samples. Only recorded samples validate."""
    entries = [entry.split(":") for entry in recorded["samples"].split()]
    expected = defaultdict(set)
    for key, fingerprint in entries:
        expected[key].add(fingerprint)
    keys = _hash_samples(records)
    mask = np.array([key in expected for key in keys], bool)
    for index, actual in zip(np.flatnonzero(mask), _read_fingerprints(records.select_rows(mask))):
        mask[index] = actual == "-" or not expected[keys[index]].isdisjoint({actual, "-"})
    if lost_count := len(expected.keys() - {keys[index] for index in np.flatnonzero(mask)}):
        problem = (
            f"{lost_count} of the run's {len(expected)} validation videos were renamed, replaced "
            f"or removed in {records.root}."
        )
        if is_strict:
            raise DataError(
                f"{problem} Restore them, or set allow_changed_split=True to validate on the "
                "rest. To score other videos, use `evaluate --data PATH`."
            )
        print_note(problem)
    validation_groups = set(recorded["groups"].split())
    in_group = np.array(
        [hash_text(key) in validation_groups for key in list_group_keys(records, pattern)]
    )
    validation, train = records.select_rows(mask), records.select_rows(~mask & ~in_group)
    train = train.select_rows(~find_shared_files(validation, train)[1])
    if skipped_count := len(records) - len(train) - len(validation):
        print_note(
            f"{skipped_count} videos are skipped, because they share a file or a group with the "
            "recorded validation split."
        )
    return train, validation


def find_shared_files(validation: Records, train: Records) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the validation and the training samples that have a file in common.

    Disjoint segments of one file are different samples.
    """
    masks = np.zeros(len(validation), bool), np.zeros(len(train), bool)
    has_segments = validation.segments is not None and train.segments is not None
    is_comparable = has_segments and validation.time_unit == train.time_unit != "source"
    for indices, other in match_same_files(validation.iterate_paths(), train.iterate_paths()):
        if is_comparable:
            assert validation.segments is not None
            assert train.segments is not None
            (starts, ends), (start, end) = validation.segments[indices].T, train.segments[other]
            indices = np.array(indices)[(starts < end) & (start < ends)].tolist()
        if indices:
            masks[1][other] = True
            if is_comparable or not masks[0][indices[0]]:
                masks[0][indices] = True
    return masks


def remove_shared_files(train: Records, validation: Records) -> Records:
    """Return `validation` without the files that training uses."""
    is_shared, _ = find_shared_files(validation, train)
    return validation.select_rows(select_unshared_files(is_shared, validation.iterate_names()))


def find_shared_groups(
    train: Records, validation: Records, pattern: re.Pattern[str] | None
) -> list[str]:
    groups = {group for group in iterate_groups(validation, pattern) if group is not None}
    return sorted(groups.intersection(iterate_groups(train, pattern))) if groups else []
