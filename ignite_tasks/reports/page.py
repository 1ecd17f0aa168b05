"""One self-contained HTML page that compares runs. assets/page.js draws its charts."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from extensions.plot_report import DEFAULT_PLOT_FILES
from ignite_tasks.core.log_table import COUNTERS, list_columns
from ignite_tasks.reports.aggregation import (
    RunGroup,
    Statistic,
    build_aggregate_table,
    group_runs,
    list_distinguishing_cells,
)
from ignite_tasks.reports.error_tables import read_error_tables
from ignite_tasks.reports.formats import format_cell
from ignite_tasks.reports.runs import RunView
from ignite_tasks.reports.tables import (
    SETTING_PREFIX,
    Table,
    build_run_table,
    build_settings_table,
    shorten_header,
)

ASSET_DIRECTORY = Path(__file__).with_name("assets")
X_KEYS = (*COUNTERS, "elapsed_time")
MAX_CURVE_POINTS, MIN_CURVE_POINTS, MAX_CHART_POINTS = 1000, 100, 50_000
MAX_IMAGE_BYTES = 32 * 2**20


def render_page(runs: Sequence[RunView], aggregated_names: Sequence[str]) -> str:
    """Return the page.

    Args:
        runs: At least one run.
        aggregated_names: The settings to average over, with mean curves shown at first. If there
            are none, the page offers means over `seed`.
    """
    names = aggregated_names or ["seed"]
    groups = group_runs(runs, names)
    has_means = bool(aggregated_names) or any(len(group.runs) > 1 for group in groups)
    mean_label = f"Mean over {', '.join(names)}"
    data = _build_chart_data(runs, groups)
    controls = _render_controls(mean_label if has_means else None, bool(aggregated_names))
    sections = {
        "Runs": _render_table(shorten_header(build_run_table(runs)), "runs"),
        mean_label: has_means
        and _render_table(shorten_header(build_aggregate_table(groups)), "groups"),
        "Errors": _render_error_tables(runs),
        "Curves": data["keys"] and f'{controls}<div id="charts"></div>',
        "Settings": len(runs) == 1 and _render_table(build_settings_table(runs), "settings"),
        "Images": _render_images(runs),
    }
    body = "".join(
        f"<section><h2>{escape(heading)}</h2>{content}</section>"
        for heading, content in sections.items()
        if content
    )
    library = _read_asset("chart.umd.min.js").partition("//# sourceMappingURL")[0]
    scripts = [library, _read_asset("page.js")]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src "
    policy += " ".join(map(_hash_script, scripts))
    # Without "<", no name can close the script element.
    data_json = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    title = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width"><title>{title}</title>'
        f"<style>{_read_asset('page.css')}</style><body>{body}"
        f'<script type="application/json" id="data">{data_json}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts)
        + "</body></html>\n"
    )


def _read_asset(filename: str) -> str:
    return (ASSET_DIRECTORY / filename).read_text(encoding="utf-8")


def _hash_script(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _render_table(table: Table, element_id: str) -> str:
    header = "".join(f"<th><button>{escape(format_cell(name))}</button></th>" for name in table[0])
    rows = "".join(f"<tr>{''.join(map(_render_cell, row))}</tr>" for row in table[1:])
    return (
        f'<div class="table"><table id="{element_id}">'
        f"<thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table></div>"
    )


def _render_cell(value: Any) -> str:
    number = value.mean if isinstance(value, Statistic) else value
    attribute = f' data-number="{number}"' if isinstance(number, int | float) else ""
    return f"<td{attribute}>{escape(format_cell(value))}</td>"


def _render_controls(mean_label: str | None, shows_means: bool) -> str:
    mean_checkbox = f'<input type="checkbox" id="means"{" checked" * shows_means}>'
    return (
        '<div id="controls"><label>x axis <select id="x-key"><option>iteration</option>'
        '<option>epoch</option><option value="elapsed_time">elapsed time (s)</option></select>'
        '</label><label><input type="checkbox" id="log-scale"> Logarithmic y axis</label>'
        + (f"<label>{mean_checkbox} {escape(mean_label)}</label>" if mean_label else "")
        + '<div id="legend"></div></div>'
    )


def _build_chart_data(runs: Sequence[RunView], groups: Sequence[RunGroup]) -> dict[str, Any]:
    max_points = min(MAX_CURVE_POINTS, max(MIN_CURVE_POINTS, MAX_CHART_POINTS // len(runs)))
    indices = {id(run): index for index, run in enumerate(runs)}
    keys = [key for key in list_columns(e for run in runs for e in run.log) if key not in X_KEYS]
    run_data: list[dict[str, Any]] = [{"name": run.name, "curves": {}} for run in runs]
    for group in groups:
        members = [*group.runs, *group.duplicates]
        for key in keys:
            curves = [[entry for entry in run.log if key in entry] for run in members]
            # One stride for the group, so that its runs keep the same iterations to average.
            stride = max(1, math.ceil(max(map(len, curves)) / max_points))
            last_iterations = {entries[-1].get("iteration") for entries in curves if entries}
            for run, entries in zip(members, curves):
                if entries:
                    run_data[indices[id(run)]]["curves"][key] = [
                        [_round_number(entry.get(name)) for name in (*X_KEYS, key)]
                        for index, entry in enumerate(entries)
                        if index % stride == 0 or entry.get("iteration") in last_iterations
                    ]
    group_data = [
        {"name": _format_group_name(cells), "runs": [indices[id(run)] for run in group.runs]}
        for group, cells in zip(groups, list_distinguishing_cells(groups))
    ]
    return {"xKeys": X_KEYS, "keys": keys, "runs": run_data, "groups": group_data}


def _round_number(value: Any) -> float | None:
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def _format_group_name(cells: dict[str, Any]) -> str:
    return ", ".join(
        f"{name.removeprefix(SETTING_PREFIX)}={format_cell(value)}"
        for name, value in cells.items()
        if value is not None
    )


def _render_run_details(runs: Sequence[RunView], index: int, content: str) -> str:
    """A collapsible block, which the run's checkbox shows and hides."""
    return (
        f'<details data-run="{index}"{" open" * (len(runs) <= 3)}>'
        f"<summary>{escape(runs[index].name)}</summary>{content}</details>"
    )


