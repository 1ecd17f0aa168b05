"""This rank's batches for one pass over a dataset, with each sample in exactly one batch."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.loader import BatchLoader, LoaderOptions
from ignite_tasks.data.read_ahead import ReadAhead
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.sampler import BatchRequest, build_epoch_order
from ignite_tasks.data.stream import StreamCursor, check_ranks_differ
from ignite_tasks.distributed.context import DistributedContext

MAX_KEPT_LOADERS = 4


class BatchSource:
    """Keeps the loaders of the datasets that were read most recently."""

    def __init__(self, context: DistributedContext, options: LoaderOptions) -> None:
        self.options, self.read_ahead = options, ReadAhead()
        self._context = context
        self._loaders: OrderedDict[int, BatchLoader] = OrderedDict()

    def get_loader(self, dataset: Any) -> BatchLoader:
        loader = self._loaders.pop(id(dataset), None)
        self._loaders[id(dataset)] = loader or BatchLoader(DatasetAdapter(dataset), self.options)
        if len(self._loaders) > MAX_KEPT_LOADERS:
            self._loaders.popitem(last=False)[1].close()
        return self._loaders[id(dataset)]

    def iterate_rounds(
        self, loader: BatchLoader, batch_size: int, seed: int, max_batches: int | None
    ) -> Iterator[tuple[int, LoadedBatch | None]]:
        """The position of each batch's first sample, and the batch.

        All ranks run the same number of rounds, because each includes a collective. A rank that
        has no batch left gets None.
        """
        if loader.adapter.is_stream:
            return self._iterate_stream(loader, batch_size, seed, max_batches)
        return self._iterate_indexed(loader, batch_size, seed, max_batches)

    def _iterate_indexed(
        self, loader: BatchLoader, batch_size: int, seed: int, max_batches: int | None
    ) -> Iterator[tuple[int, LoadedBatch | None]]:
        context, adapter = self._context, loader.adapter
        if adapter.data_loader is None:
            keys = range(len(adapter.dataset))
            order: Any = [keys[start : start + batch_size] for start in keys[::batch_size]]
        else:
            order = build_epoch_order(adapter, 0, batch_size, seed)
        requests, position = [], 0
        for batch_keys in order[:max_batches]:
            requests.append(BatchRequest(batch_keys, seed, position, len(batch_keys)))
            position += len(batch_keys)
        shard = requests[context.rank :: context.world_size]
        batches = self.read_ahead.read_pass(loader, shard, lambda: shard)
        for index in range(math.ceil(len(requests) / context.world_size)):
            batch = context.synchronize_after(lambda: next(batches, None))
            yield shard[index].position if batch else 0, batch

    def _iterate_stream(
        self, loader: BatchLoader, batch_size: int, seed: int, max_batches: int | None
    ) -> Iterator[tuple[int, LoadedBatch | None]]:
        context, round_count = self._context, 0
        cursor = StreamCursor(loader, seed, context.rank, batch_size)
        while round_count != max_batches:
            batch = context.synchronize_after(cursor.read_batch)
            if not context.reduce_maximum([batch is not None])[0]:
                return
            if round_count == 0:
                check_ranks_differ(batch, context.gather)
            yield round_count * batch_size, batch
            round_count += 1

    def close(self) -> None:
        """Drop the loaders' copies of the datasets."""
        for loader in self._loaders.values():
            loader.close()
