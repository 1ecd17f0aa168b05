import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import ROOT
from torch import nn

from ignite_tasks import lipschitz
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Progress
from ignite_tasks.lipschitz import Certifier, LipschitzClassifier
from ignite_tasks.lipschitz.certificate import compute_radius

PROPOSITION_1, PROPOSITION_2 = ["lmt", "exact"], ["lmt", "lmt-fc", "exact"]

approx = partial(pytest.approx, abs=1e-5)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts():
    assert count_parameters(LipschitzClassifier(lipschitz.small_net(), (1, 28, 28))) == 166_406
    assert count_parameters(lipschitz.wide_resnet(pooled_shortcuts=True)) == 2_748_890
    network = lipschitz.wide_resnet()
    assert count_parameters(network) == 2_748_890
    assert (
        count_parameters(LipschitzClassifier(network, (3, 32, 32), mode=["parseval"]))
        == 2_748_890 + 12
    )


def test_initial_weights():
    torch.manual_seed(0)
    network = lipschitz.small_net()
    assert network[2].weight.var().item() == pytest.approx(2 / 256, rel=0.05)
    assert network[5].weight.var().item() == pytest.approx(1 / 1568, rel=0.05)
    assert not network[2].bias.any()


def test_toy_radii(toy_problem):
    network, x, label = toy_problem
    certifier = Certifier(network, (2,))
    logits = certifier.logits(x)
    assert logits.dtype == torch.float64
    assert certifier.radius(logits, label).item() == approx(0.471405)
    assert certifier.radius(logits, label + 1).item() == 0
    logits, bounds = LipschitzClassifier(
        network, (2,), mode=PROPOSITION_1
    )._compute_logits_and_bounds(x, label)
    assert compute_radius(logits, label, bounds).item() == approx(0.333333)


def test_a_zero_bound_certifies_only_a_positive_margin():
    logits = torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    assert compute_radius(logits, torch.zeros(3).long(), torch.zeros(3, 2)).tolist() == [
        math.inf,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("mode", "c", "loss"),
    [
        (PROPOSITION_1, 0.1, 0.224034),
        (PROPOSITION_2, 0.1, 0.191753),
        (PROPOSITION_1, 1, 0.702263),
        (PROPOSITION_2, 1, 0.713899),
        (["lmt", "lmt_fc", "exact"], 1, 0.713899),
    ],
)
def test_toy_losses(toy_problem, mode, c, loss):
    network, x, label = toy_problem
    model = LipschitzClassifier(network, (2,), c, mode)
    assert model(x, label)["loss"].item() == approx(loss)
    assert model.eval()(x, label)["loss"].item() == approx(
        math.log(1 + math.exp(-2) + math.exp(-6))
    )


@pytest.mark.parametrize(("mode", "loss"), [(["lmt"], 0.224034), (["lmt", "lmt-fc"], 0.191753)])
def test_estimates_converge_to_the_exact_loss(toy_problem, mode, loss):
    network, x, label = toy_problem
    model = LipschitzClassifier(network, (2,), 0.1, mode)
    for _ in range(40):
        (result := model(x, label)["loss"]).backward()
    assert result.item() == approx(loss)
    assert model.last.vector.norm().item() == approx(1)


def test_toy_gradient(toy_problem):
    network, x, label = toy_problem
    LipschitzClassifier(network, (2,), 1, PROPOSITION_2)(x, label)["loss"].backward()
    assert network[0].weight.grad[0, 0].item() == approx(-0.184956)


def test_accuracy_comes_from_the_raw_logits(toy_problem):
    network, x, label = toy_problem
    network[2].weight.data = network[2].weight.data.flip(
        0
    )  # argmax would break a tie against the label
    assert LipschitzClassifier(network, (2,), 1, PROPOSITION_2)(x, label + 2)["accuracy"] == 1


def test_misclassified_batches_get_no_margin_and_keep_the_vectors(toy_problem):
    network, x, label = toy_problem
    model = LipschitzClassifier(network, (2,), 1, ["lmt", "lmt-fc"])
    for _ in range(20):
        (loss := model(x, label + 1)["loss"]).backward()
    assert loss.item() == approx(nn.functional.cross_entropy(network(x), label + 1).item())
    assert model.body[0].vector.abs().flatten().tolist() == approx([1, 0])
    network[0].weight.data.zero_()
    model(x, label)["loss"].backward()
    assert model.body[0].vector.norm().item() == approx(1)
    assert network[0].weight.grad.isfinite().all()


