"""TensorBoard events."""

import math
import time
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from extensions.log_reader import LogReader
from ignite_tasks.core.log_table import COUNTERS
from ignite_tasks.core.protocols import Trainer


class EventFile:
    """An event file in a run. It writes at once, with no thread for a fork to inherit."""

    def __init__(self, out: Path) -> None:
        (out / "tensorboard").mkdir(exist_ok=True)
        # The suffix keeps files of the same second apart, and in order.
        self._writer = EventsWriter(str(out / "tensorboard" / "events"), f".{time.time_ns()}")

    def write_event(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class TensorBoard(LogReader):
    """Copies each log entry to `tensorboard/`, by iteration."""

    read_only = True
    reads_checkpoints = False
    _events: EventFile | None = None

    def initialize(self, trainer: Trainer) -> None:
        super().initialize(trainer)
        if trainer.rank == 0:
            self._events = EventFile(trainer.out)
            # TensorBoard then drops what an interrupted run logged after its last snapshot.
            restart = SessionLog(status=SessionLog.START)
            self._events.write_event(trainer.iteration + 1, session_log=restart)

    def show_entry(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        assert self._events
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in entry.items()
            if key not in COUNTERS and math.isfinite(value)
        ]
        self._events.write_event(entry["iteration"], summary=Summary(value=values))

    def finalize(self) -> None:
        if self._events:
            self._events.close()
