"""The label of every sample of a dataset, read without its inputs where that is possible."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from ignite_tasks.core.errors import BadSample, UserError


def read_labels(dataset: Any, indices: list[int] | None = None) -> Tensor:
    """Return the last item of each readable sample, for `indices` or for all of them."""
    if isinstance(dataset, DataLoader):
        return read_labels(dataset.dataset)
    if isinstance(dataset, IterableDataset):
        raise UserError("The labels of an IterableDataset cannot be counted. List the weights.")
    indices = list(range(len(dataset))) if indices is None else indices
    if type(dataset) is Subset:
        return read_labels(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if type(dataset) is ConcatDataset:
        bounds = zip(dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes)
        parts = [(d, [i - start for i in indices if start <= i < end]) for d, start, end in bounds]
        return torch.cat([read_labels(*part) for part in parts if part[1]])
    if (labels := _get_listed_labels(dataset)) is not None:
        return torch.as_tensor(labels)[indices]
    items = []
    for index in indices:
        with suppress(BadSample):
            items.append(torch.as_tensor(dataset[index][-1]))
    return torch.stack(items)


def _get_listed_labels(dataset: Any) -> Any:
    if hasattr(dataset, "list_labels"):
        return dataset.list_labels()
    folder_type = getattr(sys.modules.get("torchvision.datasets"), "DatasetFolder", None)
    if folder_type and type(dataset).__getitem__ is folder_type.__getitem__:
        return None if dataset.target_transform else [label for _, label in dataset.samples]
    return None