def test_parseval_scales_outputs_and_bounds_in_training_too():
    network = nn.Sequential(nn.Conv2d(1, 1, 3, bias=False), nn.Flatten(), nn.Linear(1, 2))
    nn.init.ones_(network[0].weight)
    model = LipschitzClassifier(network, (1, 3, 3), mode=["parseval", "lmt"])
    x = torch.ones(1, 1, 3, 3)
    model.body(x, None)
    features, estimate = model.body(x, None)
    assert (features.item(), network[0](x).item(), estimate.item()) == approx((3, 3, 1))
    assert Certifier(network, (1, 3, 3), "exact").bound == approx(1)


def test_parseval_projection():
    first, last = nn.Linear(2, 2), nn.Linear(2, 2)
    block = lipschitz.Residual(first)
    model = LipschitzClassifier(nn.Sequential(block, last), (2,), mode=["parseval"])
    first.weight.data, before = torch.tensor([[2, 0], [0, 0.5]]), last.weight.clone()
    for mix, projected in (([0.9, 0.3], [0.8, 0.2]), ([-1.0, 0.5], [0, 1])):
        block.mix.data = torch.tensor(mix)
        first.weight.data = torch.tensor([[2, 0], [0, 0.5]])
        lipschitz.ParsevalProjection()(SimpleNamespace(model=model))
        assert block.mix.tolist() == approx(projected)
    assert first.weight.flatten().tolist() == approx([1.9994, 0, 0, 0.5000375])
    assert torch.equal(last.weight, before)


def test_the_spectral_penalty_has_a_gradient_of_size_sigma(toy_problem):
    model = LipschitzClassifier(toy_problem[0], (2,))
    penalty, weight = lipschitz.SpectralPenalty(model, 0.01), toy_problem[0][0].weight
    for _ in range(20):
        weight.grad = torch.zeros(2, 2)
        penalty(None)
    assert weight.grad.flatten().tolist() == approx([0.03, 0, 0, 0])
    assert model.state_dict()["spectral_vectors.0"].abs().flatten().tolist() == approx([1, 0])


def test_c_rises_to_exactly_its_target(toy_problem):
    model = LipschitzClassifier(toy_problem[0], (2,), 0.01)
    ramp, values = lipschitz.margin_ramp(model, 5), []
    for epoch in (0, 1, 2.5, 5, 9):
        ramp(SimpleNamespace(progress=Progress(epoch=epoch), batchsize=128))
        values.append(model.c.item())
    assert values == pytest.approx([1e-5, 0.002008, 0.005005, 0.01, 0.01], rel=1e-6)
    assert values[3] == torch.tensor(0.01).item()


def test_adversarial_training_attacks_in_eval_mode_and_only_in_training(toy_problem):
    network, x, label = toy_problem
    training_flags = []

    def record_attack(attacked, images, labels):
        training_flags.append(attacked.training)
        return images * torch.tensor([0.0, 1]), None

    model = LipschitzClassifier(network, (2,), attack=record_attack)
    assert model(x, label)["accuracy"] == 0
    assert network.training
    assert model.eval()(x, label)["accuracy"] == 1
    assert training_flags == [False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": ["lmtfc"]}, "Did you mean 'lmt.fc'"),
        ({"mode": ["lmt-fc"]}, "requires 'lmt'"),
        ({"mode": ["default", "lmt"]}, "exclude each other"),
        ({"mode": "lmt"}, "must be a list"),
        ({"c": 0}, "> 0, got c=0"),
    ],
)
def test_bad_settings(toy_problem, settings, message):
    with pytest.raises(UserError, match=message):
        LipschitzClassifier(toy_problem[0], (2,), **settings)


def test_parseval_cannot_come_after_the_optimizer(toy_problem):
    with pytest.raises(UserError, match="mode=mode"):
        LipschitzClassifier(toy_problem[0], (2,)).mode = ("parseval",)


@pytest.mark.slow
def test_the_margin_compiles_as_one_graph_under_autocast():
    torch.manual_seed(0)
    branch = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2))
    layers = nn.BatchNorm2d(2), lipschitz.Residual(branch), nn.Flatten(), nn.Linear(32, 3)
    model = LipschitzClassifier(nn.Sequential(*layers), (2, 4, 4), mode=["lmt", "lmt-fc"])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = compiled(torch.rand(9, 2, 4, 4), torch.arange(9) % 3)["loss"]
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
def test_the_compiled_margin_has_the_plain_gradients():
    gradients = []
    for wrap in (lambda model: model, torch.compile):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))
        model, x = LipschitzClassifier(network, (6,), mode=["lmt", "lmt-fc"]), torch.rand(9, 6)
        wrap(model)(x, network(x).argmax(1))["loss"].backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_the_manuals_example_certifies_its_test_images():
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/lipschitz.md").read_text(), re.DOTALL
    )
    namespace = {}
    exec(code, namespace)
    assert namespace["certified_accuracy"] >= 0.95
    assert namespace["violation_count"] == 0
    assert namespace["distances"].max() < 2 * namespace["radii"].median()
