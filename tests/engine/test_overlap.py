"""Reading ahead and writing in the background change when work is done, and nothing else."""

import json
import platform
import threading

import pytest
from support import EXPERIMENTS, assert_same_run, run_command, run_training

from ignite_tasks.training.writer import BackgroundWriter

RECORDING = """
fixed_files = True
validated = True

def recorded(self, index, load=Points.__getitem__):
    with open("events", "a") as file:
        file.write("val " if len(self) == 21 else "train ")
    return load(self, index) if not self.shift else (load(self, index)[0] + self.shift, 0)

Points.__getitem__, Points.fixed_files, Points.shift = recorded, fixed_files, 0
dataset = dataset if validated else (dataset[0], None)
"""
WAITING = """
def wait_for_next_epoch(trainer):
    # Only reading ahead can load more training samples while this runs.
    for _ in range(100):
        if Path("events").read_text().count("train") > 56 * trainer.epoch:
            return print("read ahead")
        time.sleep(0.01 if not fixed_files else 0.1)

wait_for_next_epoch.read_only = True
extension = [(wait_for_next_epoch, ManualScheduleTrigger(2, "epoch"))]
"""


@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize("fixed_files", [True, False])
def test_only_fixed_files_are_read_before_an_epoch_has_ended(
    write_experiment, tmp_path, fixed_files, validated
):
    settings = {"fixed_files": fixed_files, "validated": validated}
    result = run_training(write_experiment(RECORDING + WAITING), "-l", 1, cwd=tmp_path, **settings)
    assert ("read ahead" in result.stdout) == fixed_files
    events = (tmp_path / "events").read_text().split()
    assert (events.count("train"), events.count("val")) == (3 * 56, 3 * 21 * validated)


@pytest.mark.parametrize(
    "extensions",
    [
        "PreciseBN(3)",
        "(PreciseBN(3), (2, 'epoch')), (Evaluator(), (10, 'iteration'))",
        "PreciseBN(9), Evaluator(dataset[1], 'again')",
        "PreciseBN(3), (lambda t: setattr(t.train_set, 'shift', t.epoch), (1, 'epoch'))",
        "(lambda t: next(t.batches(5)), (1, 'epoch'))",
    ],
)
def test_reading_ahead_changes_no_result(write_experiment, tmp_path, extensions):
    experiment = write_experiment(f"{RECORDING}extension = [{extensions}]")
    runs = [
        run_training(experiment, "-l", n, cwd=tmp_path, noise=True, epoch=4).run for n in (0, 2)
    ]
    assert_same_run(*runs)


STEADY = """
import json, psutil, torch._dynamo.utils

def note(trainer):
    loaders = sorted(child.pid for child in psutil.Process().children())
    print("steady", json.dumps([loaders, torch._dynamo.utils.counters["stats"]["unique_graphs"]]))

note.priority, note.read_only = -200, True
extension += [(note, (1, "epoch"))]
"""


def parse_epoch_reports(result):
    lines = result.stdout.splitlines()
    return [json.loads(line[7:]) for line in lines if line.startswith("steady ")]


@pytest.mark.parametrize("name", ["demo", "demo_temporal", "demo_captioning"])
def test_loaders_last_the_whole_run(tmp_path, name):
    (tmp_path / "steady.py").write_text((EXPERIMENTS / f"{name}.py").read_text() + STEADY)
    settings = {"warm_up": 0} if name == "demo_captioning" else {}
    first, *later = parse_epoch_reports(
        run_training("steady.py", "-l", 1, cwd=tmp_path, epoch=3, **settings)
    )
    assert len(first[0]) >= 2 and later == [first] * 2


def test_nothing_recompiles_after_the_first_epoch(write_experiment, tmp_path):
    experiment = write_experiment(
        "extension = [Schedule(Cosine(3, 'epoch')), PreciseBN(2)]" + STEADY
    )
    result = run_training(experiment, "-l", 0, cwd=tmp_path, noise=True, compile="always")
    assert [graphs for _, graphs in parse_epoch_reports(result)] == [1, 1, 1]


SLOW_DISK = """
from ignite_tasks.core import tensors

def slow_save(target, value, save=tensors.save_checkpoint):
    time.sleep(0.2)
    save(target, value)

tensors.save_checkpoint = slow_save
"""


def test_a_snapshot_holds_its_own_moment_though_training_goes_on(write_experiment, tmp_path):
    run = run_training(write_experiment(SLOW_DISK), "-l", 0, cwd=tmp_path, noise=True).run
    run_command("train", "--resume", run / "snapshot_iter_7.pt", "-g", -1, "-l", 0, cwd=tmp_path)
    assert_same_run(run, run_training(write_experiment(), "-l", 0, cwd=tmp_path, noise=True).run)


def test_a_users_extension_finds_the_files_written(write_experiment, tmp_path):
    listing = "lambda t: print('found', *sorted(p.name for p in t.out.glob('*.pt')))"
    experiment = write_experiment(f"{SLOW_DISK}extension = [({listing}, (8, 'iteration'))]")
    assert "found best.pt snapshot_iter_7.pt\n" in run_training(experiment, cwd=tmp_path).stdout


def test_writes_keep_their_order_and_stop_at_a_failure():
    writer, done, go = BackgroundWriter(), [], threading.Event()
    writer.submit_write(lambda: go.wait(10) and done.append("slow"))
    writer.submit_write(lambda: done.append("quick"))
    assert not done
    go.set()
    writer.submit_write(lambda: 1 / 0)
    writer.submit_write(lambda: done.append("after the failure"))
    with pytest.raises(ZeroDivisionError):
        writer.wait_for_writes()
    assert done == ["slow", "quick"]


PAGE_FAULTS = """
import resource

def faults():
    torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

counts = [faults() for _ in range(20)]
print("faults", counts[-1] - counts[-2])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
def test_freed_memory_is_reused_unless_the_user_sets_the_allocator(write_experiment, tmp_path):
    experiment = write_experiment(PAGE_FAULTS)
    kept, plain = (
        run_training(experiment, cwd=tmp_path, noise=True, env=env)
        for env in ({}, {"MALLOC_ARENA_MAX": "8"})
    )
    counts = [int(item.stdout.split("faults ")[1].split()[0]) for item in (kept, plain)]
    assert counts[0] < 10 < counts[1]
    assert_same_run(kept.run, plain.run)


SPIKE = """
import psutil

def spike(trainer):
    if trainer.iteration == 4:
        torch.ones(2**27)
    time.sleep(0.06)
    print("size", psutil.Process().memory_info().rss // 2**20)

extension = [spike]
"""


def test_kept_memory_is_released_once_the_process_has_grown(write_experiment, tmp_path):
    lines = run_training(write_experiment(SPIKE), cwd=tmp_path, epoch=1).stdout.splitlines()
    sizes = [int(line.split()[1]) for line in lines if line.startswith("size ")]
    assert len(sizes) == 7 and max(sizes[4:]) < sizes[2] + 100
