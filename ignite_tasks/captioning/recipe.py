"""HCN's training schedule. Its epochs are numbered from 0."""

from extensions.curves import Steps
from extensions.triggers import IntervalTrigger
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer


class Recipe:
    """HCN's learning rate curve, `rate`, and its triggers for evaluation and kept snapshots.

    Args:
        epochs: The number of training epochs.
        warm_up: The last epoch of the warm-up, counted from 0; -1 means `epochs // 2`.
        lr_decay: The factor on the learning rate after the warm-up.
        keep_every: Snapshots are kept for the evaluated epochs that are multiples of this.
    """

    def __init__(
        self, epochs: int, warm_up: int = 10, lr_decay: float = 0.1, keep_every: int = 5
    ) -> None:
        if warm_up < -1:
            raise UserError(f"Recipe: warm_up must be >= -1, got warm_up={warm_up}.")
        if not 0 < lr_decay <= 1:
            raise UserError(f"Recipe: lr_decay must be in (0, 1], got lr_decay={lr_decay}.")
        if keep_every < 1:
            raise UserError(f"Recipe: keep_every must be >= 1, got keep_every={keep_every}.")
        self.warm_up = epochs // 2 if warm_up == -1 else warm_up
        self.rate = Steps([self.warm_up + 1], "epoch", lr_decay)
        self.keep_every = keep_every
        self._is_epoch_end = IntervalTrigger(1, "epoch")

    def evaluates(self, trainer: Trainer) -> bool:
        """A trigger that fires after each epoch from `warm_up` on, and after the last update."""
        is_warmed_up = get_last_epoch(trainer) >= self.warm_up
        return trainer.done or (self._is_epoch_end(trainer) and is_warmed_up)

    def keeps(self, trainer: Trainer) -> bool:
        """A trigger that fires after the evaluated epochs whose snapshots are kept."""
        return self.evaluates(trainer) and get_last_epoch(trainer) % self.keep_every == 0


def get_last_epoch(trainer: Trainer) -> int:
    """Return the 0-based epoch of the last update."""
    return int(trainer.previous.epoch)
