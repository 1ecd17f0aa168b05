"""torch's schedulers, L-BFGS, several optimizers and `update_model`."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

from extensions import Cosine, GradientClipping, Schedule, UserError, WarmUp
from ignite_tasks import Classifier

X = torch.arange(64.0).sin().view(16, 4)
Y = (X[:, 0] > 0).long()
ONE_BATCH = TensorDataset(X, Y), TensorDataset(X, Y)


def build_model():
    torch.manual_seed(0)
    model = Classifier(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("build_scheduler", "trigger", "message"),
    [
        (
            lambda o: lr_scheduler.OneCycleLR(o, 0.1, 12),
            None,
            r'\(1, "iteration"\)\), which steps it at every update\.',
        ),
        (
            lambda o: lr_scheduler.OneCycleLR(o, 0.1, 12),
            (1, "epoch"),
            r'fires 3 times.*\(1, "iteration"\)',
        ),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10), (1, "iteration"), "Set total_steps=12"),
        (
            lambda o: lr_scheduler.CosineAnnealingLR(o, 3),
            (1, "iteration"),
            r'fires 12 times.*\(1, "epoch"\)',
        ),
        (
            lambda o: lr_scheduler.LambdaLR(o, lambda epoch: epoch / 3),
            (1, "epoch"),
            "at 0, where it would stay",
        ),
        (lambda o: Schedule(WarmUp(2, "epoch")), (1, "epoch"), "would stay 0"),
    ],
)
def test_a_trigger_that_does_not_fit_its_schedule_is_refused(
    train_objects, build_scheduler, trigger, message
):
    model, optimizer = build_model()
    scheduler = build_scheduler(optimizer)
    with pytest.raises(UserError, match=message):
        train_objects(
            model=model,
            optimizer=optimizer,
            extension=[(scheduler, trigger) if trigger else scheduler],
        )


@pytest.mark.parametrize(("mode", "key"), [("min", "val/main/loss"), ("max", "val/main/accuracy")])
def test_reduce_on_plateau_steps_as_in_a_plain_loop_across_a_resume(train_objects, mode, key):
    def build_scheduler(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, mode, patience=1, threshold=0.9)

    for epoch in (2, 7):
        model, optimizer = build_model()
        log = train_objects(
            model=model,
            optimizer=optimizer,
            epoch=epoch,
            run_name="run",
            extension=[(build_scheduler(optimizer), (1, "epoch"))],
        ).log
    scheduler, expected = build_scheduler(build_model()[1]), []
    for entry in log:
        expected.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.step(entry[key])
    assert [entry["lr"] for entry in log] == expected
    assert expected[-1] < 0.1


def test_reduce_on_plateau_without_a_score_is_refused(train_objects):
    model, optimizer = build_model()
    model.register_forward_hook(
        lambda module, inputs, output: {"loss": output["loss"], "top1": output["accuracy"]}
    )
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max")
    with pytest.raises(UserError, match='best = \\("val/main/top1", "max"\\)'):
        train_objects(model=model, optimizer=optimizer, extension=[(scheduler, (1, "epoch"))])


@pytest.mark.parametrize("accumulate", [1, 3])
def test_lbfgs_equals_a_plain_loop(train_objects, accumulate):
    model, expected = build_model()[0].double(), build_model()[0].double()
    optimizer, plain = (
        torch.optim.LBFGS(each.parameters(), 0.5, max_iter=3) for each in (model, expected)
    )
    train_objects(
        model=model,
        optimizer=optimizer,
        dataset=(TensorDataset(X.double(), Y), None),
        epoch=2,
        accumulate=accumulate,
    )

    def compute_loss():
        plain.zero_grad()
        (loss := expected(X.double(), Y)["loss"]).backward()
        return loss

    for _ in range(2):
        plain.step(compute_loss)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)


def test_all_optimizers_step_after_one_backward(train_objects):
    model, expected = build_model()[0], build_model()[0]
    optimizers, plain = (
        [
            torch.optim.SGD(m.network[0].parameters(), 0.5),
            torch.optim.Adam(m.network[2].parameters()),
        ]
        for m in (model, expected)
    )
    extension = [Schedule(Cosine(3, "epoch"), optimizer_name=1)]
    train_objects(
        model=model,
        optimizer=optimizers,
        dataset=ONE_BATCH,
        extension=extension,
        hook=[GradientClipping(0.05)],
    )
    scheduler = lr_scheduler.CosineAnnealingLR(plain[1], 3)
    for _ in range(3):
        expected.zero_grad()
        expected(X, Y)["loss"].backward()
        for optimizer in plain:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)
            optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_update_model_may_step_twice_and_branch_on_the_iteration(train_objects):
    (model, optimizer), (expected, plain) = build_model(), build_model()

    def update_model(context, x, y):
        for _ in range(1 + context.iteration % 2):
            context.backward(loss := model(x, y)["loss"])
            context.step_optimizer()
        return loss

    log = train_objects(
        model=model, optimizer=optimizer, dataset=ONE_BATCH, update_model=update_model
    ).log
    for _ in range(1 + 2 + 1):
        plain.zero_grad()
        (loss := expected(X, Y)["loss"]).backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert log[-1]["main/loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update_model": lambda context, x, y: None, "accumulate": 2}, "must get whole batches"),
        (
            {"update_model": lambda context, x, y: context.step_optimizer()},
            "needs a context.backward",
        ),
        ({"update_model": lambda context, x, y: context.backward(x, "g")}, "no optimizer 'g'"),
        ({"extension": [Schedule(Cosine(3, "epoch"), optimizer_name="g")]}, "optimizer_name='g'"),
        ({"epoch_length": 5}, "applies only to an IterableDataset"),
        ({"epoch": None}, "does not define: epoch"),
        ({"stop_trigger": (5, "steps")}, "`stop_trigger` must be"),
        ({"bachsize": 5}, "Did you mean 'batchsize'"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(train_objects, settings, message):
    with pytest.raises(UserError, match=message):
        train_objects(**settings)


def test_lbfgs_with_a_second_optimizer_is_refused(train_objects):
    model, optimizer = build_model()
    with pytest.raises(UserError, match="L-BFGS, cannot be used with a second optimizer"):
        train_objects(model=model, optimizer=[optimizer, torch.optim.LBFGS(model.parameters())])


class RepeatedBackward:
    def __init__(self, model, **options):
        self.model, self.options, self.call_count = model, options, 0

    def __call__(self, context, x, y):
        self.call_count += 1
        for _ in range(2):
            context.backward(self.model(x, y)["loss"], **self.options)
        context.step_optimizer()
        return {"call_count": self.call_count}

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


def test_discarding_gradients_by_accident_is_refused(train_objects):
    model, _ = build_model()
    with pytest.raises(UserError, match="replace_gradients=True"):
        train_objects(model=model, update_model=RepeatedBackward(model))


def test_the_state_of_an_update_model_object_survives_a_resume(train_objects):
    for epoch in (1, 2):
        model, _ = build_model()
        update = RepeatedBackward(model, replace_gradients=True)
        log = train_objects(
            model=model, update_model=update, dataset=ONE_BATCH, epoch=epoch, run_name="run"
        ).log
    assert [entry["main/call_count"] for entry in log] == [1, 2]
