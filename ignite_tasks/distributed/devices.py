"""The devices that `-g` selects."""

import os
import warnings

from ignite_tasks.core.errors import UserError, print_note

CPU = -1


def parse_gpus(text: str | None) -> list[int] | None:
    """One device index per process, or None for the default device."""
    if text is None:
        return None
    try:
        gpus = [int(part) for part in text.split(",")]
    except ValueError:
        gpus = []
    if not gpus or set(gpus) != {CPU} and (min(gpus) < 0 or len(set(gpus)) < len(gpus)):
        raise UserError(f"-g takes a GPU (0), different GPUs (0,1,2,3) or -1, not {text!r}.")
    return gpus


def check_gpus(gpus: list[int] | None) -> list[int]:
    """The devices to use. The check loads the driver, but allocates no GPU memory."""
    if gpus and gpus[0] == CPU:
        return gpus
    import torch

    count = torch.cuda.device_count()
    if gpus and max(gpus) >= count:
        present = f"has GPUs 0 to {count - 1}" if count else "has no GPU that torch can use"
        raise UserError(f"There is no GPU {max(gpus)}: this machine {present}. -g -1 is the CPU.")
    if count and (problem := _find_driver_problem()):
        if gpus:
            raise UserError(f"{problem} -g -1 is the CPU.")
        print_note(f"{problem} This run uses the CPU.")
        return [CPU]
    return gpus or [0 if count else CPU]


def _find_driver_problem() -> str | None:
    """NVML counts a GPU even if its driver is too old for this build of torch."""
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    cause = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
    return (
        f"There is a GPU, but its driver cannot start CUDA {torch.version.cuda}{cause}. Update the "
        "NVIDIA driver, or install a build of torch for an older CUDA."
    )


def format_visible_devices(gpus: list[int]) -> str:
    """The CUDA_VISIBLE_DEVICES under which local rank i finds `gpus[i]` as its device i."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if visible[0] and max(gpus) >= len(visible):
        raise UserError(f"There is no GPU {max(gpus)} in CUDA_VISIBLE_DEVICES={','.join(visible)}.")
    return ",".join(visible[gpu] if visible[0] else str(gpu) for gpu in gpus if gpu != CPU)


def is_launched_rank() -> bool:
    """Whether torchrun or srun has started this process as one of several."""
    environ = os.environ
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return int(environ["WORLD_SIZE"]) > 1
    # A batch script has the job's variables too, but without srun it is a single process.
    in_script = environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ
    return count_slurm_tasks() > 1 and "SLURM_PROCID" in environ and not in_script


def count_slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS") or 1)
