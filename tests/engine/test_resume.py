import os
import random
import resource
import signal
import time

import psutil
import pytest
from support import (
    assert_same_run,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_training,
    start_command,
    wait_for_exit,
    wait_until,
)

EVERYTHING = """
extension = [
    Schedule(WarmUp(5, "iteration", then=Cosine(epoch, "epoch"))),
    (Schedule(Linear(epoch, "epoch", end=0.5), "momentum"), (1, "epoch")),
    PreciseBN(3),
    LogReport((5, "iteration")),
    Snapshot(keep=2, milestones=(20, "iteration"), trigger=(2, "iteration")),
]
"""
SIGNAL_ITSELF = """
def interrupt(module, inputs):
    global calls
    calls += 1
    if calls == int(os.environ.get("STOP_AT", 0)) and os.environ.get("RANK", "1") == "1":
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
calls = 0
model.register_forward_pre_hook(interrupt)
"""


def list_snapshot_iterations(run):
    return sorted(int(path.stem.split("_")[-1]) for path in run.glob("snapshot_iter_*.pt"))


def build_stop_variables(call, number=signal.SIGTERM):
    return {"STOP_AT": str(call), "SIGNAL": str(int(number))}


def test_killed_at_random_moments_it_ends_as_an_unbroken_run(write_experiment, tmp_path):
    experiment, rng = write_experiment(EVERYTHING), random.Random(0)
    unbroken = run_training(experiment, cwd=tmp_path, noise=True, epoch=40).run
    run = tmp_path / "results/killed"
    arguments = ["train", experiment, "-g", -1, "--name", "killed", "--set", "noise=1"]
    arguments += ["--set", "epoch=40", "--set", "pause=0.002"]
    for kill in range(22):
        before = list_snapshot_iterations(run)[-1:]
        process = start_command(*arguments, "-l", kill % 3, cwd=tmp_path)
        if kill % 4:  # the others hit the start-up
            wait_until(lambda: list_snapshot_iterations(run)[-1:] != before)  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: not any(map(is_alive, children)), 5)  # noqa: B023
        if list_snapshot_iterations(run):
            assert isinstance(read_json(run / "log"), list)
            read_checkpoint(run, f"snapshot_iter_{list_snapshot_iterations(run)[-1]}.pt")
    assert 30 < list_snapshot_iterations(run)[-1] < 280
    run_command(*arguments, cwd=tmp_path)
    assert_same_run(run, unbroken)
    assert list_snapshot_iterations(run) == list_snapshot_iterations(unbroken)
    best, expected = read_checkpoint(run, "best.pt"), read_checkpoint(unbroken, "best.pt")
    assert all(best[key].equal(expected[key]) for key in expected)


def is_alive(process):
    try:
        return process.is_running() and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


# An epoch is 7 updates, then 3 batches of precise BN and 3 of validation.
@pytest.mark.parametrize(
    ("call", "number", "iteration"),
    [(3, signal.SIGTERM, 3), (9, signal.SIGUSR1, 7), (11, signal.SIGINT, 7), (38, 15, 21)],
)
def test_a_signal_at_any_point_stops_with_an_exact_snapshot(
    write_experiment, tmp_path, call, number, iteration
):
    experiment = write_experiment(EVERYTHING + SIGNAL_ITSELF)
    unbroken = run_training(experiment, cwd=tmp_path, noise=True).run
    stopped = run_training(
        experiment,
        cwd=tmp_path,
        noise=True,
        env=build_stop_variables(call, number),
        status=128 + number,
    )
    assert list_snapshot_iterations(stopped.run)[-1] == iteration
    assert read_json(stopped.run / "run.json")["status"] == "stopped"
    assert "--resume results/small-01" in stopped.stdout and not (stopped.run / "model.pt").exists()
    run_command("train", "--resume", stopped.run, "-g", -1, cwd=tmp_path)
    assert_same_run(stopped.run, unbroken)


def test_ctrl_c_reaches_the_loaders_too_and_leaves_none_behind(write_experiment, tmp_path):
    arguments = [
        "train",
        write_experiment(),
        "-g",
        -1,
        "-l",
        2,
        "--set",
        "epoch=9999",
        "--set",
        "pause=0.002",
    ]
    process = start_command(*arguments, cwd=tmp_path)
    wait_until(lambda: list_snapshot_iterations(tmp_path / "results/small-00"))
    children = psutil.Process(process.pid).children(recursive=True)
    second = run_command("train", "--resume", "results/small-00", cwd=tmp_path, status=2)
    assert f"in use by process {process.pid}" in second.stderr
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in wait_for_exit(process, 130).stderr
    assert len(children) >= 2 and not any(map(is_alive, children))


def test_skipped_samples_are_not_loaded_and_a_torch_scheduler_goes_on(write_experiment, tmp_path):
    extra = """
    load = Points.__getitem__
    def counted(self, index):
        print("loaded", len(self))
        return load(self, index)
    Points.__getitem__ = counted
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: np.float64(0.5) ** t)
    extension = [(scheduler, (3, "iteration"))]
    """
    run = run_training(
        write_experiment(SIGNAL_ITSELF + extra.replace("\n    ", "\n")),
        cwd=tmp_path,
        epoch=1,
        env=build_stop_variables(5),
        status=143,
    ).run
    resumed = run_command("train", "--resume", run, "-g", -1, "-l", 0, cwd=tmp_path)
    assert resumed.stdout.count("loaded 50") == 2 * 8
    assert read_log(run)[-1]["lr"] == 0.1 * 0.5**2


