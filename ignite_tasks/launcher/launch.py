"""Takes an opened run through waiting and training, and records how it ends.

torch is imported only when the experiment is, so that a waiting process stays small.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ignite_tasks.config.overrides import Overrides
from ignite_tasks.config.schema import Experiment, is_plain_value
from ignite_tasks.core.errors import RunError, print_note
from ignite_tasks.distributed.devices import CPU, check_gpus
from ignite_tasks.launcher.console import copy_output_to_log
from ignite_tasks.launcher.exit_status import ERROR_FILE, read_first_error, store_error
from ignite_tasks.launcher.experiment_check import check_experiment, record_experiment
from ignite_tasks.launcher.run_setup import ResumePlan
from ignite_tasks.launcher.waiting import StartConditions
from ignite_tasks.runs.record import RunRecord, build_process_record
from ignite_tasks.runs.snapshots import find_newest_snapshot

if TYPE_CHECKING:
    from ignite_tasks.distributed.context import DistributedContext


@dataclass
class Launch:
    """One start of a run. Call `record_submission`, `prepare_experiment` and `execute_run`.

    Attributes:
        plan: The opened run.
        conditions: What it waits for, and its devices.
        context: This process's rank, if torchrun or srun has started it.
        worker_count: The value of `-l`.
        is_check: `--check`.
        resume_options: The options of the printed resume command. None prints no command.
        import_modules: Called before torch is first needed.
        experiment: The imported experiment, or the objects that `run_experiment` was given.
    """

    plan: ResumePlan
    conditions: StartConditions
    context: DistributedContext | None
    worker_count: int | None
    is_check: bool = False
    resume_options: list[str] | None = field(default_factory=list)
    import_modules: Callable[[], None] = lambda: None
    experiment: Experiment | None = None
    _gpus: list[int] = field(default_factory=list, init=False)  # several: one rank for each

    @property
    def _rank(self) -> int:
        return self.context.rank if self.context else 0

    def record_submission(self) -> None:
        """Record a new run's conditions, and the settings that are known without importing it."""
        plan = self.plan
        may_wait = self.conditions.is_blocked or self.conditions.is_queued
        if may_wait and plan.is_new and plan.source and self._rank == 0:
            literals = Overrides(plan.source, plan.overrides).literals.items()
            settings = {k: v for k, v in literals if not k.startswith("_") and is_plain_value(v)}
            plan.run.update_record(settings=settings, **self.conditions.build_record())

    def prepare_experiment(self, stack: ExitStack) -> None:
        """Import the experiment, so that a mistake shows before the start is recorded.

        Unless the run has to wait, the working directory and the import hook stay in place until
        `stack` is closed. A run that waits imports it again, since its inputs may have changed.
        """
        conditions = self.conditions
        if conditions.is_blocked:
            check_experiment(self.plan, conditions.gpus, bool(conditions.waits), self._rank)
        else:
            self._load_experiment(stack)

    def _load_experiment(self, stack: ExitStack) -> None:
        self.import_modules()
        from ignite_tasks.config.environment import use_experiment_environment
        from ignite_tasks.launcher.training import load_and_check_experiment

        plan = self.plan
        self._gpus = check_gpus(self.conditions.gpus)
        plan.uses_gpu = self._gpus[0] != CPU
        if plan.source:
            directory = Path(plan.run.record["launch_directory"])
            stack.enter_context(use_experiment_environment(plan.source, directory))
            self.experiment = load_and_check_experiment(plan)

    def execute_run(self, stack: ExitStack, raises_errors: bool = False) -> int:
        """Return the exit status. With `raises_errors`, an error is raised instead of printed."""
        run, context = self.plan.run, self.context
        previous_record, failure = run.record, None
        if context:
            context.gather(None)
            context.run_on_rank_zero(self._record_start)
        else:
            self._record_start()
        with copy_output_to_log(run.path, self._rank):
            if not self.is_check:
                print(f"Run: {run.display_path}")
                print(f"PID: {os.getpid()} (queue the next run with --wait {os.getpid()})")
            try:
                self.conditions.wait_until_met()
                if not self._gpus:
                    self._load_experiment(stack)
                    if self.experiment and self._rank == 0:
                        record_experiment(self.plan, self.experiment)
                status = self._train_on_devices()
            except BaseException as error:
                (status, message), failure = store_error(error, run.path, context), error
                if message and not raises_errors:
                    print(message, file=sys.stderr, flush=True)
            if self._rank == 0:
                self._record_end(status, previous_record)
        if failure and raises_errors:
            raise failure
        return status

    def _record_start(self) -> None:
        run = self.plan.run
        run.remove_partial_files()
        (run.path / ERROR_FILE).unlink(missing_ok=True)
        if self.experiment:
            record_experiment(self.plan, self.experiment)
        run.update_record(error=None, **self.conditions.build_record(), **build_process_record())

    def _train_on_devices(self) -> int:
        from ignite_tasks.distributed.context import DistributedContext
        from ignite_tasks.distributed.spawn import run_ranks
        from ignite_tasks.launcher.training import train_experiment, train_in_worker

        plan, gpus = self.plan, self._gpus
        if len(gpus) == 1:
            assert self.experiment
            context = self.context or DistributedContext(gpus[0])
            train_experiment(plan, self.experiment, context, self.worker_count, self.is_check)
            return 0
        self.experiment = None  # each rank imports its own
        try:
            return run_ranks(partial(train_in_worker, plan, self.worker_count, self.is_check), gpus)
        except RunError:  # a rank was killed, and what the others have recorded is only its effect
            (plan.run.path / ERROR_FILE).unlink(missing_ok=True)
            raise

    def _record_end(self, exit_status: int, previous_record: RunRecord) -> None:
        run = self.plan.run
        status = "finished" if exit_status == 0 else "stopped" if exit_status > 128 else "failed"
        was_refused = exit_status == 2 and previous_record.get("starts") == run.record.get("starts")
        if was_refused and self.plan.snapshot:  # the run is unchanged
            status = (
                "stopped" if previous_record["status"] == "running" else previous_record["status"]
            )
        try:
            run.update_record(status=status, error=read_first_error(run.path))
        except RunError as error:
            if exit_status == 0:
                raise
            print_note(str(error))
        if self.is_check:
            return
        snapshot = find_newest_snapshot(run.path)
        if self.resume_options is not None:
            command = shlex.join(
                [*_get_train_command(), "--resume", run.display_path, *self.resume_options]
            )
            if status == "stopped":
                print(f"Stopped. To continue: {command}")
            elif exit_status == 1 and snapshot:
                print(f"To continue from {snapshot.name}: {command}")
        print(f"Result: {run.display_path}", flush=True)


def _get_train_command() -> list[str]:
    program = Path(sys.argv[0])
    return ["python", str(program)] if program.name == "train.py" else ["ignite-tasks", "train"]
