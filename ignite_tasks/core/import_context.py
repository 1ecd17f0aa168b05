"""What the command has decided before it imports an experiment."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class ImportContext(NamedTuple):
    """An experiment may choose its recipe from this, and skip work that would be overwritten.

    Attributes:
        uses_gpu: Whether training is about to run on a GPU.
        restores_weights: Whether all of the model's tensors will be loaded from a snapshot or from
            a trained run, so that pretrained weights need not be fetched.
    """

    uses_gpu: bool = False
    restores_weights: bool = False


_current: ContextVar[ImportContext | None] = ContextVar("import_context", default=None)


def get_import_context() -> ImportContext:
    """The context of the experiment that is being imported. Elsewhere, both fields are False."""
    return _current.get() or ImportContext()


@contextmanager
def use_import_context(context: ImportContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
