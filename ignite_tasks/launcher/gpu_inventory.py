"""Which GPUs exist and which are busy, from NVML. It needs neither torch nor a CUDA context."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ignite_tasks.core.errors import UserError

# In a container, NVML does not list other containers' processes, but it counts their memory.
MAX_UNATTRIBUTED_BYTES = 512 * 2**20


@dataclass(frozen=True)
class GpuInventory:
    """The GPUs that CUDA shows to this process.

    Attributes:
        uuids: One identifier per CUDA device index. It is the same in every process, whatever its
            CUDA_VISIBLE_DEVICES.
        is_order_known: False if CUDA may number the GPUs differently from NVML. Then `uuids` has
            every GPU of the machine.
    """

    uuids: list[str]
    is_order_known: bool = True


@contextmanager
def _open_nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def read_gpu_inventory() -> GpuInventory | None:
    """Return the visible GPUs, or None if NVML is unavailable."""
    import pynvml

    uuids, model_names = [], set()
    try:
        with _open_nvml() as nvml:
            for index in range(nvml.nvmlDeviceGetCount()):
                # CUDA does not number a GPU that a cgroup withholds.
                with suppress(nvml.NVMLError_NoPermission):
                    handle = nvml.nvmlDeviceGetHandleByIndex(index)
                    uuids.append(nvml.nvmlDeviceGetUUID(handle))
                    model_names.add(nvml.nvmlDeviceGetName(handle))
    except pynvml.NVMLError:
        return None
    # NVML sorts by PCI address. By default CUDA sorts by speed, and only then by PCI address.
    is_pci_order = len(model_names) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    entries = list_visible_entries()
    if not is_pci_order and (entries is None or any(map(str.isdecimal, entries))):
        return GpuInventory(uuids, is_order_known=False)
    return GpuInventory(uuids if entries is None else _resolve_entries(entries, uuids))


def list_visible_entries() -> list[str] | None:
    """Return the items of CUDA_VISIBLE_DEVICES, or None if it is not set."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if text is None else [entry.strip() for entry in text.split(",")]


def _resolve_entries(entries: list[str], uuids: list[str]) -> list[str]:
    """Read indices and UUID prefixes as CUDA does: an invalid entry ends the list."""
    resolved: list[str] = []
    for entry in entries:
        if entry.isdecimal():
            matches = uuids[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [entry]
        else:
            matches = [uuid for uuid in uuids if entry and uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in resolved:
            break
        resolved += matches
    return resolved


def list_busy_gpus(uuids: list[str]) -> list[str]:
    """Return those of `uuids` on which another process computes, or that have failed."""
    import pynvml

    try:
        with _open_nvml() as nvml:
            return [uuid for uuid in uuids if _is_busy(nvml, uuid)]
    except pynvml.NVMLError as error:
        raise UserError(f"-g auto cannot query the GPUs: NVML reports '{error}'.") from None


def _is_busy(nvml: Any, uuid: str) -> bool:
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
        compute_processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        if any(process.pid != os.getpid() for process in compute_processes):
            return True
        # Version 2 leaves out the memory that the driver reserves.
        used_bytes = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2).used
        graphics_processes = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    except nvml.NVMLError_GpuIsLost:
        return True
    # A desktop's memory, and a notebook's own, do not make the GPU busy.
    processes = [*compute_processes, *graphics_processes]
    attributed_bytes = sum(process.usedGpuMemory or 0 for process in processes)
    return used_bytes - attributed_bytes > MAX_UNATTRIBUTED_BYTES
