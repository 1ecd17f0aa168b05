"""The demo dataset: generated cooking steps whose features determine their captions."""

from pathlib import Path
from typing import Any

import numpy as np

from ignite_tasks.captioning.feature_files import DESCRIPTION
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.data.cache import build_once

SLOTS = (
    ("fry", "boil", "stir", "season", "mash", "warm"),
    ("the sliced", "the chopped", "the fresh", "some frozen"),
    ("onions", "potatoes", "carrots", "beans", "mushrooms", "peppers", "tomatoes", "leeks"),
    ("in a pan", "in a pot", "in a large bowl", "on a tray"),
)
VIDEO_COUNTS = {"training": 160, "validation": 30}
EVENTS_PER_VIDEO = 4
CHANNELS = 32
NOISE_STD = 0.3


def cooking_steps() -> Path:
    """Generate the demo dataset once, and return its directory in the cache.

    It contains `annotations.json`, `features/`, and `shuffled/`, in which the features are permuted
    between events.
    """
    return build_once("cooking-steps-1", _generate_dataset)


def _generate_dataset(root: Path) -> None:
    rng = np.random.default_rng(0)
    codes = {words: rng.normal(0, 0.5, CHANNELS) for slot in SLOTS for words in slot}
    subsets = [subset for subset, count in VIDEO_COUNTS.items() for _ in range(count)]
    database: dict[str, Any] = {}
    steps = []
    for number, subset in enumerate(subsets):
        annotations, time = [], 0
        for length in rng.integers(3, 8, EVENTS_PER_VIDEO).tolist():
            steps.append([slot[rng.integers(len(slot))] for slot in SLOTS])
            annotations.append({"segment": [time, time + length], "sentence": " ".join(steps[-1])})
            time += length
        database[f"video{number:03d}"] = {
            "duration": time,
            "subset": subset,
            "annotations": annotations,
        }
    signals = np.array([sum(codes[words] for words in step) for step in steps])
    for name, event_signals in (("features", signals), ("shuffled", rng.permutation(signals))):
        (root / name).mkdir(parents=True)
        write_json(root / name / DESCRIPTION, {"rate": 1.0})
        for (video, entry), video_signals in zip(
            database.items(), event_signals.reshape(-1, EVENTS_PER_VIDEO, CHANNELS)
        ):
            frames = video_signals.repeat(_get_event_lengths(entry["annotations"]), 0)
            np.save(root / name / video, rng.normal(frames, NOISE_STD).astype(np.float32))
    write_json(root / "annotations.json", {"database": database})


def _get_event_lengths(annotations: list[dict]) -> list[int]:
    return [end - start for start, end in (event["segment"] for event in annotations)]
