"""A dataset that fails, blocks or kills its process."""

import signal

import pytest
import torch
from support import (
    assert_same_run,
    read_json,
    run_on_ranks,
    run_training,
    start_command,
    wait_for_exit,
    wait_until,
)

from ignite_tasks.core.errors import DataError
from ignite_tasks.data import BadSample

FAULT = """
def load_with_fault(self, index, load=Points.__getitem__):
    if index == 7 and len(self) == {size} and Path("armed").exists():
        Path("reached").touch()
        {action}
    return load(self, index)

def arm_fault(trainer):
    if "ARM" in os.environ:
        Path("armed").touch()

Points.__getitem__, Points.describe = load_with_fault, lambda self, index: f"point{{index}}.jpg"
extension = [(arm_fault, (1, "epoch"))]
"""
ARMED = {"ARM": "1"}


@pytest.mark.parametrize(
    ("loader_count", "action", "message"),
    [
        (0, "next(iter(()))", "The dataset raised StopIteration"),
        (1, "next(iter(()))", "The dataset raised StopIteration"),
        (1, "raise SystemExit", "The dataset raised SystemExit"),
        (1, "raise type('Unpicklable', (Exception,), {})()", "Unpicklable"),
    ],
)
def test_any_exception_in_a_dataset_fails_the_run(
    write_experiment, tmp_path, loader_count, action, message
):
    experiment = write_experiment(FAULT.format(size=50, action=action))
    result = run_training(experiment, "-l", loader_count, cwd=tmp_path, env=ARMED, status=1)
    assert "load_with_fault" in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize("loader_count", [0, 1])
def test_a_blocked_sample_is_named_after_the_timeout(write_experiment, tmp_path, loader_count):
    experiment = write_experiment(FAULT.format(size=50, action="time.sleep(999)"))
    result = run_training(
        experiment, "-l", loader_count, cwd=tmp_path, env=ARMED, status=1, loader_timeout=1.5
    )
    assert "Error: Loading sample point7.jpg has taken" in result.stderr
    assert "To continue from snapshot_iter_" in result.stdout


@pytest.mark.parametrize("loader_count", [0, 1])
def test_a_signal_stops_a_run_whose_loader_blocks(write_experiment, tmp_path, loader_count):
    experiment = write_experiment(FAULT.format(size=50, action="time.sleep(999)"))
    process = start_command(
        "train", experiment, "-g", -1, "-l", loader_count, cwd=tmp_path, env=ARMED
    )
    wait_until((tmp_path / "reached").exists)
    process.send_signal(signal.SIGTERM)
    run = tmp_path / wait_for_exit(process, 143, timeout=20).run
    assert read_json(run / "run.json")["status"] == "stopped"


@pytest.mark.parametrize(("size", "world_size"), [(50, 1), (21, 1), (50, 2)])
def test_a_killed_loader_leaves_an_exact_snapshot(write_experiment, tmp_path, size, world_size):
    arguments = [
        "train",
        write_experiment(FAULT.format(size=size, action="os.kill(os.getpid(), 9)")),
        "-l",
        2,
        "--set",
        "noise=1",
    ]
    unbroken = run_on_ranks(world_size, *arguments, cwd=tmp_path).run
    failed = run_on_ranks(
        world_size, *arguments, "--name", "run", cwd=tmp_path, env=ARMED, status=1
    )
    assert "killed by SIGKILL while it read sample point7.jpg" in failed.stderr
    assert "ran out of memory" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert "--resume results/run" in failed.stdout
    (tmp_path / "armed").unlink()
    assert_same_run(
        run_on_ranks(world_size, *arguments, "--name", "run", cwd=tmp_path).run, unbroken
    )


class PartlyUnreadable:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index < 12:
            raise BadSample(f"file{index}", "truncated")
        return torch.ones(4), index % 2


def test_max_failures_sets_the_tolerated_number_of_bad_files(train_objects):
    train_set = PartlyUnreadable()
    with pytest.raises(DataError, match="over the limit of 10"):
        train_objects(dataset=(train_set, None))
    train_set.max_failures = 12
    assert train_objects(dataset=(train_set, None)).log[0]["main/bad_samples"] >= 12
    train_set.max_failures = 0
    with pytest.raises(DataError, match="over the limit of 0"):
        train_objects(dataset=(train_set, None))


def test_an_experiments_own_data_loader_may_use_processes(write_experiment, tmp_path):
    extra = """
    loader = torch.utils.data.DataLoader(dataset[1], 4, num_workers=1)
    print("count", sum(len(labels) for _, labels in loader))
    """
    process = start_command("train", write_experiment(extra), "-g", -1, cwd=tmp_path, stdin=None)
    stdout = wait_for_exit(process).stdout
    assert "count 21" in stdout
