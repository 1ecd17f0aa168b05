"""Measures `samples_per_second` and `data_wait` on the device's own timeline."""

import time
from collections import deque
from typing import Any

import torch

MAX_PENDING_UPDATES = 1024


class HostClock:
    """For a device that has finished its work when the call returns."""

    def record_time(self) -> Any:
        return time.perf_counter()

    def is_reached(self, mark: Any, wait: bool) -> bool:
        return True

    def get_intervals(self, start: Any, middle: Any, end: Any) -> tuple[float, float]:
        return middle - start, end - start


class CudaClock(HostClock):
    """A GPU runs behind the host, so the host's wait for a batch need not leave it idle."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._free_events: list[Any] = []

    def record_time(self) -> Any:
        event = (
            self._free_events.pop() if self._free_events else torch.cuda.Event(enable_timing=True)
        )
        event.record(self._stream)
        return event

    def is_reached(self, mark: Any, wait: bool) -> bool:
        if wait:
            mark.synchronize()
        return wait or mark.query()

    def get_intervals(self, start: Any, middle: Any, end: Any) -> tuple[float, float]:
        self._free_events += start, middle, end
        return start.elapsed_time(middle) / 1000, start.elapsed_time(end) / 1000


class UpdateTimer:
    """An update lasts from the request for its batch to the end of its last kernel."""

    def __init__(self, clock: HostClock) -> None:
        self._clock = clock
        self._request_mark = self._batch_mark = None
        self._pending: deque[tuple[Any, Any, Any, int]] = deque()
        self._rates = 0.0, 0.0

    def mark_batch_requested(self) -> None:
        self._request_mark = self._clock.record_time()

    def mark_update_started(self) -> None:
        self._batch_mark = self._clock.record_time()

    def finish_update(self, sample_count: int, wait: bool) -> dict[str, tuple[float, float]]:
        """Both values, weighted by seconds, over the updates that the device has newly completed.

        Args:
            sample_count: The samples of this update.
            wait: Whether to wait until the device has completed this one too.
        """
        clock, pending = self._clock, self._pending
        pending.append((self._request_mark, self._batch_mark, clock.record_time(), sample_count))
        samples, wait_seconds, seconds = 0, 0.0, 0.0
        while pending and clock.is_reached(
            pending[0][2], wait or len(pending) > MAX_PENDING_UPDATES
        ):
            start, middle, end, count = pending.popleft()
            waited, total = clock.get_intervals(start, middle, end)
            samples, wait_seconds, seconds = samples + count, wait_seconds + waited, seconds + total
        if seconds:
            self._rates = samples / seconds, wait_seconds / seconds
        return {
            "samples_per_second": (self._rates[0], seconds),
            "data_wait": (self._rates[1], seconds),
        }
