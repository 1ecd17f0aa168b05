"""Which samples make up each batch, and which of them a rank takes."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.generators import preserve_generators
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.seeds import seed_all

type Order = Sequence[Sequence[Any]] | np.ndarray

MAX_EXTRA_BATCHES = 100_000  # beyond one for each sample, in an epoch of a DataLoader


class BatchRequest(NamedTuple):
    """One rank's shard of a batch."""

    keys: Sequence[Any]
    seed: int  # with `position`, it gives each sample's seed
    position: int  # of the first key, among all samples of the pass
    global_batch_size: int
    micro_batch_count: int = 1
    replacement_keys: Sequence[Any] | None = None  # for unreadable samples; None in evaluation


def build_shuffled_batches(size: int, batchsize: int, rng: np.random.Generator) -> np.ndarray:
    """Full batches that cover `size` indices. The last is filled from the permutation's start."""
    return np.resize(rng.permutation(size), (math.ceil(size / batchsize), batchsize))


def build_epoch_order(
    adapter: DatasetAdapter, epoch: int, batchsize: int, seed: int, advances_sampler: bool = False
) -> Order:
    """An epoch's batches. A sampler's own counters change only with `advances_sampler`."""
    rng = np.random.default_rng(seed)
    if not adapter.has_own_order:
        return build_shuffled_batches(len(adapter.dataset), batchsize, rng)
    with preserve_generators(adapter.generators):
        seed_all(seed, generators=adapter.generators)  # torch's samplers draw from these
        if adapter.data_loader is not None:
            order: Any = _sample_batches(adapter.data_loader, epoch, batchsize, advances_sampler)
        elif adapter.order is not None:
            order = adapter.order(epoch, batchsize, rng)
        order = order if isinstance(order, np.ndarray | list) else list(order)
    if not len(order):
        raise UserError(f"The dataset's order() or sampler gave no batches for epoch {epoch}.")
    return order


def list_samplers(batch_sampler: Any) -> list[Any]:
    """A batch sampler, and the sampler that it wraps if there is one."""
    inner = getattr(batch_sampler, "sampler", None)
    return [batch_sampler] if inner is None else [batch_sampler, inner]


def copy_batch_sampler(batch_sampler: Any) -> Any:
    """A shallow copy, which can be iterated without advancing the original's counters."""
    outer, *inner = map(copy.copy, list_samplers(batch_sampler))
    if inner:
        vars(outer)["sampler"] = inner[0]
    return outer


def _sample_batches(
    loader: DataLoader[Any], epoch: int, batchsize: int, advances_sampler: bool
) -> list[list[Any]]:
    batch_sampler: Any = loader.batch_sampler
    if loader.batch_size is not None:
        batch_sampler = BatchSampler(loader.sampler, batchsize, loader.drop_last)
    if not advances_sampler:
        batch_sampler = copy_batch_sampler(batch_sampler)
    samplers = list_samplers(batch_sampler)
    for sampler in samplers:
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
    sizes = [len(part) for part in (loader.dataset, samplers[-1]) if hasattr(part, "__len__")]
    limit = max(sizes) + MAX_EXTRA_BATCHES
    batches = [[as_list(key) for key in batch] for batch in itertools.islice(batch_sampler, limit)]
    if len(batches) == limit:
        raise UserError(
            f"The DataLoader's sampler gave over {limit:,} batches for one epoch, so it is "
            "probably "
            "endless. End its __iter__ after one pass; `stop_trigger` still sets the run's length."
        )
    return batches


def get_shard_slice(size: int, index: int, count: int) -> slice:
    """Shard `index` of `size` items that are divided into `count` nearly equal shards."""
    return slice(size * index // count, size * (index + 1) // count)


def split_evenly[T: Any](items: T, count: int) -> list[T]:
    """At most `count` slices of `items`, none of them empty."""
    shards = (items[get_shard_slice(len(items), index, count)] for index in range(count))
    return [shard for shard in shards if len(shard)]


def as_list(keys: Any) -> Any:
    """Keys as plain Python values, where an order gave an array or a tensor."""
    return keys.tolist() if hasattr(keys, "tolist") else keys
