"""Starts each pass over the data before the previous one ends, so that the device never waits."""

from collections import deque
from collections.abc import Callable, Iterator

from ignite_tasks.data.loader import BatchLoader
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.sampler import BatchRequest

type PlannedPass = tuple[BatchLoader, Callable[[], list[BatchRequest]]]


class ReadAhead:
    """Expects each epoch to end with the same passes. A wrong prefetch is dropped."""

    def __init__(self) -> None:
        self.is_between_epochs = False
        self._recorded: list[PlannedPass] = []
        self._expected: deque[PlannedPass] = deque()

    def read_pass(
        self,
        loader: BatchLoader,
        requests: list[BatchRequest],
        plan_next: Callable[[], list[BatchRequest]],
    ) -> Iterator[LoadedBatch]:
        """Read a pass other than training. `plan_next` gives its requests at the next epoch end."""
        if not self.is_between_epochs:
            return loader.read_pass(requests)
        self._recorded.append((loader, plan_next))
        return loader.read_pass(requests, self.prefetch_next_pass)

    def start_epoch(self, next_epoch: PlannedPass | None) -> None:
        self._expected = deque([*self._recorded, next_epoch] if next_epoch else self._recorded)
        self._recorded, self.is_between_epochs = [], False

    def prefetch_next_pass(self) -> None:
        if self._expected:
            loader, plan = self._expected.popleft()
            if loader.can_prefetch():
                loader.prefetch_pass(plan())
