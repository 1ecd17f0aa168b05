"""Datasets that are a few tensors: they stay on the device and are indexed a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.sampler import BatchRequest, as_list, split_evenly

MAX_MEMORY_FRACTION = 0.25  # of the GPU's free memory
BATCHES_PER_TRANSFER = 256


def is_resident(adapter: DatasetAdapter) -> bool:
    """Whether indexing the tensors gives what indexing and collating the samples would."""
    dataset = adapter.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    return is_plain and adapter.collate is None


class ResidentReader:
    def __init__(self, dataset: Any, device: torch.device) -> None:
        self._rows: np.ndarray | None = None
        while isinstance(dataset, Subset):
            rows = np.asarray(dataset.indices)
            self._rows = rows if self._rows is None else rows[self._rows]
            dataset = dataset.dataset
        size = sum(tensor.nbytes for tensor in dataset.tensors)
        is_cuda = device.type == "cuda"
        is_too_large = is_cuda and size > MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        self.device = torch.device("cpu") if is_too_large else device
        self._tensors = [tensor.detach().to(self.device) for tensor in dataset.tensors]

    def read_batches(self, requests: Sequence[BatchRequest]) -> Iterator[LoadedBatch]:
        for start in range(0, len(requests), BATCHES_PER_TRANSFER):
            group = requests[start : start + BATCHES_PER_TRANSFER]
            keys = np.concatenate([np.asarray(request.keys, np.int64) for request in group])
            rows = torch.as_tensor(keys if self._rows is None else self._rows[keys])
            rows = rows.to(self.device, torch.int64, non_blocking=True)
            sizes = [len(request.keys) for request in group]
            for request, batch_rows in zip(group, rows.split(sizes)):
                yield _select_rows(self._tensors, batch_rows, request)


def index_tensors(dataset: Any, request: BatchRequest) -> LoadedBatch:
    """One batch from the dataset's current tensors, with nothing cached."""
    rows = as_list(request.keys)
    while isinstance(dataset, Subset):
        rows, dataset = [int(dataset.indices[row]) for row in rows], dataset.dataset
    tensors = [tensor.detach() for tensor in dataset.tensors]
    return _select_rows(tensors, torch.as_tensor(rows, device=tensors[0].device), request)


def _select_rows(
    tensors: list[torch.Tensor], rows: torch.Tensor, request: BatchRequest
) -> LoadedBatch:
    count = request.micro_batch_count
    groups = [rows] if count == 1 else split_evenly(rows, count)
    micro_batches = [tuple(tensor.index_select(0, group) for tensor in tensors) for group in groups]
    sizes = [group.shape[0] for group in groups]
    return LoadedBatch(micro_batches, sizes, request.global_batch_size, request.keys)
