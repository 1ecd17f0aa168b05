"""`run_experiment`, from a script and from a notebook."""

import os
import random
import signal
import sys

import pytest
import torch
from support import ROOT, assert_same_run, read_log, run_command, run_training

import ignite_tasks
from extensions import EMA, EarlyStopping, Schedule, Steps, UserError


def capture_process_state():
    return {
        "streams": (sys.stdout, sys.stderr),
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "imports": (list(sys.meta_path), list(sys.path), "__experiment__" in sys.modules),
        "directory": os.getcwd(),
        "environment": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "flags": (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
    }


def test_a_file_trains_twice_and_the_process_is_as_before(write_experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_experiment()
    (tmp_path / "variant.py").write_text("from small import *\nepoch = 2")
    options = {"gpu": -1, "loader_threads": 1, "noise": True, "deterministic": True}
    ignite_tasks.run_experiment(
        "variant.py", **options
    )  # libraries add hooks of their own on import
    before = capture_process_state()
    first, second = (
        ignite_tasks.run_experiment("variant.py", lr=lr, **options) for lr in (0.05, 0.2)
    )
    assert capture_process_state() == before
    assert [result.log[0]["lr"] for result in (first, second)] == [0.05, 0.2]
    assert first.best_score == max(entry["val/main/accuracy"] for entry in first.log)
    assert_same_run(
        first.run_directory, run_training("variant.py", cwd=tmp_path, noise=True, lr=0.05).run
    )
    run_command("evaluate", first.run_directory, "-g", -1, cwd=tmp_path)


def test_ctrl_c_writes_a_snapshot_and_the_same_name_continues(train_objects, tmp_path):
    before = capture_process_state()
    with pytest.raises(KeyboardInterrupt):
        train_objects(
            run_name="run",
            extension=[(lambda trainer: signal.raise_signal(signal.SIGINT), (6, "iteration"))],
        )
    assert capture_process_state()["handlers"] == before["handlers"]
    assert (tmp_path / "results/run/snapshot_iter_6.pt").exists()
    assert_same_run(train_objects(run_name="run").run_directory, train_objects().run_directory)
    assert "no experiment file" in run_command("evaluate", "run", cwd=tmp_path, status=2).stderr


def test_objects_cannot_override_a_file(write_experiment, tmp_path):
    with pytest.raises(UserError, match="`model` must be a number"):
        ignite_tasks.run_experiment(
            write_experiment(), output_directory=tmp_path, model=torch.nn.Linear(1, 1)
        )


NOTEBOOK_CELL = """
import os, signal, sys, torch._dynamo, ignite_tasks

def capture_state():
    return sys.stdout, sys.stderr, [signal.getsignal(n) for n in signal.Signals], os.getcwd()

before, finders = capture_state(), set(map(type, sys.meta_path))
for lr in (0.1, 0.2):
    ignite_tasks.run_experiment("small.py", gpu=-1, loader_threads=1, lr=lr)
added_finders = [type(finder).__module__ for finder in sys.meta_path if type(finder) not in finders]
print("unchanged:", capture_state() == before, "ignite_tasks" not in str(added_finders))
"""


def test_a_jupyter_kernel_trains_twice(write_experiment, tmp_path):
    from jupyter_client.manager import start_new_kernel

    write_experiment()
    manager, client = start_new_kernel(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    messages = []
    try:
        reply = client.execute_interactive(NOTEBOOK_CELL, timeout=200, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    output = "".join(message["content"].get("text", "") for message in messages)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert output.count("Result: results/small-0") == 2
    assert "unchanged: True True" in output
    assert read_log(tmp_path / "results/small-01")[-1]["lr"] == 0.2


def test_the_same_objects_continue_a_run_and_start_another_afresh(train_objects):
    extension = [Schedule(Steps([1], "epoch")), EMA(0.9), EarlyStopping(patience=2)]
    expected = train_objects(extension=extension, epoch=4).run_directory
    torch.manual_seed(0)
    model = ignite_tasks.Classifier(torch.nn.Linear(4, 2))
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    for epoch in (2, 3, 4):
        result = train_objects(**objects, extension=extension, epoch=epoch, run_name="run")
    assert_same_run(result.run_directory, expected)


def test_a_run_of_objects_cannot_continue_with_other_settings(train_objects):
    train_objects(run_name="run")
    model = ignite_tasks.Classifier(torch.nn.Linear(4, 2))
    with pytest.raises(UserError, match="other values for: batchsize, optimizer 0"):
        optimizer = torch.optim.SGD(model.parameters(), lr=5)
        train_objects(model=model, optimizer=optimizer, batchsize=8, run_name="run")


def test_the_best_score_of_the_last_epoch_is_its_default_score(train_objects):
    result = train_objects(best=("epoch", "max"))
    assert result.best_score == result.log[-1]["val/main/accuracy"]
