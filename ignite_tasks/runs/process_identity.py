"""Identifies a process in a way that can be stored and that survives the reuse of its PID."""

import platform
import sys
from pathlib import Path
from typing import NamedTuple


class ProcessIdentity(NamedTuple):
    """A process. `start_time` is in the system's own unit, and is only compared for equality."""

    host: str
    pid: int
    start_time: float

    def is_running(self) -> bool:
        """Whether the process runs on this host. A zombie process does not."""
        return self == identify_process(self.pid)


def identify_process(pid: int) -> ProcessIdentity | None:
    """Return the identity of the running process `pid`, or None if there is none."""
    start_time = _read_procfs(pid) if sys.platform == "linux" else _query_psutil(pid)
    return None if start_time is None else ProcessIdentity(platform.node(), pid, start_time)


def _read_procfs(pid: int) -> float | None:
    # psutil adds the boot time to these clock ticks, so its value changes when the clock is set.
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, start_ticks = fields[0], fields[19]
    return None if state in (b"Z", b"X") else int(start_ticks)


def _query_psutil(pid: int) -> float | None:
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except (psutil.NoSuchProcess, OverflowError):
        return None
