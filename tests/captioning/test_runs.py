import csv
import json
import shutil

import numpy as np
import pytest
from support import (
    EXPERIMENTS,
    SHARED,
    assert_same_run,
    needs_shared,
    read_json,
    read_log,
    run_command,
    run_training,
)

from ignite_tasks.captioning import Annotations, cooking_steps

DEMO = EXPERIMENTS / "demo_captioning.py"
METRICS = ["bleu4", "meteor", "rouge_l", "cider"]
SHORT_RUN = {"epoch": 3, "warm_up": 1}
TINY = {"width": 16, "heads": 2, "epoch": 1, "precision": "fp32"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_training(DEMO, "-l", 0, cwd=tmp_path_factory.mktemp("demo"), **SHORT_RUN).run


def write_features(directory, *files, channels=8):
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for file in files:
        for video, (duration, _) in Annotations(file).videos.items():
            np.save(directory / video, rng.standard_normal((int(duration) // 4 + 1, channels), "f"))


def test_the_recipe(run):
    log = read_log(run)
    assert [entry["iteration"] for entry in log] == [80, 160, 180]
    assert [entry["lr"] for entry in log] == pytest.approx([3e-3, 3e-3, 3e-4])
    assert ["main/mode0_loss" in entry for entry in log] == [True, True, False]
    assert ["val/main/loss" in entry for entry in log] == [False, True, True]
    by_mode = [log[0][f"main/mode{mode}_loss"] for mode in range(4)]
    assert log[0]["main/loss"] == pytest.approx(np.mean(by_mode))
    assert log[-1]["val/bleu4"] > 0.5


def test_score_record_and_inference_files(run):
    rows, log = list(csv.DictReader((run / "score_record.csv").open())), read_log(run)
    assert list(rows[0]) == ["epoch", "train_loss", "eval_loss", *METRICS]
    assert [row["epoch"] for row in rows] == ["0", "1", "2"]
    assert list(rows[0].values())[1:] == [str(log[0]["main/mode3_loss"]), *[""] * 5]
    assert [float(rows[2][name]) for name in METRICS] == [100 * log[2][f"val/{n}"] for n in METRICS]
    written = sorted(file.name for file in run.glob("inferences/result_e*"))
    assert written == ["result_e01.json", "result_e02.json"]
    results = read_json(run / "inferences/result_e02.json")["results"]
    videos = Annotations(cooking_steps() / "annotations.json", "validation").videos
    spans = {
        video: [[e.start, e.end] for e in timeline.events] for video, timeline in videos.items()
    }
    assert {video: [e["timestamp"] for e in events] for video, events in results.items()} == spans


def test_evaluate_uses_the_best_weights_and_predict_agrees(run):
    run_command("evaluate", run, "-l", 0, cwd=run)
    scores = read_json(run / "evaluation.json")
    best = max(read_log(run)[1:], key=lambda entry: entry["val/meteor"])
    assert [scores[f"dense/{name}"] for name in METRICS] == [best[f"val/{n}"] for n in METRICS]
    assert scores["micro/bleu4"] > 0.5
    assert scores["micro/cider"] != scores["dense/cider"]

    expected = read_json(run / "inferences/result.json")["results"]["video170"]
    events = f"events={[event['timestamp'] for event in expected]}"
    file = cooking_steps() / "features/video170.npy"
    output = run_command("predict", run, file, "--json", "--set", events, cwd=run).stdout
    assert json.loads(output)[0]["events"] == expected


def test_check_scores_a_part_of_the_validation_set(tmp_path):
    assert "val/meteor" in run_training(DEMO, "-l", 0, "--check", cwd=tmp_path).stdout


def test_scores_fall_with_shuffled_features(run):
    output = run_command("evaluate", run, "-l", 0, "--set", "shuffle_features=true", cwd=run)
    assert read_json(output.run)["dense/bleu4"] < 0.25


@pytest.mark.slow
def test_the_demo_learns_only_from_its_features(tmp_path):
    real, control = (
        read_log(run_training(DEMO, "-l", 0, cwd=tmp_path, shuffle_features=shuffled).run)[-1][
            "val/bleu4"
        ]
        for shuffled in (False, True)
    )
    assert real > 0.9
    assert control < 0.25


@pytest.mark.slow
def test_resume_within_the_warm_up_is_exact(run, tmp_path):
    resumed = shutil.copytree(run, tmp_path / "copy")
    for name in ("snapshot_iter_160.pt", "snapshot_iter_180.pt", "model.pt", "score_record.csv"):
        (resumed / name).unlink()
    record = read_json(resumed / "run.json") | {"status": "stopped"}
    (resumed / "run.json").write_text(json.dumps(record))
    run_command("train", "--resume", resumed, "-g", -1, "-l", 1, cwd=tmp_path)
    assert_same_run(run, resumed)
    assert (resumed / "score_record.csv").read_text() == (run / "score_record.csv").read_text()


@pytest.mark.slow
def test_two_ranks_caption_each_event_once(tmp_path):
    run = run_training(DEMO, "-l", 0, "-g", "-1,-1", cwd=tmp_path, **SHORT_RUN).run
    assert read_log(run)[-1]["val/bleu4"] > 0.5
    sharded = read_json(run / "inferences/result_e02.json")
    assert sum(map(len, sharded["results"].values())) == 120
    run_command("evaluate", run, "-l", 0, "-g", -1, "--weights", "model.pt", cwd=tmp_path)
    assert read_json(run / "inferences/result-model.pt.json") == sharded


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name, updates", [("youcook2_hcn", 4), ("youcook2_base", 1)])
def test_youcook2(tmp_path, name, updates):
    file = SHARED / "captions/youcook2_trainval_excerpt.json"
    write_features(tmp_path / "features", file)
    files = {"data": tmp_path, "train_file": file, "val_file": file}
    run = run_training(EXPERIMENTS / name, "-l", 0, cwd=tmp_path, **files, **TINY).run
    events = sum(len(timeline.events) for timeline in Annotations(file, "training").videos.values())
    (entry,) = read_log(run)
    assert entry["iteration"] == updates * -(-events // 64)
    assert all(f"val/{metric}" in entry for metric in METRICS)  # although still in the warm-up
    assert len(read_json(run / "inferences/result_e00.json")["results"]) == 50


@needs_shared
@pytest.mark.slow
def test_activitynet_with_an_unreadable_file(tmp_path):
    for name, source in (("train", 2), ("val_1", 1), ("val_2", 2)):
        content = read_json(SHARED / f"captions/activitynet_val_{source}_excerpt.json")
        (tmp_path / f"{name}.json").write_text(json.dumps(dict(sorted(content.items())[:20])))
    write_features(tmp_path / "features", tmp_path / "val_1.json")
    broken, *readable = videos = Annotations(tmp_path / "val_1.json").videos
    (tmp_path / "features" / f"{broken}.npy").write_bytes(b"cut short")
    result = run_training(
        EXPERIMENTS / "activitynet_hcn", "-l", 0, cwd=tmp_path, data=tmp_path, **TINY
    )
    assert f"{broken}.npy" in result.stderr
    results = read_json(result.run / "inferences/result_e00.json")["results"]
    expected = {video: [[e.start, e.end] for e in videos[video].events] for video in readable}
    assert {
        video: [e["timestamp"] for e in events] for video, events in results.items()
    } == expected


def test_seq_len_tious_lr_decay_and_keep_every_take_effect(tmp_path):
    root = cooking_steps()
    content = read_json(root / "annotations.json")
    videos = list(content["database"].items())
    content["database"] = dict(videos[:8] + videos[-2:])
    (tmp_path / "events.json").write_text(json.dumps(content))
    for entry in content["database"].values():  # each reference has a tIoU of 0.2 with its event
        for event in entry["annotations"]:
            start, end = event["segment"]
            event["segment"] = [start, start + (end - start) / 5]
    (tmp_path / "short.json").write_text(json.dumps(content))
    settings = TINY | {"data": tmp_path, "video_features": root / "features"}
    settings |= {"train_file": "events.json", "val_file": "events.json"}
    settings |= {"references": ["short.json"], "tious": [0.1], "seq_len": 5}
    settings |= {"epoch": 6, "warm_up": 1, "lr": 0.02, "lr_decay": 0.5, "keep_every": 2}
    run = run_training(EXPERIMENTS / "youcook2_hcn", "-l", 0, cwd=tmp_path, **settings).run
    log = read_log(run)
    assert [entry["lr"] for entry in log] == pytest.approx([0.02] * 2 + [0.01] * 4)
    assert log[-1]["val/rouge_l"] > 0  # the default thresholds would match no reference
    iterations = sorted(int(path.stem.rpartition("_")[2]) for path in run.glob("snapshot_*.pt"))
    assert iterations == [entry["iteration"] for entry in log[2:]]  # epoch 2, and the newest three
    results = read_json(run / "inferences/result_e05.json")["results"]
    assert max(len(e["sentence"].split()) for events in results.values() for e in events) <= 4
