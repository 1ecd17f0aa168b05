"""The manual's `python` and `sh` blocks run. Fragments are marked `py`."""

import json
import math
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import EXPERIMENTS, ROOT, read_checkpoint, read_log, run_command, run_training
from torch import nn

import ignite_tasks
from ignite_tasks.video import read_frames
from ignite_tasks.video.motion import write_video


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("pages", "key"),
    [
        (["experiments.md", "extensions.md"], "weight_norm"),
        (["video-data.md"], "val/main/accuracy"),
    ],
)
def test_the_example_experiments_train(tmp_path, pages, key):
    code = "\n".join(block for page in pages for block in list_code_blocks(page, "python"))
    (tmp_path / "example.py").write_text(code)
    log = read_log(run_training("example.py", cwd=tmp_path).run)
    assert key in log[-1]
    assert log[-1]["main/loss"] < log[0]["main/loss"]


def run_python_block(page):
    (code,) = list_code_blocks(page, "python")
    names = {}
    exec(code, names)
    return names


def test_the_glore_example_gives_what_its_comments_say():
    names = run_python_block("glore.md")
    assert names["unit_output"].equal(names["feature_map"])
    assert names["logits"].shape == (2, 4)


def test_the_lipschitz_example_certifies_without_violations():
    names = run_python_block("lipschitz.md")
    assert names["certified_accuracy"] > 0.9
    assert names["violation_count"] == 0


def test_the_captioning_example_gives_what_its_comments_say():
    names, expected = run_python_block("captioning.md"), math.exp(1 - 7 / 5)
    assert names["micro_scores"]["bleu4"] == pytest.approx(expected)
    assert names["dense_scores"]["bleu4"] == pytest.approx(expected / 2)


@pytest.mark.parametrize(("index", "key"), [(0, "val/main/accuracy"), (1, "val/f1")])
def test_the_ported_experiments_learn(tmp_path, index, key):
    (tmp_path / "ported.py").write_text(list_code_blocks("porting.md", "python")[index])
    assert read_log(run_training("ported.py", "-l", 0, cwd=tmp_path).run)[-1][key] > 0.85


def test_the_python_api_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    assert run_python_block("custom-loops.md")["result"].best_score > 0.9


def test_the_mlflow_example_stores_the_logged_values(tmp_path):
    from mlflow import MlflowClient

    (logger_code,) = [
        block for block in list_code_blocks("extensions.md", "py") if "MLflowLogger" in block
    ]
    (tmp_path / "example.py").write_text(
        list_code_blocks("experiments.md", "python")[0] + logger_code
    )
    log = read_log(run_training("example.py", cwd=tmp_path).run)
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (stored_run,) = client.search_runs(["0"])
    history = client.get_metric_history(stored_run.info.run_id, "log val/main/loss")
    assert {m.step: m.value for m in history} == {e["epoch"]: e["val/main/loss"] for e in log}


def test_an_exported_network_gives_what_predict_does(tmp_path):
    (tmp_path / "example.py").write_text(list_code_blocks("video-data.md", "python")[0])
    run = run_training("example.py", cwd=tmp_path, epoch=1).run
    run_command("export", run, "exported.pt", cwd=tmp_path)
    exported = read_checkpoint(tmp_path, "exported.pt")
    layers = [nn.Conv3d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(16, 4))
    network.load_state_dict(exported["state_dict"])

    # Just one clip long and already at the test size, so only the crop is left to do.
    recipe, video = exported["preprocessing"], tmp_path / "clip.mp4"
    write_video(video, np.random.default_rng(0).integers(0, 255, (7, 18, 18, 3), np.uint8))
    assert [recipe[key] for key in ("frames", "stride", "short_side", "crop")] == [4, 2, 18, 16]
    pixels = read_frames(video, [0, 2, 4, 6])[:, 1:17, 1:17]
    clip = (pixels - torch.tensor(recipe["mean"])) * torch.tensor(recipe["scale"])
    expected = network(clip.movedim(3, 0)[None]).softmax(1)[0].tolist()
    (prediction,) = ignite_tasks.predict(run, video, gpu=-1)
    assert prediction["scores"] == pytest.approx(dict(zip(exported["classes"], expected)))


def test_the_example_commands_run(tmp_path):
    run = run_training(EXPERIMENTS / "demo.py", cwd=tmp_path, epoch=1).run
    for line in list_code_blocks("results.md", "sh")[0].splitlines():
        run_command(*shlex.split(line)[1:], cwd=tmp_path)
    assert len(list(run.glob("evaluation*.json"))) == 2
    assert "data:image/png" in (tmp_path / "report.html").read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_readmes_experiment_learns(tmp_path):
    (tmp_path / "linear.py").write_text(list_code_blocks("../README.md", "python")[0])
    assert read_log(run_training("linear.py", cwd=tmp_path).run)[-1]["val/main/accuracy"] > 0.9


@pytest.mark.slow
def test_the_tutorial_works_as_written(tmp_path):
    (tmp_path / "drift.py").write_text(list_code_blocks("tutorial.md", "python")[0])
    for line in "".join(list_code_blocks("tutorial.md", "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            env = os.environ | {"PYTHONPATH": str(ROOT)}
            output = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env)
        else:
            run_command(*arguments, cwd=tmp_path)
    run = tmp_path / "results/drift-00"
    assert [entry["epoch"] for entry in read_log(run)] == list(range(1, 9))
    assert read_log(run)[-1]["val/main/accuracy"] > 0.6  # chance is 0.25
    for name in re.findall(r"`(\w+\.(?:png|csv|pt))`", (ROOT / "docs/tutorial.md").read_text()):
        assert (run / name).exists(), name
    (expected,) = ignite_tasks.predict(run, tmp_path / "clips/val/left/000.mp4", gpu=-1)
    assert json.loads(output)[0]["scores"] == pytest.approx(expected["scores"], abs=0.01)
