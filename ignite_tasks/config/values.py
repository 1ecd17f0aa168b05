"""Parses the text of `--set` values."""

import ast
from collections.abc import Sequence
from typing import Any

from ignite_tasks.config.schema import OPTIONAL_SETTINGS
from ignite_tasks.core.errors import UserError

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def split_overrides(pairs: Sequence[str]) -> dict[str, str]:
    overrides = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip().isidentifier():
            raise UserError(f"--set takes NAME=VALUE, as in --set lr=0.1, not {pair!r}.")
        overrides[name.strip()] = text.strip()
    return overrides


def parse_value(name: str, text: str, example: Any) -> Any:
    """Read `text` as the type of `example`. Where that is None, the text decides."""
    try:
        return _parse_typed(text, example)
    except ValueError:
        kinds = {bool: "true or false", int: "an integer", float: "a number"}
        kind = kinds.get(type(example), f"a {type(example).__name__} like {example!r}")
        hint = f" For fractions, write {example}.0 in the file." if type(example) is int else ""
        hint = (
            hint
            if isinstance(_parse_untyped(text), float) and name not in OPTIONAL_SETTINGS
            else ""
        )
        raise UserError(f"--set {name}: {text!r} is not {kind}.{hint}") from None


def _parse_untyped(text: str) -> Any:
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _parse_typed(text: str, example: Any) -> Any:
    value = _parse_untyped(text)
    if example is None or text == "None" or value is None and not isinstance(example, str):
        return value
    if isinstance(example, str):
        return value if isinstance(value, str) else text
    if isinstance(example, bool):
        if text.lower() not in (*BOOLEANS, "0", "1"):
            raise ValueError
        return BOOLEANS.get(text.lower(), text == "1")
    if isinstance(example, float):
        return float(text)
    if isinstance(example, int):
        if type(value) is not int and not float(text).is_integer():
            raise ValueError
        return value if type(value) is int else int(float(text))
    if isinstance(example, list | tuple):
        if not isinstance(value, list | tuple):
            items = [item.strip() for item in text.strip("[]()").split(",") if item.strip()]
            value = [_parse_untyped(item) for item in items]
        numeric = [isinstance(item, int | float) for item in example]
        if numeric and all(numeric) and not all(isinstance(item, int | float) for item in value):
            raise ValueError
        return type(example)(value)
    if not isinstance(value, type(example)):
        raise ValueError
    return value
