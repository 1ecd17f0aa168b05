import pytest
import torch
from torch.utils.data import TensorDataset

from extensions import (
    Cosine,
    EarlyStopping,
    Evaluator,
    Extension,
    LogReport,
    MaxValueTrigger,
    MinValueTrigger,
    Schedule,
    Snapshot,
    UserError,
)
from ignite_tasks.core.errors import RunError


def test_a_subclass_does_not_inherit_read_only():
    class Logging(EarlyStopping):
        pass

    class Declared(Extension):
        read_only = True

    assert (EarlyStopping.read_only, Logging.read_only, Declared.read_only) == (True, False, True)


def test_best_value_triggers_fire_at_strict_improvements(train_objects):
    scores, fired = [1, 3, 3, 0, float("nan"), 9], {"max": [], "min": []}

    def observe_score(trainer):
        trainer.observation["score"] = scores[trainer.epoch - 1]

    extension = [
        (observe_score, (1, "epoch")),
        (lambda trainer: fired["max"].append(trainer.epoch), MaxValueTrigger("score")),
        (
            lambda trainer: fired["min"].append(trainer.epoch),
            MinValueTrigger("score", (2, "epoch")),
        ),
    ]
    train_objects(extension=extension, epoch=6)
    assert fired == {"max": [1, 2, 6], "min": [2, 4]}


def test_a_snapshot_stays_if_any_listed_snapshot_extension_keeps_it(train_objects):
    run = train_objects(extension=[Snapshot(keep=1), Snapshot(keep=100)], epoch=5).run_directory
    assert len(list(run.glob("snapshot_iter_*.pt"))) == 5


def test_a_non_finite_validation_score_is_named(train_objects, capsys):
    train_set, val_set = (
        TensorDataset(torch.full((4, 4), value), torch.arange(4) % 2) for value in (1.0, torch.nan)
    )
    train_objects(dataset=(train_set, val_set), best=("val/main/loss", "min"))
    notes = capsys.readouterr().err
    assert notes.count("val/main/loss is not finite") == 1
    assert "never finite, so there is no best.pt" in notes


def test_a_snapshot_without_a_built_in_extensions_state_is_refused(train_objects):
    path = train_objects(run_name="run", epoch=1).run_directory / "snapshot_iter_4.pt"
    state = torch.load(path)
    del state["extensions"]["entries"]["BestWeights"]
    torch.save(state, path)
    with pytest.raises(RunError, match="no state for the built-in extension BestWeights"):
        train_objects(run_name="run")


def test_each_log_entry_is_serialized_a_bounded_number_of_times(train_objects, monkeypatch):
    from extensions import log_report

    calls, replace = [], log_report.replace_non_finite
    monkeypatch.setattr(
        log_report, "replace_non_finite", lambda entry: calls.append(1) or replace(entry)
    )
    log = train_objects(
        extension=[LogReport((1, "iteration")), Schedule(Cosine(30, "epoch"))],
        epoch=30,
        batchsize=4,
    ).log
    assert len(log) == 480
    assert len(calls) < 4 * len(log)


def test_the_last_updates_are_logged_whatever_the_logs_trigger(train_objects):
    log = train_objects(extension=[LogReport((10, "iteration"))]).log
    assert [entry["iteration"] for entry in log] == [10, 12]
    assert log[-1]["val/main/loss"] == train_objects().log[-1]["val/main/loss"]


@pytest.mark.parametrize(
    ("trigger", "expected"), [((2, "epoch"), [8, 12]), ((3, "iteration"), [3, 6, 9, 12])]
)
def test_validation_trigger_gives_each_validation_a_log_entry(train_objects, trigger, expected):
    extension = [Evaluator(name="val"), Evaluator(name="other")]
    log = train_objects(validation_trigger=trigger, extension=extension).log
    for name in ("val", "other"):
        assert [entry["iteration"] for entry in log if f"{name}/main/loss" in entry] == expected
    assert {4, 8, 12} <= {entry["iteration"] for entry in log}


def test_snapshot_trigger_also_applies_to_a_listed_snapshot_extension(train_objects):
    run = train_objects(
        snapshot_trigger=(5, "iteration"), extension=[Snapshot(keep=9)]
    ).run_directory
    assert {path.name for path in run.glob("snapshot*")} == {
        f"snapshot_iter_{n}.pt" for n in (5, 10, 12)
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [("Tensorboard", "Did you mean.*TensorBoard"), ("Snapshot", "snapshot_trigger")],
)
def test_an_unknown_or_required_extension_cannot_be_disabled(train_objects, name, message):
    with pytest.raises(UserError, match=message):
        train_objects(disabled_extensions=[name])
