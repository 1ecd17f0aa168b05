"""What an extension changes takes effect, with any loaders and across a resume."""

import copy

import numpy as np
import pytest
import torch
from support import read_checkpoint, read_log
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from extensions import (
    Linear,
    LogReport,
    ManualScheduleTrigger,
    PreciseBN,
    Schedule,
    Steps,
    UserError,
)
from ignite_tasks import Classifier

GLOBAL_STATE = {"value": 0.0}


class MeanModel(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean(), "input": x.mean()}


class GlobalValues:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor([GLOBAL_STATE["value"]])


@pytest.mark.parametrize("loader_threads", [0, 2])
@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        ((1, "epoch"), [0, 0, 2, 2, 4, 4]),
        ((3, "iteration"), [0, 0, 0, 3, 3, 3]),
        ((1, "iteration"), [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_change_outside_the_dataset_object_reaches_the_next_batch(
    train_objects, monkeypatch, loader_threads, trigger, expected
):
    monkeypatch.setitem(GLOBAL_STATE, "value", 0.0)
    extension = [
        (lambda trainer: GLOBAL_STATE.update(value=float(trainer.iteration)), trigger),
        LogReport((1, "iteration")),
    ]
    log = train_objects(
        model=MeanModel(),
        dataset=(GlobalValues(), None),
        extension=extension,
        loader_threads=loader_threads,
    ).log
    assert [entry["main/input"] for entry in log] == expected


def test_each_map_of_an_extension_sees_its_changes(train_objects, monkeypatch):
    monkeypatch.setitem(GLOBAL_STATE, "value", 0.0)
    means = []

    def map_at_two_values(trainer):
        for GLOBAL_STATE["value"] in (1.0, 2.0):
            means.append(trainer.map(trainer.train_set, lambda model, x: x)[0].mean().item())

    train_objects(
        model=MeanModel(),
        dataset=(GlobalValues(), None),
        epoch=1,
        loader_threads=1,
        extension=[(map_at_two_values, (1, "epoch"))],
    )
    assert means == [1, 2]


class Bytes:
    def __init__(self, maximum=255):
        self.maximum, self.name = maximum, object()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([255.0])

    def on_device(self, x):
        return x / self.get_divisor()

    def get_divisor(self):
        return self.maximum


def test_on_device_is_found_through_wrappers_whose_parts_agree(train_objects):
    train_set = Subset(ConcatDataset([Bytes(), Subset(Bytes(), range(8))]), range(20))
    assert train_objects(model=MeanModel(), dataset=(train_set, None)).log[0]["main/input"] == 1
    for other, name in ((Bytes(100), "maximum"), (TensorDataset(torch.ones(4, 1)), "on_device")):
        with pytest.raises(UserError, match=f"differ in `{name}`"):
            train_objects(model=MeanModel(), dataset=(ConcatDataset([Bytes(), other]), None))


def test_an_observed_tensor_is_read_when_it_is_observed(train_objects):
    counter = torch.zeros(())
    extension = [
        lambda trainer: trainer.observation.update(
            {"main/counter": counter.fill_(trainer.iteration)}
        )
    ]
    assert train_objects(extension=extension).log[0]["main/counter"] == 2.5


class ModeProbe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(4, 4), nn.Dropout()
        ).eval()  # as from_pretrained does
        self.teacher = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval().requires_grad_(False)
        self.norm = nn.BatchNorm1d(4).eval()

    def forward(self, x, y):
        modes = {name: float(module.training) for name, module in self.named_children()}
        return {"loss": self.norm(self.backbone(x) + self.teacher(x)).square().mean(), **modes}


def test_only_frozen_parts_stay_in_eval_mode(train_objects):
    extension = [
        (lambda trainer: trainer.model.eval(), (1, "epoch")),
        (lambda trainer: trainer.model.backbone.eval(), (3, "iteration")),
        (
            lambda trainer: trainer.model.teacher.requires_grad_(True),
            ManualScheduleTrigger(2, "epoch"),
        ),
    ]
    log = train_objects(model=ModeProbe(), extension=extension).log
    modes = [[entry[f"main/{name}"] for name in ("backbone", "teacher", "norm")] for entry in log]
    assert modes == [[1, 0, 0], [1, 0, 0], [1, 1, 0]]


def test_an_overridden_train_method_is_called_as_in_a_plain_loop(train_objects):
    calls = []

    class Recording(nn.Linear):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    train_objects(model=Classifier(Recording(4, 2)), epoch=2)
    assert calls == [True, False, True, False, True]


def test_validation_scores_the_weights_that_a_later_extension_leaves(train_objects):
    torch.manual_seed(0)
    model, observed_counts = Classifier(nn.Linear(4, 2)), []
    val_set = TensorDataset(torch.randn(9, 4), torch.arange(9) % 2)

    def clamp_weights(trainer):
        observed_counts.append("val/main/loss" in trainer.observation)
        model.network.weight.data.clamp_(-0.01, 0.01)

    log = train_objects(
        model=model, dataset=(val_set, val_set), batchsize=3, extension=[clamp_weights]
    ).log
    assert log[-1]["val/main/loss"] == pytest.approx(model(*val_set.tensors)["loss"].item())
    assert observed_counts == [False, False, True] * 3


def test_weights_that_are_swapped_in_for_validation_are_the_ones_scored(train_objects):
    saved = {}

    def swap_in(trainer):
        saved.update(copy.deepcopy(trainer.model.state_dict()))
        for parameter in trainer.model.parameters():
            parameter.data.zero_()

    swap_in.priority = 400
    extension = [
        (swap_in, (1, "epoch")),
        (lambda trainer: trainer.model.load_state_dict(saved), (1, "epoch")),
    ]
    assert train_objects(extension=extension).log[-1]["val/main/loss"] == pytest.approx(np.log(2))


@pytest.mark.parametrize("trigger", [(1, "epoch"), (1, "iteration")])
def test_finishing_in_mid_epoch_validates_and_logs_once(train_objects, trigger):
    result = train_objects(
        extension=[(lambda trainer: trainer.finish(), (6, "iteration")), LogReport(trigger)]
    )
    assert [entry["iteration"] for entry in result.log if "val/main/loss" in entry] == [4, 6]
    assert [entry["iteration"] for entry in result.log].count(6) == 1
    assert (result.run_directory / "snapshot_iter_6.pt").exists()


class FadingHook:
    call_count = 0

    def __call__(self, optimizer):
        self.call_count += 1
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad /= self.call_count

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


class NoisySamples:
    def __init__(self):
        self.transforms, self.scale = [np.random.default_rng(0), torch.Generator()], 1.0

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = torch.randn(4, generator=self.transforms[1]) + self.transforms[0].normal()
        return noise * self.scale, index % 2

    def order(self, epoch, batchsize, rng):
        sampler = torch.utils.data.WeightedRandomSampler(torch.arange(64.0), 64)
        return torch.utils.data.BatchSampler(sampler, batchsize, drop_last=False)


def build_changing_experiment(scheduler_name):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    network[0].requires_grad_(False)
    rng = np.random.RandomState(0)
    network.register_forward_hook(lambda module, inputs, output: output * rng.uniform(0.5, 1))
    optimizer = torch.optim.SGD(network[2].parameters(), lr=0.3, momentum=0.5)

    def unfreeze_body(trainer):
        network[0].requires_grad_(True)
        network[1].eval()
        trainer.train_set.scale = 0.5
        optimizer.add_param_group({"params": network[0].parameters(), "lr": 0.03})

    def observe_rates(trainer):
        trainer.observation["rate_ratio"] = (
            optimizer.param_groups[-1]["lr"] / optimizer.param_groups[0]["lr"]
        )

    schedules = {
        "Schedule": lambda: (Schedule(Steps([1, 2], "epoch", 0.5)), (1, "epoch")),
        "LambdaLR": lambda: (
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
            (1, "epoch"),
        ),
    }
    extension = [
        schedules[scheduler_name](),
        (unfreeze_body, ManualScheduleTrigger(5, "iteration")),
        (observe_rates, (2, "iteration")),
    ]
    return {
        "model": Classifier(network),
        "optimizer": optimizer,
        "extension": extension,
        "hook": [FadingHook()],
        "dataset": (NoisySamples(), None),
    }


@pytest.mark.parametrize("scheduler_name", ["Schedule", "LambdaLR"])
def test_groups_modes_hooks_and_generators_survive_a_resume(train_objects, scheduler_name):
    unbroken = train_objects(**build_changing_experiment(scheduler_name), epoch=4, loader_threads=1)
    assert [entry["rate_ratio"] for entry in unbroken.log] == pytest.approx([1, 0.1, 0.1, 0.1])
    for epoch in (2, 4):
        resumed = train_objects(
            **build_changing_experiment(scheduler_name), epoch=epoch, run_name="resumed"
        )
    torch.testing.assert_close(
        read_checkpoint(resumed.run_directory),
        read_checkpoint(unbroken.run_directory),
        rtol=0,
        atol=0,
    )
    assert read_log(resumed.run_directory) == read_log(unbroken.run_directory)


class Scale(nn.Module):
    factor = 1.0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([self.factor])


def test_a_schedule_on_a_module_outside_the_model_reaches_the_loader_processes(train_objects):
    dataset = Scale()
    schedule = Schedule(Linear(4, "epoch"), "factor", dataset)
    log = train_objects(
        model=MeanModel(),
        dataset=(dataset, None),
        extension=[(schedule, (1, "epoch"))],
        loader_threads=1,
    ).log
    assert [entry["main/input"] for entry in log] == [1, 0.75, 0.5]


class Distillation(nn.Module):
    def __init__(self, holds_teacher):
        super().__init__()
        self.holds_teacher = holds_teacher
        self.student = nn.Linear(4, 4)
        self.teacher = nn.Sequential(nn.BatchNorm1d(4)).train(holds_teacher)

    def train(self, mode=True):
        super().train(mode)
        if self.holds_teacher:
            self.teacher.eval()
        return self

    def forward(self, x, y):
        return (self.student(x) - self.teacher(x).detach()).square().mean()


@pytest.mark.parametrize("holds_teacher", [True, False])
def test_a_teacher_that_train_holds_or_no_optimizer_has_stays_in_eval_mode(
    train_objects, holds_teacher
):
    model = Distillation(holds_teacher)
    parameters = (model if holds_teacher else model.student).parameters()
    train_objects(model=model, optimizer=torch.optim.SGD(parameters, lr=0.1))
    assert model.teacher[0].num_batches_tracked == 0


def test_a_frozen_bn_layer_that_holds_its_activation_stays_frozen(train_objects):
    layer = nn.BatchNorm1d(4)
    layer.activation = nn.ReLU()
    train_objects(model=Classifier(nn.Sequential(layer.eval(), nn.Linear(4, 2))))
    assert layer.num_batches_tracked == 0


def test_integer_parameters_and_lazy_bn_work_across_a_resume(train_objects):
    for epoch in (1, 2):
        model = Classifier(nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(4, 2)))
        model.codes = nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
        extension = [PreciseBN(4), Schedule(Linear(4, "epoch"))]
        result = train_objects(model=model, extension=extension, epoch=epoch, run_name="run")
    inputs = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))[:64]
    torch.testing.assert_close(
        read_checkpoint(result.run_directory)["network.0.running_mean"], inputs.mean(0)
    )
