"""Train an experiment, or resume a run."""

from __future__ import annotations

import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ignite_tasks.cli import options as shared
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.config.values import split_overrides
from ignite_tasks.core import signals
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.memory import import_torch
from ignite_tasks.distributed import devices
from ignite_tasks.launcher.device_request import parse_auto_count
from ignite_tasks.launcher.exit_status import run_with_error_handling
from ignite_tasks.launcher.experiment_check import check_experiment_in_child
from ignite_tasks.launcher.launch import Launch
from ignite_tasks.launcher.run_setup import ResumePlan, create_run, find_experiment, reopen_run
from ignite_tasks.launcher.sweep import run_sweep
from ignite_tasks.launcher.sweep_grid import parse_sweep_options
from ignite_tasks.launcher.waiting import StartConditions, StartOptions
from ignite_tasks.runs.process_identity import identify_process

if TYPE_CHECKING:
    from ignite_tasks.distributed.context import DistributedContext


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "experiment",
        nargs="?",
        metavar="EXPERIMENT",
        help="a Python file, or a bundled experiment's name",
    )
    shared.add_gpu(parser, accepts_auto=True)
    shared.add_loaders(parser)
    shared.add_out(parser)
    parser.add_argument(
        "--wait",
        action="append",
        default=[],
        metavar="PID|RUN",
        help="start when that process has ended, or that run has finished; repeatable",
    )
    parser.add_argument(
        "--queue",
        action="store_true",
        help="start when none of your other runs holds the devices, in order of arrival",
    )
    shared.add_set(parser)
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="NAME=A,B,C",
        help="queue one run for each combination of values; repeatable",
    )
    parser.add_argument("--name", help="use OUT/NAME; the same command again continues that run")
    parser.add_argument("--resume", metavar="RUN", help="continue a run, or from a snapshot file")
    parser.add_argument(
        "--check",
        action="store_true",
        help="two updates, a little validation and a snapshot round trip, leaving no run behind",
    )


def run(options: Namespace) -> int:
    _check_options(options)
    targets = [] if options.check else options.wait
    start = StartOptions(options.gpu, options.queue, targets, options.out)
    gpus, overrides = start.parse_devices(), split_overrides(options.set)
    open_run = partial(_open_run, options, options.name, overrides)
    with signals.catch_stop_signals():
        if options.sweep:
            return _train_sweep(options, start, overrides)
        if not devices.is_launched_rank():
            return _train_run(options, start, open_run)
        import_torch()
        from ignite_tasks.distributed.rendezvous import join_ranks

        context = join_ranks(gpus)
        status = run_with_error_handling(
            lambda: _train_run(options, start, open_run, context), context=context
        )
        return context.destroy_process_group(status)


def _check_options(options: Namespace) -> None:
    if options.resume and (options.name or options.check):
        raise UserError("--resume goes with neither --name nor --check.")
    if options.sweep and (options.resume or options.check):
        raise UserError(
            "--sweep goes with neither --resume nor --check. To continue a sweep, repeat its "
            "command with --name."
        )
    if not options.resume and not options.experiment:
        raise UserError("Name an experiment file, or a run to --resume.")
    uses_queue = options.queue or options.sweep or parse_auto_count(options.gpu)
    if uses_queue and devices.is_launched_rank():
        raise UserError(
            "--queue, --sweep and -g auto do not work under torchrun or srun, which have already "
            "assigned the devices."
        )


def _train_sweep(options: Namespace, start: StartOptions, overrides: dict[str, str]) -> int:
    start = replace(start, is_queued=True, sweep_process=identify_process(os.getpid()))
    grid = parse_sweep_options(options.sweep, overrides)

    def train_member(name: str, values: dict[str, str], on_queued: Callable[[], None]) -> int:
        return _train_run(
            options, start, partial(_open_run, options, name, values), None, on_queued
        )

    experiment = find_experiment(options.experiment)
    return run_sweep(experiment, grid, overrides, options.name, start, train_member)


def _train_run(
    options: Namespace,
    start: StartOptions,
    open_run: Callable[[ExitStack], ResumePlan],
    context: DistributedContext | None = None,
    on_queued: Callable[[], None] = lambda: None,
) -> int:
    # The directory and the queue entry are created before the seconds that torch takes to import,
    # so that commands that are typed one after another keep their order.
    is_rank_zero = context is None or context.rank == 0
    with ExitStack() as stack:
        plan = context.run_on_rank_zero(lambda: open_run(stack)) if context else open_run(stack)
        run = plan.run
        if plan.is_finished:
            if start.sweep_process:
                print(f"Already finished: {run.display_path}", flush=True)
            elif is_rank_zero:
                resume_options = f"--resume {run.display_path} --set epoch=..."
                print(f"This run has finished. To continue it: {resume_options}")
                print(f"Result: {run.display_path}")
            return 0
        try:
            conditions = StartConditions(run, start, context)
            launch = Launch(plan, conditions, context, options.loader_threads, options.check)
            launch.resume_options = ["-g", options.gpu] if options.gpu else []
            launch.resume_options += ["--queue"] * start.is_queued
            launch.import_modules = import_torch
            launch.record_submission()
            # A sweep has checked its experiment, and keeps a run that cannot be imported as failed.
            if not start.sweep_process:
                _check_launch(stack, launch)
        except BaseException:
            if plan.is_new and is_rank_zero:
                run.discard_run()
            raise
        on_queued()
        status = launch.execute_run(stack)
        if options.check and context and status == 0:
            context.gather(None)  # all ranks close their files before rank 0 deletes them
        return status


def _check_launch(stack: ExitStack, launch: Launch) -> None:
    """Import the experiment, so that a mistake shows at once. A waiting process stays small."""
    conditions = launch.conditions
    if launch.context or not conditions.is_blocked:
        launch.prepare_experiment(stack)
    elif status := check_experiment_in_child(
        launch.plan, conditions.gpus, bool(conditions.waits), conditions.poll_targets
    ):
        raise SystemExit(status)
    else:
        launch.plan.source = FrozenSource.from_run(launch.plan.run)  # with the child's additions


def _open_run(
    options: Namespace, name: str | None, overrides: dict[str, str], stack: ExitStack
) -> ResumePlan:
    experiment = options.experiment and find_experiment(options.experiment)
    if options.resume:
        return reopen_run(stack, options.resume, overrides, options.out, experiment)
    out = _create_check_directory(stack, options.out) if options.check else options.out
    return create_run(stack, experiment, overrides, out, name)


def _create_check_directory(stack: ExitStack, out: Path) -> Path:
    """It is deleted after the run's lock and log are closed: NFS cannot delete open files."""
    # Ranks on other nodes must see it, which rules out the system's temporary directory for them.
    parent = (
        (out if out.is_dir() else Path.cwd()).absolute() if devices.is_launched_rank() else None
    )
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".check-", dir=parent)))
