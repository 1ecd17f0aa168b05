"""The process-wide state under which an experiment is imported and run."""

import multiprocessing
import multiprocessing.context
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from ignite_tasks.config.source import FrozenSource
from ignite_tasks.data import learned


@contextmanager
def use_experiment_environment(source: FrozenSource | None, directory: Path) -> Iterator[None]:
    """Enter the launch `directory`, if it still exists, and serve imports from `source`."""
    with ExitStack() as stack:
        if directory.is_dir():
            stack.enter_context(chdir(directory))
        if source:
            stack.enter_context(source.install_import_hook())
            stack.enter_context(_use_fork_by_default())
        stack.callback(learned.stop_recording)
        yield


@contextmanager
def _use_fork_by_default() -> Iterator[None]:
    """The experiment is no importable module, so only a forked process can use its classes.

    This replaces the default and not the start method, which the experiment may still set.
    """
    context = multiprocessing.context._default_context
    start_method = multiprocessing.get_start_method(allow_none=True)
    default = context._default_context  # type: ignore[attr-defined]
    context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        context._default_context = default  # type: ignore[attr-defined]
        multiprocessing.set_start_method(start_method, force=True)
