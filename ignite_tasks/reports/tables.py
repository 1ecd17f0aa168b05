"""The tables of `report`. `formats` renders them."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ignite_tasks.core.log_table import list_columns
from ignite_tasks.reports.runs import RunView
from ignite_tasks.runs.tickets import compute_queue_positions, list_tickets

MAX_NOTE_LENGTH = 100
MISSING = object()
SETTING_PREFIX = "setting/"
Table = list[list[Any]]  # the first row is the header; None is an empty cell


def build_table(rows: Sequence[dict[str, Any]]) -> Table:
    """Build a table with a column for each key that has a value in some row."""
    keys = dict.fromkeys(key for row in rows for key in row)
    header = [key for key in keys if any(row.get(key) is not None for row in rows)]
    return [header, *([row.get(key) for key in header] for row in rows)]


def list_unique(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def list_differing_settings(runs: Sequence[RunView]) -> list[str]:
    """Return the settings whose values differ, or that only some of the runs have."""
    readable = [run for run in runs if run.status != "unreadable"]
    overridden = {name for run in readable for name in run.record.get("overrides", ())}
    names = []
    for name in list_unique(run.settings for run in readable):
        # A run that has not started lacks its computed settings, which is no difference.
        values = [
            run.settings.get(name, MISSING)
            for run in readable
            if name in run.settings or name in overridden or run.has_started
        ]
        if any(value != values[0] for value in values):
            names.append(name)
    return names


def get_setting_cell(settings: dict[str, Any], name: str) -> int | float | str | None:
    """Return a number as it is, any other value as text, and None for an absent setting."""
    if name not in settings:
        return None
    return settings[name] if type(settings[name]) in (int, float) else str(settings[name])


def build_run_table(runs: Sequence[RunView]) -> Table:
    """One row per run: its state, the settings that differ, and its scores."""
    positions = compute_queue_positions(list_tickets())
    setting_names = list_differing_settings(runs)
    score_names = list_unique(run.evaluation_scores for run in runs)
    rows = []
    for run in runs:
        throughput = run.get_last_value("samples_per_second")
        seconds_left = run.progress.get("seconds_left") if run.status == "running" else None
        epoch = max(run.progress.get("epoch") or 0, run.get_last_value("epoch") or 0)
        rows.append(
            {
                "run": run.name,
                "status": run.status,
                "queue": positions.get(str(run.path.resolve())) if positions else None,
                "epoch": round(epoch, 2),
                "of": run.settings.get("epoch"),
                "left": None if seconds_left is None else _format_duration(round(seconds_left)),
                **{SETTING_PREFIX + n: get_setting_cell(run.settings, n) for n in setting_names},
                "score": run.score.key,
                "last": run.score.last,
                "best": run.score.best,
                "best_epoch": run.score.best_epoch,
                **{name: run.evaluation_scores.get(name) for name in score_names},
                "samples/s": None if throughput is None else round(throughput, 1),
                "note": _format_note(run),
            }
        )
    return build_table(rows)


def _format_note(run: RunView) -> str | None:
    if run.status == "waiting" and (targets := run.record.get("waiting_for")):
        return f"waits for {', '.join(Path(target).name for target in targets)}"
    error = run.record.get("error") or ""
    return textwrap.shorten(error, MAX_NOTE_LENGTH, placeholder=" ...") or None


def _format_duration(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"


def shorten_header(table: Table) -> Table:
    """Remove the prefix of each setting's column, unless another column has that name."""
    header = table[0]
    short_names = [name.removeprefix(SETTING_PREFIX) for name in header]
    return [[n if short in header else short for n, short in zip(header, short_names)], *table[1:]]


def build_log_table(runs: Sequence[RunView]) -> Table:
    columns = list_columns(entry for run in runs for entry in run.log)
    rows = ([run.name, *map(entry.get, columns)] for run in runs for entry in run.log)
    return [["run", *columns], *rows]


def build_settings_table(runs: Sequence[RunView]) -> Table:
    """One row per setting in which the runs differ. For a single run, one row per setting."""
    settings = [run.settings for run in runs]
    names = list(settings[0]) if len(runs) == 1 else list_differing_settings(runs)
    rows = ([name, *(str(s[name]) if name in s else None for s in settings)] for name in names)
    return [["setting", *(run.name for run in runs)], *rows]


def build_evaluation_table(runs: Sequence[RunView]) -> Table:
    """One row per `evaluate` result."""
    results = [(run, stem, scores) for run in runs for stem, scores in run.evaluations.items()]
    names = list_unique(scores for _, _, scores in results)
    rows = (
        [run.name, stem, *(run.evaluation_scores.get(f"{stem}/{name}") for name in names)]
        for run, stem, _ in results
    )
    return [["run", "file", *names], *rows]
