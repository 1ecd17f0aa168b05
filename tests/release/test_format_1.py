"""A run directory that 0.1.0 wrote still resumes, evaluates and exports.

format_1/stopped_run was stopped at update 18, in its third epoch. format_1/expected holds the
results of the same experiment, trained by 0.1.0 without a stop. Never regenerate either.
"""

import shutil
from pathlib import Path

import pytest
import torch
from support import read_checkpoint, read_json, read_log, run_command

FIXTURES = Path(__file__).with_name("format_1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "stopped_run", tmp_path / "results" / "stopped_run")


def test_resume_matches_the_unbroken_run_of_the_release(run, tmp_path):
    result = run_command("train", "--resume", run, "-g", -1, "-l", 0, cwd=tmp_path)
    assert "snapshot_iter_18.pt" in result.stdout
    expected = FIXTURES / "expected"
    assert read_log(run) == [pytest.approx(entry, rel=1e-4) for entry in read_log(expected)]
    for name in ("model.pt", "best.pt"):
        torch.testing.assert_close(read_checkpoint(run, name), read_checkpoint(expected, name))


def test_evaluate_repeats_the_best_logged_score(run, tmp_path):
    scores = read_json(run_command("evaluate", run, "-g", -1, "-l", 0, cwd=tmp_path).run)
    best_entry = read_log(run)[0]
    for key in ("val/main/loss", "val/main/accuracy"):
        assert scores[key] == pytest.approx(best_entry[key], rel=1e-5)


def test_export_writes_the_network_with_classes_and_preprocessing(run, tmp_path):
    run_command("export", run, "exported.pt", cwd=tmp_path)
    exported = read_checkpoint(tmp_path, "exported.pt")
    assert exported["classes"] == ["negative", "positive"]
    assert exported["preprocessing"] == {"features": 4}
    best = read_checkpoint(run, "best.pt")
    expected = {key.removeprefix("network."): value for key, value in best.items()}
    torch.testing.assert_close(exported["state_dict"], expected, rtol=0, atol=0)


def test_report_lists_the_run(run, tmp_path):
    row = run_command("report", cwd=tmp_path).stdout.splitlines()[-1]
    assert row.split()[:2] == ["stopped_run", "stopped"]
