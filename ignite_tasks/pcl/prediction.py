"""The output of `predict` for a pre-training run."""

from pathlib import Path
from typing import Any

from ignite_tasks.core.protocols import Run


def features_of_file(dataset: Any, run: Run, path: Path) -> dict[str, Any]:
    """Return the backbone's features for an image. With `dataset` bound, it is a `predict`.

    Args:
        dataset: Its `model_input` method reads and preprocesses the image.
        run: Provides the model and the device.
        path: The image file.
    """
    model: Any = run.model
    with run.autocast():
        return {"features": model.features(dataset.model_input(run, path))[0].tolist()}
