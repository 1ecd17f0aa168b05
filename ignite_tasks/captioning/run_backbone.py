"""Loads the network of a trained run as a feature backbone.

The `features` command imports this module at start-up, so it imports torch only on first use.
"""

from typing import TYPE_CHECKING

from ignite_tasks.core.errors import UserError
from ignite_tasks.runs.directory import find_run

if TYPE_CHECKING:
    from ignite_tasks.captioning.extractor import Backbone

CLIP_PREPROCESSING_KEYS = {"frames", "stride", "short_side", "crop", "mean", "scale"}


def open_run(path: str, weights: str | None) -> "Backbone":
    """Load the trained network of a run, with the preprocessing of its clips.

    Args:
        path: The directory of a run that was trained on video clips.
        weights: A weights file to load, or None for the run's default weights.
    """
    from ignite_tasks.captioning.extractor import Backbone
    from ignite_tasks.core.tensors import get_network
    from ignite_tasks.distributed.context import DistributedContext
    from ignite_tasks.inference.runner import InferenceRunner
    from ignite_tasks.inference.trained_run import TrainedRun

    trained = TrainedRun(find_run(path), weights=weights)
    with trained.open_runner(DistributedContext(), 0, InferenceRunner) as opened:
        preprocessing = opened.list_adapters()[0].preprocessing or {}
        if not preprocessing.keys() >= CLIP_PREPROCESSING_KEYS:
            raise UserError(f"{path} was not trained on video clips, so it gives no features.")
        return Backbone(get_network(opened.model), preprocessing, trained.weights)
