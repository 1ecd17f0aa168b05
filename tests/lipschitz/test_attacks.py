import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ignite_tasks.core.errors import UserError
from ignite_tasks.lipschitz import CarliniWagner, Certifier, DeepFool
from ignite_tasks.lipschitz.inequality import (
    estimate_radii,
    sample_gradient_norms,
    sample_points_around,
)


def classify_by_first_pixel(x):
    """The prediction is class 0 while the first pixel is over 0.5."""
    return torch.stack([x[:, 0] - 0.5, 0.5 - x[:, 0]], 1)


def test_deepfool_on_the_toy_net(toy_problem):
    network, x, label = toy_problem
    assert DeepFool(clip=False)(network, x, label)[1].item() == pytest.approx(0.645137, abs=1e-5)
    _, true_distance = DeepFool(overshoot=1, clip=False)(
        lambda x: 1e3 * network(x), x.float(), label
    )
    assert true_distance.item() == pytest.approx(0.632456, abs=1e-5)
    moved, distance = DeepFool()(network, x, label)
    assert moved.max() <= 1
    assert 2 / 3 < distance.item() < 0.7


@pytest.mark.parametrize("attack", [DeepFool(), CarliniWagner()])
def test_attacks_find_the_nearest_boundary(attack):
    images = torch.tensor([[0.6, 0.0], [0.65, 1.0], [0.2, 0.5]])
    moved, distances = attack(classify_by_first_pixel, images, torch.zeros(3).long())
    assert distances.tolist() == pytest.approx([0.1, 0.15, 0], rel=0.03)
    assert classify_by_first_pixel(moved).argmax(1).tolist() == [1, 1, 1]
    assert torch.equal(moved[2], images[2])


@pytest.mark.parametrize("attack", [DeepFool(3), CarliniWagner(3, 2)])
@pytest.mark.parametrize("slope", [0, 1])
def test_a_failure_is_infinite_and_stays_clean(attack, slope):
    images = torch.tensor([[0.6, 0.3]])
    moved, distance = attack(
        lambda x: classify_by_first_pixel(slope * x + 5), images, torch.tensor([0])
    )
    assert distance.item() == math.inf
    assert torch.equal(moved, images)


@pytest.mark.parametrize("attack_type", [DeepFool, CarliniWagner])
@pytest.mark.parametrize(("low", "high"), [(-2, 2.5), (0, 255), (3, 3.5)])
def test_attacks_use_their_input_range_and_reject_other_inputs(attack_type, low, high):
    def classify_rescaled(x):
        return classify_by_first_pixel((x - low) / (high - low))

    images = low + (high - low) * torch.tensor([[0.6, 0.0], [0.65, 1.0]])
    arguments = classify_rescaled, images, torch.zeros(2).long()
    adversarial, distances = attack_type(input_range=(low, high))(*arguments)
    assert (distances / (high - low)).tolist() == pytest.approx([0.1, 0.15], rel=0.03)
    assert low <= adversarial.min() <= adversarial.max() <= high
    with pytest.raises(UserError, match=rf"from {low} to {high}, outside input_range=\(0, 1\)"):
        attack_type()(*arguments)


@pytest.mark.parametrize("input_range", [None, (1, 0), (0, math.inf), (0, 1, 2), (0, math.nan)])
def test_invalid_input_ranges(input_range):
    with pytest.raises(UserError, match="input_range must be"):
        CarliniWagner(input_range=input_range)


def test_confidence_makes_success_harder():
    attack = CarliniWagner(rounds=1, weight=1.0, confidence=0.2)
    moved, distance = attack(classify_by_first_pixel, torch.tensor([[0.6, 0.5]]), torch.tensor([0]))
    assert moved[0, 0] < 0.4
    assert distance.item() == pytest.approx(0.2, rel=0.03)


def test_carlini_wagner_takes_adams_steps():
    image = torch.tensor([[0.55, 0.3]])
    omega = torch.atanh(0.999999 * (2 * image - 1)).requires_grad_()
    adam = torch.optim.Adam([omega], lr=0.01)
    while (moved := (omega.tanh() + 1) / 2)[0, 0] >= 0.5:
        adam.zero_grad()
        ((moved - image).square().sum() + 2 * moved[0, 0] - 1).backward()
        adam.step()
    steps = int(adam.state[omega]["step"])
    adversarial, _ = CarliniWagner(steps, 1, weight=1.0)(
        classify_by_first_pixel, image, torch.tensor([0])
    )
    assert adversarial[0, 0].item() == pytest.approx(moved[0, 0].item(), abs=1e-6)


def test_samples_and_maxima_are_per_image():
    image = torch.rand(1, 3, 3)
    distances = (sample_points_around(image, 5) - image).flatten(1).norm(dim=1)
    assert distances.tolist() == pytest.approx([1] * 5)

    def classify_with_leaky_relu(x):
        return classify_by_first_pixel(nn.functional.leaky_relu(x, 0.1))

    images, labels = torch.tensor([[5.5, 0], [-5, 0]]), torch.tensor([0, 1])
    global_radii, local_radii = estimate_radii(
        classify_with_leaky_relu(images),
        labels,
        sample_gradient_norms(classify_with_leaky_relu, images),
    )
    assert global_radii.tolist() == pytest.approx([5, 1])
    assert local_radii.tolist() == pytest.approx([5, 10])


@settings(max_examples=10)
@given(st.integers(0, 2**31))
def test_the_inequalities_hold_on_random_nets(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 3, 3, 2, 1), nn.LeakyReLU(0.5), nn.MaxPool2d(2, 1), nn.Flatten()
    network, images = nn.Sequential(*layers, nn.Linear(12, 4)), torch.rand(6, 1, 6, 6)
    certifier = Certifier(network, (1, 6, 6))
    logits = certifier.logits(images)
    labels = logits.argmax(1)
    certified = certifier.radius(logits, labels)
    global_radii, local_radii = estimate_radii(
        logits, labels, sample_gradient_norms(network, images, 20)
    )
    assert ((certified > 0) & (certified <= global_radii) & (global_radii <= local_radii)).all()
    attacked = DeepFool(clip=False)(network, images, labels)[1]
    assert (attacked.isfinite() & (certified <= attacked)).all()
