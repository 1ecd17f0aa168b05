"""Nested batches: traversing them, and passing them to a function."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ignite_tasks.core.errors import UserError, format_truncated_list
from ignite_tasks.core.protocols import Batch


def as_batch(value: Any) -> Batch:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested mappings, sequences and dataclasses, with `function` applied to the rest."""
    if isinstance(value, Tensor | PackedSequence):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_leaves(function, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_leaves(function, getattr(value, field.name))
            object.__setattr__(instance, field.name, item)
        return instance
    return function(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []

    def append_leaf(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(append_leaf, value)
    return leaves


def move_to_device(value: Any, device: torch.device) -> Any:
    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move_leaf, value)


def apply_device_transform(on_device: Callable[..., Any] | None, batch: Batch) -> Batch:
    """The batch as the model takes it."""
    return batch if on_device is None else as_batch(on_device(*batch))


def bind_batch(
    function: Callable[..., Any], batch: Batch, *leading: Any
) -> tuple[Batch, Mapping[str, Any]]:
    """The positional and keyword arguments that pass `batch` to `function`, after `leading`.

    A batch that is one mapping becomes keywords if the function has parameters of those names.
    """
    if len(batch) != 1 or not isinstance(batch[0], Mapping):
        return (*leading, *batch), {}
    if isinstance(function, nn.Module):
        function = getattr(function, "_orig_mod", function).forward  # through torch.compile
    signature, mapping = inspect.signature(function), batch[0]
    try:
        signature.bind(*leading, **mapping)
    except TypeError as error:
        names = list(signature.parameters)[len(leading) :]
        if len(names) > 1 and any(name in mapping for name in names):
            raise UserError(
                f"The batch has the keys {format_truncated_list(mapping, 20)}, which match only "
                f"some parameters of {getattr(function, '__qualname__', function)}: {error}."
            ) from None
        return (*leading, mapping), {}
    return leading, mapping


def call_with_batch(function: Callable[..., Any], batch: Batch, *leading: Any) -> Any:
    arguments, keywords = bind_batch(function, batch, *leading)
    return function(*arguments, **keywords)
