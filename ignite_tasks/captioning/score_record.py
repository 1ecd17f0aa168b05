"""HCN's table of scores."""

import csv

from extensions.extension import PRIORITY_REPORT, Extension
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.captioning.captioner import get_mode_loss_key
from ignite_tasks.captioning.metrics import METRICS
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.protocols import Trainer


class ScoreRecord(Extension):
    """Writes `score_record.csv` from the log: one row per 0-based epoch, with metrics x 100.

    `train_loss` is the loss of the evaluated context mode, so it is comparable with `eval_loss`.
    """

    priority = PRIORITY_REPORT
    trigger = EVERY_EPOCH
    read_only = True
    reads_checkpoints = False

    def __call__(self, trainer: Trainer) -> None:
        if trainer.rank != 0:
            return
        train_loss_key = f"main/{get_mode_loss_key(trainer.train_set.mode)}"
        rows = {}
        for entry in trainer.log:
            if entry["epoch"] and (entry["epoch"] not in rows or "val/meteor" in entry):
                scores = (entry.get(f"val/{name}") for name in METRICS)
                rows[entry["epoch"]] = [
                    entry["epoch"] - 1,
                    entry.get(train_loss_key, entry.get("main/loss")),
                    entry.get("val/main/loss"),
                    *(None if score is None else 100 * score for score in scores),
                ]
        target = trainer.output("score_record.csv")
        with write_atomically(target) as partial, partial.open("w", newline="") as file:
            header = ["epoch", "train_loss", "eval_loss", *METRICS]
            csv.writer(file, lineterminator="\n").writerows([header, *rows.values()])
