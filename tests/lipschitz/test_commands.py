import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    EXPERIMENTS,
    assert_same_run,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_training,
)

from ignite_tasks import lipschitz

DEMO = EXPERIMENTS / "demo_lmt.py"

CUSTOM_EXPERIMENT = """
import torch
from torch import nn
from ignite_tasks import lipschitz

points = torch.rand(64, 4)
dataset = (torch.utils.data.TensorDataset(points, (points[:, 0] > 0.5).long()),) * 2
batchsize, epoch, mode = 16, 10, ["lmt"]
network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
model = lipschitz.LipschitzClassifier(network, (4,), c=0.1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
evaluate = lipschitz.RobustnessEvaluation(dataset[1], attacks=["stub.py"], nograd=True)
"""
STANDARDIZED_EXPERIMENT = """
import torch
from torch import nn
from ignite_tasks import lipschitz

input_range = [0.0, 1.0]
has_transform = False


def standardize(pixels):
    return (pixels - 0.5) / 0.125


pixels = 0.25 + torch.rand(40, 1, 2, 2) / 2
test_set = torch.utils.data.TensorDataset(standardize(pixels), (pixels[:, 0, 0, 0] > 0.5).long())
dataset, batchsize, epoch = (test_set, test_set), 10, 10
network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
model = lipschitz.LipschitzClassifier(network, (1, 2, 2), input_range=input_range)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
evaluate = lipschitz.RobustnessEvaluation(test_set, nograd=True)
predict = lipschitz.CertifiedPrediction(transform=standardize if has_transform else None)
"""
STUB_ATTACK = """
import torch

def attacker(size):
    return lambda network, images, labels: (images, torch.full(labels.shape, size))

attacker_args = [1e-9]
"""


def run_evaluation(run, *options):
    return read_json(run_command("evaluate", run, "-g", -1, *options, cwd=run.parent).run)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    return run_training(DEMO, cwd=tmp_path_factory.mktemp("run")).run


@pytest.fixture(scope="module")
def demo_scores(demo_run):
    return run_evaluation(demo_run, "--set", "attacked=20")


def read_inequality_table(run, attack):
    (path,) = run.glob(f"inequality_{attack}*.npy")
    return np.load(path)


def test_the_demo_is_accurate_and_certified(demo_run, demo_scores):
    scores = demo_scores
    assert scores["accuracy"] >= 0.85
    assert scores["accuracy"] == pytest.approx(read_log(demo_run)[-1]["val/main/accuracy"])
    assert scores["median_radius"] > 0.1
    assert scores["violations"] == 0
    for attack in ("deepfool", "cw_100_1"):
        a, b, c, d = read_inequality_table(demo_run, attack).T
        assert len(a) == 20
        assert ((a <= b) & (b <= c) & (a <= d)).all()
        assert scores[f"{attack}/accuracy@0.5"] == (d > 0.5).mean()
        assert scores[f"{attack}/median_distance"] < math.inf
    assert read_json(next(demo_run.glob("certificate*.json")))["method"] == "fourier"
    assert list(demo_run.glob("robustness*.png"))


def test_predict_agrees_with_evaluate(demo_run, demo_scores, tmp_path):
    pixels, label = lipschitz.digits()[1][0]
    image = Image.fromarray(pixels[0].numpy())
    image.save(tmp_path / "a.png")
    image.resize((64, 48)).save(tmp_path / "b.jpg")
    (tmp_path / "c.png").write_text("no image")
    output = run_command(
        "predict", demo_run, ".", "--json", "-g", -1, cwd=tmp_path, status=2
    ).stdout
    same, resized, broken = json.loads(output)
    assert same["label"] == resized["label"] == str(int(label))
    assert same["radius"] == pytest.approx(read_inequality_table(demo_run, "deepfool")[0, 0])
    assert "note" not in same
    assert "64x48 to 8x8" in resized["note"]
    assert "not a readable image" in broken["error"]


