"""Keeps child processes from outliving their parent, or exiting before it is done."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ignite_tasks.core.signals import STOP_SIGNALS

PR_SET_PDEATHSIG = 1


def count_usable_cores() -> int:
    """The cores that CPU affinity and a container's quota allow this process."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, round(quota / period)))
    return cores


def set_parent_death_signal(parent_pid: int, number: int = signal.SIGKILL) -> None:
    """Have the kernel send signal `number` to this process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent_pid:
        os._exit(1)


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Children started in the block inherit a mask that blocks the stop signals.

    Those reach the whole process group, and the parent needs its children to finish the update.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
