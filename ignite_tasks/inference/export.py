"""The `export` command's work."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import UserError, print_note
from ignite_tasks.core.tensors import get_network, save_checkpoint
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.inference.onnx_export import ExportRunner, export_onnx
from ignite_tasks.inference.run_classes import DATASET_CLASSES, get_run_classes
from ignite_tasks.inference.trained_run import TrainedRun


def export_run(trained: TrainedRun, target: Path) -> None:
    """Write the bare network with its class names and preprocessing.

    Args:
        trained: The run and its weights.
        target: A file whose suffix selects the format: .onnx, .safetensors, or else `torch.save`.
    """
    target = target.absolute()
    if target.resolve().parent == trained.run.path and target.exists():
        raise UserError(f"{target} belongs to the run. Export under another name.")
    if not target.parent.is_dir():
        raise UserError(f"There is no directory {target.parent}.")
    with trained.open_runner(DistributedContext(), 0, ExportRunner) as run:
        if target.suffix.lower() == ".onnx":
            export_onnx(run, target)
            return
        get_weights = getattr(run.model, "exported_weights", get_network(run.model).state_dict)
        weights = {
            key.replace("_orig_mod.", ""): v.contiguous() for key, v in get_weights().items()
        }
        preprocessing = run.list_adapters()[0].preprocessing
        fields = {k: v for k, v in run.experiment.learned.items() if k != DATASET_CLASSES}
        fields |= {"classes": get_run_classes(run), "preprocessing": preprocessing}
    if preprocessing is None:
        print_note(
            "The dataset does not describe its `preprocessing`, so the file does not either."
        )
    if target.suffix.lower() == ".safetensors":
        _save_safetensors(target, weights, fields)
    else:
        save_checkpoint(target, {"state_dict": weights, **fields})


def _save_safetensors(target: Path, weights: dict[str, Tensor], fields: dict[str, Any]) -> None:
    metadata = {name: json.dumps(value) for name, value in fields.items()} | {"format": "pt"}
    copies = {key: tensor.clone() for key, tensor in weights.items()}  # it refuses shared tensors
    with write_atomically(target) as partial:
        partial.write_bytes(save(copies, metadata))
