"""From an interrupted sweep to the table for a paper."""

import csv
import signal

import numpy as np
import pytest
from support import read_json, run_command, start_command, wait_for_exit, wait_until

from ignite_tasks.runs.tickets import list_tickets

EXPERIMENT = """
import os, time, torch
lr = 0.1
seed = 0
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(seed + 1.0))
    def forward(self, x):
        return (self.weight * x).square().mean()
def wait_for_kill(trainer):
    if (lr, seed, trainer.epoch) == (0.02, 1, 2) and not os.path.exists("interrupted"):
        open("interrupted", "w").close()
        time.sleep(600)
batchsize = 4
epoch = 3
dataset = (torch.utils.data.TensorDataset(torch.ones(8)),) * 2
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=lr)
extension = [(wait_for_kill, (1, "epoch"))]
def evaluate(run):
    return {"weight": run.model.weight.item()}
"""


@pytest.mark.slow
def test_a_killed_sweep_is_finished_by_the_same_command(tmp_path, compile_latex):
    (tmp_path / "decay.py").write_text(EXPERIMENT)
    command = ["train", "decay.py", "-g", -1, "-l", 0, "--name", "grid"]
    command += ["--sweep", "lr=1e20,0.02,0.1", "--sweep", "seed=0,1,2"]
    sweep, runs = start_command(*command, cwd=tmp_path), tmp_path / "results/grid"
    try:
        wait_until((tmp_path / "interrupted").exists, 300)
    finally:
        sweep.kill()
    wait_for_exit(sweep, -signal.SIGKILL)
    wait_until(lambda: not list_tickets())
    result = run_command(*command, cwd=tmp_path, status=1)
    assert "3 failed" in result.stdout
    assert "6 finished" in result.stdout
    start_iterations = [
        [start["iteration"] for start in read_json(runs / name / "run.json")["starts"]]
        for name in ("lr=0.02,seed=0", "lr=0.02,seed=1", "lr=0.02,seed=2")
    ]
    assert start_iterations == [[0], [0, 2], [0]]
    for seed in range(3):
        run_command("evaluate", runs / f"lr=0.1,seed={seed}", "-g", -1, cwd=tmp_path)

    report = ["report", "grid", "--aggregate-over", "seed"]
    rows = list(csv.DictReader(run_command(*report, "--csv", cwd=tmp_path).stdout.splitlines()))
    assert [(row["setting/lr"], row["runs"], row["excluded"]) for row in rows] == [
        ("0.02", "3", ""),
        ("0.1", "3", ""),
        ("1e+20", "0", "3 failed"),
    ]
    latex = run_command(*report, "--latex", cwd=tmp_path).stdout
    for row, lr in zip(rows, (0.02, 0.1)):
        # Each of the six updates multiplies the weight by 1 - 2 lr.
        weights = np.array([1.0, 2.0, 3.0]) * (1 - 2 * lr) ** 6
        columns = {"best": weights**2} | ({"evaluation/weight": weights} if lr == 0.1 else {})
        for name, values in columns.items():
            actual = float(row[f"{name}/mean"]), float(row[f"{name}/std"])
            assert actual == pytest.approx((values.mean(), values.std(ddof=1)), rel=1e-5)
    assert r"0.5243 $\pm$ 0.2621" in latex
    assert compile_latex(latex).stat().st_size > 0
