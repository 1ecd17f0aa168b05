import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from support import (
    EXPERIMENTS,
    ROOT,
    assert_same_run,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_training,
    start_command,
    wait_for_exit,
)
from torchvision.models import resnet18

from ignite_tasks.core.protocols import Progress
from ignite_tasks.pcl.voc import CLASSES

DEMO = EXPERIMENTS / "demo_pcl.py"
PRINT_SETTINGS = """
from extensions import UserError
from ignite_tasks.core.protocols import Progress

group = optimizer.param_groups[0]
values = [group["momentum"], group["weight_decay"], len(model.queue), model.key_momentum]
raise UserError(str(values + [curve(Progress(epoch=count), 1) for count in (2, 3)]))
"""
SNAPSHOT_MID_EPOCH = """
from extensions import Snapshot
extension.append((Snapshot(), lambda trainer: trainer.iteration == 17))
"""


@pytest.mark.parametrize("gpus", ["-1", pytest.param("-1,-1", marks=pytest.mark.slow)])
def test_demo_learns_and_resumes_exactly(tmp_path, gpus):
    (tmp_path / "demo.py").write_text(DEMO.read_text() + SNAPSHOT_MID_EPOCH)
    options = "-l", 0, "-g", gpus
    run = run_training("demo.py", *options, cwd=tmp_path, epoch=3, warmup=1, batchsize=101).run
    log = read_json(run / "log")
    assert ["main/proto_loss" in entry for entry in log] == [False, True, True]
    assert log[2]["val/knn_accuracy"] > log[0]["val/knn_accuracy"]
    assert log[1]["cluster/objective"] != log[2]["cluster/objective"]
    queue_indices = read_checkpoint(run)["queue_indices"]
    assert queue_indices.min() >= 0
    assert len(queue_indices.unique()) > 490  # 512 keys, of which the filled last batch repeats 12
    torch.testing.assert_close(read_checkpoint(run, "best.pt"), read_checkpoint(run))

    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "model.pt").unlink()
    run_command("train", "--resume", copy / "snapshot_iter_17.pt", *options, cwd=tmp_path)
    assert_same_run(copy, run)
    # A second clustering would not have taken exactly as long.
    assert read_json(copy / "log")[1]["cluster/elapsed_time"] == log[1]["cluster/elapsed_time"]


def test_folder_recipe(tmp_path, write_images):
    data = tmp_path / "data" / "images"
    write_images(data / "pre_train", red=9, green=12)
    write_images(data / "train", x=6, y=6)
    write_images(data / "test", red=3, green=2)
    (data / "train" / "x" / "broken.JPG").write_text("no image")
    settings = {"size": 16, "epoch": 2, "warmup": 1, "clusters": "2,3", "log_quality": True}
    result = run_training(EXPERIMENTS / "folder_pcl.py", "-l", 0, cwd=tmp_path, lr=1e-4, **settings)
    assert "broken.JPG (not a readable image)" in result.stderr
    warmup_entry, later_entry = read_log(result.run)
    assert (warmup_entry["iteration"], later_entry["iteration"]) == (2, 6)
    assert "main/quality" not in warmup_entry
    assert later_entry["main/quality"] > 0
    assert later_entry["main/bad_samples"] >= 1
    assert later_entry["val/knn_accuracy"] == 1

    run_command("evaluate", result.run, "-g", -1, "-l", 0, cwd=tmp_path)
    assert read_json(result.run / "evaluation.json")["svm/map"] == 1
    report = read_json(result.run / "svm_report.json")
    assert report["classes"] == ["green", "red"]
    assert list(map(sum, report["confusion"])) == [2, 3]
    for name in ("inputs", "confusion", "pr_curves", "roc_curves"):
        Image.open(result.run / f"{name}.png").verify()


@pytest.mark.parametrize("warmup", [0, 5])
def test_check_passes_without_a_note_on_clustering(tmp_path, warmup):
    result = run_training(DEMO, "--check", "-l", 0, cwd=tmp_path, warmup=warmup)
    assert "never clusters" not in result.stderr


def test_cosine_schedule():
    with torch.device("meta"):
        names = runpy.run_path(str(EXPERIMENTS / "imagenet_pcl_v2.py"))
    rates = [names["lr"] * names["curve"](Progress(epoch=e), 256) for e in (20, 50, 100)]
    assert rates == pytest.approx([0.0292658, 0.0256066, 0.015], abs=1e-7)


@pytest.mark.parametrize(
    "name", ["demo_pcl", "fashion_pcl", "folder_pcl", "imagenet_pcl_v1", "imagenet_pcl_v2"]
)
def test_published_options_take_effect(tmp_path, name):
    (tmp_path / "variant.py").write_text(f"from {name} import *\n{PRINT_SETTINGS}")
    for path in EXPERIMENTS.glob("*pcl*.py"):
        shutil.copy(path, tmp_path)
    settings = {"momentum": 0.5, "weight_decay": 0.25, "low_dim": 7, "key_momentum": 0.75}
    if name.startswith("imagenet"):
        settings["arch"] = "squeezenet1_1"
    result = run_training("variant.py", cwd=tmp_path, status=2, lr_steps=3, **settings)
    assert "[0.5, 0.25, 7, 0.75, 1.0, 0.1]" in result.stderr


