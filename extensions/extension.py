"""The base class of extensions, and their priorities."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any

from extensions.triggers import EVERY_UPDATE
from ignite_tasks.core.errors import UserError as UserError
from ignite_tasks.core.protocols import Count as Count
from ignite_tasks.core.protocols import Run as Run
from ignite_tasks.core.protocols import Trainer as Trainer

# Higher priorities run first; equal ones in the order listed.
PRIORITY_GUARD = 500
PRIORITY_MODEL = 400  # changes the model before it is scored
PRIORITY_WRITER = 300  # adds to the observation
PRIORITY_EDITOR = 200
PRIORITY_READER = 100  # the default
PRIORITY_LOG = 50  # below the default, so that what a plain function observes is logged
PRIORITY_REPORT = 0  # reads the log
PRIORITY_SNAPSHOT = -100


class Extension:
    """Every optional member of an extension, with its default.

    Deriving from this class is optional: any function of the trainer is an extension, and the
    trainer looks up the same members on it. Extensions run on every rank.

    Attributes:
        trigger: When `__call__` runs: `(period, unit)` or a function of the trainer.
        priority: Higher values run first.
        read_only: True declares that the extension changes no dataset and no Python attribute of
            the model or a hook. It may still log, write files, fill tensors in place and set the
            optimizer's options. After any other extension, the trainer restarts the loader
            processes and captures its CUDA graphs again.
        reads_checkpoints: False lets the extension run while `best.pt` or a snapshot is still
            being written.
        scores_model: True repeats the call if a later extension of the same update changes the
            weights.

    `read_only` and `reads_checkpoints` describe one class's code, so a subclass does not inherit
    them.
    """

    trigger: Any = EVERY_UPDATE
    priority: int = PRIORITY_READER
    read_only: bool = False
    reads_checkpoints: bool = True
    scores_model: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("read_only", "reads_checkpoints"):
            if name not in vars(cls):
                setattr(cls, name, getattr(Extension, name))

    def is_read_only(self, model: Any) -> bool:
        """`read_only`, for an extension in which it depends on the model."""
        return self.read_only

    def initialize(self, trainer: Trainer) -> None:
        """Called before the first update; on a resume, after `load_state_dict`."""

    def observe(self, trainer: Trainer) -> None:
        """Called after every update, before the trigger is tested. It must only read."""

    def is_overdue(self, trainer: Trainer) -> bool:
        """Whether to run after this update even if the trigger does not fire."""
        return False

    def __call__(self, trainer: Trainer) -> None:
        """Called after each update at which the trigger fires."""

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        """Whether to run once more when an epoch or the run ends early.

        Args:
            trainer: Its `observation` holds only what has been added since the early end.
            has_run: Whether the extension was already called for the last update.
        """
        return False

    def on_groups_added(self, trainer: Trainer) -> None:
        """Called after an extension has added parameter groups to an optimizer."""

    def use_weights(self) -> AbstractContextManager[object]:
        """A context in which the model holds the weights to validate and to save as results."""
        return nullcontext()

    def on_error(
        self, trainer: Trainer, error: BaseException, traceback: TracebackType | None
    ) -> None:
        """Called once if training fails, even if another extension's `on_error` raises."""

    def finalize(self) -> None:
        """Called once however training ends, even if another extension's `finalize` raises."""

    def state_dict(self) -> dict[str, Any]:
        """State for snapshots: tensors, numbers, strings, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
