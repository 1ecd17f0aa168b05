"""Turns a request into a batch, in whichever process runs it."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from ignite_tasks.core.batches import as_batch
from ignite_tasks.core.errors import BadSample, DataError, format_truncated_list
from ignite_tasks.core.protocols import Batch, Failure
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.sampler import BatchRequest, as_list, split_evenly
from ignite_tasks.data.seeds import derive_seed, seed_all
from ignite_tasks.data.watchdog import ReadWatchdog

MAX_REPLACEMENT_ATTEMPTS = 20


class LoadedBatch(NamedTuple):
    """One rank's shard of a batch."""

    micro_batches: list[Batch]
    sizes: list[int]
    global_batch_size: int
    keys: Sequence[Any]
    failures: Sequence[Failure] = ()
    stream_state: Any = None  # a stream's position after this batch

    def as_padding(self) -> "LoadedBatch":
        """A batch of weight 0, for a rank without samples that must still run the collectives."""
        return self._replace(micro_batches=self.micro_batches[:1], sizes=[0], keys=(), failures=())


def collate_samples(
    adapter: DatasetAdapter, samples: list[Any], micro_batch_count: int
) -> tuple[list[Batch], list[int]]:
    """The micro-batches and their sizes."""
    groups, collate = split_evenly(samples, micro_batch_count), adapter.collate or default_collate
    return [as_batch(collate(group)) for group in groups], [len(group) for group in groups]


class BatchReader:
    """Reads a map-style dataset. Each sample has its own seed, whichever process loads it."""

    def __init__(self, adapter: DatasetAdapter, watchdog: ReadWatchdog) -> None:
        self._adapter, self._watchdog = adapter, watchdog
        self._generators = adapter.generators

    def read_batch(self, request: BatchRequest) -> LoadedBatch:
        samples, keys = [], []
        failures: list[Failure] = []
        for position, key in enumerate(as_list(request.keys), start=request.position):
            seed = derive_seed(request.seed, position)
            if result := self._read_sample(key, seed, request.replacement_keys, failures):
                keys.append(result[0])
                samples.append(result[1])
        self._watchdog.end_samples()
        collated = collate_samples(self._adapter, samples, request.micro_batch_count)
        return LoadedBatch(*collated, request.global_batch_size, keys, failures)

    def _read_sample(
        self, key: Any, seed: int, replacement_keys: Sequence[Any] | None, failures: list[Failure]
    ) -> tuple[Any, Any] | None:
        """The key that was read and its sample, or None if it failed and has no replacement."""
        for _ in range(MAX_REPLACEMENT_ATTEMPTS):
            seed_all(seed, generators=self._generators)
            self._watchdog.start_sample(key)
            try:
                return key, self._adapter.dataset[key]
            except BadSample as error:
                failures.append(Failure(key, error.name, error.reason))
            if replacement_keys is None:
                return None
            seed = derive_seed(seed)
            key = random.Random(seed).choice(replacement_keys)
        attempts = failures[-MAX_REPLACEMENT_ATTEMPTS:]
        names = dict.fromkeys(f"{failure.name} ({failure.reason})" for failure in attempts)
        raise DataError(
            f"No sample could be read in {len(attempts)} attempts: {format_truncated_list(names)}"
        )
