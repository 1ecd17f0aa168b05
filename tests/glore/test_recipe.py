"""The bundled experiments. Importing one downloads nothing, and every run names its weights."""

from types import SimpleNamespace

import pytest
import torch
from support import EXPERIMENTS, read_checkpoint, read_json, read_log, run_command, run_training
from torchvision.models.video import R2Plus1D_18_Weights, r2plus1d_18

from extensions import PreciseBN
from ignite_tasks.config.experiment import load_experiment
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Progress
from ignite_tasks.data import learned
from ignite_tasks.glore import GloReResNet, parameter_groups, resnet50

SMALL = {"frames": 4, "stride": 2, "crop": 32, "batchsize": 2, "epoch": 1, "precision": "fp32"}
SMALL |= {"train_short_side": "32,40", "test_short_side": 36}


@pytest.fixture(autouse=True)
def reset_learned_values(monkeypatch):
    monkeypatch.setattr(learned, "_values", {})
    monkeypatch.setattr(learned, "_claimed", None)


def load_bundled_experiment(name, **settings):
    stored = {"classes": [f"class {number}" for number in range(400)]}
    with torch.device("meta"):
        return load_experiment(
            FrozenSource.capture_file(EXPERIMENTS / f"{name}.py"), settings, stored
        )


def map_parameter_option(experiment, setting):
    values = {p: g[setting] for g in experiment.optimizer.param_groups for p in g["params"]}
    return {name: values[p] for name, p in experiment.model.network.named_parameters()}


@pytest.mark.parametrize(("depth", "halved", "undecayed"), [(50, 48, 75), (101, 99, 126)])
def test_published_groups(depth, halved, undecayed):
    experiment = load_bundled_experiment(f"kinetics_r{depth}")
    rates, decays = (
        map_parameter_option(experiment, "lr"),
        map_parameter_option(experiment, "weight_decay"),
    )
    assert rates == {name: 0.025 if "conv_m2" in name else 0.05 for name in rates}
    assert decays == {name: 0 if name.endswith(".bias") else 1e-4 for name in decays}
    assert [*rates.values()].count(0.025) == halved
    assert [*decays.values()].count(0) == undecayed
    assert all(g["nesterov"] and g["momentum"] == 0.9 for g in experiment.optimizer.param_groups)
    assert experiment.weights.endswith(f"/pretrained/resnet{depth}-lite.pth")


@pytest.mark.parametrize("name", ["kinetics_r50", "kinetics_r101"])
def test_fused_kernels_are_off_unless_set(name):
    default = load_bundled_experiment(name).model.network
    fused = load_bundled_experiment(name, fused_kernels="True").model.network
    assert (default.fused_kernels, fused.fused_kernels) == (False, True)
    assert default.state_dict().keys() == fused.state_dict().keys()


def test_published_learning_rates():
    experiment = load_bundled_experiment("kinetics_r50")
    schedule, (precise_bn, _) = experiment.extension
    assert isinstance(precise_bn, PreciseBN)
    groups = experiment.optimizer.param_groups
    initial_groups = [dict(group) for group in groups]
    trainer = SimpleNamespace(
        optimizers=experiment.optimizers,
        get_initial_groups=lambda optimizer: initial_groups,
        batchsize=experiment.batchsize,
    )
    published = {1: 0.00503, 750: 0.0275, 1500: 0.05, 168_750: 0.05, 168_751: 0.005}
    published |= {243_750: 0.005, 243_751: 5e-4, 318_750: 5e-4, 318_751: 5e-5}
    for update, rate in published.items():
        trainer.progress = Progress(iteration=update - 1, sample=64 * (update - 1))
        schedule(trainer)
        assert (groups[0]["lr"], groups[-1]["lr"]) == pytest.approx((rate, rate / 2)), update


