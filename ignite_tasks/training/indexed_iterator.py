"""Training batches from a map-style dataset."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.errors import DataError, UserError, format_truncated_list, print_note
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.loader import BatchLoader, LoaderOptions
from ignite_tasks.data.read_ahead import ReadAhead
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.sampler import (
    BatchRequest,
    as_list,
    build_epoch_order,
    get_shard_slice,
    list_samplers,
)
from ignite_tasks.data.seeds import SeedDomain, derive_seed
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.training.iterator import TrainingIterator

MIN_TOLERATED_FAILURES = 10
TOLERATED_FAILURE_FRACTION = 0.05
PADDING_SAMPLES = 2  # BN in training mode needs more than one


class IndexedIterator(TrainingIterator):
    """Each epoch's order follows from the seed, so a resume loads none of the skipped batches."""

    def __init__(
        self,
        adapter: DatasetAdapter,
        experiment: Experiment,
        context: DistributedContext,
        options: LoaderOptions,
        max_batches: int | None,
        read_ahead: ReadAhead,
    ) -> None:
        super().__init__(adapter, experiment, context, options, max_batches)
        adapter.check_order_is_reachable()
        self.sample_count = len(adapter.dataset)
        if not self.sample_count:
            raise DataError("The training set is empty.")
        self._extra_loader, self._read_ahead = BatchLoader(adapter, options), read_ahead
        self._requests: list[BatchRequest] = []
        self._batches: Iterator[LoadedBatch] | None = None
        self._epoch_end = 0, 0  # the current epoch, and the iteration at which it ends
        self._failed_names: set[str] = set()
        samplers = list_samplers(getattr(adapter.data_loader, "batch_sampler", None))
        self._stateful_samplers = [part for part in samplers if hasattr(part, "state_dict")]
        self._sampler_states: list[Any] = []  # before the current epoch's order was drawn

    def count_epoch_updates(self) -> int:
        if self._requests and not self._max_batches:
            return len(self._requests)
        seed = derive_seed(self._experiment.seed, SeedDomain.EPOCH, self.epoch)
        return len(build_epoch_order(self.adapter, self.epoch, self._experiment.batchsize, seed))

    def start_epoch(self, iteration: int) -> None:
        if self._requests:
            return
        self._sampler_states = self._copy_sampler_states()
        self._requests = self._plan_epoch(self.epoch, advances_sampler=True)
        self.length = len(self._requests)
        if self.position >= self.length:
            raise UserError(
                f"The snapshot is {self.position} batches into an epoch that now has {self.length}."
            )
        self._epoch_end = self.epoch, iteration + self.length - self.position
        has_next_epoch = self.epoch + 1 != self._experiment.epoch
        next_epoch = self.loader, partial(self._plan_epoch, self.epoch + 1)
        self._read_ahead.start_epoch(next_epoch if has_next_epoch else None)

    def fetch_batch(self) -> LoadedBatch:
        if self._batches is None:
            remaining = self._requests[self.position :]
            self._batches = self.loader.read_pass(remaining, self._read_ahead.prefetch_next_pass)
        return self._receive_batch(self._batches, self._requests[self.position])

    def _receive_batch(self, batches: Iterator[LoadedBatch], request: BatchRequest) -> LoadedBatch:
        batch = self._context.synchronize_after(batches.__next__)
        if batch.failures:
            self._count_failures(batch)
        is_padding = request.position < 0
        return batch.as_padding() if is_padding else batch

    def end_epoch(self) -> None:
        if self.position != self.length:
            self.loader.close()
        super().end_epoch()
        self._requests, self._batches, self._read_ahead.is_between_epochs = [], None, True

    def read_extra_batches(self, count: int, iteration: int) -> Iterator[LoadedBatch]:
        plan = partial(self._plan_extra_batches, min(count, self._max_batches or count))
        # At an epoch's end, these are batches of the kind that has just been trained on.
        requests = plan(max(0, self.epoch - (self.position == 0)), iteration)
        batches = self._read_ahead.read_pass(
            self._extra_loader, requests, lambda: plan(*self._epoch_end)
        )
        return (self._receive_batch(batches, request) for request in requests)

    def _plan_extra_batches(self, count: int, epoch: int, iteration: int) -> list[BatchRequest]:
        seed = self._experiment.seed
        seeds = (derive_seed(seed, SeedDomain.EXTRA, iteration, index) for index in range(count))
        passes = (self._plan_pass(pass_seed, epoch, count) for pass_seed in seeds)
        return list(itertools.islice(itertools.chain.from_iterable(passes), count))

    def _plan_epoch(self, epoch: int, advances_sampler: bool = False) -> list[BatchRequest]:
        seed = derive_seed(self._experiment.seed, SeedDomain.EPOCH, epoch)
        return self._plan_pass(seed, epoch, advances_sampler=advances_sampler)

    def _copy_sampler_states(self) -> list[Any]:
        return [copy.deepcopy(sampler.state_dict()) for sampler in self._stateful_samplers]

    def _plan_pass(
        self, seed: int, epoch: int, limit: int | None = None, advances_sampler: bool = False
    ) -> list[BatchRequest]:
        experiment, rank, world_size = (
            self._experiment,
            self._context.rank,
            self._context.world_size,
        )
        order = build_epoch_order(self.adapter, epoch, experiment.batchsize, seed, advances_sampler)
        # A dataset with its own order may mix kinds of keys, so a batch supplies its replacements.
        all_keys = None if self.adapter.has_own_order else range(len(self.adapter.dataset))
        requests, position = [], 0
        for batch in order[: self._max_batches or limit]:
            keys: Any = batch if isinstance(batch, np.ndarray) else as_list(batch)
            if not len(keys):
                raise UserError(
                    f"The dataset's order() or sampler gave an empty batch in epoch {epoch}."
                )
            shard = get_shard_slice(len(keys), rank, world_size)
            start, part_count = (
                position + shard.start,
                experiment.count_micro_batches(len(keys), world_size),
            )
            if shard.start == shard.stop:  # a short batch leaves this rank without samples
                shard, start, part_count = slice(PADDING_SAMPLES), -PADDING_SAMPLES, 1
            requests.append(
                BatchRequest(
                    keys[shard], seed, start, len(keys), part_count, all_keys or as_list(keys)
                )
            )
            position += len(keys)
        return requests

    def _count_failures(self, batch: LoadedBatch) -> None:
        for failure in batch.failures:
            if failure.name not in self._failed_names:
                self._failed_names.add(failure.name)
                print_note(f"Replaced in training: {failure.name} ({failure.reason})")
        limit = self.adapter.max_failures
        if limit is None:
            limit = max(MIN_TOLERATED_FAILURES, int(TOLERATED_FAILURE_FRACTION * self.sample_count))
        if len(self._failed_names) > limit:
            raise DataError(
                f"{len(self._failed_names)} training files cannot be read, over the limit of "
                f"{limit}: {format_truncated_list(sorted(self._failed_names))}. Repair or remove "
                "them, or set `max_failures` on the dataset."
            )

    def invalidate_copies(self) -> None:
        if self.loader.has_copies:
            self._batches = None
            self.loader.close()
        self._extra_loader.close()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "size": self.sample_count,
            "epoch": self.epoch,
            "position": self.position,
        }
        state["samplers"] = self._sampler_states if self._requests else self._copy_sampler_states()
        dataset = self.adapter.dataset
        return state | ({"dataset": dataset.state_dict()} if hasattr(dataset, "state_dict") else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("size") != self.sample_count:
            raise DataError(
                f"The training set has {self.sample_count} samples, but the snapshot was taken "
                f"with {state.get('size', 'a stream')}. Restore the data, or start a new run with "
                "--set "
                "weights=..."
            )
        self.epoch, self.position = state["epoch"], state["position"]
        for sampler, sampler_state in zip(self._stateful_samplers, state["samplers"]):
            sampler.load_state_dict(sampler_state)
        if "dataset" in state:
            self.adapter.dataset.load_state_dict(state["dataset"])
        self._requests, self._batches = [], None
        self._read_ahead.is_between_epochs = self.position == 0

    def close(self) -> None:
        super().close()
        self._extra_loader.close()
