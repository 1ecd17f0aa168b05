"""A run's directory."""

import itertools
import json
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from ignite_tasks.core.atomic_io import PARTIAL_SUFFIX, write_json
from ignite_tasks.core.errors import UserError, print_note
from ignite_tasks.runs.lock import LOCK_FILE, hold_lock
from ignite_tasks.runs.record import RECORD_FILE, RunRecord, is_recorded_process_alive, read_record
from ignite_tasks.runs.snapshots import NO_SNAPSHOT_MARKER

LEARNED_FILE = "learned.json"
SETUP_FILES = ("config.py", "source", NO_SNAPSHOT_MARKER)  # written before the record


class RunDirectory:
    """The files of one run.

    Args:
        path: The directory, as the user would type it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.display_path = path.resolve(), str(path)

    @classmethod
    def create_numbered(cls, parent: Path, stem: str) -> Self:
        """Create the next `<stem>-NN`. `mkdir` arbitrates between simultaneous runs."""
        make_directory(parent)
        names = (re.fullmatch(rf"{re.escape(stem)}-(\d+)", path.name) for path in parent.iterdir())
        for number in itertools.count(max((int(name[1]) + 1 for name in names if name), default=0)):
            with suppress(FileExistsError):
                (path := parent / f"{stem}-{number:02d}").mkdir()
                break
        return cls(path)

    @property
    def record(self) -> RunRecord:
        return read_record(self.path)

    def has_record(self) -> bool:
        return (self.path / RECORD_FILE).exists()

    def update_record(self, **changes: Any) -> None:
        write_json(self.path / RECORD_FILE, self.record | changes)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                if not stack.enter_context(hold_lock(self.path / LOCK_FILE)):
                    self._check_without_lock()
            except BlockingIOError:
                holder = f" by process {self.record['pid']}" if self.has_record() else ""
                message = f"{self.display_path} is in use{holder}. Stop that run first."
                raise UserError(message) from None
            yield

    def _check_without_lock(self) -> None:
        record = self.record if self.has_record() else None
        if record and record["host"] == platform.node() and is_recorded_process_alive(record):
            raise BlockingIOError
        print_note(
            f"The file system of {self.display_path} supports no locks, so a process on another "
            "host that uses this run would go unnoticed."
        )

    def read_learned_values(self) -> dict[str, Any]:
        path = self.path / LEARNED_FILE
        return json.loads(path.read_bytes()) if path.exists() else {}

    def save_learned_values(self, values: dict[str, Any]) -> None:
        if values:
            write_json(self.path / LEARNED_FILE, values)

    def remove_partial_files(self) -> None:
        for path in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            path.unlink()

    def remove_setup_files(self) -> None:
        for path in (self.path / name for name in SETUP_FILES):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def discard_run(self) -> None:
        """Undo the creation of a run that never started. Files of other origin stay."""
        with suppress(OSError):
            (self.path / RECORD_FILE).unlink(missing_ok=True)
            self.remove_setup_files()
            (self.path / LOCK_FILE).unlink(missing_ok=True)
            self.path.rmdir()


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot create {path}: {error.strerror}. Choose another directory with -o."
        raise UserError(message) from None


def find_run(name: str | Path, parent: Path = Path("results")) -> RunDirectory:
    """The run with the path `name`, or with that name under `parent`."""
    path = Path(name)
    if not (path / RECORD_FILE).exists() and (parent / path / RECORD_FILE).exists():
        path = parent / path
    if not path.exists():
        raise UserError(f"There is no run {name}. `ignite-tasks report` lists the runs.")
    read_record(path)
    return RunDirectory(path)
