"""Replaces the NVML functions that query the driver. Error classes and constants stay real."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

RESERVED_BYTES = 600 * 2**20


@dataclass
class FakeGpu:
    uuid: str
    name: str = "A100"
    compute_bytes: dict[int, int] = field(default_factory=dict)  # by PID
    graphics_bytes: dict[int, int] = field(default_factory=dict)
    hidden_bytes: int = 0  # of processes in another container
    error_code: int | None = None


def install_fake_nvml(monkeypatch, gpu_count):
    """Return the list of fake GPUs, which a test may change at any time."""
    gpus = [FakeGpu(f"GPU-{letter * 8}") for letter in "abcdefgh"[:gpu_count]]

    def check_gpu(gpu):
        if gpu.error_code:
            raise pynvml.NVMLError(gpu.error_code)
        return gpu

    def list_processes(bytes_by_pid):
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in bytes_by_pid.items()]

    def get_memory_info(gpu, version=None):
        used = sum([*gpu.compute_bytes.values(), *gpu.graphics_bytes.values(), gpu.hidden_bytes])
        return SimpleNamespace(
            used=used if version == pynvml.nvmlMemory_v2 else used + RESERVED_BYTES
        )

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: check_gpu(gpus[index]),
        "nvmlDeviceGetHandleByUUID": lambda uuid: check_gpu({g.uuid: g for g in gpus}[uuid]),
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetMemoryInfo": get_memory_info,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: list_processes(gpu.compute_bytes),
        "nvmlDeviceGetGraphicsRunningProcesses": lambda gpu: list_processes(gpu.graphics_bytes),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return gpus
