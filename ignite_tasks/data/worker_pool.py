"""Loader processes, on top of DataLoader. All use of its private members is here."""

import gc
import multiprocessing.util
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as worker_module

from ignite_tasks.core.errors import LoaderError, RunError
from ignite_tasks.core.memory import pause_garbage_collector, release_freed_memory
from ignite_tasks.core.processes import block_stop_signals, set_parent_death_signal
from ignite_tasks.core.signals import use_signal_handler
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.watchdog import POLL_SECONDS, ReadWatchdog

PREFETCH_FACTOR = 2  # batches in progress per process
LIKELY_CAUSES = {
    -signal.SIGKILL: "The system probably ran out of memory: lower -l, or request more memory.",
    -signal.SIGBUS: "Shared memory is probably full: enlarge /dev/shm (--shm-size), or lower -l.",
    -signal.SIGSEGV: "A library probably crashed on that input.",
    -signal.SIGABRT: "A library probably crashed on that input.",
}


class _RequestServer:
    """The dataset and the sampler of the DataLoader."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.requests: Iterable[Any] = ()
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.requests)

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._read(request)
        except RunError as error:
            return error  # if raised, DataLoader would wrap its message in a traceback
        except BaseException:  # as text, because DataLoader hangs on a type that it cannot pickle
            return RuntimeError(f"A loader process failed:\n{traceback.format_exc().rstrip()}")


@contextmanager
def use_worker_info(index: int, count: int, seed: int, dataset: Any) -> Iterator[None]:
    """Make `get_worker_info()` describe process `index` of `count`, or give None if that is 0."""
    previous = get_worker_info()
    info = worker_module.WorkerInfo(id=index, num_workers=count, seed=seed, dataset=dataset)
    worker_module._worker_info = info if count else None
    try:
        yield
    finally:
        worker_module._worker_info = previous


class WorkerPool:
    """Forked processes that serve one pass at a time. Request i goes to process i mod their count.

    Args:
        read: Turns a request into a batch.
        adapter: The dataset that `read` reads.
        worker_count: The number of processes.
        watchdog: Has a slot for each process.
        pin_memory: Whether the batches go to a GPU.
    """

    def __init__(
        self,
        read: Callable[[Any], Any],
        adapter: DatasetAdapter,
        worker_count: int,
        watchdog: ReadWatchdog,
        pin_memory: bool,
    ) -> None:
        self._server, self._adapter, self._watchdog = _RequestServer(read), adapter, watchdog
        self._parent_pid = os.getpid()
        self._iterator: Any = None
        with warnings.catch_warnings(action="ignore"):  # about more processes than cores
            self._loader: DataLoader[Any] = DataLoader(
                self._server,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._server,
                collate_fn=lambda batch: batch,
                num_workers=worker_count,
                prefetch_factor=PREFETCH_FACTOR,
                persistent_workers=True,
                pin_memory=pin_memory,
                timeout=POLL_SECONDS,
                # A spawned process would import the experiment without its --set values.
                multiprocessing_context="fork",
                worker_init_fn=self._initialize_worker,
                generator=torch.Generator(),  # or each pass would draw from the global one
            )

    def _initialize_worker(self, index: int) -> None:
        set_parent_death_signal(self._parent_pid)
        gc.freeze()  # the collector then never visits inherited objects, whose pages stay shared
        gc.enable()
        self._watchdog.slot_index = index
        object.__setattr__(get_worker_info(), "dataset", self._adapter.dataset)
        if self._adapter.worker_init_fn:
            self._adapter.worker_init_fn(index)

    def start_pass(self, requests: Iterable[Any]) -> None:
        """Start on `requests`, discarding the rest of the pass before."""
        self._server.requests = requests
        iterator = self._iterator
        if iterator is not None and (iterator._tasks_outstanding or self._list_dead_workers()):
            self.close()  # resetting would wait for those batches, without a watchdog
        with warnings.catch_warnings(action="ignore"):  # also about forking with threads
            if self._iterator is None:
                self._fork_workers()
            else:
                self._iterator._timeout = 0  # a busy machine may delay the acknowledgements
                iter(self._loader)
                self._iterator._timeout = POLL_SECONDS

    def _fork_workers(self) -> None:
        release_freed_memory()  # or the children would keep it once this process has reused it
        multiprocessing.util.get_temp_dir()  # created here, or a killed child would leave its own
        had_handler = signal_handling._SIGCHLD_handler_set
        with (
            use_signal_handler([signal.SIGCHLD], signal.getsignal(signal.SIGCHLD)),
            block_stop_signals(),
            pause_garbage_collector(),
        ):
            self._iterator = iter(self._loader)
        self._iterator._timeout = POLL_SECONDS
        # DataLoader's SIGCHLD handler would raise in the middle of an update, where no snapshot
        # can be taken. `receive_batch` detects a dead process instead.
        signal_handling._SIGCHLD_handler_set = had_handler
        signal_handling._remove_worker_pids(id(self._iterator))
        self._iterator._worker_pids_set = False
        # At exit, multiprocessing would wait for its SIGTERM, which these processes block.
        for worker in self._iterator._workers:
            multiprocessing.util.Finalize(worker, worker._popen.kill, exitpriority=0)

    def receive_batch(self) -> Any:
        start_time = time.monotonic()
        while True:
            try:
                result = next(self._iterator)
            except (RuntimeError, OSError, EOFError) as error:
                self._raise_if_worker_died()
                if not str(error).startswith("DataLoader timed out"):
                    raise
                self._watchdog.check_progress(start_time)
            else:
                if isinstance(result, Exception):
                    raise result
                return result

    def _list_dead_workers(self) -> list[tuple[int, Any]]:
        workers = enumerate(self._iterator._workers)
        return [(index, worker) for index, worker in workers if worker.exitcode is not None]

    def _raise_if_worker_died(self) -> None:
        for index, worker in self._list_dead_workers():
            code, sample = worker.exitcode, self._watchdog.describe_slot(index)
            outcome = f"was killed by {signal.Signals(-code).name}" if code < 0 else "exited"
            activity = f" while it read {sample}" if sample else ""
            cause = LIKELY_CAUSES.get(code, "")
            message = f"Loader process {worker.pid} {outcome}{activity}. {cause}"
            raise LoaderError(message.rstrip()) from None

    def close(self) -> None:
        """Kill the processes. DataLoader would wait for them, and then send a blocked signal."""
        if (iterator := self._iterator) is not None:
            if hasattr(iterator, "_pin_memory_thread"):  # it must not be reading when a writer dies
                iterator._pin_memory_thread_done_event.set()
                iterator._worker_result_queue.put((None, None))
                iterator._pin_memory_thread.join(timeout=10)
            for worker in iterator._workers:
                worker.kill()
            # A killed process may hold this event's lock.
            iterator._workers_done_event = multiprocessing.get_context("fork").Event()
            iterator._shutdown_workers()
        self._iterator = self._loader._iterator = None
