import csv
import json
import subprocess
import sys

import pytest
from support import ROOT, run_command, run_training, start_command, wait_until

EXPERIMENT = """
import time, torch
class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(sleep_seconds)
        return super().forward(x).square().mean()
remark = "plain"
sleep_seconds = 0.0
batchsize = 4
epoch = 2
dataset = (torch.utils.data.TensorDataset(torch.randn(8, 2)),) * 2
model = Model(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("report")
    (project_directory / "tiny.py").write_text(EXPERIMENT)
    run_training("tiny.py", "--name", "<script>", cwd=project_directory)
    run_training("tiny.py", "--name", "=1+1", cwd=project_directory, remark="@SUM(<b>)")
    return project_directory


def test_csv_holds_the_logs_numbers_and_no_formula(project_directory):
    rows = list(
        csv.DictReader(run_command("report", "--csv", cwd=project_directory).stdout.splitlines())
    )
    log = json.loads((project_directory / "results/=1+1/log").read_text())
    assert (rows[1]["run"], rows[1]["setting/remark"]) == ("'=1+1", "'@SUM(<b>)")
    assert float(rows[1]["best"]) == min(entry["val/main/loss"] for entry in log)
    rows = csv.DictReader(
        run_command("report", "=1+1", "--csv", cwd=project_directory).stdout.splitlines()
    )
    assert [float(row["main/loss"]) for row in rows] == [entry["main/loss"] for entry in log]


def test_named_runs_show_only_the_settings_that_differ(project_directory):
    text = run_command("report", "<script>", "results/=1+1", cwd=project_directory).stdout
    assert "@SUM(<b>)" in text
    assert "batchsize" not in text
    assert text.count("iteration") == 2


def test_report_does_not_import_torch(project_directory):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "ignite_tasks",
        "report",
        "-o",
        project_directory / "results",
    ]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert "finished" in result.stdout
    assert "json" in result.stderr
    assert "torch" not in result.stderr


def test_live_queued_and_dead_runs(tmp_path):
    (tmp_path / "tiny.py").write_text(EXPERIMENT)
    arguments = ["train", "tiny.py", "-g", -1, "--set", "sleep_seconds=0.1", "--set", "epoch=999"]
    first = start_command(*arguments, cwd=tmp_path)
    wait_until(lambda: "iteration" in first.output()[0])
    second = start_command(*arguments, "--wait", "tiny-00", cwd=tmp_path)
    try:
        wait_until(lambda: "Waiting" in second.output()[0])
        _, live, queued = run_command("report", cwd=tmp_path).stdout.splitlines()
        assert "running" in live
        assert queued.endswith("waits for tiny-00")
    finally:
        for process in (second, first):
            process.kill()
            process.wait()
    assert run_command("report", cwd=tmp_path).stdout.count("died") == 2


def test_the_best_epoch_is_that_of_the_saved_weights(tmp_path):
    addition = "from extensions import BestWeights\nextension = [BestWeights('main/loss', 'max')]"
    (tmp_path / "tiny.py").write_text(EXPERIMENT + addition)
    log = json.loads((run_training("tiny.py", cwd=tmp_path).run / "log").read_text())
    assert log[0]["main/loss"] > log[1]["main/loss"]
    (row,) = csv.DictReader(run_command("report", "--csv", cwd=tmp_path).stdout.splitlines())
    assert (row["best_epoch"], float(row["best"])) == ("1", log[0]["val/main/loss"])
