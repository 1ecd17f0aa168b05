"""Ignite's state, events, handlers and loggers work as its manual says."""

import signal

import pytest
from ignite.engine import Events
from ignite.handlers import BasicTimeProfiler
from support import read_json

from extensions import Extension, ManualScheduleTrigger
from ignite_tasks.core.errors import RunError


class AttachHandlers(Extension):
    def __init__(self, attach):
        self.attach = attach

    def initialize(self, trainer):
        self.attach(trainer.engine)


def test_the_state_is_true_at_every_event_also_after_a_resume(train_objects):
    states = []

    def attach_recorder(engine):
        def record_state():
            state = engine.state
            states.append(
                (
                    engine.last_event_name.name,
                    state.epoch,
                    state.iteration,
                    state.epoch_length,
                    state.max_epochs,
                )
            )

        for event in (
            Events.STARTED,
            Events.EPOCH_STARTED,
            Events.EPOCH_COMPLETED,
            Events.COMPLETED,
        ):
            engine.add_event_handler(event, record_state)

    train_objects(run_name="run", epoch=None, stop_trigger=(6, "iteration"))
    train_objects(run_name="run", extension=[AttachHandlers(attach_recorder)])
    assert states == [
        ("STARTED", 1, 6, 4, 3),
        ("EPOCH_STARTED", 2, 6, 4, 3),
        ("EPOCH_COMPLETED", 2, 8, 4, 3),
        ("EPOCH_STARTED", 3, 8, 4, 3),
        ("EPOCH_COMPLETED", 3, 12, 4, 3),
        ("COMPLETED", 3, 12, 4, 3),
    ]


def test_the_basic_time_profiler_times_every_update(train_objects):
    profiler = BasicTimeProfiler()
    train_objects(extension=[AttachHandlers(profiler.attach)])
    assert (profiler.processing_times > 0).tolist() == [True] * 12


def test_terminate_epoch_skips_the_rest_and_ends_the_epoch(train_objects):
    def attach_skipper(engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), engine.terminate_epoch)

    log = train_objects(extension=[AttachHandlers(attach_skipper)]).log
    assert [(entry["epoch"], entry["iteration"]) for entry in log] == [(1, 4), (2, 5), (3, 9)]
    assert all("val/main/loss" in entry for entry in log)


def test_terminate_is_a_requested_finish(train_objects):
    def attach_terminator(engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=6), engine.terminate)

    result = train_objects(extension=[AttachHandlers(attach_terminator)])
    assert [entry["iteration"] for entry in result.log] == [4, 6]
    assert read_json(result.run_directory / "run.json")["status"] == "finished"


def attach_swallower(engine):
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)
    engine.add_event_handler(Events.ITERATION_STARTED(once=6), lambda: 1 / 0)


def attach_interrupter(engine):
    engine.add_event_handler(Events.EPOCH_COMPLETED, engine.interrupt)


@pytest.mark.parametrize("attach", [attach_swallower, attach_interrupter])
def test_a_loop_that_returns_early_has_failed(train_objects, tmp_path, attach):
    with pytest.raises(RunError, match="before the run's end"):
        train_objects(run_name="run", extension=[AttachHandlers(attach)])
    assert read_json(tmp_path / "results/run/run.json")["status"] == "failed"
    assert not (tmp_path / "results/run/model.pt").exists()


class ShrinkRate(Extension):
    def initialize(self, trainer):
        def multiply_rate(factor):
            trainer.optimizer.param_groups[0]["lr"] *= factor

        trainer.engine.add_event_handler(Events.ITERATION_COMPLETED, multiply_rate, 0.9)
        trainer.engine.add_event_handler(Events.EPOCH_COMPLETED, multiply_rate, 0.5)


@pytest.mark.parametrize(("iteration", "priority"), [(4, 100), (4, 400), (6, 100)])
def test_handlers_have_the_same_effect_across_a_stop(train_objects, iteration, priority):
    """At priority 400, the stop interrupts validation."""

    def interrupt_run(trainer):
        signal.raise_signal(signal.SIGINT)

    interrupt_run.priority = priority
    with pytest.raises(KeyboardInterrupt):
        stop = interrupt_run, ManualScheduleTrigger(iteration, "iteration")
        train_objects(run_name="run", extension=[ShrinkRate(), stop])
    log = train_objects(run_name="run", extension=[ShrinkRate()]).log
    expected = [0.1 * 0.9 ** (4 * epoch + 3) * 0.5**epoch for epoch in range(3)]
    assert [entry["lr"] for entry in log] == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{}, {"epoch": None, "stop_trigger": (9, "iteration")}])
def test_terminate_epoch_before_an_update_cancels_it_once(train_objects, settings):
    def attach_skipper(engine):
        engine.add_event_handler(Events.ITERATION_STARTED(once=2), engine.terminate_epoch)

    log = train_objects(extension=[AttachHandlers(attach_skipper)], **settings).log
    assert [entry["iteration"] for entry in log] == [1, 5, 9]
