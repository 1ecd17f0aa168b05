"""Imports a waiting run's experiment in a child process, which releases its memory on exit."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ignite_tasks.config.schema import Experiment
from ignite_tasks.core import signals
from ignite_tasks.core.errors import DataError, RunError, print_note
from ignite_tasks.core.memory import import_torch
from ignite_tasks.core.processes import block_stop_signals, set_parent_death_signal
from ignite_tasks.distributed.devices import CPU, check_gpus
from ignite_tasks.launcher.exit_status import run_with_error_handling
from ignite_tasks.launcher.run_setup import ResumePlan

POLL_SECONDS = 0.1


def record_experiment(plan: ResumePlan, experiment: Experiment) -> None:
    """Store a new run's settings, and the modules that only importing it has revealed."""
    if plan.is_new:
        if plan.source:
            plan.source.save_files(plan.run.path)
        plan.run.update_record(settings=experiment.settings)


def check_experiment(
    plan: ResumePlan, gpus: list[int] | None, awaits_inputs: bool, rank: int = 0
) -> None:
    """Import the experiment, record it and discard it.

    Args:
        plan: The opened run.
        gpus: The devices that have to exist.
        awaits_inputs: Whether an awaited job may still create missing data or weights.
        rank: Only rank 0 writes files.
    """
    from ignite_tasks.config.environment import use_experiment_environment
    from ignite_tasks.launcher.training import load_and_check_experiment

    plan.uses_gpu = check_gpus(gpus)[0] != CPU
    if not plan.source:
        return
    try:
        with use_experiment_environment(plan.source, Path(plan.run.record["launch_directory"])):
            experiment = load_and_check_experiment(plan)
    except DataError as error:
        if not awaits_inputs:
            raise
        print_note(f"{error} The awaited job may yet provide that.")
    else:
        if rank == 0:
            record_experiment(plan, experiment)


def check_experiment_in_child(
    plan: ResumePlan,
    gpus: list[int] | None,
    awaits_inputs: bool,
    on_poll: Callable[[], object] = lambda: None,
) -> int:
    """Run `check_experiment` in a child process, which prints its error. Return its exit status.

    `on_poll` is called repeatedly meanwhile. A stop signal ends the check early, with status 0.
    """
    check = partial(check_experiment, plan, gpus, awaits_inputs)
    child = multiprocessing.get_context("fork").Process(
        target=_run_child, args=(check, os.getpid())
    )
    with block_stop_signals():
        child.start()
    try:
        while child.exitcode is None:
            if signals.received:
                return 0
            on_poll()
            child.join(POLL_SECONDS)
    finally:
        child.kill()
        child.join()
    if child.exitcode < 0:
        name = signal.Signals(-child.exitcode).name
        raise RunError(f"The process that imported the experiment was killed by {name}.")
    return child.exitcode


def _run_child(check: Callable[[], None], parent_pid: int) -> None:
    set_parent_death_signal(parent_pid)
    import_torch()
    status = run_with_error_handling(check)
    sys.stdout.flush()
    os._exit(status)  # without waiting for threads that the experiment has started
