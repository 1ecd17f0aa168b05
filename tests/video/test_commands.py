"""Label types, `evaluate --split` and `--data`, and class order, through the real commands."""

import json
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest
from support import (
    EXPERIMENTS,
    read_checkpoint,
    read_csv,
    read_json,
    read_log,
    run_command,
    run_training,
)

from ignite_tasks.video.motion import write_video

COLORS = {"blue": (20, 20, 230), "green": (20, 230, 20), "red": (230, 20, 20)}
EXPERIMENT = """
import torch
from torch import nn

from extensions import Evaluator
from ignite_tasks import Classifier
from ignite_tasks.video import clip_datasets, evaluate_views

data, label_type, output_count = "data", "class", 3
batchsize, epoch, lr = 6, 12, 0.2
train_set, val_set = dataset = clip_datasets(
    data, frames=2, stride=1, crop=8, jitter=False, label_type=label_type
)
model = Classifier(nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(3, output_count)))
optimizer = torch.optim.SGD(model.parameters(), lr=lr)
views = val_set.with_views(2)  # a copy that exists before `evaluate` selects its samples
extension = [Evaluator(metrics=val_set.metrics)] if val_set.metrics else []


def evaluate(run):
    return evaluate_views(run, views)
"""


def write_color(path, color, frame_count=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, [np.full((16, 16, 3), color, np.uint8)] * frame_count)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("colors")
    for count, split in enumerate(["train", "val", "test"], start=4):
        for name, color in COLORS.items():
            write_color(root / f"data/{split}/{name}/{split}.mp4", color, count)
    write_color(root / "data/test/red/mislabelled.mp4", COLORS["blue"])
    (root / "colors.py").write_text(EXPERIMENT + 'best = ("epoch", "max")\n')
    return run_training("colors.py", "-l", 0, cwd=root).run


def evaluate(run, *options, cwd=None):
    result = run_command("evaluate", run, "-g", -1, "-l", 0, *options, cwd=cwd or run.parents[1])
    return read_json(result.run)


def test_evaluate_scores_every_sample_of_a_split_directory_or_list(run, tmp_path):
    def build_expected(correct_count, count, mean_recall):
        scores = {"mean_class_accuracy": mean_recall, "videos": count, "bad_videos": 0}
        for name, hit_count in (("top1", correct_count), ("top5", count)):
            low, high = binomtest(hit_count, count).proportion_ci(method="wilson")
            scores |= {name: hit_count / count, f"{name}_low": low, f"{name}_high": high}
        return pytest.approx(scores)

    assert evaluate(run, "--split", "test") == build_expected(3, 4, 2.5 / 3)
    errors = [row for row in read_csv(run / "predictions-test.csv") if row["correct"] == "0"]
    assert [(row["sample"][-15:], row["prediction"]) for row in errors] == [
        ("mislabelled.mp4", "blue")
    ]
    shutil.copytree(run.parents[1] / "data/test/red", tmp_path / "new/red")
    assert evaluate(run, "--data", "new", cwd=tmp_path) == build_expected(1, 2, 0.5)
    (tmp_path / "list.txt").write_text("new/red/test.mp4 2\nnew/red/mislabelled.mp4 2\n")
    assert evaluate(run, "--data", tmp_path / "list.txt")["top1"] == 0.5
    assert len(list(run.glob("evaluation-*.json"))) == 3


def test_weights_are_matched_to_another_class_order(run, tmp_path):
    shutil.copytree(run.parents[1] / "data", tmp_path / "data")
    (tmp_path / "data/classes.txt").write_text("red\nblue\ngreen")
    (tmp_path / "colors.py").write_text(EXPERIMENT)
    run_command("export", run, "exported.pt", cwd=tmp_path)
    assert evaluate("colors.py", "--weights", "exported.pt", cwd=tmp_path)["top1"] == 1
    tuned = run_training("colors.py", "-l", 0, cwd=tmp_path, weights=run, lr=0, epoch=1).run
    before, after = (read_checkpoint(path)["network.2.weight"] for path in (run, tuned))
    assert after.equal(before[[2, 0, 1]])


def write_table(root, format_label):
    """The corners of the color cube train, and slightly different colors validate."""
    lines = ["path,label,split"]
    for split, low, high in (("train", 20, 230), ("val", 40, 210)):
        for index in range(1, 8):
            bits = [index >> shift & 1 for shift in (2, 1, 0)]
            write_color(root / f"data/{split}{index}.mp4", [high if b else low for b in bits])
            lines.append(f"{split}{index}.mp4,{format_label(bits)},{split}")
    (root / "data/all.csv").write_text("\n".join(lines))
    (root / "colors.py").write_text(EXPERIMENT)


def format_names(bits):
    return ";".join(name for name, bit in zip(["red", "green", "blue"], bits) if bit)


def test_multilabel_targets_train_and_score(tmp_path):
    write_table(tmp_path, format_names)
    run = run_training("colors.py", "-l", 0, cwd=tmp_path, label_type="multilabel", lr=2).run
    assert read_log(run)[-1]["val/map"] == 1
    result = run_command("predict", run, "data/val5.mp4", "--json", cwd=tmp_path)
    assert sorted(json.loads(result.stdout)[0]["labels"]) == ["blue", "red"]


def test_regression_targets_train_and_score(tmp_path):
    write_table(tmp_path, lambda bits: 4 * bits[0] + 2 * bits[1] + bits[2] - 0.5)
    settings = {"label_type": "regression", "output_count": 1, "lr": 0.05, "epoch": 30}
    run = run_training("colors.py", "-l", 0, cwd=tmp_path, **settings).run
    assert read_log(run)[-1]["val/spearman"] == pytest.approx(1)
    scores, saved = evaluate(run), read_checkpoint(run, "scores.pt")
    errors = saved["scores"].flatten().numpy() - (np.arange(1, 8) - 0.5)
    assert scores["mae"] == pytest.approx(np.abs(errors).mean(), abs=1e-5)
    assert scores["mae"] < 0.5


def test_the_demo_takes_the_data_settings(tmp_path):
    write_table(tmp_path, format_names)
    table = tmp_path / "data/all.csv"
    table.write_text(table.read_text().replace("label", "tags"))
    settings = {"data": "data", "label_type": "multilabel", "column_map": {"label": "tags"}}
    run = run_training(EXPERIMENTS / "demo.py", "-l", 0, cwd=tmp_path, epoch=1, **settings).run
    assert 0 < read_log(run)[-1]["val/map"] <= 1
    assert evaluate(run)["videos"] == 7
