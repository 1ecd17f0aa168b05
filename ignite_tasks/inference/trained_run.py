"""Opens a run's experiment with its trained weights."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ignite_tasks.config.environment import use_experiment_environment
from ignite_tasks.config.experiment import load_experiment
from ignite_tasks.config.overrides import resolve_override_paths
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.import_context import ImportContext, use_import_context
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.inference.backend import use_device
from ignite_tasks.inference.runner import InferenceRunner
from ignite_tasks.runs.directory import RunDirectory
from ignite_tasks.runs.snapshots import find_newest_snapshot
from ignite_tasks.weights import is_url, load_weights

MAX_SUFFIX_LENGTH = 60


class TrainedRun:
    """A run, with the weights and the extra settings to use it with.

    Args:
        run: The run directory.
        overrides: `--set` values, on top of the run's own.
        weights: A file or URL. The default is the run's best.pt, else its model.pt.
    """

    def __init__(
        self, run: RunDirectory, overrides: dict[str, str] | None = None, weights: str | None = None
    ) -> None:
        overrides = overrides or {}
        if "weights" in overrides:
            raise UserError(
                "`weights` is where training starts. To use a file here: --weights FILE"
            )
        self.run, self.source = run, FrozenSource.from_run(run)
        self.launch_directory = Path(run.record["launch_directory"])
        self.output_suffix = _format_output_suffix(overrides, weights)
        self.overrides = resolve_override_paths(overrides, self.launch_directory)
        self.weights = self._resolve_weights(weights)

    def _resolve_weights(self, weights: str | None) -> str:
        directory = self.run.path
        if weights is None:
            if paths := [
                directory / n for n in ("best.pt", "model.pt") if (directory / n).exists()
            ]:
                return str(paths[0])
            newest = find_newest_snapshot(directory)
            hint = f" For its newest snapshot: --weights {newest.name}" if newest else ""
            raise UserError(f"{self.run.display_path} has neither best.pt nor model.pt yet.{hint}")
        if not Path(weights).exists() and (directory / weights).exists():
            return str(directory / weights)
        return weights if is_url(weights) else str(Path(weights).absolute())

    @contextmanager
    def open_runner[R: InferenceRunner](
        self, context: DistributedContext, worker_count: int | None, runner_type: type[R]
    ) -> Iterator[R]:
        record = self.run.record
        with use_experiment_environment(self.source, self.launch_directory):
            with use_import_context(ImportContext(restores_weights=True)):
                experiment = load_experiment(
                    self.source,
                    record["overrides"] | self.overrides,
                    self.run.read_learned_values(),
                    record.get("drawn_seed", 0),
                )
            load_weights(experiment.model, self.weights, True, experiment.unused_weights)
            with use_device(context, experiment.deterministic):
                runner = runner_type(
                    experiment, context, self.run.path, worker_count, self.output_suffix
                )
                with closing(runner):
                    runner.model.eval()
                    yield runner


def _format_output_suffix(overrides: dict[str, str], weights: str | None) -> str:
    """Keeps an evaluation with options from overwriting another's files."""
    parts = [f"{name}={text}" for name, text in sorted(overrides.items())]
    full = "-".join([*parts, weights] if weights else parts)
    readable = re.sub(r"[^\w=.+-]+", "_", full)
    if readable != full or len(full) > MAX_SUFFIX_LENGTH:
        readable = f"{readable[-50:]}-{hashlib.sha256(full.encode()).hexdigest()[:6]}"
    return f"-{readable}" if full else ""