def test_fine_tuning_halves_all_rates_but_the_classifiers():
    experiment = load_bundled_experiment("ucf101_finetune", lr="0.2")
    rates = map_parameter_option(experiment, "lr")
    assert rates == {name: 0.2 if name.startswith("classifier.") else 0.1 for name in rates}
    assert experiment.optimizer.param_groups[0]["lr"] == 0.2


def test_r2plus1d_gets_the_input_of_its_weights():
    experiment, published = (
        load_bundled_experiment("finetune_r2plus1d"),
        R2Plus1D_18_Weights.KINETICS400_V1,
    )
    assert experiment.weights == published.url
    clip = torch.randint(256, (2, 112, 112, 3), dtype=torch.uint8)
    expected = published.transforms(resize_size=(112, 112))(clip.permute(0, 3, 1, 2))
    torch.testing.assert_close(experiment.dataset[1].on_device(clip[None])[0][0], expected)


def test_invalid_arguments_are_reported():
    with pytest.raises(UserError, match="50 or 101"):
        load_bundled_experiment("kinetics_r50", depth="34")
    with pytest.raises(UserError, match="'conv_m2' matches no parameter"):
        parameter_groups(GloReResNet(2, (1,), 4), 0.1, 0.0, {"conv_m2": 0.5})


@pytest.mark.slow
def test_fine_tuning_a_released_checkpoint_starts_at_zero(videos, tmp_path):
    state = resnet50(400).state_dict()
    checkpoint = {"state_dict": {f"module.{k}": v for k, v in state.items()}, "epoch": 30}
    torch.save(checkpoint, tmp_path / "released.pth")
    settings = SMALL | {"data": videos, "weights": "released.pth", "lr": 1e-9, "precise_bn": 5}
    run = run_training(EXPERIMENTS / "ucf101_finetune.py", "-l", 0, cwd=tmp_path, **settings).run

    (entry,) = read_log(run)
    assert (entry["epoch"], entry["iteration"]) == (1, 2)
    assert 1e-10 < entry["lr"] < 1.2e-10  # the start of the warm-up
    weights = read_checkpoint(run)
    assert weights["network.classifier.weight"].shape == (2, 2048)
    key = "conv4.B05_extra.conv_proj.weight"
    torch.testing.assert_close(weights[f"network.{key}"], state[key])

    run_command("evaluate", run, "-g", -1, "-l", 0, cwd=tmp_path)
    scores = read_json(run / "evaluation.json")
    saved = read_checkpoint(run, "scores.pt")
    assert scores["top1"] == (saved["scores"].argmax(1) == torch.tensor([0, 1])).float().mean()
    assert (scores["videos"], scores["top5"]) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kinetics_r50", "kinetics_r101"])
def test_training_from_scratch(name, videos, tmp_path):
    settings = SMALL | {"data": videos, "weights": None, "precise_bn": 2, "precision": "bf16"}
    run = run_training(EXPERIMENTS / f"{name}.py", "-l", 0, cwd=tmp_path, **settings).run
    assert read_log(run)[0]["val/main/loss"] > 0
    blockers = [
        value for key, value in read_checkpoint(run).items() if key.endswith("blocker.weight")
    ]
    assert len(blockers) == 5
    assert all(value.any() for value in blockers)


@pytest.mark.slow
def test_r2plus1d_fine_tunes_from_torchvisions_layout(videos, tmp_path):
    state = r2plus1d_18().state_dict()
    torch.save(state, tmp_path / "kinetics.pth")
    settings = SMALL | {"data": videos, "weights": "kinetics.pth"}
    run = run_training(EXPERIMENTS / "finetune_r2plus1d.py", "-l", 0, cwd=tmp_path, **settings).run
    moved = read_checkpoint(run)["network.stem.0.weight"] - state["stem.0.weight"]
    assert 0 < moved.norm() < 0.1 * state["stem.0.weight"].norm()
    run_command("evaluate", run, "-g", -1, "-l", 0, cwd=tmp_path)
    assert read_json(run / "evaluation.json")["videos"] == 2
