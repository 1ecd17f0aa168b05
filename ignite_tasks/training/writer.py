"""Writes large files while training continues."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

MAX_PENDING_WRITES = 2  # an epoch's best weights and its snapshot; each holds a copy in memory

_writers: weakref.WeakSet["BackgroundWriter"] = weakref.WeakSet()


class BackgroundWriter:
    """Runs writes in the order given. None runs after one that has failed."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "writer")
        self._futures: deque[Future[None]] = deque()
        self._has_failed = False
        _writers.add(self)

    def submit_write(self, write: Callable[[], object]) -> None:
        if len(self._futures) >= MAX_PENDING_WRITES:
            wait([self._futures[-MAX_PENDING_WRITES]])
        self._futures.append(self._executor.submit(self._run_write, write))

    def _run_write(self, write: Callable[[], object]) -> None:
        if not self._has_failed:
            self._has_failed = True
            write()
            self._has_failed = False

    def raise_if_failed(self) -> None:
        while self._futures and self._futures[0].done():
            self._futures.popleft().result()

    def wait_for_writes(self) -> None:
        while self._futures:
            self._futures.popleft().result()

    def close(self) -> None:
        self._executor.shutdown()
        self.wait_for_writes()


def _wait_for_all_writers() -> None:
    """A forked child must not inherit a half-written file."""
    wait([future for writer in _writers for future in writer._futures])


os.register_at_fork(before=_wait_for_all_writers)
