"""Records which source file each derived file came from, for `prepare` and `features`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import RunError
from ignite_tasks.data.files import compute_fingerprint

MANIFEST_FILE = ".sources.jsonl"
PREPARED_MARKER = ".prepared.json"


class SourceState(NamedTuple):
    fingerprint: str
    modified_time: int  # whole seconds, which every file system keeps
    path: str


def read_source_state(path: Path) -> SourceState:
    location = os.path.abspath(path)
    try:
        return SourceState(compute_fingerprint(path), int(path.stat().st_mtime), location)
    except OSError:
        return SourceState("", 0, location)


class Manifest:
    """An append-only log in the output directory, so that it survives an interrupted command.

    Args:
        directory: The output directory. Output names are relative to it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self._path = directory, directory / MANIFEST_FILE
        self.exists = self._path.exists()
        # The state is None from the start of a write until its completion.
        self.entries: dict[str, SourceState | None] = {}
        self._fingerprints: dict[str, str] = {}
        for line in self._path.read_bytes().splitlines() if self.exists else ():
            try:
                name, state, fingerprint = json.loads(line)
                state = SourceState(*state) if state else None
            except (ValueError, TypeError):  # the line that a kill cut short
                continue
            if not os.path.isabs(name) and ".." not in name.split("/"):
                self.entries[name], self._fingerprints[name] = state, fingerprint

    def is_current(self, name: str, source: Path) -> bool:
        """Whether `name` exists, and was written from a file with the content of `source`."""
        if not ((state := self.entries.get(name)) and (self.directory / name).exists()):
            return False
        return state[:2] == read_source_state(source)[:2]

    def add_entry(self, name: str, state: SourceState | None) -> None:
        """Record that `name` was written from a source in `state`, or is about to be (None)."""
        self.entries[name] = state
        self._fingerprints[name] = compute_fingerprint(self.directory / name) if state else ""
        try:
            with self._path.open("a") as file:
                file.write(f"\n{self._format_entry(name)}")
        except OSError as error:
            raise RunError(f"Could not write {self._path}: {error.strerror}") from error

    def is_own_file(self, name: str) -> bool:
        """Whether the command wrote the file, and nobody has replaced it since."""
        expected = self._fingerprints.get(name)
        return expected == "" or expected == compute_fingerprint(self.directory / name)

    def remove_outputs(self, names: Iterable[str]) -> list[str]:
        """Delete those of `names` that are the command's own files, and compact the log."""
        removed = []
        for name in list(names):
            path = self.directory / name
            if self.is_own_file(name) and path.is_file():
                path.unlink()
                removed.append(name)
                for parent in path.relative_to(self.directory).parents[:-1]:
                    if any((self.directory / parent).iterdir()):
                        break
                    (self.directory / parent).rmdir()
            self.entries.pop(name, None)
            self._fingerprints.pop(name, None)
        with write_atomically(self._path) as partial:
            partial.write_text("\n".join(map(self._format_entry, self.entries)))
        return removed

    def _format_entry(self, name: str) -> str:
        return json.dumps([name, self.entries[name], self._fingerprints[name]])