@pytest.mark.slow
def test_a_queue_longer_than_the_training_set_is_reported_and_masked(tmp_path):
    results = [
        run_training(DEMO, "-l", 0, cwd=tmp_path, epoch=2, negatives=1300, mask_same_image=mask)
        for mask in (True, False)
    ]
    assert "negatives=1300 exceeds the 1200 training images" in results[0].stderr
    assert "no image is its own negative" in results[0].stderr
    assert "every image is its own negative" in results[1].stderr
    masked, unmasked = (read_log(result.run) for result in results)
    assert masked[0]["main/loss"] == unmasked[0]["main/loss"]  # no image has been seen twice yet
    assert masked[1]["main/loss"] < unmasked[1]["main/loss"]


def write_voc(root):
    (root / "ImageSets" / "Main").mkdir(parents=True)
    (root / "JPEGImages").mkdir()
    for index in range(20):
        colour = [index // 3**channel % 3 * 127 for channel in range(3)]
        for split in ("trainval", "test"):
            Image.new("RGB", (20, 20), tuple(colour)).save(root / f"JPEGImages/{split}{index}.jpg")
            lines = [f"{split}{n} {1 if n == index else -(n % 2)}\n" for n in range(20)]
            (root / f"ImageSets/Main/{CLASSES[index]}_{split}.txt").write_text("".join(lines))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_imagenet_recipes_chain(tmp_path, write_images, version):
    data = tmp_path / "data" / "imagenet"
    write_images(data / "train", red=8, green=8)
    write_images(data / "val", red=2, green=2)
    write_voc(tmp_path / "data" / "VOCdevkit" / "VOC2007")
    shared = ["-g", -1, "-l", 0, "--set", "arch=resnet18", "--set", "size=48"]
    shared += ["--set", "batchsize=8", "--set", "epoch=2"]
    recipe = EXPERIMENTS / f"imagenet_pcl_{version}.py"
    small = "--set", "clusters=2,3", "--set", "warmup=0", "--set", "lr=1e-4", "--set", "bn_groups=2"
    first = start_command("train", recipe, "--name", "pre", *shared, *small, cwd=tmp_path)
    chained = "--wait", first.pid, "--set", "weights=results/pre", "--set", "lr=0.01"
    second = start_command(
        "train", EXPERIMENTS / "imagenet_linear.py", *shared, *chained, cwd=tmp_path
    )
    run, probe = (tmp_path / wait_for_exit(process).run for process in (first, second))
    assert "main/proto_loss" in read_log(run)[0]
    assert ("encoder_q.fc.2.bias" in read_checkpoint(run)) == (version == "v2")
    assert read_checkpoint(probe)["network.bn1.running_var"].equal(
        read_checkpoint(run)["encoder_q.bn1.running_var"]
    )
    assert read_log(probe)[-1]["val/main/top5_accuracy"] == 1

    run_command("evaluate", run, "-g", -1, "-l", 0, cwd=tmp_path)
    scores = read_json(run / "evaluation.json")
    assert scores["voc/map"] > 0.3  # a random ranking gives 0.18
    assert scores["voc/map_1_shot"] == pytest.approx(scores["voc/map"], abs=0.02)

    image = shutil.copy(data / "val" / "red" / "00.png", tmp_path)
    shutil.rmtree(tmp_path / "data")
    results = [run_command("predict", path, image, "--json", cwd=tmp_path) for path in (run, probe)]
    features, classes = (json.loads(result.stdout)[0] for result in results)
    assert len(features["features"]) == 512
    assert classes["scores"].keys() == {"red", "green"}
    run_command("export", run, "backbone.pt", cwd=tmp_path)
    keys = resnet18().load_state_dict(read_checkpoint(tmp_path, "backbone.pt")["state_dict"], False)
    assert keys.missing_keys == ["fc.weight", "fc.bias"]
    assert not keys.unexpected_keys


@pytest.mark.slow
def test_too_many_clusters_stop_the_run_at_once(tmp_path):
    result = run_training(DEMO, "-l", 0, cwd=tmp_path, status=2, clusters=5000)
    assert "1200 samples cannot form 5000 clusters" in result.stderr
    assert "main/loss" not in result.stdout


@pytest.mark.slow
def test_labelled_warm_up_on_two_ranks(tmp_path, write_images):
    for split in ("pre_train", "train"):
        write_images(tmp_path / "data" / "images" / split, a=4, b=4, c=4)
    settings = {"size": 64, "epoch": 2, "warmup": 1, "clusters": 2}
    run = run_training(
        EXPERIMENTS / "folder_pcl.py", "-l", 0, "-g", "-1,-1", cwd=tmp_path, **settings
    ).run
    labels = read_checkpoint(run, "snapshot_iter_2.pt")["model"]["queue_labels"]
    assert sorted(labels[:6].tolist()) == [0, 0, 1, 1, 2, 2]


SHUFFLE_CHECK = """
import os, sys, torch
from ignite_tasks.pcl.shuffled_bn import encode_shuffled
rank = int(os.fork() == 0)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
torch.manual_seed(rank)
all_images, encoder_inputs = torch.arange(15.0).view(-1, 1, 1, 1), []
local_images = all_images.split([7, 8])[rank]
encoder = lambda x: encoder_inputs.append(x) or 2 * x.flatten(1)
keys, all_keys, sizes = encode_shuffled(encoder, local_images)
assert keys.equal(2 * local_images.flatten(1))
assert all_keys.equal(2 * all_images.flatten(1))
assert len(encoder_inputs[0]) == len(local_images)
assert not torch.isin(encoder_inputs[0], local_images).all()
torch.distributed.destroy_process_group()
assert rank or os.wait()[1] == 0
"""


@pytest.mark.slow
def test_keys_are_shuffled_across_ranks(tmp_path):
    arguments = [sys.executable, "-c", SHUFFLE_CHECK, tmp_path / "store"]
    subprocess.run(arguments, cwd=ROOT, check=True, timeout=300)
