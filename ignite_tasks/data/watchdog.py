"""Names the sample on which loading blocks, and keeps a blocked run responsive to signals."""

import mmap
import pickle
import signal
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ignite_tasks.core import signals
from ignite_tasks.core.errors import LoaderError, StopRequested, print_note

POLL_SECONDS = 1.0
NOTE_SECONDS = 30.0
SLOT = struct.Struct("d248s")  # the monotonic start time of a sample, or 0, and its pickled key


class ReadWatchdog:
    """Each reading process records its current sample in shared memory.

    Args:
        describe: Gives the name of a sample from its key.
        slot_count: The number of reading processes.
        timeout: Seconds that one sample may take, or None for no limit.
    """

    def __init__(
        self, describe: Callable[[Any], str] | None, slot_count: int, timeout: float | None
    ) -> None:
        self.slot_index = 0  # of the calling process
        self._describe, self._timeout = describe or str, timeout or float("inf")
        self._slots = mmap.mmap(-1, SLOT.size * max(1, slot_count))
        self._noted_start_time = 0.0

    def start_sample(self, key: Any) -> None:
        offset = SLOT.size * self.slot_index
        SLOT.pack_into(self._slots, offset, time.monotonic(), pickle.dumps(key))

    def end_samples(self) -> None:
        SLOT.pack_into(self._slots, SLOT.size * self.slot_index, 0.0, b"")

    def describe_slot(self, index: int) -> str | None:
        """The name of the sample that process `index` is reading, if any."""
        start_time, pickled_key = SLOT.unpack_from(self._slots, SLOT.size * index)
        with suppress(pickle.UnpicklingError, EOFError):  # a long key is truncated
            return f"sample {self._describe(pickle.loads(pickled_key))}" if start_time else None
        return "a sample"

    def check_progress(self, wait_start_time: float) -> None:
        """Called periodically while the main process waits for a batch."""
        if signals.received:
            raise StopRequested(signals.received)
        slots = enumerate(SLOT.iter_unpack(self._slots))
        active = [(start_time, index) for index, (start_time, _) in slots if start_time]
        start_time, index = min(active, default=(wait_start_time, 0))
        seconds = time.monotonic() - start_time
        if seconds < min(NOTE_SECONDS, self._timeout / 2):
            return
        problem = f"Loading {self.describe_slot(index) or 'a batch'} has taken {seconds:.0f} s"
        if seconds >= self._timeout:
            raise LoaderError(
                f"{problem}, over loader_timeout={self._timeout:g}. Check its file and its file "
                "system, or raise `loader_timeout`."
            )
        if start_time != self._noted_start_time:
            self._noted_start_time = start_time
            print_note(f"{problem} so far.")

    @contextmanager
    def poll_main_thread(self) -> Iterator[None]:
        """Call `check_progress` from a timer signal while the main process itself reads."""
        start_time = time.monotonic()

        def handle_alarm(*_: object) -> None:
            self.check_progress(start_time)

        is_alarm_unused = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        with signals.use_signal_handler([signal.SIGALRM] * is_alarm_unused, handle_alarm):
            is_installed = signal.getsignal(signal.SIGALRM) is handle_alarm
            if is_installed:
                signal.setitimer(signal.ITIMER_REAL, POLL_SECONDS, POLL_SECONDS)
            try:
                yield
            finally:
                if is_installed:
                    signal.setitimer(signal.ITIMER_REAL, 0)
