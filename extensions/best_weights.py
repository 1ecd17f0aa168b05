"""Maintains best.pt."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from extensions.extension import PRIORITY_REPORT, Extension
from extensions.scores import BestValueTrigger
from ignite_tasks.core import tensors
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import format_suggestion, print_note
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.runs.snapshots import list_snapshots

VERSIONS_DIRECTORY = ".best"


class BestWeights(Extension):
    """Writes the model's state dict whenever the score improves.

    The version that was current at each snapshot is kept as a hard link, so that a resume from any
    snapshot restores the file that matches its log.

    Args:
        key: The log key of the score. The default is the `best` setting.
        mode: "max" or "min".
        filename: The file in the run directory. One with another name is added to the default.
    """

    priority = PRIORITY_REPORT
    read_only = True
    reads_checkpoints = False

    def __init__(
        self, key: str | None = None, mode: str | None = None, filename: str = "best.pt"
    ) -> None:
        self.trigger = BestValueTrigger(key, mode)
        self.filename = filename
        self._written_iteration: int | None = None
        self._trainer: Trainer | None = None

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        if trainer.rank == 0:
            self._restore_version(trainer.out)

    def is_due_at_early_end(self, trainer: Trainer, has_run: bool) -> bool:
        return self.trigger(trainer)

    def __call__(self, trainer: Trainer) -> None:
        if tensors.find_non_finite_parameters(trainer.model):
            return
        self._written_iteration = trainer.iteration
        if trainer.rank == 0:
            with trainer.use_result_weights():
                weights = tensors.move_to_cpu(trainer.model.state_dict(), copy=True)
            trainer.write_later(
                partial(self._write_version, trainer.out, trainer.iteration, weights)
            )

    def _get_versions_directory(self, run: Path) -> Path:
        return run / VERSIONS_DIRECTORY / self.filename

    def _list_versions(self, run: Path) -> dict[int, Path]:
        paths = self._get_versions_directory(run).glob("[0-9]*")
        return dict(sorted((int(path.name), path) for path in paths))

    def _write_version(self, run: Path, iteration: int, weights: dict[str, Any]) -> None:
        self._get_versions_directory(run).mkdir(parents=True, exist_ok=True)
        tensors.save_checkpoint(run / self.filename, weights)
        _link_file(run / self.filename, self._get_versions_directory(run) / str(iteration))
        self._prune_versions(run)

    def _prune_versions(self, run: Path) -> None:
        versions, snapshots = self._list_versions(run), list_snapshots(run)
        for iteration, next_iteration in zip(versions, list(versions)[1:]):
            if not any(iteration <= snapshot < next_iteration for snapshot in snapshots):
                versions[iteration].unlink()

    def _restore_version(self, run: Path) -> None:
        versions, current, path = (
            self._list_versions(run),
            self._written_iteration,
            run / self.filename,
        )
        if current in versions:
            _link_file(versions[current], path)
        elif self.trigger.best is None:
            path.unlink(missing_ok=True)
        elif current is not None and path.exists():  # the run has no versions yet
            self._get_versions_directory(run).mkdir(parents=True, exist_ok=True)
            _link_file(path, self._get_versions_directory(run) / str(current))
        for iteration, version in versions.items():
            if current is None or iteration > current:
                version.unlink()

    def finalize(self) -> None:
        trainer, key = self._trainer, self.trigger.key
        if not trainer or trainer.rank != 0:
            return
        self._prune_versions(trainer.out)
        if trainer.done and key and self.trigger.best is None:
            logged_keys = dict.fromkeys(name for entry in trainer.log for name in entry)
            if key in logged_keys:
                print_note(f"{key!r} was never finite, so there is no {self.filename}.")
            else:
                suggestion = format_suggestion(key, logged_keys)
                print_note(f"{key!r} was never logged, so there is no {self.filename}.{suggestion}")

    def state_dict(self) -> dict[str, Any]:
        return {"written_iteration": self._written_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._written_iteration = state["written_iteration"]


def _link_file(source: Path, target: Path) -> None:
    with write_atomically(target, durable=False) as partial_path:
        try:
            os.link(source, partial_path)
        except OSError:  # the file system has no hard links
            shutil.copyfile(source, partial_path)
