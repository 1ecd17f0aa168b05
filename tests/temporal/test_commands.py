import json
import math
import shutil
import signal

import numpy as np
import pytest
import torch
from support import (
    EXPERIMENTS,
    SHARED,
    assert_same_run,
    needs_shared,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_training,
    start_command,
    wait_for_exit,
    wait_until,
)

from ignite_tasks.video.motion import write_video

DEMO = EXPERIMENTS / "demo_temporal.py"
TERMS = [f"main/{name}_loss" for name in ("class", "order", "debias", "flow")]
TINY = {"size": 32, "width": 16, "depth": 2, "heads": 2, "weights": None, "batchsize": 2}
RECORD_MATRIX = """
import numpy as np
from extensions import confusion_matrix

def record_matrix(matrix, classes, indices, title, plot=confusion_matrix.plot_confusion_matrix):
    if title.startswith("Validation"):
        np.save("{}/matrix.npy", matrix)
    return plot(matrix, classes, indices, title)

confusion_matrix.plot_confusion_matrix = record_matrix
"""


def write_official_lists(root, train_records, val_records):
    for name, records in (("train", train_records), ("validation", val_records)):
        rows = [
            {"id": video, "label": "free text", "template": template, "placeholders": ["pen"]}
            for video, template in records
        ]
        (root / f"{name}.json").write_text(json.dumps(rows))


@pytest.fixture
def data(tmp_path):
    root = tmp_path / "ssv2"
    (root / "videos").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(7):
        frames = rng.integers(0, 256, (12, 40, 60, 3), np.uint8)
        write_video(root / "videos" / f"{number}.mp4", frames)
    (root / "labels.json").write_text('{"Pushing something": "0", "Lifting something": "1"}')
    records = [(str(n), ["Lifting [something]", "Pushing [something]"][n % 2]) for n in range(7)]
    write_official_lists(root, records[:4], records[4:])
    return root


def test_recipe_trains_evaluates_and_predicts(data, tmp_path):
    experiment = EXPERIMENTS / "ssv2_motionformer.py"
    settings = TINY | {"data": data, "epoch": 1, "micro_batchsize": 1, "confusion_plot": True}
    result = run_training(experiment, "-l", 0, cwd=tmp_path, **settings)
    run = result.run
    assert "GFLOPs per clip" in result.stdout
    parameter_count = sum(tensor.numel() for tensor in read_checkpoint(run).values())
    assert (run / "model_summary.txt").read_text().split()[-2] == f"{parameter_count:,}"
    (entry,) = read_log(run)
    assert entry["main/loss"] == pytest.approx(sum(entry[term] for term in TERMS), rel=1e-5)
    assert read_json(run / "run.json")["settings"]["legacy_values"] is True

    run_command("evaluate", run, "-l", 0, cwd=tmp_path)
    scores, saved = read_json(run / "evaluation.json"), read_checkpoint(run, "scores.pt")
    assert saved["labels"].tolist() == [1, 0, 1]
    assert saved["scores"].shape == (3, 2)
    is_correct = saved["scores"].argmax(1) == saved["labels"]
    assert scores["top1"] == pytest.approx(is_correct.sum().item() / 3)
    assert scores["top5"] == 1
    events = b"".join(path.read_bytes() for path in (run / "tensorboard").iterdir())
    for name in ("val_confusion_1", "confusion", "class_predictions_1"):
        assert (run / f"{name}.png").read_bytes() in events

    video = shutil.copy(data / "videos" / "0.mp4", tmp_path)
    shutil.rmtree(data)
    assert "ing something" in run_command("predict", run, video, cwd=tmp_path).stdout


@pytest.mark.slow
def test_baseline_has_no_extra_heads_or_losses(data, tmp_path):
    zero_weights = {"order_weight": 0, "debias_weight": 0, "flow_weight": 0}
    experiment = EXPERIMENTS / "ssv2_xvit.py"
    run = run_training(
        experiment, "-l", 0, cwd=tmp_path, data=data, epoch=1, **TINY, **zero_weights
    ).run
    assert not read_log(run)[0].keys() & set(TERMS)
    run_command("export", run, "bare.pt", cwd=tmp_path)
    exported = torch.load(tmp_path / "bare.pt", weights_only=True)
    assert {key.split(".")[0] for key in exported["state_dict"]} == {"base_model", "consensus"}
    assert exported["classes"] == ["Pushing something", "Lifting something"]


@pytest.mark.slow
def test_demo_learns_and_needs_the_order_of_frames(tmp_path):
    run = run_training(DEMO, "-l", 0, cwd=tmp_path).run
    last = read_log(run)[-1]
    assert last.keys() >= set(TERMS)
    assert last["val/main/accuracy"] >= 0.8
    run_command("evaluate", run, "-l", 0, cwd=tmp_path)
    shuffled = run_command(
        "evaluate", run, "-l", 0, "--set", "shuffle_frames=true", cwd=tmp_path
    ).run
    assert read_json(run / "evaluation.json")["top1"] >= 0.8
    assert read_json(shuffled)["top1"] <= 0.5


