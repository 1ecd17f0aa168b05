import signal
import subprocess
import sys

import psutil
import pytest
from support import read_json, run_command, run_training, start_command, wait_for_exit, wait_until

from extensions import WaitForProcess

BLOCKING = """
def wait_for_file(trainer):
    with open("events", "a") as events:
        print(trainer.out.name, file=events)
    while not os.path.exists("open"):
        time.sleep(0.01)
    assert "fail" not in trainer.out.name, "intentional failure"
extension = [(wait_for_file, (1, "epoch"))]
"""


def queue_run(experiment, name, *options, status="waiting"):
    process = start_command(
        "train", experiment, "-g", -1, "--name", name, *options, cwd=experiment.parent
    )
    wait_until(lambda: "PID:" in process.output()[0] or process.poll() is not None)
    assert process.poll() is None, process.output()
    assert read_json(experiment.parent / "results" / name / "run.json")["status"] == status
    return process


def test_three_runs_go_one_after_another(write_experiment, tmp_path):
    experiment = write_experiment(BLOCKING)
    first = queue_run(experiment, "a", status="running")
    second = queue_run(experiment, "b", "--wait", first.pid)
    third = queue_run(experiment, "c", "--wait", "results/b", "--set", "weights=results/b/model.pt")
    experiment.write_text("raise SystemExit('edited')")
    (tmp_path / "open").touch()
    results = [wait_for_exit(process) for process in (first, second, third)]
    assert (tmp_path / "events").read_text().split() == list("aaabbbccc")
    assert "may yet provide" in results[2].stderr
    first_losses = [read_json(tmp_path / item.run / "log")[0]["main/loss"] for item in results]
    assert first_losses[2] < first_losses[1] == first_losses[0]


@pytest.mark.parametrize(("name", "cause"), [("fail", "intentional failure"), ("killed", "died")])
def test_a_queued_run_fails_with_the_one_before(write_experiment, tmp_path, name, cause):
    first = queue_run(write_experiment(BLOCKING), name, status="running")
    second = queue_run(write_experiment(BLOCKING), "next", "--wait", name)
    first.kill() if name == "killed" else (tmp_path / "open").touch()
    assert cause in wait_for_exit(second, 1).stderr
    assert read_json(tmp_path / "results/next/run.json")["status"] == "failed"


def test_a_signal_ends_the_wait_and_a_gone_process_starts_the_run(write_experiment, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        queued = queue_run(write_experiment(), "queued", "--wait", other.pid)
        queued.send_signal(signal.SIGTERM)
        assert "--resume" in wait_for_exit(queued, 143, timeout=20).stdout
        wait = WaitForProcess(other.pid)
        assert not wait.has_ended()
        other.kill()
        wait_until(wait.has_ended, 10)  # nobody has reaped it yet
    assert (
        "already gone" in run_training(write_experiment(), "--wait", other.pid, cwd=tmp_path).stderr
    )


def test_runs_that_start_together_get_different_numbers(write_experiment, tmp_path):
    experiment = write_experiment()
    processes = [start_command("train", experiment, "-g", -1, cwd=tmp_path) for _ in range(3)]
    assert {wait_for_exit(item).run.name for item in processes} == {
        "small-00",
        "small-01",
        "small-02",
    }


@pytest.fixture
def blocking_process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def wait_for_dependencies(run, expected_pids):
    """Fails if the run starts, or if it never waits for exactly `expected_pids`."""

    def has_expected_pids():
        record = read_json(run / "run.json")
        assert record["status"] == "waiting"
        stored = [item for items in record["dependencies"].values() for item in items]
        return {process[1] for process, _ in stored} == expected_pids

    wait_until(has_expected_pids, 30)


def test_a_wait_survives_a_cancelled_predecessor_and_a_resume(
    write_experiment, tmp_path, blocking_process
):
    middle = queue_run(write_experiment(), "middle", "--wait", blocking_process.pid)
    last = queue_run(write_experiment(), "last", "--wait", middle.pid)
    middle.kill()
    wait_for_dependencies(tmp_path / "results/last", {blocking_process.pid})
    assert run_command("stop", "last", cwd=tmp_path).stdout == "results/last: stopped\n"
    wait_for_exit(last, 143)
    resumed = start_command("train", "--resume", "last", "-g", -1, cwd=tmp_path)
    wait_until(lambda: "PID:" in resumed.output()[0])
    wait_for_dependencies(tmp_path / "results/last", {blocking_process.pid})
    blocking_process.kill()
    wait_for_exit(resumed)


def test_a_waiting_run_is_small_and_a_typo_shows_at_once(
    write_experiment, tmp_path, blocking_process
):
    options = ["-g", -1, "--wait", blocking_process.pid]
    typo = write_experiment("model = nn.Linaer(1, 1)", name="typo")
    assert "Linaer" in run_command("train", typo, *options, cwd=tmp_path, status=1).stderr
    assert list((tmp_path / "results").iterdir()) == []
    # `stdin` selects a new interpreter, and not a fork of one that has imported torch.
    with start_command("train", write_experiment(), *options, cwd=tmp_path, stdin=None) as process:
        try:
            assert any(line.startswith("Waiting for") for line in process.stdout)
            waiting = psutil.Process(process.pid)
            assert waiting.memory_info().rss < 100e6
            assert waiting.children() == []
            assert not [item.path for item in waiting.memory_maps() if "libtorch" in item.path]
        finally:
            process.kill()
