"""The exported script reads the pixels that the datasets do, and gives `predict`'s answers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import EXPERIMENTS, SHARED, needs_shared, run_command, run_script, run_training

from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.finetune.datasets import ImageDataset, SnippetDataset
from ignite_tasks.inference import standalone_script as script
from ignite_tasks.temporal import SegmentClips
from ignite_tasks.video import ClipDataset, VideoFolder, motion_clips

FOLDER = VideoFolder("unused")
DATASETS = [
    SnippetDataset(FOLDER, "val", frames=15, crop=32, snippets=3, snippet_fps=15),
    ClipDataset(FOLDER, "val", frames=4, stride=3, crop=32),
    ClipDataset(FOLDER, "val", frames=4, stride=2, crop=32, fps=10),
    SegmentClips(FOLDER, "val", frames=4, crop=32),
]


def assert_same_pixels(actual, expected):
    assert abs(actual.astype(int) - expected.numpy()).max() <= 1


@given(st.sampled_from(DATASETS), st.integers(2, 300), st.sampled_from([10, 23.976, 25, 30, 60]))
def test_the_script_selects_the_frames_of_the_dataset(dataset, count, rate):
    video = SimpleNamespace(count=count, rate=rate, times=np.arange(count) / rate)
    timeline = dataset.select_timeline(video, None)
    expected = [timeline[index] for index in dataset.frame_indices(len(timeline), 0)]
    assert script.select_indices(video.times, dataset.preprocessing).tolist() == expected


@given(st.sampled_from(DATASETS), st.integers(10, 150), st.integers(10, 150))
def test_the_script_crops_as_the_dataset_does(dataset, height, width):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    expected = dataset.transform(torch.from_numpy(pixels)[None], 0)[0]
    assert_same_pixels(script.crop_frame(pixels, dataset.preprocessing), expected)


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "L")])
def test_the_script_reads_images_as_the_datasets_do(tmp_path, name, mode):
    noise = np.random.default_rng(0).integers(0, 256, (200, 330, 4), np.uint8)
    exif, path = Image.Exif(), tmp_path / name
    exif[0x0112] = 6  # rotated
    Image.fromarray(noise).convert(mode).save(path, exif=exif)
    crops, images = CenterCrops(None, 32), ImageDataset(FOLDER, "val", frames=1, crop=32)
    assert_same_pixels(script.read_input(str(path), crops.preprocessing), crops.crop(path))
    assert_same_pixels(script.read_input(str(path), images.preprocessing), images.load(path))


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("dataset", DATASETS[::2])
def test_the_script_decodes_real_files_as_the_dataset_does(dataset):
    for path in sorted((SHARED / "clips").glob("*/*")):
        actual = script.read_input(str(path), dataset.preprocessing)
        assert abs(actual.astype(int) - dataset.load(path).numpy()).max() <= 1, path


@pytest.mark.slow
def test_the_demo_exports_a_script_that_agrees_with_predict(tmp_path):
    run = run_training(EXPERIMENTS / "demo.py", "-l", 0, cwd=tmp_path, epoch=2).run
    (tmp_path / "taken_predict.py").write_text("user_code")
    assert "Move it" in run_command("export", run, "taken.onnx", cwd=tmp_path, status=2).stderr
    run_command("export", run, "demo.onnx", cwd=tmp_path)
    inputs = [*sorted(motion_clips().glob("val/*/00*.mp4")), tmp_path / "taken_predict.py"]
    result = run_command("predict", run, *inputs, "--json", "-g", -1, cwd=tmp_path, status=2)
    *expected, _ = json.loads(result.stdout)
    *actual, failure = run_script(tmp_path / "demo_predict.py", *inputs, status=2)
    assert "error" in failure
    assert [item["label"] for item in actual] == [item["label"] for item in expected]
    assert [item["scores"] for item in actual] == [
        pytest.approx(item["scores"], abs=1e-4) for item in expected
    ]


@pytest.mark.slow
def test_a_dataset_with_its_own_sampling_gets_no_script(tmp_path):
    override = "\ntype(val_set).frame_indices = lambda self, count, view: [0] * frames\n"
    (tmp_path / "own.py").write_text((EXPERIMENTS / "demo.py").read_text() + override)
    run = run_training("own.py", "-l", 0, cwd=tmp_path, epoch=1).run
    result = run_command("export", run, "own.onnx", cwd=tmp_path)
    assert "otherwise than its `preprocessing` states" in result.stderr
    assert not (tmp_path / "own_predict.py").exists()
