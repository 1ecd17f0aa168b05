"""One rank's position in an IterableDataset."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ignite_tasks.core.batches import list_leaves
from ignite_tasks.core.errors import UserError
from ignite_tasks.data.loader import BatchLoader
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.seeds import derive_seed
from ignite_tasks.data.stream_reader import StreamRequest, StreamStart


class StreamCursor:
    """Takes batches from the shards in turn, as DataLoader does.

    Args:
        loader: Its processes are the shards.
        seed: From which each sample's seed is derived.
        rank: This process's rank.
        batch_size: Samples per batch on this rank.
        micro_batch_count: The parts into which a batch is split.
    """

    def __init__(
        self, loader: BatchLoader, seed: int, rank: int, batch_size: int, micro_batch_count: int = 1
    ) -> None:
        self._loader, self._seed, self._rank = loader, seed, rank
        self._request = StreamRequest(batch_size, micro_batch_count)
        self._drops_last = getattr(loader.adapter.data_loader, "drop_last", False)
        self.pass_index = self._next_shard = 0
        self._shard_states: list[Any] = [None] * max(1, loader.worker_count)
        self._batches: Iterator[LoadedBatch] | None = None

    def read_batch(self) -> LoadedBatch | None:
        """The next batch, or None at the end of the pass."""
        self._batches = self._batches or self._open_pass()
        while not all(map(self._is_exhausted, self._shard_states)):
            batch = next(self._batches)
            self._shard_states[self._next_shard] = batch.stream_state
            self._next_shard = (self._next_shard + 1) % len(self._shard_states)
            if len(batch.keys) >= (self._request.batch_size if self._drops_last else 1):
                return batch
        return None

    def _is_exhausted(self, state: Any) -> bool:
        return (
            state is not None and state["pass_index"] == self.pass_index and state["is_exhausted"]
        )

    def _open_pass(self) -> Iterator[LoadedBatch]:
        seed = derive_seed(self._seed, self.pass_index)
        starts = [
            StreamRequest(0, start=StreamStart(self.pass_index, seed, (self._rank, shard), state))
            for shard, state in enumerate(self._shard_states)
        ]
        # Requests go to the processes in turn from the first, so empty ones restore the turn.
        preamble = starts + [StreamRequest(0)] * self._next_shard
        requests = itertools.chain(preamble, itertools.repeat(self._request))
        return itertools.islice(self._loader.read_stream(requests), len(preamble), None)

    def start_next_pass(self) -> None:
        self.pass_index, self._next_shard, self._batches = self.pass_index + 1, 0, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "pass_index": self.pass_index,
            "next_shard": self._next_shard,
            "shards": list(self._shard_states),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["shards"]) != len(self._shard_states):
            raise UserError(
                f"The snapshot read the stream in {len(state['shards'])} shards, so its DataLoader "
                f"cannot change to num_workers={len(self._shard_states)}."
            )
        self.pass_index, self._next_shard = state["pass_index"], state["next_shard"]
        self._shard_states, self._batches = list(state["shards"]), None


def check_ranks_differ(batch: LoadedBatch | None, gather: Callable[[Any], list[Any]]) -> None:
    """Refuse a stream whose first batch is the same on every rank. All ranks must call it."""
    checksum = None
    if batch and len(batch.keys) > 1:  # the first sample has the same seed on all ranks
        checksum = 0
        for leaf in list_leaves(batch.micro_batches):
            if isinstance(leaf, torch.Tensor):
                content = leaf.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            else:
                content = repr(leaf).encode()
            checksum = zlib.crc32(content, checksum)
    checksums = gather(checksum)
    if len(checksums) > 1 and checksum is not None and len(set(checksums)) == 1:
        raise UserError(
            "The IterableDataset gives every rank the same samples. Shard it in __iter__ by "
            "torch.distributed.get_rank() and get_world_size(), or use one rank."
        )
