"""Tells whether two runs trained the same code, and which settings follow from others."""

import ast
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


class CodeIdentity(NamedTuple):
    """A run's frozen source, apart from comments, docstrings and constant settings.

    Attributes:
        digest: Equal for runs of the same code.
        computed_settings: The settings that are computed from the given ones.
    """

    digest: str
    computed_settings: frozenset[str]


def read_code_identity(
    run_path: Path, setting_names: frozenset[str], source_settings: frozenset[str]
) -> CodeIdentity:
    """Read the frozen source in `run_path`.

    Args:
        run_path: The run directory.
        setting_names: The recorded settings. Their constant assignments are left out of the
            digest, because their values are compared separately.
        source_settings: The settings whose dependents are listed in `computed_settings`.
    """
    paths = [*run_path.glob("config.py"), *sorted(run_path.glob("source/*.py"))]
    contents = tuple(path.read_bytes() for path in paths)
    return _analyze_files(contents, setting_names | source_settings, source_settings)


@lru_cache(maxsize=64)
def _analyze_files(
    contents: tuple[bytes, ...], setting_names: frozenset[str], source_settings: frozenset[str]
) -> CodeIdentity:
    digest = hashlib.sha256()
    assignments: list[tuple[set[str], set[str]]] = []
    for content in contents:
        try:
            tree = ast.parse(content)
        except SyntaxError:  # written for a newer Python
            digest.update(content)
            continue
        assignments += _iterate_assignments(tree.body)
        for statement in tree.body:
            if not _is_constant(statement, setting_names):
                digest.update(ast.dump(statement).encode())
    dependents = set(source_settings)
    for _ in assignments:  # enough passes for the longest chain, across files in any order
        dependents.update(*(stored for stored, loaded in assignments if loaded & dependents))
    return CodeIdentity(digest.hexdigest()[:8], frozenset(dependents - source_settings))


def _list_names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _iterate_assignments(body: list[ast.stmt]) -> Iterator[tuple[set[str], set[str]]]:
    """Yield the stored and the loaded names of each assignment at module level."""
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            yield _list_names(statement, ast.Store), _list_names(statement, ast.Load)
        elif isinstance(statement, ast.If | ast.With):
            yield from _iterate_assignments([*statement.body, *getattr(statement, "orelse", [])])


def _is_constant(statement: ast.stmt, setting_names: frozenset[str]) -> bool:
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return False
    stored = _list_names(statement, ast.Store)
    return bool(stored) and stored <= setting_names and not _list_names(statement.value, ast.Load)
