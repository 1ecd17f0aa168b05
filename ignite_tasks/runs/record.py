"""A run's record, run.json, and its status."""

import json
import os
import platform
from pathlib import Path
from typing import Any

from ignite_tasks.core.errors import UserError
from ignite_tasks.runs.lock import LOCK_FILE, is_locked
from ignite_tasks.runs.process_identity import ProcessIdentity, identify_process

RECORD_FILE = "run.json"
FORMAT = 1
ACTIVE_STATUSES = ("waiting", "running")

type RunRecord = dict[str, Any]


def read_record(run: Path) -> RunRecord:
    try:
        record = json.loads((run / RECORD_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{run} is not a run directory: it has no {RECORD_FILE}.") from None
    except ValueError as error:
        raise UserError(f"{run / RECORD_FILE} is damaged: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{run / RECORD_FILE} was not written by ignite-tasks.")
    if record["format"] > FORMAT:
        raise UserError(f"{run} was written by a newer ignite-tasks. Upgrade to open it.")
    return record


def build_process_record() -> RunRecord:
    identity = identify_process(os.getpid())
    start_time = identity and identity.start_time
    return {"pid": os.getpid(), "host": platform.node(), "process_start_time": start_time}


def is_recorded_process_alive(record: RunRecord) -> bool:
    """For a file system without locks. A process on another host is presumed to be alive."""
    identity = ProcessIdentity(record["host"], record["pid"], record.get("process_start_time", 0))
    is_remote = identity.host != platform.node()
    return record["status"] in ACTIVE_STATUSES and (is_remote or identity.is_running())


def inspect_run(run: Path) -> tuple[RunRecord, bool]:
    """The run's record, with the status "died" if its process is gone, and whether it is in use."""
    in_use = is_locked(run / LOCK_FILE)  # first, because a run records its end before it unlocks
    record = read_record(run)
    if in_use is None:
        in_use = is_recorded_process_alive(record)
    if record["status"] in ACTIVE_STATUSES and not in_use:
        record["status"] = "died"
    return record, in_use
