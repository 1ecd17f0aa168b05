"""Resolves `--set` and a variant's assignments for each file of an experiment."""

import ast
import os
from pathlib import Path
from typing import Any

from ignite_tasks.config import assignments
from ignite_tasks.config.assignments import NOT_LITERAL, evaluate_literal, list_read_names
from ignite_tasks.config.schema import OPTIONAL_SETTINGS
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.config.values import parse_value
from ignite_tasks.core.errors import UserError, format_suggestion


class Overrides:
    """The parsed `--set` values, checked against the experiment's files.

    Args:
        source: The experiment's files.
        texts: The values as typed, by name.
    """

    def __init__(self, source: FrozenSource, texts: dict[str, str]) -> None:
        self._source = source
        self._trees = {name: source.parse_module(name) for name in source.list_lineage()}
        self._assignments = [
            pair for tree in self._trees.values() for pair in assignments.list_assignments(tree)
        ]
        names_in_reverse = dict.fromkeys(name for name, _ in reversed(self._assignments))
        self.assigned_names = list(reversed(names_in_reverse))
        self.values = {name: self._parse_text(name, text) for name, text in texts.items()}
        self.by_module: dict[str, dict[str, Any]] = {}
        # A variant's literals are passed down to its bases, as --set is.
        self.literals = dict(self.values)
        for name, tree in self._trees.items():
            self.by_module[name] = dict(self.literals)
            self._reject_late_values(name, tree)
            self.literals = assignments.collect_literals(tree) | self.literals

    @property
    def unassigned_values(self) -> dict[str, Any]:
        """The optional settings that only `--set` gives."""
        return {name: v for name, v in self.values.items() if name not in self.assigned_names}

    def is_name_read(self, name: str) -> bool:
        return any(name in list_read_names(tree) for tree in self._trees.values())

    def _parse_text(self, name: str, text: str) -> Any:
        if name in OPTIONAL_SETTINGS:
            return parse_value(name, text, OPTIONAL_SETTINGS[name].metadata["example"])
        if name not in self.assigned_names:
            raise UserError(
                f"--set {name}: the experiment has no such setting."
                + format_suggestion(name, [*self.assigned_names, *OPTIONAL_SETTINGS])
            )
        nodes = [node for target, node in self._assignments if target == name]
        examples = ["" if assignments.is_path_call(n) else evaluate_literal(n) for n in nodes]
        examples = [value for value in examples if value is not None and value is not NOT_LITERAL]
        # A variant's `lr = 1` over a base's `lr = 0.1` is still a float.
        return parse_value(name, text, examples[-1] if examples else None)

    def _reject_late_values(self, variant: str, tree: ast.Module) -> None:
        """`lr = lr / 2` in a variant runs after the base has built its optimizer."""
        computed = {
            name: statement
            for statement in tree.body
            for name, node in (
                [(ast.unparse(statement.target), statement.target)]
                if isinstance(statement, ast.AugAssign)
                else assignments.list_targets(statement)
            )
            if evaluate_literal(node) is NOT_LITERAL and name not in self.by_module[variant]
        }
        for base in self._source.list_lineage(variant)[1:]:
            base_tree = self._trees[base]
            used = assignments.collect_literals(base_tree).keys() & list_read_names(base_tree)
            for name in sorted(used & computed.keys() - {"extension", "hook"}):
                later = tree.body[tree.body.index(computed[name]) + 1 :]
                if not any(name in list_read_names(statement) for statement in later):
                    raise UserError(
                        f"{self._source.files[variant].origin}, line {computed[name].lineno}: "
                        f"{base}.py has already used `{name}` by then. Give it a literal value, "
                        "which reaches the base file before it runs."
                    )


def resolve_override_paths(texts: dict[str, str], launch_directory: Path) -> dict[str, str]:
    """Make relative paths absolute, because the experiment runs in its launch directory."""
    if launch_directory == Path.cwd():
        return texts
    return {
        name: os.path.abspath(text)
        if (name in ("data", "weights") or os.sep in text) and os.path.exists(text)
        else text
        for name, text in texts.items()
    }
