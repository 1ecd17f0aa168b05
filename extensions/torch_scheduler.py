"""Runs a learning-rate scheduler of torch as an extension."""

from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from extensions.extension import Extension
from extensions.scores import BestValueTrigger, select_observed_score
from extensions.triggers import IntervalTrigger, build_trigger
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.log_table import COUNTERS
from ignite_tasks.core.protocols import Trainer, Trigger

PER_UPDATE_SCHEDULERS = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
TOTAL_STEP_ATTRIBUTES = {
    lr_scheduler.OneCycleLR: "total_steps",
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.PolynomialLR: "total_iters",
}
PER_GROUP_ATTRIBUTES = ("lr_lambdas", "min_lrs")  # an added group takes the first group's
MISMATCH_RATIO = 2


class SchedulerExtension(Extension):
    """Steps `scheduler` when `trigger` fires."""

    read_only = True
    reads_checkpoints = False

    def __init__(self, scheduler: LRScheduler, trigger: Trigger | None) -> None:
        self.scheduler, self._name = scheduler, type(scheduler).__name__
        if trigger is None:
            advice = '(scheduler, (1, "iteration")), which steps it at every update'
            if not isinstance(scheduler, PER_UPDATE_SCHEDULERS):
                advice += ', or (scheduler, (1, "epoch")), whichever unit its arguments count'
            raise UserError(f"{self._name} needs a trigger in `extension`. List it as {advice}.")
        self.trigger = trigger
        self._has_stepped = False

    def initialize(self, trainer: Trainer) -> None:
        if self.scheduler.optimizer not in trainer.optimizers.values():
            raise UserError(f"{self._name} belongs to an optimizer that is not in `optimizer`.")
        self._has_stepped = trainer.iteration > 0
        self.on_groups_added(trainer)
        if trainer.iteration == 0:
            self._check_total_steps(trainer)

    def _check_total_steps(self, trainer: Trainer) -> None:
        attribute = TOTAL_STEP_ATTRIBUTES.get(type(self.scheduler))
        trigger, end = build_trigger(self.trigger), trainer.planned_progress
        if (
            not (attribute and end and isinstance(trigger, IntervalTrigger))
            or trigger.unit == "minute"
        ):
            return
        total, step_count = getattr(self.scheduler, attribute), trigger.count_firings(end)
        counts = {"iteration": end.iteration, "epoch": end.epoch}
        fitting_units = [unit for unit, count in counts.items() if _is_similar(count, total)]
        is_one_cycle = isinstance(self.scheduler, lr_scheduler.OneCycleLR)
        if (
            is_one_cycle
            and step_count > total
            or not _is_similar(step_count, total)
            and (is_one_cycle or fitting_units)
        ):
            advice = f"Set {attribute}={step_count}"
            if fitting_units and trigger.unit not in fitting_units:
                advice = f'List it as (scheduler, (1, "{fitting_units[0]}"))'
            raise UserError(
                f"{self._name} has {attribute}={total}, but its trigger ({trigger.period:g}, "
                f'"{trigger.unit}") fires {step_count} times in this run of {end.iteration} '
                f"updates. {advice}."
            )

    def on_groups_added(self, trainer: Trainer) -> None:
        _extend_to_added_groups(self.scheduler)

    def observe(self, trainer: Trainer) -> None:
        if trainer.iteration == 2 and not self._has_stepped:
            groups = self.scheduler.optimizer.param_groups
            if all(group["lr"] == 0 and group.get("initial_lr") for group in groups):
                raise UserError(
                    f"{self._name} starts the learning rate at 0, where it would stay until its "
                    'trigger first fires. Step it with (1, "iteration"), or start it above 0.'
                )

    def __call__(self, trainer: Trainer) -> None:
        self._has_stepped = True
        self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _extend_to_added_groups(self.scheduler)
        self.scheduler.load_state_dict(state["scheduler"])


class PlateauExtension(SchedulerExtension):
    """Steps a ReduceLROnPlateau with `best` if their modes match, else with the default score."""

    read_only = True
    reads_checkpoints = False

    def __init__(self, scheduler: ReduceLROnPlateau, trigger: Trigger | None) -> None:
        super().__init__(scheduler, trigger)
        self._mode, self._step_with_score = scheduler.mode, scheduler.step
        self._score = BestValueTrigger(trigger=trigger)

    def observe(self, trainer: Trainer) -> None:
        self._score.key = self._score.key or self._select_key(trainer)
        if self._score.key and (value := self._score.update_score(trainer)) is not None:
            self._step_with_score(value)

    def _select_key(self, trainer: Trainer) -> str | None:
        if trainer.best and trainer.best[1] == self._mode and trainer.best[0] not in COUNTERS:
            return trainer.best[0]
        if score := select_observed_score(trainer, self._mode):
            return score[0]
        prefix = "main/" if trainer.val_set is None else "val/"
        keys = [key for key in trainer.observation if key.startswith(prefix)]
        if self._mode == "max" and "main/accuracy" in keys:
            return "main/accuracy"
        if keys:
            raise UserError(
                f"ReduceLROnPlateau(mode={self._mode!r}) has no score to follow among {keys}. "
                f'Name one: best = ("{keys[-1]}", "{self._mode}")'
            )
        return None

    def __call__(self, trainer: Trainer) -> None:
        """`observe` steps the scheduler, once the interval's mean is complete."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"score": self._score.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._score.load_state_dict(state["score"])


def wrap_scheduler(scheduler: LRScheduler, trigger: Trigger | None) -> SchedulerExtension:
    if isinstance(scheduler, ReduceLROnPlateau):
        return PlateauExtension(scheduler, trigger)
    return SchedulerExtension(scheduler, trigger)


def _is_similar(count: float, total: float) -> bool:
    return max(count, total) <= MISMATCH_RATIO * min(count, total)


def _extend_to_added_groups(scheduler: Any) -> None:
    """A scheduler has one entry per group in several lists. A new group joins at its factor."""
    groups = scheduler.optimizer.param_groups
    for group in groups[len(getattr(scheduler, "base_lrs", groups)) :]:
        if isinstance(scheduler, PER_UPDATE_SCHEDULERS):
            raise UserError(
                f"{type(scheduler).__name__} cannot follow a parameter group that is added during "
                "the run. Create the group at the start, with frozen parameters, or use Schedule."
            )
        if "initial_lr" not in group:
            group["initial_lr"] = group["lr"]
            group["lr"] *= groups[0]["lr"] / (groups[0]["initial_lr"] or 1)
        scheduler.base_lrs.append(group["initial_lr"])
    for name in PER_GROUP_ATTRIBUTES:
        if values := getattr(scheduler, name, None):
            values += values[:1] * (len(groups) - len(values))
    for inner in getattr(scheduler, "_schedulers", ()):  # of SequentialLR and ChainedScheduler
        _extend_to_added_groups(inner)
