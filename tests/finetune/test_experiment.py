"""The bundled experiment, on generated data and a tiny local backbone."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import (
    SHARED,
    needs_shared,
    read_checkpoint,
    read_csv,
    read_json,
    read_log,
    run_command,
    run_on_ranks,
    run_script,
    run_training,
    start_command,
    wait_for_exit,
)

import ignite_tasks
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.import_context import ImportContext, use_import_context
from ignite_tasks.finetune import select_freezing
from ignite_tasks.video.motion import write_video


@pytest.fixture(scope="module")
def run(run_finetune, timm_directory, videos, tmp_path_factory):
    """A finished run whose backbone directory and data no longer exist."""
    root = tmp_path_factory.mktemp("inputs")
    backbone = shutil.copytree(timm_directory, root / "backbone")
    data = shutil.copytree(videos, root / "data")
    (data / "train/left/broken.mp4").write_text("no video")
    result = run_finetune(backbone=backbone, data=data, views=2)
    shutil.rmtree(root)
    return result.run_directory


def test_a_cpu_trains_only_the_head_and_records_that(run, timm_directory):
    record = read_json(run / "run.json")
    assert record["settings"]["freeze_backbone"] is True
    assert "timm" in record["versions"]
    assert "a head trains on cached features of 2 views" in (run / "train.log").read_text()
    assert read_log(run)[-1]["val/main/accuracy"] == 1
    assert read_log(run)[-1]["main/bad_samples"] > 0
    weights = read_checkpoint(run)
    pretrained = load_file(timm_directory / "model.safetensors")["blocks.1.attn.qkv.weight"]
    assert weights["network.encoder.backbone.model.blocks.1.attn.qkv.weight"].equal(pretrained)
    Image.open(run / "inputs.png").verify()


def test_predictions_from_pixels_equal_those_from_the_cached_features(run, videos):
    results = ignite_tasks.predict(run, videos / "val", gpu=-1)
    losses = [-np.log(item["scores"][item["input"].split("/")[-2]]) for item in results]
    assert np.mean(losses) == pytest.approx(read_log(run)[-1]["val/main/loss"], abs=1e-5)


def test_a_timeline_follows_the_video_and_is_written_as_csv(run, write_drift, tmp_path):
    write_drift(tmp_path / "long.mp4", 99, "left", "right", "right", "left")
    (tmp_path / "inputs.txt").write_text("long.mp4\nabsent.mp4")
    options = "--interval", 1, "--csv", "out.csv", "--top-k", 1, "-g", -1
    result = run_command("predict", run, "inputs.txt", *options, cwd=tmp_path, status=2)
    assert "0:00:01.0-0:00:02.0  right" in result.stdout
    *rows, failure = read_csv(tmp_path / "out.csv")
    assert list(failure) == ["input", "start", "end", "label", "label_1", "score_1", "error"]
    assert (failure["input"], failure["error"]) == ("absent.mp4", "no such file")
    actual = [(float(row["start"]), float(row["end"]), row["label"]) for row in rows]
    assert actual == [(0, 1, "left"), (1, 2, "right"), (2, 3, "right"), (3, 4, "left")]


def test_the_default_follows_the_device():
    for uses_gpu in (False, True):
        with use_import_context(ImportContext(uses_gpu)):
            assert select_freezing(None) is not uses_gpu
            assert select_freezing(True) is True


def test_the_backbone_trains_with_layer_wise_rates(run_finetune, timm_directory):
    settings = {"views": None, "min_epoch_updates": 3, "batchsize": 4, "mixup": 0.2, "cutmix": 1.0}
    run = run_finetune(freeze_backbone=False, layer_decay=0.01, **settings).run_directory
    weights, pretrained = read_checkpoint(run), load_file(timm_directory / "model.safetensors")
    changes = [
        (weights[f"network.encoder.backbone.model.{key}"] - pretrained[key]).abs().max().item()
        for key in ("patch_embed.proj.weight", "blocks.0.mlp.fc1.weight", "blocks.1.mlp.fc1.weight")
    ]
    # Adam's largest step is proportional to the rate, whatever the gradient's size.
    assert [change / changes[-1] for change in changes] == pytest.approx([0.01, 0.1, 1], rel=0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": ""}, "--set data=DIRECTORY"),
        ({"backbone": "resnet18"}, "both timm and torchvision"),
        ({"backbone": "./absent"}, "not a model's directory"),
        ({"size": 8}, r"no features for an input of shape \[1, 3, 8, 8\]"),
        ({"freeze_backbone": False, "views": 2}, "needs freeze_backbone=True"),
    ],
)
def test_wrong_settings_are_named(run_finetune, settings, message):
    with pytest.raises(UserError, match=message):
        run_finetune(**settings)


def write_color_images(root, count):
    rng = np.random.default_rng(count)
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 100, (40, 64, 3)) + 150 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")


@pytest.mark.slow
def test_three_commands_from_a_directory_of_images(tmp_path, timm_directory):
    write_color_images(tmp_path / "photos", 10)
    write_color_images(tmp_path / "new", 2)
    result = run_training("finetune", cwd=tmp_path, data="photos", backbone=timm_directory, epoch=1)
    assert "training 24, validation 6" in result.stdout
    scores = read_json(run_command("evaluate", result.run, "--data", "new", cwd=tmp_path).run)
    assert scores["top1"] == 1
    run_command("export", result.run, "model.onnx", cwd=tmp_path)
    assert_script_agrees(tmp_path, result.run, sorted(tmp_path.glob("new/*/*")))


def assert_script_agrees(directory, run, paths):
    expected = ignite_tasks.predict(run, *paths, gpu=-1)
    for actual, item in zip(
        run_script(directory / "model_predict.py", *paths), expected, strict=True
    ):
        assert actual == {
            k: v if k in ("input", "label", "labels") else pytest.approx(v, abs=2e-3)
            for k, v in item.items()
        }


@pytest.mark.slow
def test_the_exported_script_agrees_on_videos(run, videos, tmp_path):
    run_command("export", run, "model.onnx", cwd=tmp_path)
    write_video(tmp_path / "still.mp4", np.zeros((3, 30, 50, 3), np.uint8))
    assert_script_agrees(tmp_path, run, [*sorted(videos.glob("val/*/*")), tmp_path / "still.mp4"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label_type", "cells", "key", "expected"),
    [("multilabel", ("left;moving", "right;moving"), "map", 1), ("regression", (50, 60), "mae", 0)],
)
def test_other_label_types(run_finetune, videos, tmp_path, label_type, cells, key, expected):
    for split in ("train", "val"):
        paths = sorted(videos.glob(f"{split}/*/*"))
        rows = [f"{path},{cells[path.parent.name == 'right']}" for path in paths]
        (tmp_path / f"{split}.csv").write_text("\n".join(["path,label", *rows]))
    settings = {"flip": False, "min_epoch_updates": 600}
    result = run_finetune(data=tmp_path, label_type=label_type, **settings)
    assert result.log[-1][f"val/{key}"] == pytest.approx(expected, abs=2.5 if key == "mae" else 0)
    run_command("export", result.run_directory, "model.onnx", cwd=tmp_path)
    assert_script_agrees(tmp_path, result.run_directory, paths)


@pytest.mark.slow
def test_two_ranks_and_a_resume_give_the_weights_of_one_process(videos, timm_directory, tmp_path):
    settings = {"data": videos, "backbone": timm_directory, "min_epoch_updates": 10, "epoch": 2}
    expected = read_checkpoint(run_training("finetune", "-l", 0, cwd=tmp_path, **settings).run)
    options = [part for pair in settings.items() for part in ("--set", "{}={}".format(*pair))]
    stop = "--set", "stop_trigger=(5, 'iteration')"
    run = run_on_ranks(2, "train", "finetune", *options, *stop, cwd=tmp_path).run
    resume = "--resume", run, "--set", "stop_trigger=(20, 'iteration')"
    run_command("train", *resume, "-g", -1, "-l", 1, cwd=tmp_path)
    torch.testing.assert_close(read_checkpoint(run), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
def test_a_gpu_trains_the_backbone_and_a_cpu_predicts(run_finetune, videos):
    run = run_finetune(gpu=0, views=None).run_directory
    assert read_json(run / "run.json")["settings"]["freeze_backbone"] is False
    labels = [item["label"] for item in ignite_tasks.predict(run, videos / "val", gpu=-1)]
    assert labels == ["left"] * 3 + ["right"] * 3


@needs_shared
@pytest.mark.slow
def test_a_downloaded_backbone_learns_real_actions_and_predicts_offline(tmp_path):
    settings = f"--set=data={SHARED / 'actions'}", "--set=views=1"
    process = start_command("train", "finetune", "-g", -1, *settings, cwd=tmp_path)
    run = tmp_path / wait_for_exit(process, timeout=1800).run
    assert read_log(run)[-1]["val/main/accuracy"] > 0.7
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    clip = SHARED / "clips/kinetics/-R5E3-cmrq8_000000_000010.mp4"
    result = run_command("predict", run, clip, "--json", cwd=tmp_path, env=offline)
    assert json.loads(result.stdout)[0]["label"] == "archery"
