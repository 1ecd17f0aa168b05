"""The training position, and the batches from there on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from ignite_tasks.config.schema import Experiment
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.loader import BatchLoader, LoaderOptions
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.distributed.context import DistributedContext


class TrainingIterator(ABC):
    """All ranks must call each method, since most include a collective.

    Attributes:
        epoch: The completed epochs.
        position: The completed updates of the current epoch.
        length: The updates of the current epoch, or None while that is unknown.
    """

    def __init__(
        self,
        adapter: DatasetAdapter,
        experiment: Experiment,
        context: DistributedContext,
        options: LoaderOptions,
        max_batches: int | None = None,
    ) -> None:
        self.adapter, self.loader = adapter, BatchLoader(adapter, options)
        self.epoch = self.position = 0
        self.length: int | None = None
        self._experiment, self._context, self._max_batches = experiment, context, max_batches

    @property
    def epoch_detail(self) -> float:
        return self.epoch + (self.position / self.length if self.length else 0.0)

    @abstractmethod
    def count_epoch_updates(self) -> int | None:
        """The current epoch's full length. It fixes no order, which an extension may yet change."""

    @abstractmethod
    def start_epoch(self, iteration: int) -> None:
        """Set `length`. A second call in the same epoch changes nothing."""

    @abstractmethod
    def fetch_batch(self) -> LoadedBatch:
        """The next batch. It raises on all ranks if one has a stop signal or has lost a loader."""

    @abstractmethod
    def read_extra_batches(self, count: int, iteration: int) -> Iterator[LoadedBatch]:
        """Batches that are independent of the training position."""

    def advance_position(self, batch: LoadedBatch) -> None:
        """Count the update on `batch`."""
        self.position += 1
        if self.position == self.length:
            self.end_epoch()

    def end_epoch(self) -> None:
        self.epoch, self.position = self.epoch + 1, 0

    def expect_changes(self) -> None:
        """Ignite handlers may change the dataset. A stream's copy cannot be renewed cheaply."""
        if self.adapter.is_stream:
            self.loader.disable_copies()

    @abstractmethod
    def invalidate_copies(self) -> None:
        """An extension may have changed the dataset."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:
        self.loader.close()
