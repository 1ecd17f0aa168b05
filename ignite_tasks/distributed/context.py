"""This process's device and rank, and the collectives that the ranks run on the host."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from ignite_tasks.core import signals
from ignite_tasks.core.errors import RESUMABLE_ERRORS, LoaderError, RunError, StopRequested
from ignite_tasks.core.processes import count_usable_cores
from ignite_tasks.distributed.devices import CPU

# Long, for a rank that downloads or compiles. The heartbeat detects one that has exited.
COLLECTIVE_TIMEOUT = timedelta(days=7)
HEARTBEAT_TIMEOUT = timedelta(minutes=10)
HEARTBEAT_SECONDS = 1.0
GRACE_SECONDS = 10.0
MAX_DEFAULT_WORKERS = 32


class DistributedContext:
    """One process, until `attach_process_group` makes it one rank of several.

    Args:
        gpu: The index of its CUDA device, or -1 for the CPU.
    """

    def __init__(self, gpu: int = CPU) -> None:
        self.device = torch.device("cpu") if gpu == CPU else torch.device("cuda", gpu)
        self.rank, self.world_size, self.local_rank_count = 0, 1, 1
        self.synchronized_time = 0.0  # the latest `elapsed_time` of any rank at `synchronize`
        self._start_time = time.perf_counter()
        self._host_group: Any = None  # gloo, so that these collectives never wait for a GPU
        self._is_exiting = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def attach_process_group(self) -> None:
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        self._host_group = distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        group = distributed.new_group(backend="gloo", timeout=HEARTBEAT_TIMEOUT)
        self._heartbeat = threading.Thread(target=self._run_heartbeat, args=[group], daemon=True)
        self._heartbeat.start()

    def _run_heartbeat(self, group: Any) -> None:
        """Exit when another rank is lost, even if the main thread is in a GPU collective."""
        try:
            exiting_count = torch.zeros(1)
            while exiting_count < self.world_size:
                exiting_count.fill_(self._is_exiting.wait(HEARTBEAT_SECONDS))
                group.allreduce([exiting_count]).wait()
        except RuntimeError:
            time.sleep(GRACE_SECONDS)  # the main thread may be reporting the cause
            print(f"Error: rank {self.rank} has lost another rank.", file=sys.stderr, flush=True)
            os._exit(1)

    def destroy_process_group(self, exit_status: int) -> int:
        """Return `exit_status`. After a failure the other ranks may never answer, so exit now."""
        if self._heartbeat:
            if 0 < exit_status < 128:
                sys.stdout.flush()
                os._exit(exit_status)
            self._is_exiting.set()
            self._heartbeat.join()
            distributed.destroy_process_group()
        return exit_status

    def count_cores(self) -> int:
        """The cores for this rank. SLURM binds each task to its own."""
        is_bound = "SLURM_CPUS_PER_TASK" in os.environ and "SLURM_JOB_ID" in os.environ
        return max(1, count_usable_cores() // (1 if is_bound else self.local_rank_count))

    def get_default_worker_count(self) -> int:
        """The main process needs one core beside a GPU, and half of them without one."""
        cores = self.count_cores()
        return min(cores - 1 if self.device.type == "cuda" else cores // 2, MAX_DEFAULT_WORKERS)

    @property
    def elapsed_time(self) -> float:
        return time.perf_counter() - self._start_time

    def start_clock(self, elapsed_time: float) -> None:
        self._start_time = time.perf_counter() - elapsed_time

    def gather[T](self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value, self._host_group)
        return values

    def reduce_maximum(self, values: Iterable[float]) -> list[float]:
        """The element-wise maximum over the ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(list(values), dtype=torch.float64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self._host_group)
        return tensor.tolist()

    def run_on_rank_zero[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. All ranks get its result, or its error."""
        result: Any = None
        try:
            result = action() if self.rank == 0 else None
        except RunError as error:
            result = error
        result = self.gather(result)[0]
        if isinstance(result, RunError):
            raise result
        return result

    def synchronize_after[T](self, load: Callable[[], T]) -> T:
        """Return `load()`, unless any rank has received a stop signal or lost a loader.

        Then all ranks raise the same error, at a point where they can write a snapshot together.
        """
        result: Any = None
        failure = None
        try:
            result = None if signals.received else load()
        except RESUMABLE_ERRORS as error:
            failure = error if isinstance(error, LoaderError) else None
        local_state = signals.received, failure is not None, self.elapsed_time
        signal, has_failed, self.synchronized_time = self.reduce_maximum(local_state)
        if signal:
            raise StopRequested(int(signal))
        if has_failed:
            raise next(error for error in self.gather(failure) if error)
        return result

    def raise_if_stopped(self) -> None:
        self.synchronize_after(lambda: None)


@torch.no_grad()
def run_coalesced(collective: Callable[[Tensor], object], tensors: Iterable[Tensor]) -> None:
    """Apply an in-place collective to many tensors, with one call for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for group in by_dtype.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        collective(flat)
        for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group])):
            tensor.copy_(values.view(tensor.shape))


def broadcast_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    run_coalesced(lambda flat: distributed.broadcast(flat, 0), tensors)
