import numpy as np
import pytest
import torch

import ignite_tasks
from ignite_tasks.video.motion import DIRECTIONS, _generate_texture, write_video

SMALL = {"snippets": 2, "batchsize": 8, "epoch": 1, "min_epoch_updates": 40, "views": 1}


@pytest.fixture(scope="session")
def timm_directory(tmp_path_factory):
    """An untrained ViT for 32 x 32 pixels, with a normalisation of its own."""
    import timm

    torch.manual_seed(0)
    directory, arguments = tmp_path_factory.mktemp("timm"), {"img_size": 32, "depth": 2}
    inputs = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    model = timm.create_model("test_vit", pretrained_cfg_overlay=inputs, **arguments)
    timm.models.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return directory


@pytest.fixture(scope="session")
def write_drift():
    """Return a function that writes a random texture that drifts in each direction in turn."""

    def write_drifting_texture(path, seed, *directions, frame_count=25):
        path.parent.mkdir(parents=True, exist_ok=True)
        texture = _generate_texture(np.random.default_rng(seed))
        steps = np.repeat([DIRECTIONS[name] for name in directions], frame_count, 0)
        frames = (np.roll(texture, shift, (0, 1))[::2, ::2] for shift in steps.cumsum(0))
        write_video(path, frames)

    return write_drifting_texture


@pytest.fixture(scope="session")
def videos(tmp_path_factory, write_drift):
    """Only the motion tells the two classes apart."""
    root, seeds = tmp_path_factory.mktemp("videos"), iter(range(100))
    for split, count in (("train", 5), ("val", 3)):
        for name in ("left", "right"):
            for index in range(count):
                write_drift(root / split / name / f"{index}.mp4", next(seeds), name)
    return root


@pytest.fixture(scope="session")
def run_finetune(tmp_path_factory, timm_directory, videos):
    """Train the bundled experiment in this process."""

    def run_with_defaults(**settings):
        defaults = {"data": videos, "backbone": timm_directory, "gpu": -1, "loader_threads": 0}
        settings = SMALL | defaults | settings
        out = tmp_path_factory.mktemp("results")
        return ignite_tasks.run_experiment("finetune", output_directory=out, **settings)

    return run_with_defaults
