"""The members through which extensions use the trainer. `core.protocols.Trainer` describes them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ignite_tasks.core.batches import apply_device_transform
from ignite_tasks.core.protocols import Batch, DatasetMembers, Failure, Progress
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.seeds import SeedDomain, derive_seed, seed_all
from ignite_tasks.inference.runner import InferenceRunner
from ignite_tasks.training.extension_manager import ExtensionManager
from ignite_tasks.training.iterator import TrainingIterator
from ignite_tasks.training.updater import Updater
from ignite_tasks.training.writer import BackgroundWriter


class TrainerInterface:
    """The counters of a run, and delegation to the trainer's collaborators."""

    def __init__(
        self,
        runner: InferenceRunner,
        updater: Updater,
        iterator: TrainingIterator,
        manager: ExtensionManager,
        is_check: bool,
    ) -> None:
        self._runner, self._updater, self._iterator, self._manager = (
            runner,
            updater,
            iterator,
            manager,
        )
        self._experiment, self._context = runner.experiment, runner.context
        self._writer = BackgroundWriter()
        self._batch: LoadedBatch | None = None
        self._is_finished_early = False

        self.model, self.device, self.out = runner.model, runner.device, runner.out
        self.rank, self.world_size, self.batchsize = (
            runner.rank,
            runner.world_size,
            runner.batchsize,
        )
        self.train_set, self.val_set = runner.train_set, runner.val_set
        self.has_custom_update, self.best, self.is_check = (
            runner.has_custom_update,
            runner.experiment.best,
            is_check,
        )
        self.gather, self.raise_if_stopped = runner.gather, runner.raise_if_stopped
        self.autocast, self.output, self.read_input = (
            runner.autocast,
            runner.output,
            runner.read_input,
        )
        self.write_later = self._writer.submit_write
        self.max_epoch: float = 1 if is_check else runner.experiment.epoch or math.inf

        self.progress = self.previous = Progress()
        self.observation: dict[str, Any] = {}
        self.update_values: dict[str, tuple[Any, Any]] = {}
        self.log: list[dict[str, Any]] = []
        self.keys: Sequence[Any] = ()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._updater.optimizers.optimizers[0]

    @property
    def optimizers(self) -> Mapping[Any, torch.optim.Optimizer]:
        return self._updater.optimizers.by_name

    @property
    def extensions(self) -> list[Any]:
        return [entry.listed for entry in self._manager.entries]

    @property
    def train_members(self) -> DatasetMembers:
        return self._iterator.adapter

    @property
    def iteration(self) -> int:
        return self.progress.iteration

    @property
    def epoch(self) -> int:
        return self._iterator.epoch

    @property
    def epoch_detail(self) -> float:
        return self.progress.epoch

    @property
    def elapsed_time(self) -> float:
        return self._context.elapsed_time

    @property
    def compiled(self) -> bool:
        return self._updater.is_compiled

    @property
    def done(self) -> bool:
        return self._is_finished_early or self._iterator.epoch >= self.max_epoch

    @property
    def completed_fraction(self) -> float | None:
        limits = self._experiment.stop_limits.items()
        return max(
            (min(1.0, getattr(self.progress, unit) / limit) for unit, limit in limits), default=None
        )

    @property
    def epoch_length(self) -> int | None:
        return self._iterator.count_epoch_updates()

    @property
    def planned_progress(self) -> Progress | None:
        if not (length := self.epoch_length):
            return None
        per_update = {"iteration": 1, "epoch": 1 / length, "sample": self.batchsize}
        limits = self._experiment.stop_limits.items()
        counts = [limit / per_update[unit] for unit, limit in limits if unit in per_update]
        count = math.ceil(round(min(counts, default=0), 6))
        return Progress(count, count / length, count * self.batchsize) if count else None

    def finish(self) -> None:
        self._is_finished_early = True

    def get_initial_groups(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
        return self._updater.optimizers.get_initial_groups(optimizer)

    def invalidate_graphs(self) -> None:
        self._updater.invalidate_caches()

    @contextmanager
    def use_result_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for use_weights in self._manager.list_methods("use_weights"):
                stack.enter_context(use_weights())
            yield

    def map(
        self, dataset: Any, fn: Callable[..., Any], batchsize: int | None = None
    ) -> tuple[Any, list[Failure]]:
        with self.use_result_weights():
            return self._runner.map(dataset, fn, batchsize)

    def map_batches(
        self, dataset: Any, fn: Callable[..., Any], batchsize: int | None = None
    ) -> tuple[list[tuple[int, Any]], list[Failure]]:
        with self.use_result_weights():
            return self._runner.map_batches(dataset, fn, batchsize)

    def reduce_batches(
        self,
        dataset: Any,
        fn: Callable[..., Any],
        accumulate: Callable[[int, Any], object],
        batchsize: int | None = None,
    ) -> list[Failure]:
        with self.use_result_weights():
            return self._runner.reduce_batches(dataset, fn, accumulate, batchsize)

    def batches(self, count: int) -> Iterator[Batch]:
        if not self._runner.reuses_loaders:
            self._iterator.invalidate_copies()
        seed = derive_seed(self._experiment.seed, SeedDomain.EXTRA, self.iteration, self.rank)
        for index, batch in enumerate(self._iterator.read_extra_batches(count, self.iteration)):
            seed_all(derive_seed(seed, index), self.device)
            for micro_batch in batch.micro_batches:
                yield apply_device_transform(self.train_members.on_device, micro_batch)

    def get_last_batch(self) -> Batch:
        batch = self._batch or next(self._iterator.read_extra_batches(1, self.iteration))
        return apply_device_transform(self.train_members.on_device, batch.micro_batches[0])
