"""`--queue`, `-g auto`, `--sweep` and `stop`, with real processes."""

import csv
import io
import random
import signal
import threading
from contextlib import ExitStack

import pytest
from fake_nvml import install_fake_nvml
from support import read_json, run_command, run_training, start_command, wait_for_exit, wait_until

import ignite_tasks
from ignite_tasks.cli import main
from ignite_tasks.launcher.run_setup import create_run
from ignite_tasks.launcher.waiting import StartConditions, StartOptions
from ignite_tasks.runs.tickets import list_tickets

# The lock stands for the device: a run that overlaps another cannot take it, and fails.
EXCLUSIVE = """
import fcntl
epoch = 1
def use_device(trainer):
    global device_file
    if trainer.iteration == 1:
        device_file = open("device", "w")
        fcntl.lockf(device_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with open("starts", "a") as starts:
            print(trainer.out.name, file=starts)
    while not os.path.exists(f"{trainer.out.name}.release") and not signals.received:
        time.sleep(0.01)
from ignite_tasks.core import signals
extension = [use_device]
"""


def read_starts(directory):
    path = directory / "starts"
    return path.read_text().split() if path.exists() else []


def submit_run(experiment, name, *options):
    arguments = ["train", experiment, "-g", -1, "-l", 0, "--name", name, *options]
    return start_command(*arguments, cwd=experiment.parent)


def read_report(directory, capsys, *options):
    assert main(["report", "-o", str(directory), "--csv", *options]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


@pytest.mark.slow
def test_20_simultaneous_runs_with_random_kills(write_experiment, tmp_path):
    generator, experiment = random.Random(18), write_experiment(EXCLUSIVE)
    processes = {
        f"run{index}": submit_run(experiment, f"run{index}", "--queue", "-o", f"out{index % 3}")
        for index in range(20)
    }
    try:
        wait_until(lambda: len(list_tickets()) == 20, 300)
        pending = [ticket.run_path.rpartition("/")[2] for ticket in list_tickets()]
        expected_starts, outcomes = [], set()
        while pending:
            expected_starts.append(current := pending.pop(0))
            wait_until(lambda: len(read_starts(tmp_path)) >= len(expected_starts), 300)
            assert read_starts(tmp_path) == expected_starts
            if pending and generator.random() < 0.4:
                waiting = processes[pending.pop(generator.randrange(len(pending)))]
                waiting.kill()
                wait_for_exit(waiting, -signal.SIGKILL)
                outcomes.add("killed while waiting")
            if generator.random() < 0.4:
                processes[current].kill()
                wait_for_exit(processes[current], -signal.SIGKILL)
                outcomes.add("killed while running")
            else:
                (tmp_path / f"{current}.release").touch()
                wait_for_exit(processes[current])
                outcomes.add("finished")
    finally:
        for process in processes.values():
            process.kill()
    assert len(outcomes) == 3
    assert list_tickets() == []


def test_stop_and_failure_free_the_device_for_the_next_run(write_experiment, tmp_path, capsys):
    experiment, processes = write_experiment(EXCLUSIVE), {}
    failing = write_experiment("extension = [lambda trainer: 1 / 0]", name="failing")
    for name, path in zip("abcd", [experiment, experiment, failing, experiment]):
        processes[name] = submit_run(path, name, *["--queue"] * (name != "a"))
        wait_until(lambda: len(list_tickets()) == len(processes))
    wait_until(lambda: all("PID:" in process.output()[0] for process in processes.values()))
    wait_until(lambda: read_starts(tmp_path))
    rows = read_report(tmp_path / "results", capsys)
    assert [(row["status"], row["queue"]) for row in rows] == [
        ("running", ""),
        *(("waiting", position) for position in "123"),
    ]
    run_command("stop", "a", "b", cwd=tmp_path)
    assert list((tmp_path / "results/a").glob("snapshot_iter_*.pt"))
    assert "--resume results/b -g -1 --queue" in wait_for_exit(processes["b"], 143).stdout
    wait_for_exit(processes["a"], 143)
    wait_for_exit(processes["c"], 1)
    (tmp_path / "d.release").touch()
    wait_for_exit(processes["d"])
    assert read_starts(tmp_path) == ["a", "d"]
    assert "not running (finished)" in run_command("stop", "d", cwd=tmp_path).stdout


def test_auto_waits_for_other_peoples_work_and_selects_the_free_gpus(tmp_path, monkeypatch):
    gpus = install_fake_nvml(monkeypatch, 3)
    gpus[0].compute_bytes = gpus[2].compute_bytes = {1: 2**30}
    with ExitStack() as stack:
        run = create_run(stack, None, {}, tmp_path, None).run
        conditions = StartConditions(run, StartOptions("auto:2"))
        assert conditions.is_blocked
        threading.Timer(0.3, setattr, (gpus[2], "compute_bytes", {})).start()
        conditions.wait_until_met()
    assert conditions.gpus == [1, 2]
    assert [ticket.devices for ticket in list_tickets()] == [[gpus[1].uuid, gpus[2].uuid]]


def test_run_experiment_holds_its_device_only_during_the_call(write_experiment, tmp_path):
    experiment = write_experiment(f"""
        from ignite_tasks.runs.tickets import list_tickets
        extension = [lambda trainer: Path({str(tmp_path)!r}, *list_tickets()[0].devices).touch()]
    """)
    ignite_tasks.run_experiment(experiment, output_directory=tmp_path, gpu=-1, epoch=1)
    assert (tmp_path / "cpu").exists()
    assert list_tickets() == []


@pytest.mark.parametrize(
    ("addition", "option", "status", "message"),
    [
        ("", "rl=1,2", 2, "no such setting"),
        ("", "lr=0.1,fast", 2, "'fast' is not a number"),
        ("", "lr=0.1,1e-1", 2, "are equal"),
        ("nn.Linaer", "lr=1,2", 1, "Linaer"),
    ],
)
def test_a_sweep_with_a_typo_creates_no_run(
    write_experiment, tmp_path, addition, option, status, message
):
    experiment = write_experiment(addition)
    result = run_training(experiment, "--sweep", option, cwd=tmp_path, status=status)
    assert message in result.stderr
    assert not (tmp_path / "results").exists()


def test_a_value_that_cannot_be_imported_does_not_block_a_sweep(write_experiment, tmp_path):
    sweep = run_training(write_experiment(), "--sweep", "lr=-1,1", cwd=tmp_path, status=1).run
    assert sweep == tmp_path / "results/small-sweep-00"
    statuses = {run.name: read_json(run / "run.json")["status"] for run in sweep.iterdir()}
    assert statuses == {"lr=-1": "failed", "lr=1": "finished"}


def test_a_signal_stops_a_whole_sweep(write_experiment, tmp_path, capsys):
    sweep = submit_run(write_experiment(EXCLUSIVE), "grid", "--sweep", "seed=0,1,2")
    wait_until(lambda: read_starts(tmp_path) and len(list_tickets()) == 3)
    sweep.terminate()
    assert "Sweep: 3 stopped" in wait_for_exit(sweep, 143).stdout
    assert read_starts(tmp_path) == ["seed=0"]
    (row,) = read_report(tmp_path / "results", capsys, "--aggregate-over", "seed")
    assert (row["runs"], row["excluded"]) == ("0", "3 stopped")
