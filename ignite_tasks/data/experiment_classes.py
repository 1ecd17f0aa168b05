"""Gives weight loading the classes of the experiment that is being imported or run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ignite_tasks.core.errors import DataError
from ignite_tasks.data import learned

# The store of learned values identifies the experiment that registered the function.
_registered: tuple[dict[str, Any], Callable[[], list[str]]] | None = None


def register_classes(get_classes: Callable[[], list[str]]) -> None:
    """Name a data set's classes without reading them. An experiment's first data set counts."""
    global _registered
    if learned._claimed is not None and not (_registered and _registered[0] is learned._values):
        _registered = learned._values, get_classes


def get_experiment_classes() -> list[str] | None:
    """Return the class names, or None if the experiment has none or its data is unlabelled."""
    if _registered and _registered[0] is learned._values:
        with suppress(DataError):
            return _registered[1]()
    classes = learned._values.get("classes")
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else None
