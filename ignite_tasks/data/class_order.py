"""Matches the output rows of stored weights to a model's classes by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ignite_tasks.core.errors import DataError, format_truncated_list, print_note
from ignite_tasks.data.classes import ClassTable

HEAD_NAME = re.compile(r"(.*\.)?(\w*head|fc|\w*classifier|logits)(\..*)?")


def match_class_rows(
    state: dict[str, Any],
    stored_classes: Sequence[str],
    network: nn.Module,
    classes: Sequence[str],
    complete: bool,
    source: object,
) -> dict[str, Any]:
    """Return the tensors of the output layer, with one row for each of `classes`.

    Args:
        state: The stored tensors, under the keys of `network`.
        stored_classes: The classes that they were trained on.
        network: The module that will load them.
        classes: The classes of its outputs.
        complete: If False, a class that `stored_classes` lacks keeps its initial row.
        source: The file's name in messages.
    """
    table = ClassTable(stored_classes, str(source))
    rows = [table.find_index(name) for name in classes]
    unknown = [name for name, row in zip(classes, rows) if row is None]
    has_same_count = len(classes) == len(stored_classes)
    # Classes that are only numbers have no identity beyond their position.
    is_unnamed = any(all(map(str.isdecimal, names)) for names in (classes, stored_classes))
    is_new_task = not complete and unknown and (len(unknown) == len(rows) or not has_same_count)
    if rows == list(range(len(stored_classes))) or (unknown and is_unnamed) or is_new_task:
        return {}
    initial = {k.replace("_orig_mod.", ""): v for k, v in network.state_dict().items()}
    layers = _find_class_layers(state, len(stored_classes), initial, len(classes))
    if not layers:
        return {}
    if unknown and complete:
        raise DataError(
            f"{source} was not trained on the classes {format_truncated_list(unknown)}. Its "
            f"classes are {format_truncated_list(stored_classes)}."
        )
    if (head := _select_head(list(layers), network)) is None:
        raise DataError(
            f"{source} has its classes in another order, but any of "
            f"{format_truncated_list(layers)} could be the output layer. Name that layer `head`, "
            f"or set class_names to {format_truncated_list(stored_classes)}."
        )
    positions = [position for position, row in enumerate(rows) if row is not None]
    matched = {key: initial[key].detach().cpu().clone() for key in layers[head]}
    for key, tensor in matched.items():
        tensor[positions] = state[key][[row for row in rows if row is not None]].to(tensor)
    print_note(
        f"{source} lists its classes differently. {len(positions)} of the {len(classes)} rows of "
        f"`{head}` are matched by class name."
    )
    return matched


def _find_class_layers(
    state: Mapping[str, Any], stored_count: int, initial: Mapping[str, Any], count: int
) -> dict[str, list[str]]:
    """Return the keys of the tensors that have one row per class, by layer."""
    layers: dict[str, list[str]] = {}
    for key, tensor in initial.items():
        if not torch.is_tensor(stored := state.get(key)) or nn.parameter.is_lazy(tensor):
            continue
        if (stored.shape[:1], tensor.shape) == ((stored_count,), (count, *stored.shape[1:])):
            layers.setdefault(key.rpartition(".")[0], []).append(key)
    return layers


def _select_head(layers: list[str], network: nn.Module) -> str | None:
    """A hidden layer may have as many channels as there are classes."""
    if len(layers) == 1:
        return layers[0]
    named = [layer for layer in layers if HEAD_NAME.fullmatch(layer)]
    candidates = named or layers
    if len(candidates) == 1:
        return candidates[0]
    # In a Sequential, the order of registration is the order of execution.
    parent = network.get_submodule(candidates[-1].rpartition(".")[0])
    is_channel_mixing = isinstance(
        network.get_submodule(candidates[-1]), nn.Linear | nn.modules.conv._ConvNd
    )
    containers = (network, getattr(network, "network", None), *([parent] if named else []))
    is_ordered = any(isinstance(container, nn.Sequential) for container in containers)
    return candidates[-1] if is_ordered and is_channel_mixing else None
