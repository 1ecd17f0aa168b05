"""A profile of a few updates."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity

from extensions.extension import PRIORITY_SNAPSHOT, Extension
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import UserError, print_note
from ignite_tasks.core.protocols import Trainer

TRACE_FILE = "trace.json"
PRINTED_OPERATOR_COUNT = 12
NAME_WIDTH = 72


class Profiler(Extension):
    """Writes a `torch.profiler` trace of rank 0 to `trace.json`, and prints where the time goes.

    Args:
        start_iteration: The updates that are completed before profiling starts. Compilation and
            graph capture take the first few.
        iteration_count: The updates to profile.
    """

    priority = PRIORITY_SNAPSHOT - 1  # so that the window covers whole updates
    read_only = True
    reads_checkpoints = False

    def __init__(self, start_iteration: int = 10, iteration_count: int = 5) -> None:
        if start_iteration < 0 or iteration_count < 1:
            raise UserError(
                "Profiler: start_iteration must be >= 0 and iteration_count >= 1, got "
                f"start_iteration={start_iteration} and iteration_count={iteration_count}."
            )
        self.start_iteration, self.iteration_count = start_iteration, iteration_count
        self._profile: Any = None
        self._trainer: Trainer | None = None
        self._first_iteration, self._start_time, self._wait_seconds = 0, 0.0, 0.0

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._start_if_due(trainer)

    def __call__(self, trainer: Trainer) -> None:
        if self._profile is None:
            self._start_if_due(trainer)
            return
        fraction, seconds = trainer.observation["data_wait"]
        self._wait_seconds += fraction * seconds
        if trainer.iteration >= self.start_iteration + self.iteration_count:
            self._stop_and_report(trainer)

    def _start_if_due(self, trainer: Trainer) -> None:
        is_in_window = 0 <= trainer.iteration - self.start_iteration < self.iteration_count
        if is_in_window and trainer.rank == 0:
            activities = [ProfilerActivity.CPU]
            if trainer.device.type == "cuda":
                activities.append(ProfilerActivity.CUDA)
                torch.cuda.synchronize(trainer.device)
            self._profile = torch.profiler.profile(activities=activities, acc_events=True)
            self._profile.start()
            self._first_iteration, self._start_time = trainer.iteration, trainer.elapsed_time

    def _stop_and_report(self, trainer: Trainer) -> None:
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
        seconds = trainer.elapsed_time - self._start_time
        profile, self._profile = self._profile, None
        profile.stop()
        if not (update_count := trainer.iteration - self._first_iteration):
            return
        with write_atomically(trainer.out / TRACE_FILE, durable=False) as partial_path:
            profile.export_chrome_trace(str(partial_path))
        operators = _list_operator_seconds(profile, trainer.device)
        operator_seconds = sum(duration for _, duration in operators)
        kind = "GPU kernels" if trainer.device.type == "cuda" else "Operators"
        rows = [
            ("Whole update, with the profiler's overhead", seconds),
            ("Waiting for data", self._wait_seconds),
            (kind, operator_seconds),
            *((f"  {name}", duration) for name, duration in operators[:PRINTED_OPERATOR_COUNT]),
        ]
        title = f"Profile of updates {self._first_iteration + 1} to {trainer.iteration}"
        print(f"{title:{NAME_WIDTH}}  ms/update  of total")
        for name, duration in rows:
            milliseconds = 1000 * duration / update_count
            print(
                f"{name[:NAME_WIDTH]:{NAME_WIDTH}}  {milliseconds:9.3f}  {duration / seconds:8.1%}"
            )
        print(f"Trace: {trainer.out / TRACE_FILE} (open it in Perfetto or chrome://tracing)")

    def finalize(self) -> None:
        trainer = self._trainer
        if (
            trainer
            and trainer.rank == 0
            and trainer.done
            and trainer.iteration <= self.start_iteration
        ):
            print_note(f"The run ended before Profiler's start_iteration={self.start_iteration}.")
        if trainer and self._profile is not None:
            self._stop_and_report(trainer)


def _list_operator_seconds(profile: Any, device: torch.device) -> list[tuple[str, float]]:
    """Each kernel's or operator's own time, longest first."""
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    if device.type == "cuda":
        kernels = (event for event in events if event.device_type == torch.autograd.DeviceType.CUDA)
        times = [(event.key, event.self_device_time_total / 1e6) for event in kernels]
    else:
        times = [(event.key, event.self_cpu_time_total / 1e6) for event in events]
    return sorted(times, key=lambda pair: -pair[1])
