"""Reads and replaces an experiment's top-level assignments before it runs."""

import ast
from collections.abc import Iterator
from typing import Any

NOT_LITERAL: Any = object()
_LITERAL_NODES = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Set, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)


def evaluate_literal(node: ast.expr) -> Any:
    """The value of an expression without names, such as `3 * 1e-4`; else NOT_LITERAL."""
    if not all(isinstance(part, _LITERAL_NODES) for part in ast.walk(node)):
        return NOT_LITERAL
    return eval(compile(ast.Expression(node), "<setting>", "eval"))


def list_read_names(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _iterate_blocks(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """`body` and the branches of its `if` and `with` blocks."""
    yield body
    for statement in body:
        if isinstance(statement, ast.If | ast.With):
            yield from _iterate_blocks(statement.body)
            yield from _iterate_blocks(getattr(statement, "orelse", []))


def _pair_targets(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple | ast.List):
        paired = isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts)
        values = value.elts if paired else [ast.Name("", ast.Load())] * len(target.elts)  # type: ignore[attr-defined]
        for part, part_value in zip(target.elts, values):
            yield from _pair_targets(part, part_value)


def list_targets(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    """The names that a statement assigns, each with its right side."""
    if isinstance(statement, ast.Assign):
        return [
            pair for target in statement.targets for pair in _pair_targets(target, statement.value)
        ]
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return list(_pair_targets(statement.target, statement.value))
    return []


def list_assignments(tree: ast.Module) -> list[tuple[str, ast.expr]]:
    return [pair for body in _iterate_blocks(tree.body) for s in body for pair in list_targets(s)]


def collect_literals(tree: ast.Module) -> dict[str, Any]:
    """The settings that a file gives a literal value, whatever branches it takes."""
    values = ((name, evaluate_literal(node)) for s in tree.body for name, node in list_targets(s))
    return {name: value for name, value in values if value is not NOT_LITERAL}


def is_path_call(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("Path", "pathlib.Path")


def replace_assignments(tree: ast.Module, values: dict[str, Any]) -> None:
    """Give each name its value. A later `lr = lr * 2` stays, and works on the new value."""
    for body in list(_iterate_blocks(tree.body)):
        rewritten = []
        for statement in body:
            pairs = list_targets(statement)
            new = [
                _build_assignment(name, values[name], old, statement)
                for name, old in pairs
                if name in values and name not in list_read_names(old)
            ]
            # `a, b = f()` must still run for the name that is not replaced.
            rewritten += new if new and len(new) == len(pairs) else [statement, *new]
        body[:] = rewritten


def _build_assignment(name: str, value: Any, old: ast.expr, location: ast.stmt) -> ast.stmt:
    text = repr(value) if not isinstance(value, float) else f"float('{value!r}')"
    if isinstance(value, str) and isinstance(old, ast.Call) and is_path_call(old):
        text = f"{ast.unparse(old.func)}({text})"
    statement = ast.parse(f"{name} = {text}").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, location)
    return statement