def test_standardized_inputs(tmp_path):
    """The network is linear, so the certified radius is the distance to the decision boundary."""
    (tmp_path / "standardized.py").write_text(STANDARDIZED_EXPERIMENT)
    run = run_training("standardized.py", cwd=tmp_path).run
    message = run_command("evaluate", run, "-g", -1, cwd=tmp_path, status=2).stderr
    assert "LipschitzClassifier(..., input_range=(low, high))" in message

    scores = run_evaluation(run, "--set", "input_range=-4,4")
    for attack in ("deepfool", "cw_100_1"):
        certified, distances = read_inequality_table(run, attack).T
        assert distances == pytest.approx(certified, rel=0.05, abs=0.02)
    closest = np.minimum(distances, read_inequality_table(run, "deepfool")[:, 1])
    assert scores["attacked_accuracy@1"] == (closest > 1).mean()

    Image.new("L", (2, 2), 51).save(tmp_path / "a.png")
    command = "predict", run, "a.png", "--json", "-g", -1, "--set", "input_range=-4,4"
    result = run_command(*command, cwd=tmp_path, status=2)
    assert "transform=FUNCTION" in result.stdout + result.stderr
    result = run_command(*command, "--set", "has_transform=true", cwd=tmp_path)
    weights = read_checkpoint(run, "best.pt")
    weight, bias = (weights[f"network.1.{name}"].diff(dim=0)[0] for name in ("weight", "bias"))
    expected = abs(weight.sum() * (51 / 255 - 0.5) / 0.125 + bias) / weight.norm()
    assert json.loads(result.stdout)[0]["radius"] == pytest.approx(expected.item(), rel=1e-4)


def test_the_demo_resumes_exactly(demo_run, tmp_path):
    run = run_training(DEMO, cwd=tmp_path, epoch=1).run  # while c is still rising
    run_command("train", "--resume", run, "--set", "epoch=15", "-g", -1, cwd=tmp_path)
    assert_same_run(run, demo_run)


@pytest.mark.slow
def test_the_demo_on_two_ranks(tmp_path):
    uninterrupted = run_training(DEMO, "-g", "-1,-1", cwd=tmp_path, epoch=6).run
    run = run_training(DEMO, "-g", "-1,-1", cwd=tmp_path, epoch=1).run
    run_command("train", "--resume", run, "--set", "epoch=6", "-g", "-1,-1", cwd=tmp_path)
    assert_same_run(run, uninterrupted)
    scores = run_evaluation(
        run, "-g", "-1,-1", "--set", "attacks=deepfool", "--set", "attacked=None"
    )
    assert scores["accuracy"] >= 0.85
    assert (scores["attacked_images"], scores["violations"]) == (360, 0)


@pytest.mark.slow
def test_violations_of_a_custom_attack_are_counted(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_EXPERIMENT)
    (tmp_path / "stub.py").write_text(STUB_ATTACK)
    run = run_training("custom.py", cwd=tmp_path).run
    scores = run_evaluation(run)
    assert scores["violations"] == scores["accuracy"] * 64 > 50
    assert read_inequality_table(run, "stub").shape == (64, 2)


def assert_trained_for(run, updates):
    assert read_log(run)[-1]["iteration"] == updates
    assert math.isfinite(read_log(run)[-1]["main/loss"])
    last_bias = [v for key, v in read_checkpoint(run).items() if key.endswith("bias")][-1]
    assert last_bias.all()  # it starts at 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "lmt", "cw"])
def test_mnist_experiments(name, tmp_path, write_mnist):
    write_mnist(tmp_path / "idx")
    path = EXPERIMENTS / f"mnist_{name}.py"
    assert_trained_for(run_training(path, cwd=tmp_path, data="idx", epoch=1, batchsize=10).run, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "spectral_norm", "parseval", "lmt_001", "lmt_01"])
def test_svhn_experiments(name, tmp_path, svhn_directory):
    path = EXPERIMENTS / f"svhn_{name}.py"
    run = run_training(path, cwd=tmp_path, data=svhn_directory, epoch=1, batchsize=4).run
    assert_trained_for(run, 2)
    weights = read_checkpoint(run)
    assert ("spectral_vectors.0" in weights) == (name == "spectral_norm")
    assert ("network.6.shortcut.1.weight" in weights) == (name == "lmt_01")
    if name == "parseval":
        assert weights["network.2.mix"][0] != 0.5
        torch.testing.assert_close(weights["network.2.mix"].sum(), torch.tensor(1.0))
    if name == "lmt_001":
        assert (
            run_evaluation(run, "--set", "attacks=deepfool", "--set", "nograd=true")["violations"]
            == 0
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lmt", "cw"])
def test_the_step_is_captured(name, tmp_path, write_mnist):
    write_mnist(tmp_path / "idx")
    path = EXPERIMENTS / f"mnist_{name}.py"
    result = run_training(path, "-g", 0, cwd=tmp_path, data="idx", epoch=4, batchsize=10)
    assert "cuda_graph is off" not in result.stderr
    assert_trained_for(result.run, 8)
