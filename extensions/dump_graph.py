"""The model's graph, for Graphviz."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from extensions.extension import PRIORITY_REPORT, Extension
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.batches import call_with_batch
from ignite_tasks.core.observation import split_weight
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.core.tensors import preserve_buffers


class DumpGraph(Extension):
    """Writes the autograd graph of the first update's loss to `cg.dot`.

    Args:
        filename: The file in the run directory.
    """

    priority = PRIORITY_REPORT
    read_only = True
    reads_checkpoints = False

    def __init__(self, filename: str = "cg.dot") -> None:
        self.filename = filename
        self._hook: RemovableHandle | None = None
        self._dot: str | None = None

    def initialize(self, trainer: Trainer) -> None:
        if trainer.iteration == 0 and not trainer.compiled and not trainer.has_custom_update:
            self._hook = trainer.model.register_forward_hook(self._record_graph)

    def trigger(self, trainer: Trainer) -> bool:
        return trainer.iteration == 1 and not trainer.has_custom_update

    def __call__(self, trainer: Trainer) -> None:
        if trainer.compiled:
            # A compiled graph is one opaque node, so run the model again, saving no activations.
            discard_activations = torch.autograd.graph.saved_tensors_hooks(
                lambda _: None, lambda x: x
            )
            batch = trainer.get_last_batch()
            with preserve_buffers(trainer.model), discard_activations, trainer.autocast():
                self._record_graph(trainer.model, batch, call_with_batch(trainer.model, batch))
        if trainer.rank == 0 and self._dot:
            with write_atomically(trainer.out / self.filename, durable=False) as partial:
                partial.write_text(self._dot)

    def finalize(self) -> None:
        if self._hook:
            self._hook.remove()

    def _record_graph(self, model: nn.Module, inputs: Any, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        loss = split_weight(loss)[0]
        if isinstance(loss, torch.Tensor) and loss.grad_fn:
            self._dot = format_dot(loss, model)
            self.finalize()


def format_dot(loss: torch.Tensor, model: nn.Module) -> str:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    node_ids: dict[Any, int] = {loss.grad_fn: 0}
    stack: list[Any] = [loss.grad_fn]
    lines = []
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            label = f"{names.get(id(node.variable), 'input')} {list(node.variable.shape)}"
            shape = "ellipse"
        else:
            label, shape = node.name().split("Backward")[0], "box"
        label = label.replace("\\", "\\\\").replace('"', '\\"')
        lines.append(f'  {node_ids[node]} [label="{label}", shape={shape}];')
        for source, _ in node.next_functions:
            if source is None:
                continue
            if source not in node_ids:
                node_ids[source] = len(node_ids)
                stack.append(source)
            lines.append(f"  {node_ids[source]} -> {node_ids[node]};")
    return "digraph model {\n" + "\n".join(lines) + "\n}\n"
