"""Submits one queued run per combination of settings. Nothing here imports torch.

Each run is a forked child that waits in the queue like any other run. The children share this
process's memory until they start, and the kernel kills them if this process is killed.
"""

import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ignite_tasks.config.overrides import Overrides
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core import signals
from ignite_tasks.core.errors import UserError, print_note
from ignite_tasks.core.processes import set_parent_death_signal
from ignite_tasks.launcher.exit_status import run_with_error_handling
from ignite_tasks.launcher.experiment_check import check_experiment_in_child
from ignite_tasks.launcher.run_setup import create_run
from ignite_tasks.launcher.sweep_grid import expand_grid
from ignite_tasks.launcher.waiting import StartOptions
from ignite_tasks.runs.directory import RunDirectory
from ignite_tasks.runs.record import RECORD_FILE

POLL_SECONDS = 0.1
# Takes the run's name, its overrides, and a function to call once it is in the queue.
type TrainFunction = Callable[[str, dict[str, str], Callable[[], None]], int]


def run_sweep(
    experiment: Path,
    grid: dict[str, list[str]],
    overrides: dict[str, str],
    name: str | None,
    options: StartOptions,
    train_run: TrainFunction,
) -> int:
    """Train every combination, and return 0 if all of them have finished.

    Args:
        experiment: The experiment file.
        grid: The values of each swept setting, as typed.
        overrides: The `--set` values that all runs share.
        name: The sweep's directory in the output directory, or None for the next number.
        options: The runs' devices and `--wait` targets.
        train_run: Trains one run, in a child process, and returns its exit status.
    """
    _check_values(FrozenSource.capture_file(experiment), grid, overrides)
    runs = {run_name: overrides | values for run_name, values in expand_grid(grid).items()}
    parent = options.output_directory
    if name and (parent / name / RECORD_FILE).exists():
        raise UserError(f"{parent / name} is a run, not a sweep. Use another --name.")
    is_continued = name and any((parent / name / run / RECORD_FILE).exists() for run in runs)
    if not is_continued and (status := _check_sweep(experiment, list(runs.values()), options)):
        return status
    name = name or RunDirectory.create_numbered(parent, f"{experiment.stem}-sweep").path.name
    print(f"Sweep: {parent / name} ({len(runs)} runs)")
    print(f"PID: {os.getpid()} (start a run after the sweep with --wait {os.getpid()})")
    pids = []
    for run_name, run_overrides in runs.items():
        if not signals.received:
            pids.append(_submit_run(train_run, f"{name}/{run_name}", run_overrides))
    counts = Counter(map(_describe_exit_status, _wait_for_children(pids)))
    counts["not submitted"] = len(runs) - len(pids)
    print("Sweep:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count))
    is_finished = counts["finished"] == len(runs)
    if not is_finished:
        print(f"The same command with --name {name} continues the unfinished runs.")
    print(f"Result: {parent / name}", flush=True)
    return 0 if is_finished else 128 + signals.received if signals.received else 1


def _check_values(
    source: FrozenSource, grid: dict[str, list[str]], overrides: dict[str, str]
) -> None:
    for name, texts in grid.items():
        values = [Overrides(source, overrides | {name: text}).values[name] for text in texts]
        for index, value in enumerate(values):
            if value in values[:index]:
                first_text = texts[values.index(value)]
                raise UserError(f"--sweep {name}: {first_text} and {texts[index]} are equal.")


def _check_sweep(experiment: Path, runs: list[dict[str, str]], options: StartOptions) -> int:
    """Return a non-zero status if neither the first nor the last combination can be imported.

    Those two differ in every swept setting, so one bad value does not refuse the whole sweep.
    """
    status = 0
    for overrides in (runs[0], runs[-1])[: len(runs)]:
        if status:
            print_note("The first combination cannot be imported. Trying the last one.")
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sweep-")))
            plan = create_run(stack, experiment, overrides, directory, None)
            status = check_experiment_in_child(plan, options.parse_devices(), bool(options.targets))
        if not status:
            break
    return status


def _submit_run(train_run: TrainFunction, name: str, overrides: dict[str, str]) -> int:
    """Fork a run, and return its PID once it is in the queue or has exited."""
    read_descriptor, write_descriptor = os.pipe()
    parent_pid = os.getpid()
    sys.stdout.flush()
    with open(read_descriptor, "rb") as reader, open(write_descriptor, "wb") as writer:
        if pid := os.fork():
            writer.close()
            reader.read()
            return pid
        set_parent_death_signal(parent_pid)
        # Unlike multiprocessing's children, this one shuts its interpreter down as a command does,
        # which flushes the files that the experiment has left open.
        sys.exit(run_with_error_handling(lambda: train_run(name, overrides, writer.close)))


def _wait_for_children(pids: list[int]) -> list[int]:
    statuses: dict[int, int] = {}
    has_forwarded = False
    while len(statuses) < len(pids):
        time.sleep(POLL_SECONDS)
        should_forward = signals.received and not has_forwarded
        # The last run is signalled first, so that none starts when its predecessor stops.
        for pid in [pid for pid in reversed(pids) if pid not in statuses]:
            if should_forward:
                os.kill(pid, signal.SIGTERM)
                has_forwarded = True
            exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                statuses[pid] = os.waitstatus_to_exitcode(wait_status)
    return list(statuses.values())


def _describe_exit_status(status: int) -> str:
    if status == -signal.SIGTERM and signals.received:  # forwarded to a run that was exiting
        return "stopped"
    if status < 0:
        return "died"
    return "finished" if status == 0 else "stopped" if status > 128 else "failed"
