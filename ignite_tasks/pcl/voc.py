"""Image classification on PASCAL VOC 2007 with SVMs, with all labels and in low-shot trials."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ignite_tasks.core.errors import DataError, format_truncated_list
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.files import read_lines
from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.pcl import svm

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
SHOT_COUNTS, TRIAL_COUNT = (1, 2, 4, 8, 16), 5
POSITIVE_WEIGHT = 2


def read_class_list(path: Path) -> dict[str, bool]:
    """Map image ids to whether they show the class. Difficult counts as absent, as published."""
    targets = {}
    for number, line in read_lines(path):
        fields = line.split()
        if len(fields) != 2 or fields[1] not in ("1", "-1", "0"):
            raise DataError(
                f"{path}, line {number}: {line!r} is not an image id followed by 1, -1 or 0."
            )
        targets[fields[0]] = fields[1] == "1"
    return targets


class VOCSplit:
    """The image paths and multi-label targets of one split.

    Args:
        root: The directory VOC2007, its parent VOCdevkit, or the parent of that.
        split: "trainval" or "test".
    """

    classes = CLASSES

    def __init__(self, root: str | Path, split: str) -> None:
        candidates = (Path(root).expanduser() / sub for sub in ("", "VOC2007", "VOCdevkit/VOC2007"))
        directory = next((path for path in candidates if (path / "ImageSets").is_dir()), None)
        if directory is None:
            raise DataError(f"{root} does not contain VOC2007. Use --set voc=DIRECTORY.")
        lists = [directory / "ImageSets" / "Main" / f"{name}_{split}.txt" for name in CLASSES]
        targets = [read_class_list(path) for path in lists]
        for path, class_targets in zip(lists, targets):
            if mismatched := sorted(class_targets.keys() ^ targets[0].keys()):
                raise DataError(
                    f"{path} and {lists[0].name} differ in the images "
                    f"{format_truncated_list(mismatched)}."
                )
            if not any(class_targets.values()):
                raise DataError(f"{path} has no image with the label 1.")
        ids = sorted(targets[0])
        self.paths = [str(directory / "JPEGImages" / f"{name}.jpg") for name in ids]
        self.labels = np.array([[class_targets[name] for class_targets in targets] for name in ids])


def sample_low_shot_indices(
    targets: np.ndarray, shot_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample `shot_count` positives per class. An image sampled for two classes appears twice."""
    return np.concatenate(
        [rng.permutation(np.flatnonzero(column))[:shot_count] for column in targets.T]
    )


def voc_svm(
    run: Run, root: str | Path, costs: Sequence[float] = (0.5,), size: int = 224
) -> dict[str, float]:
    """Return the test mAP of SVMs fitted on all of trainval, and on 1 to 16 images per class.

    Args:
        run: Provides the model.
        root: The directory VOC2007, its parent VOCdevkit, or the parent of that.
        costs: Candidates for the SVM's C. Cross-validation on trainval selects one.
        size: The side of the central crops, in pixels.
    """
    splits = [CenterCrops(VOCSplit(root, name), size) for name in ("trainval", "test")]
    (train, train_targets), (test, test_targets) = (
        svm.extract_svm_features(run, split) for split in splits
    )
    cost = svm.choose_cost(train, train_targets, costs, POSITIVE_WEIGHT)

    def compute_map(indices: np.ndarray) -> float:
        scores = svm.compute_decision_scores(
            train[indices], train_targets[indices], test, cost, POSITIVE_WEIGHT
        )
        return svm.compute_mean_average_precision(test_targets, scores)

    results = {"voc/map": compute_map(np.arange(len(train))), "voc/cost": cost}
    for shot_count in SHOT_COUNTS:
        rng = np.random.default_rng(shot_count)
        trials = [
            compute_map(sample_low_shot_indices(train_targets, shot_count, rng))
            for _ in range(TRIAL_COUNT)
        ]
        results[f"voc/map_{shot_count}_shot"] = float(np.mean(trials))
    return results
