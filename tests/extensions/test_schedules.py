from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extensions import (
    Cosine,
    GradientClipping,
    IntervalTrigger,
    Linear,
    Schedule,
    Steps,
    UserError,
    WarmUp,
    WeightDecay,
)
from ignite_tasks.core.protocols import Progress


def test_warm_up_meets_the_cosine_where_it_ends():
    curve = WarmUp(5, "epoch", start=0.01, then=Cosine(35, "epoch"))
    rates = [1e-4 * curve(Progress(epoch=epoch), 64) for epoch in (2.5, 17.5, 40)]
    assert rates == pytest.approx([4.8024e-5, 5e-5, 0], abs=1e-9)


@given(st.integers(1, 10**6), st.integers(1, 500))
def test_a_step_in_samples_starts_with_the_update_that_passes_it(samples, batchsize):
    curve, first = Steps([samples], "sample"), samples // batchsize + 1
    assert curve(Progress(sample=(first - 1) * batchsize), batchsize) == 0.1
    assert curve(Progress(sample=(first - 2) * batchsize), batchsize) == 1


@given(st.integers(1, 40), st.sampled_from([0.1, 0.5, 1, 3]))
def test_an_interval_fires_once_per_period(length, period):
    trigger, points = IntervalTrigger(period, "epoch"), [n / length for n in range(6 * length + 1)]
    steps = [
        SimpleNamespace(previous=Progress(epoch=a), progress=Progress(epoch=b))
        for a, b in zip(points, points[1:])
    ]
    assert sum(map(trigger, steps)) == min(6 * length, round(6 / period))


def test_a_schedule_keeps_multipliers_and_fills_buffers_in_place():
    groups, owner = [{"lr": 0.1}, {"lr": 0.05}], SimpleNamespace(c=torch.tensor(2.0))
    buffer, curve = owner.c, Linear(4, "iteration")
    schedules = [Schedule(curve), Schedule(curve, "c", owner)]
    initial_groups = [dict(group) for group in groups]
    trainer = SimpleNamespace(
        optimizers={0: SimpleNamespace(param_groups=groups)},
        get_initial_groups=lambda optimizer: initial_groups,
        extensions=schedules,
        batchsize=1,
        progress=Progress(iteration=2),
    )
    for schedule in schedules:
        schedule.initialize(trainer)
        schedule(trainer)
    assert groups == [{"lr": 0.05}, {"lr": 0.025}] and buffer == 1
    schedules.append(Schedule(curve))
    with pytest.raises(UserError, match="one would undo the other"):
        schedules[0].initialize(trainer)


def test_hooks_decay_and_clip():
    weight, unused = torch.nn.Parameter(torch.tensor([2.0, 4.0])), torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([2.0, 2.0])
    optimizer = torch.optim.SGD([weight, unused])
    WeightDecay(0.5)(optimizer)
    GradientClipping(1)(optimizer)
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8]) and unused.grad is None
