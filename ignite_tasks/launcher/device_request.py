"""Translates `-g` and `--queue` into the queue's device identifiers, and back."""

import re
from dataclasses import dataclass

from ignite_tasks.core.errors import UserError
from ignite_tasks.launcher.gpu_inventory import (
    list_busy_gpus,
    list_visible_entries,
    read_gpu_inventory,
)

CPU_DEVICE = "cpu"


@dataclass(frozen=True)
class DeviceRequest:
    """The devices that a run asks the queue for.

    Attributes:
        devices: Identifiers. With `auto_count`, they are in the order of CUDA's device indices.
        auto_count: How many free GPUs `-g auto` asks for; None if the run needs all of `devices`.
    """

    devices: list[str]
    auto_count: int | None = None

    def list_busy_devices(self) -> list[str]:
        return list_busy_gpus(self.devices) if self.auto_count else []

    def get_indices(self, granted_devices: list[str]) -> list[int]:
        return [self.devices.index(device) for device in granted_devices]


def parse_auto_count(text: str | None) -> int | None:
    """Return N for `-g auto:N`, 1 for `-g auto`, and None for any other value of `-g`."""
    if text is None or not text.startswith("auto"):
        return None
    if not (match := re.fullmatch(r"auto(?::([1-9][0-9]*))?", text)):
        raise UserError(f"-g takes auto, or auto:N with N >= 1, got {text!r}.")
    return int(match[1] or 1)


def request_free_gpus(gpu_count: int) -> DeviceRequest:
    """Build the request of `-g auto:gpu_count`."""
    inventory = read_gpu_inventory()
    if inventory is None:
        raise UserError("-g auto needs an NVIDIA driver, and NVML found none. -g -1 is the CPU.")
    if not inventory.is_order_known:
        raise _build_order_error()
    if any(uuid.startswith("MIG-") for uuid in inventory.uuids):
        raise UserError("-g auto does not support MIG instances. Use -g INDEX --queue.")
    if gpu_count > len(inventory.uuids):
        raise UserError(f"-g auto needs {gpu_count} GPUs, but {len(inventory.uuids)} are visible.")
    return DeviceRequest(inventory.uuids, gpu_count)


def request_devices(gpus: list[int] | None, is_queued: bool) -> DeviceRequest:
    """Build the request for explicit devices.

    Args:
        gpus: CUDA device indices, negative for the CPU, or None for GPU 0 if there is one.
        is_queued: Whether the run waits for the devices, or only announces that it holds them.
    """
    if gpus and gpus[0] < 0:
        return DeviceRequest([CPU_DEVICE])
    inventory = read_gpu_inventory()
    if inventory is None:  # no GPU, or another vendor's
        entries = dict(enumerate(list_visible_entries() or ()))
        devices = [f"gpu-{entries.get(index, index)}" for index in gpus or [0]]
        # Only torch can tell which of the two the default is.
        return DeviceRequest(devices if gpus else [*devices, CPU_DEVICE])
    if not inventory.is_order_known:
        if is_queued:
            raise _build_order_error()
        return DeviceRequest(inventory.uuids)
    # An index without a GPU is refused when the experiment is checked.
    uuids = [inventory.uuids[index] for index in gpus or [0] if index < len(inventory.uuids)]
    return DeviceRequest(uuids or [CPU_DEVICE])


def _build_order_error() -> UserError:
    return UserError(
        "This machine has GPUs of different models, so CUDA may number them differently from "
        "nvidia-smi. To queue for them, first run: export CUDA_DEVICE_ORDER=PCI_BUS_ID"
    )
