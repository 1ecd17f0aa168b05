"""The queue's rules, and GPU selection against a fake NVML."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
from fake_nvml import install_fake_nvml

from ignite_tasks.core.errors import RunError, UserError
from ignite_tasks.launcher.device_request import (
    parse_auto_count,
    request_devices,
    request_free_gpus,
)
from ignite_tasks.runs.device_queue import QueueEntry
from ignite_tasks.runs.process_identity import identify_process
from ignite_tasks.runs.tickets import (
    Dependency,
    compute_queue_positions,
    list_inherited_dependencies,
    list_tickets,
)

GIB = 2**30
RUN = Path("/results/run")


@pytest.fixture
def gpus(monkeypatch):
    return install_fake_nvml(monkeypatch, 4)


@pytest.mark.parametrize("seed", range(5))
def test_random_requests_never_overlap_overtake_or_idle(seed):
    generator = random.Random(seed)
    waiting, running = [], []
    for _ in range(60):
        devices = generator.sample("abcd", generator.randint(1, 3))
        waiting.append(QueueEntry(RUN, devices, generator.randint(1, len(devices))))
        while generator.random() < 0.5 and (entries := generator.choice([waiting, running])):
            entries.pop(generator.randrange(len(entries))).release()
        for entry in generator.sample(waiting, len(waiting)):
            ahead = running + waiting[: waiting.index(entry)]
            claimed = {device for other in ahead for device in other.ticket.devices}
            free = [device for device in entry.ticket.devices if device not in claimed]
            count = entry.ticket.device_count
            assert entry.try_acquire() == (free[:count] if len(free) >= count else None)
            if len(free) >= count:
                waiting.remove(entry)
                running.append(entry)
    for entry in waiting + running:
        entry.release()


def test_an_unqueued_run_blocks_even_an_earlier_queued_one():
    queued = QueueEntry(RUN, ["a"])
    unqueued = QueueEntry(RUN, ["a"], is_queued=False)
    assert queued.try_acquire() is None
    unqueued.release()
    assert queued.try_acquire() == ["a"]


def test_a_run_claims_its_devices_as_soon_as_its_dependency_ends():
    first = QueueEntry(RUN, ["a"], is_queued=False)
    QueueEntry(RUN, ["a", "b"], dependencies=[first.ticket.to_dependency()])
    assert QueueEntry(RUN, ["b"]).try_acquire() == ["b"]
    last = QueueEntry(RUN, ["a"])
    first.release()
    assert last.try_acquire() is None


def test_positions_count_only_runs_queued_for_the_same_devices():
    QueueEntry(Path("running"), ["a"], is_queued=False)
    for name in ("a", "b", "ab", "c"):
        QueueEntry(Path(name), list(name))
    assert compute_queue_positions(list_tickets()) == {"a": 1, "b": 1, "ab": 3, "c": 1}


def test_dependencies_are_inherited_through_a_chain_and_from_the_queue():
    holder = QueueEntry(RUN, ["a"], is_queued=False).ticket.to_dependency()
    QueueEntry(RUN, ["b"], is_queued=False)
    queued = QueueEntry(RUN, ["a"]).ticket.to_dependency()
    last = QueueEntry(RUN, ["c"], is_queued=False, dependencies=[queued]).ticket.to_dependency()
    assert list_inherited_dependencies([last], list_tickets()) == [queued, holder]


def test_waiting_for_a_sweep_inherits_what_its_runs_wait_for():
    holder = QueueEntry(RUN, ["a"], is_queued=False).ticket.to_dependency()
    sweep_process = identify_process(os.getppid())
    QueueEntry(RUN, ["a"], sweep_process=sweep_process)
    assert list_inherited_dependencies([Dependency(sweep_process)], list_tickets()) == [holder]


def test_a_reused_pid_and_a_zombie_are_not_the_awaited_process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        identity = identify_process(process.pid)
        assert Dependency(identity).is_pending()
        assert not Dependency(identity._replace(start_time=identity.start_time - 1)).is_pending()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert not Dependency(identity).is_pending()


def test_an_unusable_queue_directory_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IGNITE_TASKS_QUEUE", str(tmp_path / "file"))
    with pytest.raises(RunError, match="Set IGNITE_TASKS_QUEUE"):
        QueueEntry(RUN, ["a"])


def test_auto_skips_gpus_that_other_people_or_other_runs_use(gpus):
    gpus[0].compute_bytes = {1: GIB // 8}
    gpus[1].hidden_bytes = 2 * GIB
    gpus[2].graphics_bytes, gpus[2].compute_bytes = {1: GIB}, {os.getpid(): GIB}
    QueueEntry(RUN, request_devices([3], is_queued=False).devices, is_queued=False)
    request = request_free_gpus(2)
    entry = QueueEntry(RUN, request.devices, request.auto_count)
    assert entry.try_acquire(request.list_busy_devices) is None
    gpus[0].compute_bytes, gpus[0].error_code = {}, pynvml.NVML_ERROR_GPU_IS_LOST
    assert entry.try_acquire(request.list_busy_devices) is None
    gpus[1].hidden_bytes = 0
    assert request.get_indices(entry.try_acquire(request.list_busy_devices)) == [1, 2]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("2,0", [2, 0]), ("GPU-dd,GPU-b", [3, 1]), ("1,9,2", [1]), ("3,-1,2", [3])],
)
def test_indices_follow_cuda_visible_devices(gpus, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert request_free_gpus(1).devices == [gpus[index].uuid for index in expected]
    assert request_devices(None, is_queued=True).devices == [gpus[expected[0]].uuid]


def test_a_gpu_without_permission_has_no_index(gpus):
    gpus[0].error_code = pynvml.NVML_ERROR_NO_PERMISSION
    assert request_devices([0], is_queued=True).devices == [gpus[1].uuid]


def test_different_models_need_a_stated_order(gpus, monkeypatch):
    gpus[0].name = "T400"
    assert len(request_devices([0], is_queued=False).devices) == 4
    for build_request in (lambda: request_free_gpus(1), lambda: request_devices([0], True)):
        with pytest.raises(UserError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
            build_request()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert request_devices([1], is_queued=True).devices == [gpus[1].uuid]


def test_an_impossible_auto_request_is_refused(gpus, monkeypatch):
    with pytest.raises(UserError, match="needs 5 GPUs, but 4 are visible"):
        request_free_gpus(5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    with pytest.raises(UserError, match="MIG"):
        request_free_gpus(1)
    gpus[0].error_code = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    with pytest.raises(UserError, match="needs an NVIDIA driver"):
        request_free_gpus(1)


def test_auto_syntax():
    assert list(map(parse_auto_count, ["auto", "auto:4", "0,1", None])) == [1, 4, None, None]
    for text in ("auto:0", "auto:", "auto4", "auto:-1"):
        with pytest.raises(UserError, match="N >= 1"):
            parse_auto_count(text)
