"""Locks, unusual file systems, and results that a command must not lose."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
import torch
from support import ROOT, read_checkpoint, read_json, read_log, run_command, run_training

from extensions import UserError
from ignite_tasks.distributed.devices import check_gpus
from ignite_tasks.runs.record import inspect_run


def test_copying_the_run_directory_keeps_its_lock(train_objects, tmp_path):
    outputs = []

    def copy_and_probe(trainer):
        shutil.copytree(trainer.out, tmp_path / "backup")
        command = [sys.executable, "-m", "ignite_tasks", "report", "-o", tmp_path / "results"]
        outputs.append(subprocess.check_output(command, cwd=ROOT, text=True))

    run = train_objects(extension=[(copy_and_probe, (1, "epoch"))], epoch=1).run_directory
    assert "running" in outputs[0]
    assert inspect_run(run)[1] is False


def test_a_file_system_without_locks_or_directory_fsync(train_objects, monkeypatch, capsys):
    def refuse_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse_lock)
    monkeypatch.setattr(os, "lockf", refuse_lock)
    monkeypatch.setattr(os, "fsync", sync_files_only)
    statuses = []
    run = train_objects(
        extension=[lambda trainer: statuses.append(inspect_run(trainer.out)[0]["status"])]
    ).run_directory
    assert set(statuses) == {"running"}
    assert inspect_run(run) == (read_json(run / "run.json"), False)
    assert "supports no locks" in capsys.readouterr().err


def test_a_failed_start_keeps_hidden_files_in_a_named_directory(write_experiment, tmp_path):
    (tmp_path / "results/mine/.git").mkdir(parents=True)
    run_training(write_experiment("del epoch"), "--name", "mine", cwd=tmp_path, status=2)
    assert [path.name for path in (tmp_path / "results/mine").iterdir()] == [".git"]


def test_a_run_whose_snapshots_were_deleted_is_not_overwritten(write_experiment, tmp_path):
    extra = f"extension = [(lambda _: os.kill(os.getpid(), {signal.SIGHUP}), (9, 'iteration'))]"
    run = run_training(write_experiment(extra), cwd=tmp_path, status=129).run
    assert read_json(run / "run.json")["status"] == "stopped"
    (run / "snapshot_iter_9.pt").unlink()
    (run / "snapshot_iter_7.pt").unlink()
    before = [(run / name).read_bytes() for name in ("log", "best.pt")]
    assert (
        "no snapshot left" in run_command("train", "--resume", run, cwd=tmp_path, status=2).stderr
    )
    assert [(run / name).read_bytes() for name in ("log", "best.pt")] == before


def test_an_older_snapshot_restores_the_best_weights_of_its_log(write_experiment, tmp_path):
    run = run_training(
        write_experiment("best = 'val/main/loss', 'min'"), cwd=tmp_path, lr=0.005
    ).run
    losses = [entry["val/main/loss"] for entry in read_log(run)]
    assert losses == sorted(losses, reverse=True)
    expected = read_checkpoint(run, "snapshot_iter_7.pt")["model"]
    run_command(
        "train", "--resume", run / "snapshot_iter_7.pt", "-g", -1, "--set", "lr=900", cwd=tmp_path
    )
    assert min(entry["val/main/loss"] for entry in read_log(run)) == losses[0]
    torch.testing.assert_close(read_checkpoint(run, "best.pt"), expected, rtol=0, atol=0)


def test_seed_none_draws_a_seed_that_repeats_the_run(write_experiment, tmp_path):
    first, second = (
        run_training(write_experiment("seed = None"), cwd=tmp_path, epoch=1).run for _ in range(2)
    )
    assert read_log(first) != read_log(second)
    seed = read_json(first / "run.json")["settings"]["seed"]
    run_command("train", "--resume", first, "-g", -1, "--set", "epoch=2", cwd=tmp_path)
    assert read_log(
        run_training(write_experiment(), cwd=tmp_path, seed=seed, epoch=2).run
    ) == read_log(first)


def test_a_gpu_that_the_driver_cannot_start(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert check_gpus(None) == [-1]
    assert "This run uses the CPU" in capsys.readouterr().err
    with pytest.raises(UserError, match="Update the NVIDIA driver"):
        check_gpus([0])


def test_the_last_output_of_a_real_process_is_its_result(write_experiment, tmp_path):
    command = [sys.executable, ROOT / "train.py", write_experiment(), "-g", "-1"]
    output = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert output.splitlines()[-1] == "Result: results/small-00"


def test_the_import_hook_works_before_anything_has_imported_sysconfig(tmp_path):
    (tmp_path / "early.py").write_text("import sysconfig, helper\nsysconfig.get_config_vars()")
    (tmp_path / "helper.py").touch()
    code = (
        "from pathlib import Path; from ignite_tasks.config.source import FrozenSource; import sys;"
        "source = FrozenSource.capture_file(Path('early.py'));"
        "[sys.modules.pop(name) for name in list(sys.modules) if 'sysconfig' in name];"
        "source.import_main({}, {}); print(*source.files, 'torch' in sys.modules)"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    assert output.split() == ["__experiment__", "helper", "False"]
