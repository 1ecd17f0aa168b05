"""Reads one shard of an IterableDataset, in whichever process runs it."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from ignite_tasks.core.errors import DataError
from ignite_tasks.core.generators import get_generator_state, set_generator_states
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.reading import LoadedBatch, collate_samples
from ignite_tasks.data.seeds import derive_seed, seed_all
from ignite_tasks.data.watchdog import ReadWatchdog
from ignite_tasks.data.worker_pool import use_worker_info

_END = object()


class StreamRequest(NamedTuple):
    """Asks a shard for its next `batch_size` samples."""

    batch_size: int
    micro_batch_count: int = 1
    start: "StreamStart | None" = None  # in the shard's first request of a pass


class StreamStart(NamedTuple):
    pass_index: int
    seed: int
    shard_id: tuple[int, int]  # the rank, and the loader process within it
    state: dict[str, Any] | None  # the `stream_state` of the shard's last consumed batch


class StreamReader:
    """The `stream_state` of each batch is what continues the shard after that batch."""

    def __init__(self, adapter: DatasetAdapter, watchdog: ReadWatchdog) -> None:
        self._adapter, self._dataset, self._watchdog = adapter, adapter.dataset, watchdog
        self._generators = adapter.generators
        self._has_state = hasattr(self._dataset, "state_dict")
        self._start = StreamStart(0, 0, (0, 0), None)
        self._samples: Iterator[Any] | None = None
        self._position = 0
        self._worker_count: int = getattr(adapter.data_loader, "num_workers", 0)
        # The generators hold these only during a read, since the main process may share them.
        self._start_generator_states: list[Any] = []
        self._generator_states: list[Any] = []

    def read_batch(self, request: StreamRequest) -> LoadedBatch:
        self._start = request.start or self._start
        shard_index = self._start.shard_id[1]
        worker_seed = (self._start.seed >> 2) + shard_index
        samples: list[Any] = []
        with use_worker_info(shard_index, self._worker_count, worker_seed, self._dataset):
            if request.start:
                self._open_pass(request.start, worker_seed)
            else:
                set_generator_states(self._generators, self._generator_states)
            first_position = self._position
            while len(samples) < request.batch_size and (sample := self._read_sample()) is not _END:
                samples.append(sample)
        self._watchdog.end_samples()
        collated = collate_samples(self._adapter, samples, request.micro_batch_count)
        self._generator_states = list(map(get_generator_state, self._generators))
        keys = range(first_position, self._position)
        return LoadedBatch(*collated, len(samples), keys, stream_state=self._get_state())

    def _get_state(self) -> dict[str, Any]:
        """Without a `state_dict`, a pass is replayed, from the generator states at its start."""
        is_exhausted = self._samples is None
        is_replayed = not self._has_state and not is_exhausted
        return {
            "pass_index": self._start.pass_index,
            "position": self._position,
            "is_exhausted": is_exhausted,
            "dataset": copy.deepcopy(self._dataset.state_dict()) if self._has_state else None,
            "generators": self._start_generator_states if is_replayed else self._generator_states,
        }

    def _open_pass(self, start: StreamStart, worker_seed: int) -> None:
        state = start.state
        is_resumed = state is not None and state["pass_index"] == start.pass_index
        self._position, self._samples = 0, None
        set_epoch = getattr(self._dataset, "set_epoch", lambda _: None)
        if is_resumed:  # first, because it may reset the position that is then loaded
            set_epoch(start.pass_index)
        if state and state["dataset"] is not None and (is_resumed or state["is_exhausted"]):
            self._dataset.load_state_dict(copy.deepcopy(state["dataset"]))
        set_generator_states(self._generators, state["generators"] if state else ())
        self._start_generator_states = list(map(get_generator_state, self._generators))
        if state and is_resumed and (self._has_state or state["is_exhausted"]):
            self._position = state["position"]
            if state["is_exhausted"]:
                return
        if not is_resumed:
            set_epoch(start.pass_index)
        seed_all(worker_seed)
        self._samples = iter(self._dataset)
        while state and is_resumed and self._position < state["position"]:
            if self._read_sample() is _END:
                raise DataError(
                    f"The stream ended after {self._position} samples, but the snapshot was taken "
                    f"after {state['position']}. Restore the data, or start a new run."
                )

    def _read_sample(self) -> Any:
        if self._samples is None:
            return _END
        # A generator function runs up to its first `yield` here. As under DataLoader and DDP, its
        # shuffle is then the same on all ranks, and differs between a rank's processes.
        shard_id = self._start.shard_id[0 if self._position else 1 :]
        seed_all(derive_seed(self._start.seed, self._position, *shard_id))
        self._watchdog.start_sample(self._position)
        sample = next(self._samples, _END)
        if sample is _END and not self._position and self._start.state:
            # The state from the end of the previous pass has made the stream start at its end.
            self._samples = iter(self._dataset)
            sample = next(self._samples, _END)
        if sample is _END:
            self._samples = None
        else:
            self._position += 1
        return sample
