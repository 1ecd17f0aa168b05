"""Serves requests for batches from one dataset."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ignite_tasks.core.batches import map_tensors, move_to_device
from ignite_tasks.core.generators import preserve_generators
from ignite_tasks.core.memory import limit_growth
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.reading import BatchReader, LoadedBatch
from ignite_tasks.data.resident import ResidentReader, index_tensors, is_resident
from ignite_tasks.data.sampler import BatchRequest
from ignite_tasks.data.stream_reader import StreamReader
from ignite_tasks.data.watchdog import ReadWatchdog
from ignite_tasks.data.worker_pool import PREFETCH_FACTOR, WorkerPool


class LoaderOptions(NamedTuple):
    device: torch.device
    worker_count: int
    timeout: float | None = None
    may_copy: bool = True  # False reads the dataset object itself, one batch at a time


class BatchLoader:
    """Reads one pass at a time: starting another ends the one before.

    Loader processes and the device hold copies of the dataset, until `close` drops them.
    """

    def __init__(self, adapter: DatasetAdapter, options: LoaderOptions) -> None:
        self.adapter, self._options = adapter, options
        self._is_resident = is_resident(adapter)
        self.worker_count = self._count_workers()
        self._pool: WorkerPool | None = None
        self._resident: ResidentReader | None = None
        self._unread_count = 0  # batches of the current pass
        self._queued_requests: Sequence[BatchRequest] = ()  # to start when that reaches 0
        self._prefetched_requests: Sequence[BatchRequest] = ()

    def _count_workers(self) -> int:
        count = self._options.worker_count if self._options.may_copy else 0
        count = max(count, 1) if self.adapter.worker_init_fn else count
        if not self.adapter.is_stream:
            return 0 if self._is_resident else count
        # A stream's order depends on its number of shards, so -l must not set that number.
        shard_count = getattr(self.adapter.data_loader, "num_workers", 0)
        return shard_count if shard_count > 1 else min(count, 1)

    def disable_copies(self) -> None:
        """Read the dataset object itself from now on, unless its DataLoader needs processes."""
        self.close()
        self._options = self._options._replace(may_copy=False)
        self.worker_count = self._count_workers()

    @property
    def has_copies(self) -> bool:
        return self._pool is not None or self._resident is not None

    def read_pass(
        self, requests: Sequence[BatchRequest], on_idle: Callable[[], None] | None = None
    ) -> Iterator[LoadedBatch]:
        """The batches on the device, in order. `on_idle` is called as the requests run out."""
        batches = self._start_pass(requests)
        for self._unread_count in reversed(range(len(requests))):
            batch = next(batches)
            if on_idle and self._unread_count < PREFETCH_FACTOR * self.worker_count:
                on_idle()
                on_idle = None
            if self._queued_requests:
                self.prefetch_pass(self._queued_requests)
            yield self._move_batch(batch)
            limit_growth()

    def read_stream(self, requests: Iterable[Any]) -> Iterator[LoadedBatch]:
        for batch in self._read_requests(requests):
            yield self._move_batch(batch)
            limit_growth()

    def can_prefetch(self) -> bool:
        """Otherwise an extension may yet change the dataset's files, or the order that it gives."""
        is_fixed = self.adapter.fixed_files and not self.adapter.has_own_order
        return bool(is_fixed and self.worker_count)

    def prefetch_pass(self, requests: Sequence[BatchRequest]) -> None:
        """Start on the next pass as soon as the current one has been read."""
        self._queued_requests = requests if self._unread_count else ()
        if not self._unread_count:
            self._get_pool().start_pass(requests)
            self._prefetched_requests = requests

    def _start_pass(self, requests: Sequence[BatchRequest]) -> Iterator[LoadedBatch]:
        prefetched, self._prefetched_requests = self._prefetched_requests, ()
        self._queued_requests = ()
        if self._is_resident and not self._options.may_copy:
            return (index_tensors(self.adapter.dataset, request) for request in requests)
        if self._is_resident:
            device = self._options.device
            self._resident = self._resident or ResidentReader(self.adapter.dataset, device)
            return self._resident.read_batches(requests)
        if prefetched and _list_positions(prefetched) == _list_positions(requests):
            return iter(self._get_pool().receive_batch, None)
        return self._read_requests(requests)

    def _read_requests(self, requests: Iterable[Any]) -> Iterator[LoadedBatch]:
        if self.worker_count:
            self._get_pool().start_pass(requests)
            return iter(self._get_pool().receive_batch, None)
        read, watchdog = self._build_reader()
        return (_read_in_main_process(read, watchdog, request) for request in requests)

    def _build_reader(self) -> tuple[Callable[[Any], LoadedBatch], ReadWatchdog]:
        describe = None if self.adapter.is_stream else self.adapter.describe
        watchdog = ReadWatchdog(describe, self.worker_count, self._options.timeout)
        reader = (StreamReader if self.adapter.is_stream else BatchReader)(self.adapter, watchdog)

        def read_batch(request: Any) -> LoadedBatch:
            try:
                # The update may share them, and must not depend on where batches are read.
                with preserve_generators(self.adapter.generators):
                    batch = reader.read_batch(request)
            except (StopIteration, SystemExit) as error:  # they would pass for a normal end
                raise RuntimeError(f"The dataset raised {type(error).__name__}.") from error
            if self.worker_count and self._options.device.type == "cuda":
                return batch._replace(
                    micro_batches=map_tensors(_make_pinnable, batch.micro_batches)
                )
            return batch

        return read_batch, watchdog

    def _get_pool(self) -> WorkerPool:
        if self._pool is None:
            (read, watchdog), is_cuda = self._build_reader(), self._options.device.type == "cuda"
            self._pool = WorkerPool(read, self.adapter, self.worker_count, watchdog, is_cuda)
        return self._pool

    def _move_batch(self, batch: LoadedBatch) -> LoadedBatch:
        device = self._options.device
        if device.type == "cpu" or self._resident and self._resident.device == device:
            return batch
        return batch._replace(micro_batches=move_to_device(batch.micro_batches, device))

    def close(self) -> None:
        """Drop all copies. A later pass makes new ones."""
        if self._pool:
            self._pool.close()
        self._pool = self._resident = None
        self._unread_count, self._queued_requests, self._prefetched_requests = 0, (), ()


def _make_pinnable(tensor: torch.Tensor) -> torch.Tensor:
    """`pin_memory` keeps the strides, and so cannot write an expanded tensor."""
    return (
        tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor
    )


def _list_positions(requests: Sequence[BatchRequest]) -> list[tuple[int, int, int]]:
    """In a dataset without its own order, these determine the keys."""
    return [(request.seed, request.position, len(request.keys)) for request in requests]


def _read_in_main_process(
    read: Callable[[Any], LoadedBatch], watchdog: ReadWatchdog, request: Any
) -> LoadedBatch:
    """Read with one thread, as a loader process does: the thread count changes rounding."""
    thread_count = torch.get_num_threads()
    if thread_count > 1:
        torch.set_num_threads(1)
    try:
        with watchdog.poll_main_thread():
            return read(request)
    finally:
        if thread_count > 1:
            torch.set_num_threads(thread_count)
