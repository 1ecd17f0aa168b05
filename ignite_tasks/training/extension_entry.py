"""An extension with its trigger."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

import extensions
from extensions.extension import Extension
from extensions.torch_scheduler import wrap_scheduler
from extensions.triggers import EVERY_UPDATE, build_trigger
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer


class ExtensionEntry:
    """One item of the `extension` setting, with the defaults of `Extension` filled in.

    Attributes:
        listed: The object that the experiment lists.
        name: The key of its state in snapshots.
    """

    def __init__(self, item: Any) -> None:
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        self.listed, trigger = item if is_pair else (item, getattr(item, "trigger", None))
        self.extension = extension = self.listed
        self.name: str = getattr(extension, "__name__", type(extension).__name__)
        if isinstance(extension, LRScheduler):
            self.extension, self.name = wrap_scheduler(extension, trigger), "scheduler"
        elif isinstance(extension, type) or not callable(extension):
            hint = f" Did you mean {self.name}()?" if isinstance(extension, type) else ""
            raise UserError(
                f"`extension` holds {item!r}. Each entry is a function of the trainer, "
                f"or a pair of one and its trigger.{hint}"
            )
        self.priority: int = self._get_attribute("priority")
        self.read_only: bool = self._get_attribute("read_only")
        self.reads_checkpoints: bool = self._get_attribute("reads_checkpoints")
        self.scores_model: bool = self._get_attribute("scores_model")
        self.set_trigger(trigger)
        self.is_required_in_snapshot = False
        self._observe, self._is_overdue = self.get_method("observe"), self.get_method("is_overdue")
        if isinstance(extension, Extension) and type(extension).__call__ is Extension.__call__:
            self.read_only, self.reads_checkpoints = True, False  # it has nothing to call

    def set_trigger(self, trigger: Any) -> None:
        self.runs_every_update = trigger is None or trigger == EVERY_UPDATE
        self.trigger = build_trigger(trigger) if trigger and not self.runs_every_update else None

    def _get_attribute(self, name: str) -> Any:
        return getattr(self.extension, name, getattr(Extension, name))

    def get_method(self, name: str) -> Callable[..., Any] | None:
        """The extension's method, unless it lacks one or inherits the empty default."""
        method = getattr(self.extension, name, None)
        return None if getattr(method, "__func__", None) is getattr(Extension, name) else method

    def is_due(self, trainer: Trainer) -> bool:
        if self._observe:
            self._observe(trainer)
        is_due = self.trigger is None or self.trigger(trainer)
        return bool(self._is_overdue and self._is_overdue(trainer) or is_due)

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        method = self.get_method("is_due_at_early_end")
        is_requested = bool(method and method(trainer, has_run))
        is_counter = isinstance(
            self.trigger, extensions.IntervalTrigger | extensions.ManualScheduleTrigger
        )
        # After terminate_epoch(), only the epoch counter has advanced.
        return (
            self.trigger(trainer)
            if self.trigger and is_counter and not trainer.done
            else is_requested
        )

    def _list_stateful_parts(self) -> dict[str, Any]:
        parts = {"extension": self.extension if self.get_method("state_dict") else None}
        return {
            name: part
            for name, part in (parts | {"trigger": self.trigger}).items()
            if hasattr(part, "state_dict")
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._list_stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._list_stateful_parts().items():
            if name in state:
                part.load_state_dict(state[name])


class DisabledEntry(ExtensionEntry):
    """Replaces an extension in `disabled_extensions`, and keeps its state for a later resume."""

    def __init__(self, name: str) -> None:
        super().__init__((Extension(), lambda _: False))
        self.name = name
        self._saved_state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._saved_state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_state = state
