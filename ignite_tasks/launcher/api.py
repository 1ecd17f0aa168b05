"""Training from a script or a notebook."""

import json
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ignite_tasks.config.schema import (
    is_plain_value,
)
from ignite_tasks.core import signals
from ignite_tasks.core.errors import RunError, StopRequested, UserError
from ignite_tasks.core.log_table import COUNTERS
from ignite_tasks.core.scores import select_default_score
from ignite_tasks.data.seeds import preserve_global_generators
from ignite_tasks.distributed.devices import is_launched_rank
from ignite_tasks.launcher.exit_status import read_first_error
from ignite_tasks.launcher.launch import Launch
from ignite_tasks.launcher.object_runs import build_from_objects
from ignite_tasks.launcher.run_setup import ResumePlan, create_run, find_experiment
from ignite_tasks.launcher.waiting import StartConditions, StartOptions
from ignite_tasks.runs.directory import RunDirectory


class RunResult(NamedTuple):
    """The result of `run_experiment`.

    Attributes:
        run_directory: The absolute path of the run's files.
        log: The entries of its `log` file.
        best_score: The best logged value of the `best` key, or of the default score.
    """

    run_directory: Path
    log: list[dict[str, Any]]
    best_score: float | None


def run_experiment(
    experiment: str | os.PathLike[str] | None = None,
    *,
    output_directory: str | os.PathLike[str] = "results",
    run_name: str | None = None,
    gpu: int | str | Sequence[int] | None = None,
    loader_threads: int | None = None,
    **settings: Any,
) -> RunResult:
    """Train as the `train` command does, and restore the process's state afterwards.

    Errors are raised. Ctrl-C writes a snapshot, and then raises KeyboardInterrupt.

    Args:
        experiment: An experiment file. Without one, `settings` are the whole experiment, and its
            model is trained in place.
        output_directory: The parent of the run directory, as `-o`.
        run_name: As `--name`: a second call with the same name continues the run.
        gpu: As `-g`: an index, -1 for the CPU, "auto", or a list for one process per device.
        loader_threads: As `-l`.
        **settings: With a file, plain values that replace its settings, as `--set` does.
    """
    if is_launched_rank():
        raise UserError("Under torchrun or srun, start the experiment file with the train command.")
    gpu_text = ",".join(map(str, gpu)) if isinstance(gpu, list | tuple) else gpu
    # SIGTERM from the `stop` command would also end a notebook's kernel.
    options = StartOptions(None if gpu_text is None else str(gpu_text), stop_signal=signal.SIGINT)
    gpus = options.parse_devices()
    path = None if experiment is None else find_experiment(os.fspath(experiment))
    overrides = {name: _format_override(name, value) for name, value in settings.items() if path}
    if not path and gpus and len(gpus) > 1:
        raise UserError(
            f"gpu={gpu} starts several processes, each of which needs an experiment file."
        )
    try:
        with ExitStack() as stack:
            stack.enter_context(signals.catch_stop_signals())
            stack.enter_context(preserve_global_generators())
            plan = create_run(stack, path, overrides, Path(output_directory), run_name)
            if not plan.is_finished:
                _execute_launch(stack, plan, options, loader_threads, settings)
    except StopRequested as stop:
        signal.raise_signal(stop.exit_status - 128)  # for the caller's own handler
        raise KeyboardInterrupt from None
    return _read_result(plan.run)


def _execute_launch(
    stack: ExitStack,
    plan: ResumePlan,
    options: StartOptions,
    worker_count: int | None,
    settings: dict[str, Any],
) -> None:
    try:
        conditions = StartConditions(plan.run, options)
        stack.callback(conditions.leave_queue)
        launch = Launch(plan, conditions, None, worker_count)
        launch.record_submission()
        launch.prepare_experiment(stack)
        if not plan.source:
            launch.experiment, launch.resume_options = (
                build_from_objects(stack, plan, settings),
                None,
            )
    except BaseException:
        if plan.is_new:
            plan.run.discard_run()
        raise
    status = launch.execute_run(stack, raises_errors=True)
    if status > 128:
        raise StopRequested(status - 128)
    if status:
        raise (UserError if status == 2 else RunError)(read_first_error(plan.run.path))


def _format_override(name: str, value: Any) -> str:
    """The text of a `--set`, which is what a run records and resumes with."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not is_plain_value(value):
        raise UserError(
            f"With an experiment file, `{name}` must be a number, string, list or dict, not a "
            f"{type(value).__name__}. To pass objects, give the whole experiment as keywords."
        )
    return repr(value)


def _read_result(run: RunDirectory) -> RunResult:
    log = json.loads((run.path / "log").read_bytes())
    default = select_default_score({key for entry in log for key in entry})
    score = run.record.get("best") or default
    if score and score[0] in COUNTERS:  # it selects the last entry
        return RunResult(run.path, log, log[-1].get(default[0]) if default else None)
    values = [entry[score[0]] for entry in log if score and entry.get(score[0]) is not None]
    return RunResult(
        run.path, log, (max if score and score[1] == "max" else min)(values, default=None)
    )
