"""Means and standard deviations over runs that differ only in given settings."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.reports.code_identity import read_code_identity
from ignite_tasks.reports.runs import RunView
from ignite_tasks.reports.tables import (
    SETTING_PREFIX,
    Table,
    build_table,
    get_setting_cell,
    list_differing_settings,
    list_unique,
)

DEFAULT_VALUES = {"seed": 0}  # of settings that an experiment need not assign


class Statistic(NamedTuple):
    """One score over a group. `std` is the sample standard deviation; one value has none."""

    mean: float
    std: float | None
    value_count: int
    run_count: int


@dataclass
class RunGroup:
    """Runs with the same code, and the same settings apart from the aggregated ones.

    Attributes:
        settings: The settings that the runs share.
        digest: Identifies their code.
        runs: One run per value of the aggregated settings.
        duplicates: Older runs that repeat one of those values, and would bias the statistics.
    """

    settings: dict[str, Any]
    digest: str
    runs: list[RunView] = field(default_factory=list)
    duplicates: list[RunView] = field(default_factory=list)


def check_setting_names(runs: Sequence[RunView], names: Sequence[str]) -> None:
    known_names = list_unique([DEFAULT_VALUES, *(run.settings for run in runs)])
    for name in names:
        if name not in known_names:
            raise UserError(
                f"--aggregate-over {name}: no run has that setting."
                + format_suggestion(name, known_names)
            )


def group_runs(runs: Sequence[RunView], names: Sequence[str]) -> list[RunGroup]:
    """Group the runs that differ only in the settings `names`, in the order of their settings."""
    groups: dict[tuple[Any, str], list[RunGroup]] = {}
    # Runs with all their settings come first. One that never started lacks the computed ones.
    for run in sorted(runs, key=lambda run: -len(run.settings)):
        code = read_code_identity(run.path, frozenset(run.settings), frozenset(names))
        ignored = {*names, *code.computed_settings.difference(run.record.get("overrides", ()))}
        settings = {name: value for name, value in run.settings.items() if name not in ignored}
        candidates = groups.setdefault((settings.get("experiment"), code.digest), [])
        group = next((other for other in candidates if _is_member(run, settings, other)), None)
        if group is None:
            candidates.append(group := RunGroup(settings, code.digest))
        group.runs.append(run)
    all_groups = [group for candidates in groups.values() for group in candidates]
    for group in all_groups:
        _separate_duplicates(group, names)
    columns = _list_group_columns(all_groups)
    return sorted(all_groups, key=lambda g: [_get_sort_key(g.settings.get(n)) for n in columns])


def _list_group_columns(groups: Sequence[RunGroup]) -> list[str]:
    shared_names = {name for group in groups for name in group.settings}
    differing = list_differing_settings([run for group in groups for run in group.runs])
    return [name for name in differing if name in shared_names]


def _is_member(run: RunView, settings: dict[str, Any], group: RunGroup) -> bool:
    if run.has_started:
        return settings == group.settings
    absent_names = group.settings.keys() - settings.keys()
    is_overridden = not absent_names.isdisjoint(group.runs[0].record.get("overrides", ()))
    return settings.items() <= group.settings.items() and not is_overridden


def _separate_duplicates(group: RunGroup, names: Sequence[str]) -> None:
    latest: dict[str, RunView] = {}
    for run in sorted(
        group.runs, key=lambda run: (run.status == "finished", run.record.get("created", 0))
    ):
        key = repr([run.settings.get(name, DEFAULT_VALUES.get(name)) for name in names])
        if key in latest:
            group.duplicates.append(latest[key])
        latest[key] = run
    group.runs = list(latest.values())


def _get_sort_key(value: Any) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))


def list_distinguishing_cells(groups: Sequence[RunGroup]) -> list[dict[str, Any]]:
    """For each group, the settings in which the groups differ, and its code if that differs."""
    names = _list_group_columns(groups) or ["experiment"]
    versions = {(group.settings.get("experiment"), group.digest) for group in groups}
    has_edits = len(versions) > len({experiment for experiment, _ in versions})
    return [
        {SETTING_PREFIX + name: get_setting_cell(group.settings, name) for name in names}
        | ({"code": group.digest} if has_edits else {})
        for group in groups
    ]


def build_aggregate_table(groups: Sequence[RunGroup]) -> Table:
    """One row per group, with a Statistic over its finished runs for each score."""
    score_names = list_unique(run.evaluation_scores for group in groups for run in group.runs)
    rows = []
    for group, cells in zip(groups, list_distinguishing_cells(groups)):
        finished = [run for run in group.runs if run.status == "finished"]
        score_key = next((run.score.key for run in finished if run.score.key), None)
        scores = [run.score if run.score.key == score_key else None for run in finished]
        excluded = Counter(run.status for run in group.runs if run.status != "finished")
        excluded.update("duplicate" for _ in group.duplicates)
        rows.append(
            {
                **cells,
                "runs": len(finished),
                "score": score_key,
                "last": compute_statistic([score.last if score else None for score in scores]),
                "best": compute_statistic([score.best if score else None for score in scores]),
                **{
                    name: compute_statistic([run.evaluation_scores.get(name) for run in finished])
                    for name in score_names
                },
                "excluded": ", ".join(f"{n} {status}" for status, n in excluded.items()) or None,
            }
        )
    return build_table(rows)


def compute_statistic(values_by_run: Sequence[float | None]) -> Statistic | None:
    """Summarize the values that are present. One NaN makes the mean and the deviation NaN."""
    values = [value for value in values_by_run if value is not None]
    if not values:
        return None
    if not all(map(math.isfinite, values)):
        return Statistic(math.nan, math.nan, len(values), len(values_by_run))
    std = statistics.stdev(values) if len(values) > 1 else None
    return Statistic(float(statistics.mean(values)), std, len(values), len(values_by_run))
