"""Starts one process per device, and ends them all when one fails.

`torch.multiprocessing.start_processes` would import the caller's main module again, which fails
in a notebook and in a script without a main guard.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ignite_tasks.core import signals
from ignite_tasks.core.errors import RunError
from ignite_tasks.core.memory import keep_freed_memory
from ignite_tasks.core.processes import block_stop_signals, set_parent_death_signal
from ignite_tasks.core.user_code import PROJECT_ROOT
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.distributed.rendezvous import join_ranks

POLL_SECONDS = 0.05
GRACE_SECONDS = 3.0


def run_ranks(work: Callable[[DistributedContext], int], gpus: list[int]) -> int:
    """Run `work` in each rank. It is pickled, so it names a run and holds none of its objects."""
    with tempfile.TemporaryDirectory(prefix="ignite-tasks-") as directory:
        (Path(directory) / "work").write_bytes(pickle.dumps((work, gpus, os.getpid())))
        processes = []
        try:
            with block_stop_signals():
                for rank in range(len(gpus)):
                    processes.append(_start_worker(rank, len(gpus), directory))
            return _wait_for_workers(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _start_worker(rank: int, world_size: int, directory: str) -> subprocess.Popen[bytes]:
    variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    # The package may be on this process's path alone, as with train.py in a checkout.
    code = (
        f"import sys; sys.path.append({str(PROJECT_ROOT)!r}); "
        f"from {__name__} import run_worker; run_worker({directory!r})"
    )
    return subprocess.Popen([sys.executable, "-P", "-c", code], env=os.environ | variables)


def _wait_for_workers(processes: list[subprocess.Popen[bytes]]) -> int:
    has_forwarded, deadline = False, float("inf")
    statuses: dict[int, int] = {}
    while len(statuses) < len(processes) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        should_forward = signals.received and not has_forwarded
        for rank, process in enumerate(processes):
            if should_forward:
                process.send_signal(signal.SIGTERM)
                has_forwarded = True
            if rank not in statuses and (status := process.poll()) is not None:
                statuses[rank] = status
                if status and status < 128:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    failures = [status for status in statuses.values() if 0 < status < 128]
    if signals.received and not failures and any(statuses.values()):
        return 128 + signals.received
    for rank, status in statuses.items():
        # A backend may abort a rank that has lost a peer; that is not the cause.
        if status < 0 and not (failures and status == -signal.SIGABRT):
            raise RunError(f"Rank {rank} was killed by {signal.Signals(-status).name}.")
    return max(failures or statuses.values())  # a rank that only lost a peer exits with 1


def run_worker(directory: str) -> None:
    work, gpus, launcher_pid = pickle.loads((Path(directory) / "work").read_bytes())
    set_parent_death_signal(launcher_pid)
    keep_freed_memory()
    # The launcher decides what Ctrl-C means.
    with signals.catch_stop_signals(), signals.use_signal_handler([signal.SIGINT], signal.SIG_IGN):
        # A file store needs no port, so two jobs on one machine cannot collide.
        context = join_ranks(gpus, f"{directory}/store")
        sys.exit(context.destroy_process_group(work(context)))
