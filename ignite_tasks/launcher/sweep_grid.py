"""Expands `--sweep NAME=A,B,C` options into one run name and one set of overrides per run."""

import hashlib
import itertools
import math
import re
from collections.abc import Collection, Sequence

from ignite_tasks.core.errors import UserError

MAX_RUN_COUNT = 256  # each run waits in a process of its own
MAX_NAME_LENGTH = 100
_TOKEN = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'(?:\\.|[^'\\])*'|.""", re.DOTALL)


def parse_sweep_options(texts: Sequence[str], fixed_names: Collection[str]) -> dict[str, list[str]]:
    """Map each swept setting to its values, as typed.

    Args:
        texts: The arguments of `--sweep`.
        fixed_names: The settings that `--set` gives.
    """
    grid: dict[str, list[str]] = {}
    for text in texts:
        name, separator, value_text = (part.strip() for part in text.partition("="))
        if not separator or not name.isidentifier():
            raise UserError(f"--sweep takes NAME=A,B,C, as in --sweep lr=0.1,0.01, got {text!r}.")
        if name in grid or name in fixed_names:
            raise UserError(f"--sweep {name}: another --sweep or --set also gives `{name}`.")
        grid[name] = _split_values(name, value_text)
    if (run_count := math.prod(map(len, grid.values()))) > MAX_RUN_COUNT:
        raise UserError(f"--sweep gives {run_count} runs, and the limit is {MAX_RUN_COUNT}.")
    return grid


def _split_values(name: str, text: str) -> list[str]:
    """Split at the commas outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if depth < 0:
            break
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    if depth:
        raise UserError(f"--sweep {name}: the brackets in {text!r} are unbalanced.")
    values = [value.strip() for value in values]
    if not all(values):
        raise UserError(f"--sweep {name}: {text!r} has an empty value.")
    return values


def expand_grid(grid: dict[str, list[str]]) -> dict[str, dict[str, str]]:
    """Map each run's directory name to its overrides. The last setting varies fastest."""
    combinations = (dict(zip(grid, values)) for values in itertools.product(*grid.values()))
    return {_format_run_name(overrides): overrides for overrides in combinations}


def _format_run_name(overrides: dict[str, str]) -> str:
    # Sorted, so that the order of the options does not decide which runs a sweep continues.
    pairs = sorted(overrides.items())
    name = ",".join(f"{key}={re.sub(r'[^A-Za-z0-9_.+-]+', '_', value)}" for key, value in pairs)
    if len(name) <= MAX_NAME_LENGTH and name == ",".join(map("=".join, pairs)):
        return name
    return f"{name[:MAX_NAME_LENGTH]}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"
