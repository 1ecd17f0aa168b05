"""One rank's work in a run: loading its experiment, restoring a snapshot and training."""

import sys
from functools import partial
from pathlib import Path

import torch

from ignite_tasks.config.environment import use_experiment_environment
from ignite_tasks.config.experiment import load_experiment
from ignite_tasks.config.schema import Experiment
from ignite_tasks.core.errors import RunError, UserError
from ignite_tasks.core.import_context import ImportContext, use_import_context
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.inference.backend import use_device
from ignite_tasks.inference.run_classes import store_dataset_classes
from ignite_tasks.launcher.console import copy_output_to_log
from ignite_tasks.launcher.exit_status import run_with_error_handling
from ignite_tasks.launcher.resume_checks import check_changes_take_effect, check_snapshot_fits
from ignite_tasks.launcher.run_setup import ResumePlan, archive_later_results
from ignite_tasks.launcher.summary import print_schedule, print_setup
from ignite_tasks.launcher.versions import read_versions
from ignite_tasks.runs.snapshots import find_newest_snapshot
from ignite_tasks.training.builder import build_trainer
from ignite_tasks.training.snapshot_format import read_snapshot
from ignite_tasks.training.trainer import Trainer
from ignite_tasks.weights import find_weights, is_url, load_weights


def load_planned_experiment(
    plan: ResumePlan, overrides: dict[str, str] | None = None
) -> Experiment:
    """Import the run's experiment, by default with the plan's overrides."""
    assert plan.source
    texts = plan.overrides if overrides is None else overrides
    learned_values, seed = plan.run.read_learned_values(), plan.run.record.get("drawn_seed", 0)
    with use_import_context(ImportContext(plan.uses_gpu, restores_weights=bool(plan.snapshot))):
        return load_experiment(plan.source, texts, learned_values, seed)


def load_and_check_experiment(plan: ResumePlan) -> Experiment:
    """Import the experiment, and refuse missing weights or a `--set` that cannot take effect."""
    previous = plan.previous_overrides
    changed = [name for name, text in plan.overrides.items() if previous.get(name) != text]
    before = load_planned_experiment(plan, previous) if changed and plan.snapshot else None
    experiment = load_planned_experiment(plan)
    if experiment.weights and not plan.snapshot and not is_url(experiment.weights):
        find_weights(experiment.weights, experiment.model)
    if before:
        check_changes_take_effect(before, experiment, changed)
        is_finished = plan.run.record[
            "status"
        ] == "finished" and plan.snapshot == find_newest_snapshot(plan.run.path)
        if is_finished and before.stop_limits == experiment.stop_limits:
            raise UserError(
                f"{plan.run.display_path} has finished, so --set {', '.join(changed)} would change "
                "nothing. To continue it, also --set a larger epoch or stop_trigger."
            )
    return experiment


def train_in_worker(
    plan: ResumePlan, worker_count: int | None, is_check: bool, context: DistributedContext
) -> int:
    """The work of a rank that `run_ranks` has started. Returns its exit status."""
    run = plan.run
    with (
        copy_output_to_log(run.path, context.rank),
        use_experiment_environment(plan.source, Path(run.record["launch_directory"])),
    ):
        return run_with_error_handling(
            lambda: train_experiment(
                plan, load_planned_experiment(plan), context, worker_count, is_check
            ),
            run.path,
            context,
        )


def train_experiment(
    plan: ResumePlan,
    experiment: Experiment,
    context: DistributedContext,
    worker_count: int | None,
    is_check: bool,
) -> None:
    if experiment.weights and not plan.snapshot:
        load_weights(experiment.model, experiment.weights, False, experiment.unused_weights)
    try:
        with use_device(context, experiment.deterministic):
            trainer = build_trainer(experiment, context, plan.run.path, worker_count, is_check)
            if plan.snapshot:
                _restore_snapshot(trainer, experiment, plan.snapshot)
            print_setup(trainer, experiment)
            if plan.snapshot:
                print(f"Resuming from {plan.snapshot.name}, at epoch {trainer.epoch_detail:g}")
            context.run_on_rank_zero(partial(_record_training_start, plan, trainer, experiment))
            trainer.run(on_start=partial(print_schedule, trainer, experiment))
            if is_check and (
                snapshot := context.run_on_rank_zero(lambda: find_newest_snapshot(plan.run.path))
            ):
                _restore_snapshot(trainer, experiment, snapshot)
                print("Check passed: updates, validation and a snapshot round trip.")
    except torch.OutOfMemoryError as error:
        raise RunError(_describe_out_of_memory(error, experiment, context)) from error
    except RuntimeError as error:
        if "support double backward" not in str(error):
            raise
        raise UserError(
            "A compiled model cannot differentiate its gradients, as a gradient penalty does. "
            "Set compile = False."
        ) from error


def _restore_snapshot(trainer: Trainer, experiment: Experiment, path: Path) -> None:
    state = read_snapshot(path)
    check_snapshot_fits(state, path, experiment)
    trainer.load_state_dict(state)


def _describe_out_of_memory(
    error: Exception, experiment: Experiment, context: DistributedContext
) -> str:
    size = experiment.get_micro_batch_size(context.world_size)
    advice = f"--set micro_batchsize={size // 2} splits each batch further, and keeps its size."
    if experiment.update_model:
        advice = "Lower `batchsize`; `micro_batchsize` cannot split the batches of update_model."
    elif size == 1:
        advice = "`micro_batchsize` cannot go lower, so use a smaller model or input."
    details = ". ".join(str(error).split(". ")[1:3])
    return f"{context.device} ran out of memory with {size} samples at a time ({details}). {advice}"


def _record_training_start(plan: ResumePlan, trainer: Trainer, experiment: Experiment) -> None:
    """From here on the new settings count: nothing has refused them."""
    run, device = plan.run, trainer.device
    archive_later_results(plan)
    (run.path / "model.pt").unlink(missing_ok=True)  # it marks a finished run
    store_dataset_classes(experiment.learned, trainer.train_members.classes)
    run.save_learned_values(experiment.learned)
    start = {"command": sys.orig_argv, "iteration": trainer.iteration, "set": plan.overrides}
    run.update_record(
        overrides=plan.overrides,
        settings=experiment.settings,
        best=trainer.best,
        versions=read_versions(plan.source, experiment.model),
        device=str(device),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        ranks=trainer.world_size,
        starts=[*run.record.get("starts", []), start],
    )
