"""torch's process-wide settings, and the precision of a run."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ignite_tasks.distributed.context import DistributedContext

CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


class Precision(NamedTuple):
    device: torch.device
    half_dtype: torch.dtype | None  # None is float32

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self.half_dtype is None:
            return nullcontext()
        # Cached casts would outlive a captured graph, and go stale when a forward moves weights.
        return torch.autocast(self.device.type, self.half_dtype, enabled, cache_enabled=False)


def select_precision(name: str, device: torch.device) -> Precision:
    """A CPU without instructions for the half-precision type is faster in float32."""
    dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[name]
    if device.type == "cpu" and not (name == "bf16" and torch.cpu._is_avx512_bf16_supported()):
        dtype = None
    return Precision(device, dtype)


@contextmanager
def use_device(context: DistributedContext, deterministic: bool = False) -> Iterator[None]:
    """Select the device, the thread count and the kind of kernels for the block."""
    with ExitStack() as stack:
        if deterministic:
            if CUBLAS_VARIABLE not in os.environ:
                os.environ[CUBLAS_VARIABLE] = ":4096:8"
                stack.callback(os.environ.pop, CUBLAS_VARIABLE)
            was_enabled = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, was_enabled)
            torch.use_deterministic_algorithms(True)
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not deterministic
        if context.device.type == "cuda":
            torch.cuda.init()
            stack.enter_context(torch.cuda.device(context.device))
        if "OMP_NUM_THREADS" not in os.environ:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(torch.get_num_threads(), context.count_cores()))
        yield
