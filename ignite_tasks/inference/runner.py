"""Runs a model over a dataset, without gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.batches import apply_device_transform, map_tensors
from ignite_tasks.core.errors import DataError, UserError, format_truncated_list, print_note
from ignite_tasks.core.protocols import Batch, Failure
from ignite_tasks.core.tensors import use_eval_mode
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.loader import LoaderOptions
from ignite_tasks.data.seeds import SeedDomain, derive_seed, seed_all
from ignite_tasks.distributed.context import DistributedContext, broadcast_from_rank_zero
from ignite_tasks.inference.backend import select_precision
from ignite_tasks.inference.batch_source import BatchSource

ROUNDS_PER_GATHER = 32


class InferenceRunner:
    """The `run` of an experiment's `evaluate` and `predict`. `core.protocols.Run` describes it.

    Args:
        experiment: Its model is moved to the device.
        context: The device and the ranks.
        out: The run directory.
        worker_count: Loader processes, or None for a number that fits the cores.
        output_suffix: Is added to the stem of each result file.
        max_validation_batches: Shortens validation, for `--check`.
    """

    def __init__(
        self,
        experiment: Experiment,
        context: DistributedContext,
        out: Path,
        worker_count: int | None,
        output_suffix: str = "",
        max_validation_batches: int | None = None,
    ) -> None:
        self.experiment, self.context, self.out = experiment, context, out
        self.device, self.rank, self.world_size = context.device, context.rank, context.world_size
        self.gather, self.raise_if_stopped = context.gather, context.raise_if_stopped
        self.model = experiment.model.to(self.device)
        self.batchsize = experiment.batchsize
        self.train_set, self.val_set = experiment.dataset
        self.has_custom_update = experiment.update_model is not None
        self.precision = select_precision(experiment.precision, self.device)
        if worker_count is None:
            worker_count = context.get_default_worker_count()
        options = LoaderOptions(self.device, worker_count, experiment.loader_timeout)
        self.batch_source = BatchSource(context, options)
        self.reuses_loaders = False  # True only while the caller is known to change no dataset
        self.last_pass_keys: list[Sequence[Any]] = []  # of the loaded samples, by batch
        self._output_suffix, self._max_validation_batches = output_suffix, max_validation_batches
        self._reported_failures: set[str] = set()

    def autocast(self) -> AbstractContextManager[Any]:
        return self.precision.autocast()

    def output(self, name: str) -> Path:
        return (self.out / name).with_stem(Path(name).stem + self._output_suffix)

    def read_input(self, read: Callable[[Path], torch.Tensor], path: Path) -> torch.Tensor:
        return read(path).to(self.device)

    def list_adapters(self) -> list[DatasetAdapter]:
        """The validation set, if there is one, and the training set."""
        return [DatasetAdapter(data) for data in (self.val_set, self.train_set) if data is not None]

    def map(
        self, dataset: Any, fn: Callable[..., Any], batchsize: int | None = None
    ) -> tuple[Any, list[Failure]]:
        batches, failures = self.map_batches(dataset, fn, batchsize)
        return (_concatenate_outputs(batches) if batches else []), failures

    def map_batches(
        self, dataset: Any, fn: Callable[..., Any], batchsize: int | None = None
    ) -> tuple[list[tuple[int, Any]], list[Failure]]:
        batches: list[tuple[int, Any]] = []
        failures = self.reduce_batches(dataset, fn, lambda *pair: batches.append(pair), batchsize)
        return batches, failures

    def reduce_batches(
        self,
        dataset: Any,
        fn: Callable[..., Any],
        accumulate: Callable[[int, Any], object],
        batchsize: int | None = None,
    ) -> list[Failure]:
        loader = self.batch_source.get_loader(dataset)
        if not self.reuses_loaders:
            loader.close()
        size = batchsize or self._get_batch_size(loader.adapter)
        seed = derive_seed(self.experiment.seed, SeedDomain.MAP)
        limit = self._max_validation_batches if dataset is self.val_set else None
        failures: list[Failure] = []
        sample_count, self.last_pass_keys = 0, []
        rounds = self.batch_source.iterate_rounds(loader, size, seed, limit)
        with torch.no_grad(), use_eval_mode(self.model), self._use_rank_zero_buffers():
            results = self._gather_results(rounds, loader.adapter, fn, seed)
            for outputs, keys, batch_failures in results:
                failures += batch_failures
                self.last_pass_keys.append(keys)
                for output_size, output in outputs:
                    sample_count += output_size
                    accumulate(output_size, output)
        # The same random state, wherever the samples were read.
        seed_all(derive_seed(seed, sample_count + len(failures), 1), self.device)
        self._report_failures(failures, sample_count)
        return failures

    def _get_batch_size(self, adapter: DatasetAdapter) -> int:
        limit = self.experiment.micro_batchsize or math.inf
        if size := getattr(adapter.data_loader, "batch_size", None):
            return int(min(size, limit))
        return self.experiment.get_micro_batch_size(self.world_size)

    def _gather_results(
        self, rounds: Iterator[Any], adapter: DatasetAdapter, fn: Callable[..., Any], seed: int
    ) -> Iterator[tuple[list[tuple[int, Any]], Sequence[Any], Sequence[Failure]]]:
        """The outputs, keys and failures of every rank's batches, in dataset order."""
        results: list[Any] = []
        for position, batch in rounds:
            results.append(None)
            if batch:
                seed_all(derive_seed(seed, position, 0), self.device)
                outputs = [self._run_batch(fn, adapter, part) for part in batch.micro_batches]
                results[-1] = list(zip(batch.sizes, outputs)), batch.keys, batch.failures
            if len(results) == ROUNDS_PER_GATHER:
                yield from self._interleave_ranks(results)
                results = []
        yield from self._interleave_ranks(results)

    def _interleave_ranks(self, results: list[Any]) -> list[Any]:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # the outputs were copied asynchronously
        return [result for by_rank in zip(*self.gather(results)) for result in by_rank if result]

    def _run_batch(self, fn: Callable[..., Any], adapter: DatasetAdapter, batch: Batch) -> Any:
        batch = apply_device_transform(adapter.on_device, batch)
        with self.autocast():
            output = fn(self.model, *batch)
        return map_tensors(lambda t: t.detach().to("cpu", non_blocking=True, copy=True), output)

    def _report_failures(self, failures: Sequence[Failure], loaded_count: int) -> None:
        reasons = {failure.name: f"{failure.name} ({failure.reason})" for failure in failures}
        if failures and not loaded_count:
            details = format_truncated_list(reasons.values())
            raise DataError(f"None of the {len(failures)} samples can be read: {details}")
        for name, reason in reasons.items():
            if self.rank == 0 and name not in self._reported_failures:
                print_note(f"Left out of the evaluation: {reason}")
        self._reported_failures |= reasons.keys()

    @contextmanager
    def _use_rank_zero_buffers(self) -> Iterator[None]:
        """BN statistics differ between the ranks. Each rank gets its own back afterwards."""
        with ExitStack() as stack:
            if self.world_size > 1:
                for buffer in self.model.buffers():
                    stack.callback(buffer.copy_, buffer.clone())
                broadcast_from_rank_zero(self.model.buffers())
            yield

    def close(self) -> None:
        self.batch_source.close()


def _concatenate_outputs(batches: list[tuple[int, Any]]) -> Any:
    """Per-sample outputs, from each batch's size and output."""
    first = batches[0][1]
    if isinstance(first, dict | tuple):
        keys = list(first) if isinstance(first, dict) else range(len(first))
        columns = [
            _concatenate_outputs([(size, out[key]) for size, out in batches]) for key in keys
        ]
        return dict(zip(keys, columns)) if isinstance(first, dict) else tuple(columns)
    for size, output in batches:
        if not hasattr(output, "__len__") or getattr(output, "ndim", 1) == 0 or len(output) != size:
            raise UserError(
                f"The function given to map() must return one item for each of the {size} samples "
                "of a batch: a tensor or a list, or a tuple or dict of those."
            )
    if isinstance(first, torch.Tensor):
        return torch.cat([output for _, output in batches])
    return [item for _, output in batches for item in output]
