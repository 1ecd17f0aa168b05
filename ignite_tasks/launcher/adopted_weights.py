"""Makes a finished run from an experiment file and weights that were trained elsewhere."""

from contextlib import ExitStack
from pathlib import Path

from ignite_tasks.config.environment import use_experiment_environment
from ignite_tasks.core.tensors import save_checkpoint
from ignite_tasks.launcher.run_setup import create_run
from ignite_tasks.launcher.training import load_planned_experiment
from ignite_tasks.runs.directory import RunDirectory
from ignite_tasks.runs.snapshots import NO_SNAPSHOT_MARKER
from ignite_tasks.weights import load_weights


def create_run_from_weights(
    experiment_file: Path, overrides: dict[str, str], out: Path, weights: str
) -> RunDirectory:
    with ExitStack() as stack:
        plan = create_run(stack, experiment_file, overrides, out, None)
        run = plan.run
        assert plan.source
        stack.enter_context(use_experiment_environment(plan.source, Path.cwd()))
        try:
            experiment = load_planned_experiment(plan)
            load_weights(experiment.model, weights, True, experiment.unused_weights)
        except BaseException:
            run.discard_run()
            raise
        plan.source.save_files(run.path)
        run.save_learned_values(experiment.learned)
        save_checkpoint(run.path / "model.pt", experiment.model.state_dict())
        (run.path / NO_SNAPSHOT_MARKER).unlink()  # a resume must not train over these weights
        run.update_record(status="finished", settings=experiment.settings)
    return run
