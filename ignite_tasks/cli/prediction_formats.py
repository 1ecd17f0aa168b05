"""Renders the results of `predict` as text and as CSV."""

import json
from pathlib import Path
from typing import Any

from ignite_tasks.core.csv_files import write_csv

PRINTED_VALUE_COUNT = 6
BAR_WIDTH = 10


def format_prediction(result: dict[str, Any]) -> str:
    """The input's name, and one indented line for each field or interval."""
    if _is_timeline(result):
        lines = _format_timeline(result["timeline"])
    else:
        lines = [f"{name}: {_format_value(v)}" for name, v in result.items() if name != "input"]
    return "\n  ".join([result["input"], *lines])


def _is_timeline(result: dict[str, Any]) -> bool:
    return list(result) == ["input", "timeline"]


def _format_timeline(intervals: list[dict[str, Any]]) -> list[str]:
    labels = [str(interval.get("label", "")) for interval in intervals]
    lines, label_width = [], max(map(len, labels))
    for interval, label in zip(intervals, labels):
        if "label" in interval and interval.get("scores"):
            (_, score), *others = interval["scores"].items()
            bar = "#" * round(BAR_WIDTH * (score or 0))
            text = f"{label:{label_width}}  {bar:{BAR_WIDTH}} {score or 0:.2f}"
            text += f"  then {', '.join(f'{n} {s or 0:.2f}' for n, s in others)}" * bool(others)
        else:
            text = _format_value({k: v for k, v in interval.items() if k not in ("start", "end")})
        lines.append(f"{_format_time(interval['start'])}-{_format_time(interval['end'])}  {text}")
    return lines


def _format_time(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "".join(f"\n    {_format_value(item)}" for item in value)
    if isinstance(value, list):
        rest = f" ... ({len(value)} values)" if len(value) > PRINTED_VALUE_COUNT else ""
        return " ".join(map(_format_value, value[:PRINTED_VALUE_COUNT])) + rest
    return str(value)


def write_prediction_csv(target: Path, results: list[dict[str, Any]], is_ranked: bool) -> None:
    """Write one row per input, or per interval of a timeline.

    Args:
        target: The file.
        results: What `predict --json` prints.
        is_ranked: Whether the scores are in the columns `label_N` and `score_N` by rank, instead
            of one column `score/CLASS` per class.
    """
    rows = [
        _flatten_fields({"input": result["input"], **fields}, is_ranked)
        for result in results
        for fields in (result["timeline"] if _is_timeline(result) else [result])
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    header = [name for name in names if name != "error" and not name.startswith("score/")]
    header += [*sorted(name for name in names if name.startswith("score/")), "error"]
    write_csv(target, header, (map(row.get, header) for row in rows))


def _flatten_fields(fields: dict[str, Any], is_ranked: bool) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in fields.items():
        if name == "scores" and isinstance(value, dict):
            for rank, (label, score) in enumerate(value.items(), start=1):
                ranked = {f"label_{rank}": label, f"score_{rank}": score}
                row |= ranked if is_ranked else {f"score/{label}": score}
        else:
            is_nested = isinstance(value, dict | list)
            row[name] = json.dumps(value, ensure_ascii=False) if is_nested else value
    return row
