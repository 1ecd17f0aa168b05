"""Sets the learning rate, or any other value, from the counters."""

from typing import Any

import torch
from torch import nn

from extensions.curves import Curve
from extensions.extension import Extension
from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.core.protocols import Progress, Trainer


class Schedule(Extension):
    """Keeps a value at `curve` times its initial value.

    Paired with a trigger, the value changes only when that fires.

    Args:
        curve: Gives the factor from the completed units and the batch size.
        name: An option of the optimizer's groups, or an attribute of `target`.
        target: The object whose attribute is scheduled. A tensor is filled in place.
        optimizer_name: A key or index of the `optimizer` setting. The default is all optimizers.
    """

    reads_checkpoints = False

    def __init__(
        self,
        curve: Curve,
        name: str = "lr",
        target: object | None = None,
        optimizer_name: str | int | None = None,
    ) -> None:
        if target is not None and optimizer_name is not None:
            raise UserError("Schedule takes `target` or `optimizer_name`, not both.")
        self.curve, self.name, self.target = curve, name, target
        self.optimizer_name = optimizer_name
        value: Any = 1.0 if target is None else getattr(target, name)
        self._initial_value = float(value)
        self._progress = Progress()
        self._factor: float | None = None

    def is_read_only(self, model: nn.Module) -> bool:
        """A target outside the model may be a dataset or one of its transforms."""
        is_in_model = self.target is None or any(self.target is part for part in model.modules())
        return self.read_only or is_in_model and type(self) is Schedule

    def list_optimizers(self, trainer: Trainer) -> list[torch.optim.Optimizer]:
        if self.target is not None:
            return []
        if self.optimizer_name is None:
            return list(trainer.optimizers.values())
        if self.optimizer_name not in trainer.optimizers:
            raise UserError(
                f"Schedule: optimizer_name={self.optimizer_name!r} is not among the optimizers "
                f"{list(trainer.optimizers)}."
            )
        return [trainer.optimizers[self.optimizer_name]]

    def initialize(self, trainer: Trainer) -> None:
        for optimizer in self.list_optimizers(trainer):
            options = trainer.get_initial_groups(optimizer)[0]
            if self.name not in options:
                suggestion = format_suggestion(self.name, options)
                raise UserError(
                    f"The optimizer has no option {self.name!r} to schedule.{suggestion}"
                )
        if sum(self._is_same_value(trainer, other) for other in trainer.extensions) > 1:
            raise UserError(
                f"Two entries of `extension` set {self.name!r}, and one would undo the other. "
                "Combine them in one Schedule, as in Schedule(WarmUp(..., then=Cosine(...)))."
            )
        self.on_groups_added(trainer)

    def _is_same_value(self, trainer: Trainer, other: Any) -> bool:
        optimizers = self.list_optimizers(trainer)
        if isinstance(other, torch.optim.lr_scheduler.LRScheduler):
            return self.name == "lr" and other.optimizer in optimizers
        if not isinstance(other, Schedule) or other.name != self.name:
            return False
        if self.target is not None:
            return other.target is self.target
        return any(optimizer in optimizers for optimizer in other.list_optimizers(trainer))

    def on_groups_added(self, trainer: Trainer) -> None:
        self._factor = None
        self._apply_curve(trainer)

    def observe(self, trainer: Trainer) -> None:
        is_unchanged = trainer.iteration == 2 and self._progress.iteration == 0
        is_zero_rate = is_unchanged and self._factor == 0 and self.name == "lr"
        if is_zero_rate and self.curve(trainer.progress, trainer.batchsize) > 0:
            raise UserError(
                "Schedule's curve starts at 0, so the learning rate would stay 0 until its trigger "
                "first fires. Remove the trigger, so that it steps at every update, or give WarmUp "
                "a start above 0."
            )

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        return has_run and not trainer.done

    def __call__(self, trainer: Trainer) -> None:
        self._progress = trainer.progress
        self._apply_curve(trainer)

    def _apply_curve(self, trainer: Trainer) -> None:
        factor = self.curve(self._progress, trainer.batchsize)
        if factor == self._factor:
            return
        self._factor = factor
        if self.target is None:
            for optimizer in self.list_optimizers(trainer):
                initial_groups = trainer.get_initial_groups(optimizer)
                for group, initial in zip(optimizer.param_groups, initial_groups):
                    group[self.name] = initial[self.name] * factor
        elif isinstance(value := getattr(self.target, self.name), torch.Tensor):
            value.detach().fill_(self._initial_value * factor)
        else:
            setattr(self.target, self.name, self._initial_value * factor)
            trainer.invalidate_graphs()

    def state_dict(self) -> dict[str, Any]:
        return {"progress": list(self._progress)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = Progress(*state["progress"])