def test_resuming_a_finished_run_changes_nothing(write_experiment, tmp_path):
    run = run_training(write_experiment(), "--name", "job", cwd=tmp_path).run
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert run_command("train", "--resume", run, cwd=tmp_path).run == run
    assert run_training(write_experiment(), "--name", "job", cwd=tmp_path).run == run
    assert (
        "other settings"
        in run_training(write_experiment(), "--name", "job", cwd=tmp_path, lr=1, status=2).stderr
    )
    assert (
        "another experiment"
        in run_training(write_experiment("a = 1"), "--name", "job", cwd=tmp_path, status=2).stderr
    )
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["epoch=5", "width=3"], "cannot take effect"),
        (["epoch=5", "seed=3"], "cannot take effect"),
        (["epoch=5", "samples=30"], "has 30 samples"),
        (["epoch=5", "best=main/loss,min"], "cannot take effect"),
        (["epoch=2"], "past epoch=2"),
        (["lr=0.5"], "would change nothing"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(
    write_experiment, tmp_path, settings, message
):
    run = run_training(
        write_experiment("samples = 50\ndataset = Points(samples), None"), cwd=tmp_path
    ).run
    before = read_json(run / "run.json")
    options = [word for setting in settings for word in ("--set", setting)]
    assert message in run_command("train", "--resume", run, *options, cwd=tmp_path, status=2).stderr
    after = read_json(run / "run.json")
    assert (after["status"], after["settings"]) == ("finished", before["settings"])
    assert (run / "model.pt").exists()


def test_a_damaged_snapshot_is_named_and_the_one_before_is_used(write_experiment, tmp_path):
    unbroken = run_training(write_experiment(), cwd=tmp_path, epoch=4).run
    run = run_training(write_experiment(), cwd=tmp_path).run
    content = bytearray((run / "snapshot_iter_21.pt").read_bytes())
    content[content.index(read_checkpoint(run)["network.0.bias"].numpy().tobytes())] ^= 1
    (run / "snapshot_iter_21.pt").write_bytes(content)
    resumed = run_command("train", "--resume", run, "-g", -1, "--set", "epoch=4", cwd=tmp_path)
    assert "snapshot_iter_21.pt is damaged" in resumed.stderr
    assert "from snapshot_iter_14.pt" in resumed.stdout
    assert_same_run(run, unbroken)


def test_a_failed_save_raises_and_the_last_snapshot_stays(write_experiment, tmp_path):
    extra = f"""
    import resource
    def fill_disk(trainer):
        if "FULL" in os.environ:
            resource.setrlimit({resource.RLIMIT_FSIZE}, (50_000, 50_000))
    extension = [(fill_disk, ManualScheduleTrigger(10, "iteration")), Snapshot(keep=1)]
    """
    failed = run_training(
        write_experiment(extra), "-l", 0, cwd=tmp_path, width=2000, env={"FULL": "1"}, status=1
    )
    assert "Could not write" in failed.stderr and "Traceback" not in failed.stderr
    assert list_snapshot_iterations(failed.run) == [7] and not list(failed.run.glob(".*partial"))
    run_command("train", "--resume", failed.run, "-g", -1, cwd=tmp_path)
    assert_same_run(failed.run, run_training(write_experiment(extra), cwd=tmp_path, width=2000).run)


def test_snapshots_follow_the_clock_too(write_experiment, tmp_path):
    extra = "extension = [Snapshot(keep=99, minutes=0.001)]"
    run = run_training(write_experiment(extra), "-l", 0, cwd=tmp_path, epoch=1, pause=0.01).run
    assert list_snapshot_iterations(run) == [1, 2, 3, 4, 5, 6, 7]


def test_ranks_stop_together_and_resume_exactly_or_as_one(write_experiment, tmp_path):
    experiment, two = write_experiment(EVERYTHING + SIGNAL_ITSELF), ("-g", "-1,-1")
    unbroken = run_training(experiment, *two, cwd=tmp_path, noise=True).run
    run = run_training(
        experiment, *two, cwd=tmp_path, noise=True, env=build_stop_variables(3), status=143
    ).run
    assert list_snapshot_iterations(run)[-1] == 3
    run_command("train", "--resume", run, *two, cwd=tmp_path)
    assert_same_run(run, unbroken)
    run_command("train", "--resume", run / "snapshot_iter_20.pt", "-g", -1, cwd=tmp_path)
    assert read_checkpoint(run, "snapshot_iter_21.pt")["progress"][:3] == [21, 3.0, 168]
    assert (run / "superseded-00/snapshot_iter_21.pt").exists()


def test_a_disabled_extension_does_not_run_and_keeps_its_state(write_experiment, tmp_path):
    experiment = write_experiment("best = 'main/loss', 'max'")  # epoch 1 stays the best
    run = run_training(
        experiment, "-l", 0, cwd=tmp_path, epoch=1, disabled_extensions="TensorBoard"
    ).run
    assert not (run / "tensorboard").exists()
    best = (run / "best.pt").read_bytes()
    for epoch, names in ((2, "BestWeights,Evaluator"), (3, "[]")):
        settings = "--set", f"epoch={epoch}", "--set", f"disabled_extensions={names}"
        run_command("train", "--resume", run, "-g", -1, "-l", 0, *settings, cwd=tmp_path)
    assert ["val/main/loss" in entry for entry in read_log(run)] == [True, False, True]
    assert (run / "best.pt").read_bytes() == best
    assert (run / "tensorboard").exists()
