"""The update in this process: what the command line cannot reach on a CPU."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from graph_tape import TapeRecorder
from support import read_checkpoint, read_log
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from extensions import Cosine, GradientClipping, Schedule, WeightDecay
from ignite_tasks import Classifier
from ignite_tasks.config.schema import Experiment
from ignite_tasks.distributed.context import DistributedContext
from ignite_tasks.glore import GloRe3d
from ignite_tasks.inference import runner
from ignite_tasks.inference.backend import Precision
from ignite_tasks.training import builder, compilation
from ignite_tasks.training.cuda_graph import CudaGraphUpdater
from ignite_tasks.training.optimizers import OptimizerSet
from ignite_tasks.training.snapshot_format import read_snapshot
from ignite_tasks.training.timing import HostClock, UpdateTimer

CPU = torch.device("cpu")


def build_trainer(out, epoch=3, change=None, recorder=None, extension=(), **settings):
    torch.manual_seed(0)
    x = torch.randn(40, 4)
    model = Classifier(
        nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Dropout(), nn.Linear(8, 2))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, fused=True)
    settings.setdefault("hook", [WeightDecay(0.01), GradientClipping(0.5)])
    extension = [Schedule(Cosine(3, "epoch")), *extension]
    if change:
        extension.append((lambda trainer: change(trainer, settings["hook"]), (2, "epoch")))
    dataset = TensorDataset(x, (x[:, 0] > 0).long()), None
    experiment = Experiment(
        batchsize=8,
        epoch=epoch,
        dataset=dataset,
        model=model,
        optimizer=optimizer,
        extension=extension,
        **settings,
    )
    out.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        if recorder:
            build_updater = builder.build_updater
            patch.setattr(
                builder,
                "build_updater",
                lambda *a: CudaGraphUpdater(build_updater(*a), model, a[2], recorder),
            )
        return builder.build_trainer(experiment, DistributedContext(), out, 0)


def train_weights(trainer):
    trainer.run()
    return trainer.model.state_dict()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_replays_follow_the_rate_and_survive_a_resume(tmp_path, accumulate):
    expected = train_weights(build_trainer(tmp_path / "plain", accumulate=accumulate))
    recorder = TapeRecorder()
    build_trainer(tmp_path / "fast", epoch=1, recorder=recorder, accumulate=accumulate).run()
    resumed = build_trainer(tmp_path / "fast", recorder=recorder, accumulate=accumulate)
    resumed.load_state_dict(read_snapshot(tmp_path / "fast/snapshot_iter_5.pt"))
    torch.testing.assert_close(train_weights(resumed), expected)
    assert recorder.replay_count == 15 - 2 * 3
    expected_log = read_log(tmp_path / "plain")
    assert read_log(tmp_path / "fast") == [pytest.approx(entry, 1e-5) for entry in expected_log]


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer, hooks: trainer.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
        lambda trainer, hooks: setattr(trainer.model.network[1], "negative_slope", 0.9),
        lambda trainer, hooks: trainer.model.network[2].eval(),
        lambda trainer, hooks: trainer.model.network[0].requires_grad_(False),
        lambda trainer, hooks: setattr(hooks[0], "rate", 1.0),
        lambda trainer, hooks: trainer.model.network.register_forward_hook(lambda m, i, y: 2 * y),
    ],
)
def test_the_update_is_captured_again_after_an_extension(tmp_path, change):
    recorder = TapeRecorder()
    fast = train_weights(build_trainer(tmp_path / "fast", change=change, recorder=recorder))
    torch.testing.assert_close(
        fast, train_weights(build_trainer(tmp_path / "plain", change=change))
    )
    assert recorder.replay_count == 15 - 2 * 3


def test_a_scheduled_option_is_never_replayed_stale(tmp_path):
    def build_schedules():
        return [(Schedule(Cosine(3, "epoch"), "eps"), (1, "epoch"))]

    recorder = TapeRecorder()
    fast = build_trainer(tmp_path / "fast", recorder=recorder, extension=build_schedules())
    plain = build_trainer(tmp_path / "plain", extension=build_schedules())
    torch.testing.assert_close(train_weights(fast), train_weights(plain))
    assert recorder.replay_count == 15 - 3 * 3


class CountingHook:
    def __init__(self):
        self.call_count = 0

    def __call__(self, optimizer):
        self.call_count += 1


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda optimizer: np.random.beta(1, 1), "random numbers on the host"),
        (lambda optimizer: OWN_GENERATOR.random(), "random numbers on the host"),
        (CountingHook(), "changes `call_count`"),
    ],
)
def test_an_update_with_effects_on_the_host_is_never_captured(tmp_path, capsys, hook, reason):
    recorder = TapeRecorder()
    build_trainer(tmp_path, recorder=recorder, hook=[hook]).run()
    assert recorder.replay_count == 0
    assert reason in capsys.readouterr().err


def test_fp16_hooks_see_unscaled_gradients_and_a_skipped_update_counts(tmp_path, monkeypatch):
    norms = {}
    for scale in (None, 1024.0, 2.0**40):
        recorded = norms[scale] = []

        def record_norm(optimizer, recorded=recorded):
            recorded.append(optimizer.param_groups[0]["params"][0].grad.norm().item())

        if scale:
            monkeypatch.setattr(
                runner, "select_precision", lambda *_: Precision(CPU, torch.float16)
            )
        trainer = build_trainer(tmp_path / str(scale), epoch=1, hook=[record_norm])
        trainer._updater.optimizers.get_scaler()._init_scale = scale
        before = copy.deepcopy(trainer.model.state_dict())
        after = train_weights(trainer)
    assert norms[1024.0] == pytest.approx(norms[None], rel=0.02)
    torch.testing.assert_close(after, before)  # all five overflowed
    assert trainer.iteration == 5
    scalers = read_checkpoint(trainer.out, "snapshot_iter_5.pt")["optimizers"]["scalers"]
    assert scalers[""]["scale"] == 2.0**35


def test_a_snapshot_does_not_restore_its_devices_optimizer_flags(tmp_path):
    expected = train_weights(build_trainer(tmp_path / "plain"))
    build_trainer(tmp_path, epoch=1).run()
    snapshot = read_snapshot(tmp_path / "snapshot_iter_5.pt")
    group = snapshot["optimizers"]["optimizers"][0]["optimizer"]["param_groups"][0]
    group.update(capturable=True, fused=None)
    resumed = build_trainer(tmp_path)
    resumed.load_state_dict(snapshot)
    torch.testing.assert_close(train_weights(resumed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scenario", ["overflow", "unfreeze", "added group", "sparse", "dampening"])
def test_fused_sgd_equals_plain_sgd(scenario, device):
    results = []
    for prefers_fused in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 3, sparse=scenario == "sparse"), nn.Linear(3, 1)).to(
            device
        )
        parameters = (model[1] if scenario == "added group" else model).parameters()
        optimizer = torch.optim.SGD(parameters, 0.1, 0.9, dampening=0.5 * (scenario == "dampening"))
        precision = Precision(
            torch.device(device), torch.float16 if scenario == "overflow" else None
        )
        optimizers = OptimizerSet({0: optimizer}, [], model, precision, prefers_fused)
        scaler = optimizers.get_scaler()
        for iteration in range(5):
            model[0].requires_grad_(scenario != "unfreeze" or iteration >= 2)
            if scenario == "added group" and iteration == 2:
                optimizer.add_param_group({"params": model[0].parameters()})
                optimizers.register_added_groups()
            model.zero_grad()
            loss = model(torch.tensor([1, 3], device=device)).square().mean()
            scaler.scale(
                loss * (torch.inf if scenario == "overflow" and iteration == 0 else 1)
            ).backward()
            scaler.unscale_(optimizer)
            optimizers.step_optimizer(optimizer, scaler)
            scaler.update()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
    is_fused = scenario not in ("sparse", "dampening")
    assert [bool(group["fused"]) for group in optimizer.param_groups] == [is_fused] * len(
        optimizer.param_groups
    )


def test_a_compiled_backward_keeps_a_float32_region():
    torch.manual_seed(0)
    unit = GloRe3d(32, 8)
    nn.init.ones_(unit.blocker.weight)
    x = torch.randn(2, 32, 4, 28, 28) * 3 + 3

    def compute_gradient(function):
        unit.zero_grad()
        with compilation.use_compiler_settings(True), torch.autocast("cpu", torch.float16):
            y = function(x)
        (y * x).mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in unit.parameters()])

    expected, actual = (
        compute_gradient(unit),
        compute_gradient(torch.compile(unit, backend="aot_eager")),
    )
    assert (actual - expected).norm() / expected.norm() < 1e-3


class QueueClock(HostClock):
    """A device that works through a queue, while the host runs ahead of it."""

    host_time = device_time = 0.0

    def enqueue_work(self, seconds):
        self.device_time = self.record_time() + seconds

    def record_time(self):
        return max(self.host_time, self.device_time)

    def is_reached(self, mark, wait):
        self.host_time = max(self.host_time, mark) if wait else self.host_time
        return mark <= self.host_time


@pytest.mark.parametrize(("load_seconds", "rate", "wait"), [(0.05, 80, 0), (0.25, 32, 0.6)])
def test_rates_are_the_devices_when_it_runs_behind_the_host(load_seconds, rate, wait):
    clock, results = QueueClock(), []
    timer = UpdateTimer(clock)
    for index in range(200):
        timer.mark_batch_requested()
        clock.host_time += load_seconds
        timer.mark_update_started()
        clock.enqueue_work(0.1)
        results.append(timer.finish_update(8, wait=index == 199))
    for key, expected in (("samples_per_second", rate), ("data_wait", wait)):
        values, weights = np.transpose([result[key] for result in results])
        assert np.average(values, weights=weights) == pytest.approx(expected, rel=0.01, abs=0.01)


@pytest.fixture
def train_with_graphs(train_objects, monkeypatch):
    """Trains eagerly and then with a recorder. Gives the replay count, if both results agree."""

    def compare_runs(build_settings, recorder=None):
        recorder, results = recorder or TapeRecorder(), []
        build_updater = builder.build_updater
        for _ in range(2):
            torch.manual_seed(0)
            model = Classifier(nn.Linear(4, 2))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
            settings = {"model": model, "optimizer": optimizer} | build_settings(model, optimizer)
            results.append(read_log(train_objects(**settings).run_directory))
            monkeypatch.setattr(
                builder,
                "build_updater",
                lambda *a: CudaGraphUpdater(build_updater(*a), a[0].model, a[2], recorder),
            )
        assert results[1] == [pytest.approx(entry, 1e-5) for entry in results[0]]
        return recorder.replay_count

    return compare_runs


def test_an_update_that_assigns_a_tensor_attribute_is_not_captured(train_with_graphs):
    def subtract_center(network, inputs, logits):
        centered = logits - getattr(network, "center", 0)
        network.center = logits.detach().mean(0)
        return centered

    def build_settings(model, optimizer):
        model.network.register_forward_hook(subtract_center)
        return {}

    assert train_with_graphs(build_settings) == 0


def test_an_update_that_steps_a_scheduler_is_not_captured(train_with_graphs):
    def build_settings(model, optimizer):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)

        def update_model(context, x, y):
            context.backward(loss := model(x, y)["loss"])
            context.step_optimizer()
            scheduler.step()
            return loss

        return {"update_model": update_model}

    assert train_with_graphs(build_settings) == 0


def test_extensions_read_the_gradients_of_the_graph_that_ran(train_with_graphs):
    def log_norm(trainer):
        trainer.observation["norm"] = trainer.model.network.weight.grad.norm()

    log_norm.read_only = True
    loader = DataLoader(TensorDataset(torch.randn(22, 4), torch.randint(2, (22,))), 4)
    settings = {"dataset": (loader, None), "batchsize": 4, "epoch": 5, "extension": [log_norm]}
    assert train_with_graphs(lambda *_: settings) == 30 - 2 * 3


def test_fp16_training_continues_after_a_failed_capture(train_with_graphs, monkeypatch):
    class FailingRecorder(TapeRecorder):
        def capture_graph(self, update):
            with mock.patch.object(torch.Tensor, "item", side_effect=RuntimeError("not permitted")):
                return super().capture_graph(update)

    def build_settings(model, optimizer):
        return {"optimizer": torch.optim.RMSprop(model.parameters())}

    monkeypatch.setattr(runner, "select_precision", lambda *_: Precision(CPU, torch.float16))
    assert train_with_graphs(build_settings, FailingRecorder()) == 0
