"""The loop: an Ignite Engine makes the updates, and its events run the extensions."""

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ignite.engine import Engine, Events

from extensions.snapshot import Snapshot
from ignite_tasks.core import tensors
from ignite_tasks.core.errors import RESUMABLE_ERRORS, RunError, StopRequested
from ignite_tasks.core.generators import Generator, get_generator_state, set_generator_states
from ignite_tasks.core.protocols import Count, Progress
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.data.seeds import SeedDomain, derive_seed, seed_all
from ignite_tasks.inference.runner import InferenceRunner
from ignite_tasks.training.engine import BatchFeed, TrainingEngine
from ignite_tasks.training.extension_entry import ExtensionEntry
from ignite_tasks.training.extension_manager import ExtensionManager
from ignite_tasks.training.iterator import TrainingIterator
from ignite_tasks.training.model_modes import ModelModes
from ignite_tasks.training.observation_state import deserialize_observation, serialize_observation
from ignite_tasks.training.snapshot_format import SNAPSHOT_FORMAT
from ignite_tasks.training.timing import UpdateTimer
from ignite_tasks.training.trainer_interface import TrainerInterface
from ignite_tasks.training.updater import Updater


class Trainer(TrainerInterface):
    """Runs the loop on finished collaborators, which `builder.build_trainer` assembles.

    `generators` are the random generators that the model and the extensions own.
    """

    def __init__(
        self,
        runner: InferenceRunner,
        updater: Updater,
        iterator: TrainingIterator,
        manager: ExtensionManager,
        modes: ModelModes,
        timer: UpdateTimer,
        generators: Sequence[Generator],
        is_check: bool,
    ) -> None:
        super().__init__(runner, updater, iterator, manager, is_check)
        self._modes, self._timer, self._generators = modes, timer, generators
        self._has_run_early_end = self._has_unsaved_changes = False
        self.engine = engine = TrainingEngine(self._run_update, lambda: self.done)
        engine.add_trainer_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_trainer_handler(Events.ITERATION_COMPLETED, self._complete_iteration)
        engine.add_trainer_handler(Events.TERMINATE_SINGLE_EPOCH, self._terminate_epoch)
        engine.add_trainer_handler(Events.EPOCH_COMPLETED, self._check_epoch_is_complete)
        engine.add_trainer_handler(Events.TERMINATE, self._terminate_run)

    def run(self, on_start: Callable[[], object] = lambda: None) -> None:
        """Train to the end. A stop signal raises StopRequested, once a snapshot is on disk.

        Args:
            on_start: Is called before the first update, once the epoch's length is known.
        """
        errors: list[BaseException] = []
        try:
            self._train_model(on_start)
        except RESUMABLE_ERRORS as error:
            errors.append(error)
            _run_cleanup(errors, self._save_final_snapshot)
        except BaseException as error:
            errors.append(error)
            _run_cleanup(errors, self._writer.wait_for_writes)
        if errors and not isinstance(errors[0], StopRequested):
            for on_error in self._manager.list_methods("on_error"):
                _run_cleanup(errors, on_error, self, errors[0], errors[0].__traceback__)
        closers = self._writer.close, self._iterator.close, self._runner.close
        for close in (*self._manager.list_methods("finalize"), *closers):
            _run_cleanup(errors, close)
        if errors:
            raise next(
                (error for error in errors if not isinstance(error, StopRequested)), errors[0]
            )

    def _train_model(self, on_start: Callable[[], object]) -> None:
        self._initialize_extensions()
        if self.engine.has_user_handlers and self._manager.is_interrupted:
            self.engine.fire_missed_events(is_epoch_end=self._iterator.position == 0)
            self._is_finished_early = self._is_finished_early or bool(self.engine.should_terminate)
            self._finish_handlers()
        self._run_extensions()  # those that a stop or a snapshot interrupted
        if not self.done:
            self._start_epoch()
            on_start()
            self.engine.run(BatchFeed(self._fetch_batch))
            self._finish_handlers()
        if not self.done:
            self.raise_if_stopped()
            raise RunError(
                f"The Ignite engine returned after update {self.iteration}, before the run's end. "
                "Did a handler swallow an exception, or call engine.interrupt()?"
            )
        self._save_final_snapshot()
        if self.rank == 0:
            with self.use_result_weights():
                tensors.save_checkpoint(self.out / "model.pt", self.model.state_dict())

    def _fetch_batch(self) -> LoadedBatch:
        self._finish_handlers()
        self._timer.mark_batch_requested()
        return self._iterator.fetch_batch()

    def _run_update(self, engine: Engine, batch: LoadedBatch) -> dict[str, Any]:
        if self._modes.restore_training_mode():
            self.invalidate_graphs()
        self._timer.mark_update_started()
        seed_all(
            derive_seed(self._experiment.seed, SeedDomain.UPDATE, self.iteration, self.rank),
            self.device,
        )
        metrics = self._updater.run_update(batch, self.iteration)
        self._iterator.advance_position(batch)
        self._record_progress(batch)
        self.observation, self.update_values = metrics.unpack_values(len(batch.keys))
        self.observation["lr"] = float(self.optimizer.param_groups[0]["lr"])
        is_boundary = self._iterator.position == 0 or self.iteration == 1
        self.observation |= self._timer.finish_update(batch.global_batch_size, wait=is_boundary)
        if batch.failures:
            self.observation["main/bad_samples"] = Count(len(batch.failures))
        engine.state.epoch_length = self._iterator.length  # a stream's is known at its last batch
        self._manager.schedule_update_pass()
        return self.observation

    def _record_progress(self, batch: LoadedBatch) -> None:
        previous, minute = self.progress, self._context.synchronized_time / 60
        samples = previous.sample + batch.global_batch_size
        self.progress = Progress(
            previous.iteration + 1, self._iterator.epoch_detail, samples, minute
        )
        self.previous, self._batch, self.keys = previous, batch, batch.keys
        self._has_unsaved_changes = True

    def _initialize_extensions(self) -> None:
        state = self.engine.state
        state.iteration, state.epoch = self.iteration, self.epoch
        self._set_engine_limit()
        self._seed_extension()
        for initialize in self._manager.list_methods("initialize"):
            initialize(self)
        if self.engine.has_user_handlers:
            self._iterator.expect_changes()
        self._assume_changes()

    def _finish_handlers(self) -> None:
        """Adopt what the user's Ignite handlers have changed, and run the deferred snapshots."""
        if self.engine.has_user_handlers:
            if self._iterator.position == 0:
                self._assume_changes()
            self._run_extensions()

    def _start_epoch(self) -> None:
        self._finish_handlers()
        self._iterator.start_epoch(self.iteration)
        self.engine.set_epoch_position(self._iterator.position, self._iterator.length)

    def _complete_iteration(self) -> None:
        observation = self.observation
        # Handlers may change the model or the optimizer, so snapshots wait until they have run.
        self._run_extensions(defers_snapshots=self.engine.has_user_handlers)
        self._writer.raise_if_failed()
        if self.engine.has_user_handlers:  # Ignite's loggers take numbers, not pairs
            output: Any = {k: v[0] if type(v) is tuple else v for k, v in observation.items()}
            self.engine.state.output = output
        if self.done and self._iterator.position:
            self.engine.terminate()

    def _run_extensions(self, defers_snapshots: bool = False) -> None:
        self._manager.run_pending(self, self._call_extension, defers_snapshots)
        if self._is_finished_early and not self._has_run_early_end and self.iteration:
            self._manager.run_pending(self, self._call_extension, False)
            self._has_run_early_end = True
            self._run_early_end_pass(self.progress)
            self._has_unsaved_changes |= defers_snapshots

    def _run_early_end_pass(self, progress: Progress, defers_snapshots: bool = False) -> None:
        """Validate and log the updates since the last entry, which no trigger will reach."""
        self.previous, self.progress, self._has_unsaved_changes = self.progress, progress, True
        self.observation = {
            "lr": self.observation.get("lr", float(self.optimizer.param_groups[0]["lr"]))
        }
        self._manager.schedule_early_end_pass()
        self._run_extensions(defers_snapshots)

    def _terminate_epoch(self, iter_counter: int) -> None:
        self._run_extensions()
        if self.epoch < self.engine.state.epoch:
            self._iterator.end_epoch()
            self._run_early_end_pass(self.progress._replace(epoch=float(self.epoch)), True)
        self._set_engine_limit()

    def _set_engine_limit(self) -> None:
        """Ignite also counts an iteration that `terminate_epoch` has cancelled."""
        state = self.engine.state
        if math.isfinite(self.max_epoch):
            state.max_epochs = int(self.max_epoch)
        else:
            limit = math.ceil(self._experiment.stop_limits.get("iteration", 2**62))
            state.max_iters = limit + state.iteration - self.iteration

    def _check_epoch_is_complete(self) -> None:
        if self.epoch < self.engine.state.epoch:
            self.raise_if_stopped()
            raise RunError(
                f"The Ignite engine ended epoch {self.epoch + 1} after {self._iterator.position} "
                "updates, before its end. Did a handler swallow an exception?"
            )

    def _terminate_run(self) -> None:
        self._is_finished_early = self._is_finished_early or not self.done
        self._run_extensions()

    def _call_extension(self, entry: ExtensionEntry) -> None:
        if not (entry.runs_every_update and entry.read_only):
            self._seed_extension()  # equally on all ranks, since it may change the weights
        if entry.reads_checkpoints:
            self._writer.wait_for_writes()
        self._runner.reuses_loaders = entry.read_only
        try:
            entry.extension(self)
        finally:
            self._runner.reuses_loaders = False
        if not entry.read_only:
            # A dataset with `fixed_files` has opted in to being read ahead within an epoch.
            keeps_loaders = entry.runs_every_update and self.train_members.fixed_files
            self._assume_changes(includes_data=not (keeps_loaders and self._iterator.position))

    def _assume_changes(self, includes_data: bool = True) -> None:
        """Code that is not declared `read_only` may have changed any object of the experiment."""
        if includes_data:
            self._iterator.invalidate_copies()
            self._runner.batch_source.close()
        self._modes.record_changes()
        self._updater.invalidate_caches()
        if self._updater.optimizers.register_added_groups():
            for on_groups_added in self._manager.list_methods("on_groups_added"):
                on_groups_added(self)

    def _seed_extension(self) -> None:
        seed_all(
            derive_seed(self._experiment.seed, SeedDomain.EXTENSION, self.iteration), self.device
        )

    def mark_saved(self) -> None:
        self._has_unsaved_changes = False

    def _save_final_snapshot(self) -> None:
        if self._has_unsaved_changes:
            next(extension for extension in self.extensions if isinstance(extension, Snapshot))(
                self
            )
        self._writer.wait_for_writes()

    def state_dict(self) -> dict[str, Any]:
        """There is no global generator state: those draws follow from the counters."""
        rank_state = serialize_observation(self.observation, self.update_values, len(self.keys))
        rank_state["generators"] = list(map(get_generator_state, self._generators))
        return {
            "format": SNAPSHOT_FORMAT,
            "extensions": self._manager.state_dict(),
            "modes": self._modes.state_dict(),
            "model": self.model.state_dict(),
            "optimizers": self._updater.optimizers.state_dict(),
            "update_model": getattr(self._experiment.update_model, "state_dict", dict)(),
            "iterator": self._iterator.state_dict(),
            "batchsize": self.batchsize,
            "progress": list(self.progress),
            "previous": list(self.previous),
            "elapsed_time": self.elapsed_time,
            # A run that finished early continues if it is resumed under other limits.
            "finished_under": self._experiment.stop_limits if self._is_finished_early else None,
            "has_run_early_end": self._has_run_early_end,
            "ranks": self.gather(rank_state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._iterator.load_state_dict(state["iterator"])
        self.progress, self.previous = Progress(*state["progress"]), Progress(*state["previous"])
        self._is_finished_early = state["finished_under"] == self._experiment.stop_limits
        self._has_run_early_end = self._is_finished_early and state["has_run_early_end"]
        self._context.start_clock(state["elapsed_time"])
        self._modes.load_state_dict(state["modes"])
        self.model.load_state_dict(state["model"])
        self._updater.optimizers.load_state_dict(state["optimizers"])
        if load_state := getattr(self._experiment.update_model, "load_state_dict", None):
            load_state(state["update_model"])
        self._manager.load_state_dict(state["extensions"])
        rank_state = state["ranks"][self.rank % len(state["ranks"])]
        is_new_rank = self.rank >= len(state["ranks"])
        self.observation, self.update_values, self.keys = deserialize_observation(
            rank_state, is_new_rank
        )
        set_generator_states(self._generators, rank_state["generators"])


def _run_cleanup(
    errors: list[BaseException], action: Callable[..., object], *arguments: Any
) -> None:
    """A failure of `action` hides neither an earlier error nor the remaining clean-up."""
    try:
        action(*arguments)
    except Exception as error:
        failures = [earlier for earlier in errors if not isinstance(earlier, StopRequested)]
        if failures and str(error) != str(failures[0]):
            print(*traceback.format_exception_only(error), end="", file=sys.stderr)
        errors.append(error)
