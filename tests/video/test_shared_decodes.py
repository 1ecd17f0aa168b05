"""Views that share a decode, and inputs that are read ahead, against one at a time."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import EXPERIMENTS, ROOT, run_command, run_training

from ignite_tasks.temporal import SegmentClips
from ignite_tasks.video import ClipDataset, VideoFolder, clips, decode, motion_clips, read_frames
from ignite_tasks.video.motion import write_video

DATASETS = {
    "clips": lambda directory: ClipDataset(directory, "val", 4, 3, 16, views=6),
    "segments": lambda directory: SegmentClips(directory, "val", 4, crop=16).for_test(2, 3),
}
FRAME_BYTES = 32 * 48 * 3


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
@pytest.mark.parametrize(
    ("kind", "cached_frames", "decodes"),
    [("clips", 99, 1), ("clips", 8, 3), ("clips", 0, 6), ("segments", 99, 1), ("segments", 0, 2)],
)
def test_views_share_decodes_and_equal_separate_reads(
    tmp_path, monkeypatch, suffix, kind, cached_frames, decodes
):
    rng = np.random.default_rng(0)
    paths = [tmp_path / "val" / "a" / f"{number}{suffix}" for number in range(2)]
    paths[0].parent.mkdir(parents=True)
    for path in paths:
        write_video(path, rng.integers(0, 255, (70, 32, 48, 3), np.uint8))
    dataset, opened = DATASETS[kind](VideoFolder(tmp_path)), []
    monkeypatch.setattr(clips, "MAX_CACHED_BYTES", cached_frames * FRAME_BYTES)
    monkeypatch.setattr(clips, "open_video", lambda p: opened.append(p) or decode.open_video(p))
    expected = [
        dataset.transform(read_frames(path, dataset.frame_indices(70, view)), view)
        for path in paths
        for view in range(6)
    ]
    assert all(torch.equal(dataset[index][0], expected[index]) for index in range(12))
    assert len(opened) == 2 * decodes
    assert all(torch.equal(dataset[i][0], expected[i]) for i in rng.permutation(12).tolist())


def test_many_inputs_are_predicted_as_each_is_alone(tmp_path):
    run = run_training(EXPERIMENTS / "demo.py", cwd=tmp_path, epoch=1).run
    (tmp_path / "bad.mp4").write_text("no video")
    videos = sorted(motion_clips().glob("val/*/000.mp4"))
    inputs = ["absent.mp4", videos[0], "bad.mp4", videos[1], "absent.mp4", videos[2], videos[0]]

    def predict_files(files):
        status = 2 if any(isinstance(file, str) for file in files) else 0
        result = run_command("predict", run, "--json", *files, cwd=tmp_path, status=status)
        return json.loads(result.stdout)

    together = predict_files(inputs)
    assert together == predict_files(inputs[:3]) + predict_files(inputs[3:6]) + predict_files(
        inputs[6:]
    )
    assert ["error" in prediction for prediction in together] == [
        True,
        False,
        True,
        False,
        True,
        False,
        False,
    ]


def test_an_mp4_name_on_another_container_reads_alike(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (20, 32, 48, 3), np.uint8)
    for suffix in (".mkv", ".avi", ".ts", ".flv"):
        write_video(path := tmp_path / f"video{suffix}", frames)
        expected = read_frames(path, [19, 3])
        assert torch.equal(read_frames(path.rename(tmp_path / "video.mp4"), [19, 3]), expected)


def test_prepare_does_not_wait_for_torch():
    check = "import sys, ignite_tasks.cli, ignite_tasks.video.prepare; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0
