"""A table of a backbone's parameter and FLOP counts."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from extensions.extension import Extension
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.core.tensors import get_network
from ignite_tasks.temporal.backbone import Backbone


class ModelSummary(Extension):
    """Prints the backbone's size before training, and writes a table to `model_summary.txt`.

    FLOPs are those of the matrix products in one evaluation forward pass of one clip, with a
    multiply-accumulate counted as two.
    """

    read_only = True
    reads_checkpoints = False

    def __init__(self) -> None:
        self.trigger = lambda trainer: False

    def initialize(self, trainer: Trainer) -> None:
        network = get_network(trainer.model)
        if not isinstance(network, Backbone):
            raise UserError(
                f"ModelSummary requires a TimeSformer, Motionformer or XViT, "
                f"got {type(network).__name__}."
            )
        if trainer.rank != 0:
            return
        rows = summarize_network(network)
        lines = [f"{'module':<16}{'parameters':>16}{'FLOPs per clip':>20}"]
        lines += [f"{name:<16}{count:>16,}{flops:>20,}" for name, (count, flops) in rows.items()]
        with write_atomically(trainer.output("model_summary.txt")) as temporary_path:
            temporary_path.write_text("\n".join(lines) + "\n")
        parameter_count, flops = rows["total"]
        name = type(network).__name__
        print(f"{name}: {parameter_count:,} parameters, {flops / 1e9:.4g} GFLOPs per clip")


def summarize_network(network: Backbone) -> dict[str, tuple[int, int]]:
    """Return the parameter and FLOP counts of each top-level module, and their `total`."""
    # A copy on the meta device needs no memory, and leaves the network and the RNG unchanged.
    meta_parameters = {id(p): nn.Parameter(p.to("meta")) for p in network.parameters()}
    meta_network = copy.deepcopy(network, meta_parameters).eval().requires_grad_(False)
    shape = network.shape
    with FlopCounterMode(display=False) as counter:
        meta_network(torch.empty(1, 3, shape.frames, shape.size, shape.size, device="meta"))
    root_name = type(network).__name__
    flops = {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    rows = {}
    for name, module in network.named_children():
        suffixes = [f".{i}" for i in range(len(module))] if type(module) is nn.ModuleList else [""]
        module_flops = sum(flops.get(f"{root_name}.{name}{suffix}", 0) for suffix in suffixes)
        rows[name] = _count_parameters(module), module_flops
    if embeddings := list(network.parameters(recurse=False)):
        rows["embeddings"] = sum(parameter.numel() for parameter in embeddings), 0
    return rows | {"total": (_count_parameters(network), counter.get_total_flops())}


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
