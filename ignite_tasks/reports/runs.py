"""A read-only view of a run directory, whether the run is live, finished or dead."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.log_table import COUNTERS
from ignite_tasks.core.scores import select_default_score
from ignite_tasks.runs.directory import find_run
from ignite_tasks.runs.record import RECORD_FILE, inspect_run

MAX_SEARCH_DEPTH = 3


class Score(NamedTuple):
    """A run's main score. A logged value that was not finite is NaN, and an absent one is None."""

    key: str | None = None
    last: float | None = None
    best: float | None = None
    best_epoch: float | None = None


@dataclass
class RunView:
    """The contents of one run directory.

    Attributes:
        name: The name to display.
        path: The run directory.
        record: run.json, with the status "died" or "unreadable" where that applies.
        log: The log entries.
        progress: progress.json.
        evaluations: The scores in each `evaluate` result, by the file's stem.
    """

    name: str
    path: Path
    record: dict[str, Any]
    log: list[dict[str, Any]] = field(default_factory=list)
    progress: dict[str, Any] = field(default_factory=dict)
    evaluations: dict[str, dict[str, float | None]] = field(default_factory=dict)

    @classmethod
    def from_directory(cls, path: Path, name: str) -> "RunView":
        """Read a run. A damaged one gets the status "unreadable", and does not hide the others."""
        try:
            record, _ = inspect_run(path)
            log = _read_json(path / "log", list)
            if not all(isinstance(entry, dict) for entry in log):
                raise ValueError(f"{path / 'log'} has an entry that is not a JSON object.")
            files = sorted(path.glob("evaluation*.json"), key=lambda file: file.stem)
            evaluations = {file.stem: _read_json(file, dict) for file in files}
            progress = _read_json(path / "progress.json", dict)
            return cls(name, path, record, log, progress, evaluations)
        except (UserError, OSError, ValueError, KeyError) as error:
            return cls(name, path, {"status": "unreadable", "error": str(error)})

    @property
    def status(self) -> str:
        return self.record["status"]

    @property
    def has_started(self) -> bool:
        """Whether the run has imported its experiment for training, and recorded all settings."""
        return bool(self.record.get("starts")) or self.status == "finished"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The plain top-level values, and the `--set` text of any that were not recorded."""
        recorded = self.record.get("settings", {})
        overrides = self.record.get("overrides", {})
        unrecorded = {name: text for name, text in overrides.items() if name not in recorded}
        return {"experiment": self.record.get("experiment"), **recorded, **unrecorded}

    @cached_property
    def evaluation_scores(self) -> dict[str, float]:
        """Every `evaluate` score, as `<file stem>/<score name>`."""
        return {
            f"{stem}/{name}": _decode_number(value)
            for stem, scores in self.evaluations.items()
            for name, value in scores.items()
        }

    @cached_property
    def score(self) -> Score:
        """The score and the epoch that the run's `best` setting selects."""
        default = select_default_score({key for entry in self.log for key in entry})
        selection = self.record.get("best") or default
        if selection is None:
            return Score()
        selection_key, mode = selection
        # ("epoch", "max") selects an epoch, for which the default score is shown.
        displayed = default if selection_key in COUNTERS else selection
        key = displayed[0] if displayed else None
        entries = [entry for entry in self.log if (key or selection_key) in entry]
        candidates = [entry for entry in entries if entry.get(selection_key) is not None]
        select = max if mode == "max" else min
        best_entry = self._find_saved_entry(entries) or select(
            candidates, key=lambda entry: entry[selection_key], default={}
        )
        if key is None or not entries:
            return Score(best_epoch=best_entry.get("epoch"))
        best = _decode_number(best_entry[key]) if best_entry else None
        return Score(key, _decode_number(entries[-1][key]), best, best_entry.get("epoch"))

    def get_last_value(self, key: str) -> float | None:
        return next((e[key] for e in reversed(self.log) if e.get(key) is not None), None)

    def _find_saved_entry(self, entries: list[dict[str, Any]]) -> dict[str, Any] | None:
        """The entry of best.pt, whose iteration BestWeights records in a file name."""
        iterations = [int(path.name) for path in self.path.glob(".best/best.pt/[0-9]*")]
        saved_iteration = max(iterations, default=math.inf)
        return next((entry for entry in entries if entry["iteration"] >= saved_iteration), None)


def _decode_number(value: float | None) -> float:
    return math.nan if value is None else value


def _read_json(path: Path, expected_type: type) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return expected_type()
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(value, expected_type):
        raise ValueError(f"{path} holds a {type(value).__name__}, not a {expected_type.__name__}.")
    return value


def list_run_paths(directory: Path, depth: int = MAX_SEARCH_DEPTH) -> list[Path]:
    """Return `directory` if it is a run, and else the runs up to `depth` levels below it."""
    if (directory / RECORD_FILE).exists():
        return [directory]
    children = sorted(directory.iterdir()) if depth and directory.is_dir() else []
    visible = (child for child in children if not child.name.startswith("."))
    return [path for child in visible for path in list_run_paths(child, depth - 1)]


def resolve_run_names(names: Sequence[str], output_directory: Path) -> list[Path]:
    """Return the runs that `names` refer to, each once.

    Args:
        names: Runs or directories of runs, as paths or as names under `output_directory`.
        output_directory: The value of `-o`.
    """
    paths: dict[Path, Path] = {}
    for name in names:
        matches = list_run_paths(Path(name)) or list_run_paths(output_directory / name)
        for path in matches or [find_run(name, output_directory).path]:
            paths.setdefault(path.resolve(), path)
    return list(paths.values())
