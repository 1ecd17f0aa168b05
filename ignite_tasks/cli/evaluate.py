"""Run the experiment's test protocol on a run's weights."""

from __future__ import annotations

import hashlib
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ignite_tasks.cli import options as shared
from ignite_tasks.config.values import split_overrides
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.memory import import_torch
from ignite_tasks.distributed import devices
from ignite_tasks.launcher.exit_status import run_with_error_handling
from ignite_tasks.launcher.run_setup import find_experiment, list_bundled_experiments
from ignite_tasks.runs.directory import find_run

if TYPE_CHECKING:
    from ignite_tasks.distributed.context import DistributedContext
    from ignite_tasks.inference.trained_run import TrainedRun


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run, or an experiment file with --weights")
    parser.add_argument("--split", help="score this split instead of the validation set")
    parser.add_argument(
        "--data", metavar="PATH", type=Path, help="score every sample of this directory or list"
    )
    shared.add_weights(parser)
    shared.add_set(parser)
    shared.add_gpu(parser)
    shared.add_loaders(parser)
    shared.add_out(parser)


def run(options: Namespace) -> int:
    import_torch()
    from ignite_tasks.distributed.context import DistributedContext
    from ignite_tasks.distributed.rendezvous import join_ranks
    from ignite_tasks.distributed.spawn import run_ranks

    gpus = devices.parse_gpus(options.gpu)
    data = options.data and options.data.expanduser().absolute()
    if data and not data.exists():
        raise UserError(f"--data {options.data} does not exist.")
    arguments = options.loader_threads, options.split, data
    if devices.is_launched_rank():
        context = join_ranks(gpus)
        trained = context.run_on_rank_zero(lambda: _find_trained_run(options))
        return context.destroy_process_group(_evaluate_on_rank(trained, *arguments, context))
    gpus = devices.check_gpus(gpus)
    work = partial(_evaluate_on_rank, _find_trained_run(options), *arguments)
    return run_ranks(work, gpus) if len(gpus) > 1 else work(DistributedContext(gpus[0]))


def _evaluate_on_rank(
    trained: TrainedRun,
    worker_count: int | None,
    split: str | None,
    data: Path | None,
    context: DistributedContext,
) -> int:
    from ignite_tasks.inference.evaluation import evaluate_run

    # Two directories may have the same name, so the suffix has a digest of the whole path.
    digest = f"{data.stem[:40]}-{hashlib.sha256(bytes(data)).hexdigest()[:6]}" if data else None
    for part in filter(None, (digest, split)):
        trained.output_suffix += "-" + re.sub(r"[^\w.-]+", "_", part)
    return run_with_error_handling(
        lambda: evaluate_run(trained, worker_count, context, split, data), context=context
    )


def _find_trained_run(options: Namespace) -> TrainedRun:
    from ignite_tasks.inference.trained_run import TrainedRun
    from ignite_tasks.launcher.adopted_weights import create_run_from_weights

    overrides, path = split_overrides(options.set), Path(options.run)
    is_bundled = options.run in list_bundled_experiments() and not (options.out / path).is_dir()
    if path.is_dir() or not (path.is_file() or Path(f"{path}.py").is_file() or is_bundled):
        return TrainedRun(find_run(options.run, options.out), overrides, options.weights)
    if path.is_file() and path.suffix != ".py":
        raise UserError(f"Name the run, and the file as --weights {options.run}")
    if not options.weights:
        raise UserError(f"{options.run} is an experiment, so name the weights: --weights FILE")
    return TrainedRun(
        create_run_from_weights(
            find_experiment(options.run), overrides, options.out, options.weights
        )
    )
