"""Training batches from an IterableDataset."""

import copy
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.batches import move_to_device
from ignite_tasks.core.errors import DataError, UserError
from ignite_tasks.core.tensors import move_to_cpu
from ignite_tasks.data.adapter import DatasetAdapter, is_equal
from ignite_tasks.data.loader import BatchLoader, LoaderOptions
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.sampler import get_shard_slice
from ignite_tasks.data.seeds import SeedDomain, derive_seed
from ignite_tasks.data.stream import StreamCursor, check_ranks_differ
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.training.iterator import TrainingIterator


class StreamIterator(TrainingIterator):
    """An epoch is one pass, or `epoch_length` updates across passes.

    A pass ends when every rank's shard has. Without `epoch_length`, one batch is read ahead, so
    that the last update of an epoch is known as such.
    """

    def __init__(
        self,
        adapter: DatasetAdapter,
        experiment: Experiment,
        context: DistributedContext,
        options: LoaderOptions,
        max_batches: int | None,
    ) -> None:
        super().__init__(adapter, experiment, context, options, max_batches)
        self._options = options
        self._epoch_length = max_batches or experiment.epoch_length
        self._cursor = self._build_cursor(
            self.loader, derive_seed(experiment.seed, SeedDomain.EPOCH)
        )
        self._consumed_state = self._cursor.state_dict()
        self._next_batch: LoadedBatch | None = None
        self._has_checked_ranks = False
        self._dataset_state = self._copy_dataset_state()  # of the object, when it was last seen

    def _build_cursor(self, loader: BatchLoader, seed: int) -> StreamCursor:
        experiment, context = self._experiment, self._context
        shard = get_shard_slice(experiment.batchsize, context.rank, context.world_size)
        part_count = experiment.count_micro_batches(experiment.batchsize, context.world_size)
        return StreamCursor(loader, seed, context.rank, shard.stop - shard.start, part_count)

    def count_epoch_updates(self) -> int | None:
        return self._experiment.epoch_length

    def start_epoch(self, iteration: int) -> None:
        self.length = self._epoch_length
        if self.length and self.position >= self.length:
            raise UserError(
                f"The snapshot is {self.position} updates into an epoch, past "
                f"epoch_length={self.length}."
            )

    def fetch_batch(self) -> LoadedBatch:
        if self._epoch_length:
            return self._read_across_passes(self._cursor)
        batch = self._next_batch or self._read_across_passes(self._cursor)
        self._next_batch = self._read_batch(self._cursor)
        if self._next_batch is None:
            self.length = self.position + 1
            self._cursor.start_next_pass()
            return batch._replace(stream_state=self._cursor.state_dict())
        return batch

    def _read_across_passes(self, cursor: StreamCursor) -> LoadedBatch:
        if (batch := self._read_batch(cursor)) is None:
            cursor.start_next_pass()
            if (batch := self._read_batch(cursor)) is None:
                raise DataError(
                    f"The training stream gave no batch at update {self.position} of epoch "
                    f"{self.epoch + 1}. Its __iter__ must start a new pass at each call."
                )
        return batch

    def _read_batch(self, cursor: StreamCursor) -> LoadedBatch | None:
        context = self._context
        batch = context.synchronize_after(cursor.read_batch)
        if cursor is self._cursor and not self.loader.worker_count:
            self._dataset_state = cursor.state_dict()["shards"][0]["dataset"]
        sizes = context.gather(len(batch.keys) if batch else 0)
        if not any(sizes):
            return None
        if not self._has_checked_ranks:
            check_ranks_differ(batch, context.gather)
            self._has_checked_ranks = True
        if not all(sizes):  # a rank whose shard has ended must still run the collectives
            is_donor = batch and context.rank == sizes.index(max(sizes))
            padding = batch.as_padding()._replace(stream_state=None) if batch and is_donor else None
            padding = next(filter(None, context.gather(padding and move_to_cpu(list(padding)))))
            batch = batch or LoadedBatch(*move_to_device(padding, context.device))
        assert batch
        return batch._replace(global_batch_size=sum(sizes), stream_state=cursor.state_dict())

    def advance_position(self, batch: LoadedBatch) -> None:
        self._consumed_state = batch.stream_state
        super().advance_position(batch)

    def end_epoch(self) -> None:
        if not self._epoch_length and self.position != self.length:  # it was terminated
            self._next_batch = None
            self._cursor.load_state_dict(self._consumed_state)
            self._cursor.start_next_pass()
            self._consumed_state = self._cursor.state_dict()
        super().end_epoch()

    def read_extra_batches(self, count: int, iteration: int) -> Iterator[LoadedBatch]:
        """They come from a forked copy, so that the stream's own position is unchanged."""
        options = self._options._replace(worker_count=1, may_copy=True)
        with closing(BatchLoader(self.adapter, options)) as loader:
            cursor = self._build_cursor(
                loader, derive_seed(self._experiment.seed, SeedDomain.EXTRA, iteration)
            )
            for _ in range(min(count, self._max_batches or count)):
                yield self._read_across_passes(cursor)

    def invalidate_copies(self) -> None:
        """A DataLoader's processes are renewed between passes, as under DataLoader itself."""
        state = self._cursor.state_dict()
        is_between_passes = all(
            s is None or s["pass_index"] != state["pass_index"] for s in state["shards"]
        )
        if is_between_passes:
            self.loader.close()
        previous, self._dataset_state = self._dataset_state, self._copy_dataset_state()
        if not isinstance(previous, dict):
            return
        # Otherwise the next pass or a resume would load values from before the extension ran.
        changes = {k: v for k, v in self._dataset_state.items() if not is_equal(v, previous.get(k))}
        for saved in (
            state,
            self._consumed_state,
            self._next_batch and self._next_batch.stream_state,
        ):
            for shard_state in filter(None, saved["shards"] if saved else ()):
                shard_state["dataset"].update(changes)

    def _copy_dataset_state(self) -> Any:
        return copy.deepcopy(getattr(self.adapter.dataset, "state_dict", lambda: None)())

    def state_dict(self) -> dict[str, Any]:
        cursors = self._context.gather(self._consumed_state)
        return {"epoch": self.epoch, "position": self.position, "cursors": cursors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        cursors, context = state.get("cursors", ()), self._context
        if len(cursors) != context.world_size:
            raise UserError(
                f"The snapshot holds the stream's position on {len(cursors)} ranks, so the run "
                f"cannot resume on {context.world_size}."
            )
        self.epoch, self.position, self._next_batch = state["epoch"], state["position"], None
        self._consumed_state = cursors[context.rank]
        if (shard_state := self._consumed_state["shards"][0]) and shard_state[
            "dataset"
        ] is not None:
            self.adapter.dataset.load_state_dict(
                copy.deepcopy(shard_state["dataset"])
            )  # for extensions
            self._dataset_state = self._copy_dataset_state()
        self._cursor.load_state_dict(self._consumed_state)
