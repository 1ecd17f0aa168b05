"""Saving, checking and protecting a model's tensors."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import UserError, format_truncated_list
from ignite_tasks.core.protocols import Failure


def save_checkpoint(target: Path, value: Any) -> None:
    """Write a file that loads on any device with `weights_only=True`, or nothing at all."""
    with write_atomically(target) as partial:
        with partial.open("wb") as file:
            try:
                torch.save(move_to_cpu(value), file)
            except RuntimeError as error:
                # torch hides a failed write behind the error of closing its archive.
                raise error.__context__ or error from None
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise UserError(
                f"A state_dict holds "
                f"{format_truncated_list(unsafe)}, which {target.name} cannot store. "
                "Return only tensors, numbers, strings, lists and dicts."
            )


def move_to_cpu(value: Any, copy: bool = False) -> Any:
    """`value` with its tensors on the CPU and NumPy's numbers as Python's."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=copy)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        result = dict(value) if hasattr(value, "default_factory") else value.copy()
        for key, item in value.items():
            result[key] = move_to_cpu(item, copy)
        if hasattr(value, "_metadata"):  # the layer versions of a state dict
            result._metadata = value._metadata  # type: ignore[attr-defined]
        return result
    if type(value) in (list, tuple):
        return type(value)(move_to_cpu(item, copy) for item in value)
    return deepcopy(value) if copy else value


def build_loaded_mask(count: int, failures: Sequence[Failure]) -> torch.Tensor:
    """Which of a dataset's `count` samples have an output of `map`."""
    loaded = torch.ones(count, dtype=torch.bool)
    loaded[[failure.key for failure in failures]] = False
    return loaded


def list_materialized_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    """The detached parameters by name, without those of lazy layers that have not yet run."""
    named = model.named_parameters()
    return {name: value.detach() for name, value in named if not nn.parameter.is_lazy(value)}


def find_non_finite_parameters(model: nn.Module) -> list[str]:
    """A sum needs no temporary tensor, so only a non-finite sum is checked element by element."""
    named = list_materialized_parameters(model)
    sums_are_finite = torch.stack([value.sum().isfinite() for value in named.values()]).tolist()
    suspects = (name for name, is_finite in zip(named, sums_are_finite) if not is_finite)
    return [name for name in suspects if not named[name].isfinite().all()]


def compute_parameter_checksum(model: nn.Module) -> str:
    parameters = list_materialized_parameters(model).values()
    values = [p if p.is_floating_point() or p.is_complex() else p.float() for p in parameters]
    sums = [torch.stack([value.sum(), value.norm()]).real.double() for value in values]
    return hashlib.sha256(torch.stack(sums).cpu().numpy().tobytes()).hexdigest()


def hash_weights(model: nn.Module) -> str:
    """A digest of the names and all bytes of the state dict, equal on every device."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def get_network(model: nn.Module) -> nn.Module:
    """The network inside a loss wrapper such as Classifier."""
    network = getattr(model, "network", None)
    return network if isinstance(network, nn.Module) else model


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def set_training_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Set each module's mode, parents first. It calls `train()`, which a module may override."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode for the block. Each layer then gets its own mode back, so frozen BN stays so."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        set_training_modes(modes)


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes in the block do to buffers and to parameters without gradients."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    tensors = [buffer for _, _, buffer in buffers]
    tensors += [parameter for parameter in model.parameters() if not parameter.requires_grad]
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies):
                tensor.copy_(copy)


def clone_for_backward(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a buffer that backward needs, and that the same forward pass goes on to change.

    The compiler drops a plain clone(), and its backward pass then reads the changed original.
    """
    return _opaque_clone(tensor) if torch.compiler.is_compiling() else tensor.clone()


@torch.library.custom_op("ignite_tasks::opaque_clone", mutates_args=())
def _opaque_clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


_opaque_clone.register_fake(lambda tensor: torch.empty_like(tensor))
