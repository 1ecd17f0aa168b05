"""Joins the ranks that torchrun, srun or `spawn` has started."""

import os
import platform
import re
import signal
from datetime import timedelta

import torch
from torch import distributed

from ignite_tasks.core import signals
from ignite_tasks.core.errors import RunError, StopRequested, UserError, format_truncated_list
from ignite_tasks.core.processes import set_parent_death_signal
from ignite_tasks.distributed.context import COLLECTIVE_TIMEOUT, DistributedContext
from ignite_tasks.distributed.devices import (
    CPU,
    check_gpus,
    count_slurm_tasks,
    format_visible_devices,
)

JOIN_TIMEOUT_VARIABLE = "IGNITE_TASKS_JOIN_TIMEOUT"
DEFAULT_JOIN_TIMEOUT = 600  # seconds
FIRST_SLURM_PORT = 15000


def join_ranks(gpus: list[int] | None, store_path: str | None = None) -> DistributedContext:
    """Create the process group that the environment describes.

    Args:
        gpus: The value of `-g`.
        store_path: A file in which the ranks meet. The default is MASTER_ADDR and MASTER_PORT.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun exits on a signal that it does not handle
        set_parent_death_signal(os.getppid(), signal.SIGTERM)
    if "RANK" in os.environ:  # torchrun's view counts, also inside a SLURM job
        os.environ.pop("SLURM_JOB_ID", None)
    else:
        _export_slurm_variables()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpu = _select_device(gpus)
    store = _wait_for_ranks(rank, world_size, store_path)
    if gpu != CPU:
        torch.cuda.set_device(gpu)
    distributed.init_process_group(
        "gloo" if gpu == CPU else "nccl",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=COLLECTIVE_TIMEOUT,
    )
    context = DistributedContext(gpu)
    context.attach_process_group()
    context.local_rank_count = context.gather(platform.node()).count(platform.node())
    return context


def _export_slurm_variables() -> None:
    environ = os.environ
    environ["RANK"], environ["LOCAL_RANK"] = environ["SLURM_PROCID"], environ["SLURM_LOCALID"]
    environ["WORLD_SIZE"] = str(count_slurm_tasks())
    nodes = environ.get("SLURM_STEP_NODELIST") or environ["SLURM_JOB_NODELIST"]
    environ.setdefault("MASTER_ADDR", parse_first_host(nodes))
    environ.setdefault("MASTER_PORT", str(FIRST_SLURM_PORT + int(environ["SLURM_JOB_ID"]) % 10000))


def parse_first_host(node_list: str) -> str:
    """The first name in a SLURM host list such as `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _select_device(gpus: list[int] | None) -> int:
    if gpus and (len(gpus) > 1 or gpus[0] == CPU):
        os.environ["CUDA_VISIBLE_DEVICES"] = format_visible_devices(gpus)
    if gpus and gpus[0] == CPU or not gpus and not torch.cuda.device_count():
        return CPU
    check_gpus([0])  # one rank must not fall back to the CPU on its own
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Local rank {local_rank} sees only {torch.cuda.device_count()} GPUs. Start one "
            "process per GPU, and let each see all GPUs of its node (--gpus-per-node in SLURM)."
        )
    return local_rank


def _wait_for_ranks(rank: int, world_size: int, store_path: str | None) -> distributed.Store:
    timeout = timedelta(seconds=float(os.environ.get(JOIN_TIMEOUT_VARIABLE, DEFAULT_JOIN_TIMEOUT)))
    store: distributed.Store | None = None
    # Python handlers cannot run while torch blocks, and there is no state to save yet.
    with signals.use_signal_handler(signals.list_stop_signals(), signal.SIG_DFL):
        if signals.received:
            raise StopRequested(signals.received)
        try:
            store = _open_store(rank, world_size, store_path, timeout)
            store.set(f"joined/{rank}", "")
            store.wait([f"joined/{other}" for other in range(world_size)], timeout)
        except (RuntimeError, ValueError) as error:
            raise RunError(_describe_join_failure(store, world_size, timeout, error)) from None
    store.set_timeout(COLLECTIVE_TIMEOUT)
    return store


def _open_store(
    rank: int, world_size: int, path: str | None, timeout: timedelta
) -> distributed.Store:
    if path:
        return distributed.FileStore(path, world_size)
    if missing := {"MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
        raise UserError(f"RANK and WORLD_SIZE are set, but not {' and '.join(sorted(missing))}.")
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = distributed.TCPStore(*address, world_size, is_server, timeout, wait_for_workers=False)
    # torchrun's store outlives a restart of its workers.
    return distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


def _describe_join_failure(
    store: distributed.Store | None, world_size: int, timeout: timedelta, error: Exception
) -> str:
    cause = str(error).partition("\n")[0]
    try:
        ranks = range(world_size) if store else ()
        missing = [rank for rank in ranks if store and not store.check([f"joined/{rank}"])]
    except RuntimeError:  # the rank that served the store has already exited
        missing = []
    if missing:
        cause = f"rank {format_truncated_list(missing)} of {world_size} did not arrive"
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    return (
        f"The ranks did not join within {timeout.total_seconds():g} s: {cause}. Check that each "
        f"was started and can reach {address}. {JOIN_TIMEOUT_VARIABLE} sets the timeout."
    )
