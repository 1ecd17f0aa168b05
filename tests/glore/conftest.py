import numpy as np
import pytest

from ignite_tasks.video.motion import write_video


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A data directory with two classes, each with two training videos and one for validation."""
    root, rng = tmp_path_factory.mktemp("videos"), np.random.default_rng(0)
    for name in ("train/a/0", "train/a/1", "train/b/0", "train/b/1", "val/a/2", "val/b/2"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(root / f"{name}.mp4", rng.integers(0, 256, (12, 48, 64, 3), np.uint8))
    return root