def _render_error_tables(runs: Sequence[RunView]) -> str:
    parts = []
    for index, run in enumerate(runs):
        figures = "".join(
            f"<figure><figcaption>{escape(caption)}</figcaption>"
            f"{_render_table(table, f'errors-{index}-{number}')}</figure>"
            for number, (caption, table) in enumerate(read_error_tables(run.path))
        )
        if figures:
            parts.append(_render_run_details(runs, index, f'<div class="images">{figures}</div>'))
    return "".join(parts)


def _render_images(runs: Sequence[RunView]) -> str:
    parts, total_bytes, omitted_count = [], 0, 0
    for index, run in enumerate(runs):
        figures = ""
        for path in sorted(run.path.glob("*.png")):
            if path.name in DEFAULT_PLOT_FILES:  # the charts show the same curves
                continue
            total_bytes += path.stat().st_size
            if total_bytes > MAX_IMAGE_BYTES:
                omitted_count += 1
                continue
            source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
            caption = f"<figcaption>{escape(path.stem)}</figcaption>"
            figures += f'<figure>{caption}<img alt="" loading="lazy" src="{source}"></figure>'
        if figures:
            parts.append(_render_run_details(runs, index, f'<div class="images">{figures}</div>'))
    if omitted_count:
        limit = MAX_IMAGE_BYTES // 2**20
        parts.append(f"<p>{omitted_count} more images exceed the page's limit of {limit} MiB.</p>")
    return "".join(parts)