@pytest.mark.slow
def test_demo_resumes_exactly(tmp_path):
    uninterrupted = run_training(DEMO, "-l", 0, cwd=tmp_path, epoch=4).run
    options = "-g", -1, "-l", 0, "--name", "cut", "--set", "epoch=4"
    process, interrupted = (
        start_command("train", DEMO, *options, cwd=tmp_path),
        tmp_path / "results" / "cut",
    )
    wait_until(
        lambda: (interrupted / "log").exists() and read_json(interrupted / "log"), seconds=600
    )
    process.send_signal(signal.SIGTERM)
    wait_for_exit(process, 128 + signal.SIGTERM)
    assert len(read_log(interrupted)) < 4
    run_command("train", "--resume", interrupted, "-g", -1, "-l", 1, cwd=tmp_path)
    assert_same_run(uninterrupted, interrupted)


@pytest.mark.slow
def test_demo_runs_on_two_ranks(tmp_path):
    run = run_training(DEMO, "-g", "-1,-1", "-l", 0, cwd=tmp_path, epoch=2).run
    first, last = read_log(run)
    assert last["iteration"] == 24
    assert last["main/order_loss"] < first["main/order_loss"]
    run_command("evaluate", run, "-g", "-1,-1", "-l", 0, cwd=tmp_path)
    assert read_json(run / "evaluation.json")["videos"] == 64


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("backbone", ["timesformer", "motionformer", "xvit"])
def test_full_size_takes_real_steps(backbone, hub_vit, tmp_path):
    root = tmp_path / "ssv2"
    shutil.copytree(SHARED / "clips" / "ssv2", root / "20bn-something-something-v2")
    shutil.copy(SHARED / "annotations" / "ssv2" / "something-something-v2-labels.json", root)
    records = [(path.stem, "Holding [something]") for path in sorted(root.rglob("*.webm"))]
    write_official_lists(root, records, records[:1])
    options = "train", EXPERIMENTS / f"ssv2_{backbone}.py", "-l", 0, "--name", "full"
    settings = f"--set=data={root}", "--set=batchsize=2", "--set=micro_batchsize=1", "--set=epoch=1"
    wait_for_exit(start_command(*options, *settings, cwd=tmp_path), timeout=3000)
    run = tmp_path / "results" / "full"
    (entry,) = read_log(run)
    assert entry["iteration"] == 2
    assert all(math.isfinite(entry[term]) for term in TERMS)
    (time_embedding,) = (
        v for k, v in read_checkpoint(run).items() if k.endswith(("e_embed", "p_embed"))
    )
    assert time_embedding.any()  # it starts at 0
    for path in run.glob("*.pt"):  # gigabytes, which pytest would keep
        path.unlink()


@pytest.mark.slow
def test_the_confusion_plot_counts_each_validation_video_once_on_two_ranks(data, tmp_path):
    (tmp_path / "recording.py").write_text(
        (EXPERIMENTS / "ssv2_timesformer.py").read_text() + RECORD_MATRIX.format(tmp_path)
    )
    settings = TINY | {"data": data, "epoch": 2, "confusion_plot": True}
    run = run_training("recording.py", "-g", "-1,-1", "-l", 0, cwd=tmp_path, **settings).run
    assert len(list(run.glob("val_confusion_*.png"))) == 2
    run_command("evaluate", run, "-l", 0, "--weights=model.pt", "--set=test_crops=1", cwd=tmp_path)
    (scores_path,) = run.glob("scores*.pt")
    predicted = torch.eye(2)[torch.load(scores_path)["scores"].argmax(1)]
    expected = torch.stack([predicted[1], (predicted[0] + predicted[2]) / 2])  # labels 1, 0, 1
    assert np.load(tmp_path / "matrix.npy").tolist() == expected.tolist()


def test_multilabel_data_trains_with_binary_cross_entropy(data, tmp_path):
    rows = "path,label\nvideos/0.mp4,push\nvideos/1.mp4,lift;push\n"
    (data / "a.csv").write_text(rows)
    (data / "b.csv").write_text(rows.replace("0.mp4", "2.mp4").replace("1.mp4", "3.mp4"))
    (data / "labels.json").unlink()
    settings = TINY | {"data": data, "train_path": "a.csv", "val_path": "b.csv", "epoch": 1}
    settings |= {"label_type": "multilabel", "loss_function": "bce", "model_summary": False}
    run = run_training(EXPERIMENTS / "ssv2_timesformer.py", "-l", 0, cwd=tmp_path, **settings).run
    assert read_log(run)[0]["val/main/loss"] == pytest.approx(math.log(2), abs=0.1)  # logits near 0
    assert not (run / "model_summary.txt").exists()
