"""A run's prediction for each of a user's files."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ignite_tasks.core.atomic_io import replace_non_finite
from ignite_tasks.core.errors import DataError, RunError, UserError
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.sampler import BatchRequest
from ignite_tasks.data.seeds import preserve_global_generators, seed_all
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.distributed.devices import check_gpus
from ignite_tasks.inference.input_files import InputFile, expand_input
from ignite_tasks.inference.runner import InferenceRunner
from ignite_tasks.inference.trained_run import TrainedRun
from ignite_tasks.runs.directory import find_run

MIN_INPUTS_FOR_LOADERS = 4


class _InputFiles:
    def __init__(self, read: Callable[[Path], Tensor], paths: list[Path]) -> None:
        self.read, self._paths = read, paths

    def __getitem__(self, index: int) -> Tensor | None:
        try:
            return self.read(self._paths[index])
        except Exception:  # the main process reads the file again, and so raises the error itself
            return None

    def describe(self, index: int) -> str:
        return str(self._paths[index])

    def collate(self, samples: list[Tensor | None]) -> list[Tensor | None]:
        return samples


class Predictor(InferenceRunner):
    """Its loader processes read the next files while the model works on `inputs[position]`."""

    inputs: list[Path] = []
    position = 0
    _prefetch: tuple[_InputFiles, Iterator[LoadedBatch]] | None = None

    def read_input(self, read: Callable[[Path], Tensor], path: Path) -> Tensor:
        has_workers = self.batch_source.options.worker_count > 0
        if self._prefetch is None and has_workers and len(self.inputs) >= MIN_INPUTS_FOR_LOADERS:
            files, indices = _InputFiles(read, self.inputs), range(self.position, len(self.inputs))
            requests = [BatchRequest([index], self.experiment.seed, 0, 1) for index in indices]
            self._prefetch = files, self.batch_source.get_loader(files).read_pass(requests)
        if self._prefetch and (read, path) == (self._prefetch[0].read, self.inputs[self.position]):
            batch = next((b for b in self._prefetch[1] if b.keys[0] >= self.position), None)
            if batch and batch.keys[0] == self.position and batch.micro_batches[0][0] is not None:
                return batch.micro_batches[0][0]
        return super().read_input(read, path)


def iterate_predictions(
    trained: TrainedRun,
    inputs: Iterable[str | Path],
    context: DistributedContext,
    top_k: int | None = None,
    interval: float | None = None,
) -> Iterator[dict[str, Any]]:
    """For each file, its `input` and either the prediction's fields or an `error`."""
    if top_k is not None and top_k < 1:
        raise UserError(f"--top-k must be >= 1, got {top_k}.")
    if interval is not None and not 0 < interval < math.inf:
        raise UserError(f"--interval must be a number of seconds > 0, got {interval}.")
    items = [InputFile(Path(name), Path(name).absolute()) for name in inputs]
    with trained.open_runner(context, None, Predictor) as run:
        predict_file = _select_predict_function(run, interval)
        suffixes = next(filter(None, (adapter.suffixes for adapter in run.list_adapters())), None)
        files = [file for item in items for file in expand_input(item, suffixes)]
        run.inputs = [path for _, path in files]
        for run.position, (display_path, path) in enumerate(files):
            seed_all(run.experiment.seed, run.device)
            try:
                if not path.is_file():
                    raise DataError("no input files in it" if path.is_dir() else "no such file")
                with torch.no_grad():
                    result = replace_non_finite(limit_scores(predict_file(run, path), top_k))
            except Exception as error:
                prefix = "" if isinstance(error, RunError) else f"{type(error).__name__}: "
                result = {"error": prefix + str(getattr(error, "reason", error))}
            yield {"input": str(display_path), **result}


def _select_predict_function(
    run: Predictor, interval: float | None
) -> Callable[[Any, Path], dict[str, Any]]:
    adapters = run.list_adapters()
    if interval is not None:
        predict_timeline = next(filter(None, (a.predict_timeline for a in adapters)), None)
        if predict_timeline is None or run.experiment.predict:
            raise UserError(
                "--interval needs a run on a video dataset, without its own `predict` function."
            )
        return lambda run, path: {"timeline": list(predict_timeline(run, path, interval))}
    for candidate in (run.experiment.predict, *(adapter.predict for adapter in adapters)):
        if candidate:
            return candidate
    raise UserError(
        "This run cannot read input files: its experiment defines no `predict(run, path)`, "
        "and its datasets are not ignite-tasks' own."
    )


def limit_scores(result: dict[str, Any], count: int | None) -> dict[str, Any]:
    """Keep the `count` highest `scores` of a prediction, or of each interval of its `timeline`."""
    if count is not None and isinstance(timeline := result.get("timeline"), list):
        intervals = [limit_scores(i, count) if isinstance(i, dict) else i for i in timeline]
        return result | {"timeline": intervals}
    scores = result.get("scores")
    if count is None or not isinstance(scores, dict):
        return result
    if not all(isinstance(score, int | float) for score in scores.values()):
        return result
    return result | {"scores": dict(heapq.nlargest(count, scores.items(), key=itemgetter(1)))}


def predict(
    run: str | Path,
    *inputs: str | Path,
    gpu: int | None = None,
    weights: str | None = None,
    top_k: int | None = None,
    interval: float | None = None,
) -> list[dict[str, Any]]:
    """What `ignite-tasks predict --json` prints: a dict for each input file.

    Args:
        run: A run directory, or its name under `results`.
        *inputs: Files, directories of files, or lists of files.
        gpu: A GPU's index, or -1 for the CPU. The default is GPU 0 if there is one.
        weights: A weights file. The default is the run's best.pt, else its model.pt.
        top_k: The number of `scores` to keep. The default is all.
        interval: Gives a `timeline` of each video, with a prediction for every so many seconds.
    """
    context = DistributedContext(check_gpus(None if gpu is None else [gpu])[0])
    trained = TrainedRun(find_run(run), weights=weights)
    with preserve_global_generators():
        return list(iterate_predictions(trained, inputs, context, top_k, interval))
