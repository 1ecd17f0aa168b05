"""What an experiment learns from its data is kept with the run, which then needs no data."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_values: dict[str, Any] = {}
_claimed: list[str] | None = None  # None outside an experiment


class Learned[T]:
    """A value that JSON can hold, such as class names or a vocabulary.

    Create it while the experiment is imported. `value` is what the run has stored under `name`,
    or else the result of `compute`, which is called when first needed.

    Args:
        name: The key in the run's learned.json.
        compute: Derives the value from the data.
    """

    def __init__(self, name: str, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._store = _values if _claimed is not None else {}
        repeats = _claimed.count(name) if _claimed is not None else 0
        self._name = f"{name}_{repeats}" if repeats else name
        if _claimed is not None:
            _claimed.append(name)

    @property
    def value(self) -> T:
        if self._name not in self._store:
            self._store[self._name] = self._compute()
        return self._store[self._name]


def start_recording(stored: dict[str, Any]) -> dict[str, Any]:
    """Call before an experiment is imported. The result holds `stored` and all that it learns."""
    global _values, _claimed
    _values, _claimed = dict(stored), []
    return _values


def stop_recording() -> None:
    global _values, _claimed
    _values, _claimed = {}, None
