import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from ignite_tasks.core.errors import UserError
from ignite_tasks.lipschitz import Certifier, Residual, wide_resnet
from ignite_tasks.lipschitz.certificate import compute_row_distances
from ignite_tasks.lipschitz.layers import make_parseval
from ignite_tasks.lipschitz.operators import Convolution, Matrix, run_power_step
from ignite_tasks.lipschitz.rules import factorise_network

seeds = st.integers(0, 2**31)


def generate_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(seed=seeds, classes=st.integers(2, 6), samples=st.integers(1, 9))
def test_row_distances_equal_those_of_each_sample(seed, classes, samples):
    torch.manual_seed(seed)
    weight, labels = torch.randn(classes, 3, requires_grad=True), torch.randint(classes, (samples,))
    plain = torch.stack([(weight[label] - weight).norm(dim=1) for label in labels])
    both = compute_row_distances(weight, labels), plain
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), weight) for result in both))


def append_head(body, shape):
    features = body.eval()(torch.zeros(1, *shape)).numel()
    return nn.Sequential(body, nn.Flatten(), nn.Linear(features, 3))


def compute_bound(body, shape, method="fourier"):
    return Certifier(append_head(body, shape), shape, method).bound


def compute_jacobian_norm(body, x):
    """For a linear body, the norm of the materialised operator."""
    matrix = torch.autograd.functional.jacobian(body.double().eval(), x.double(), vectorize=True)
    return float(torch.linalg.matrix_norm(matrix.reshape(-1, x.numel()), 2))


def build_ones_conv(kernel, stride):
    conv = nn.Conv2d(1, 1, kernel, stride, padding=1)
    nn.init.ones_(conv.weight)
    return conv


def build_random_batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    nn.init.normal_(norm.weight)
    norm.running_var.uniform_(0.1, 3)
    return norm


@pytest.mark.parametrize(
    ("kernel", "stride", "size", "exact", "fourier"),
    [(3, 1, 4, 6.854102, 9), (3, 2, 4, 3.618034, 5), (4, 2, 28, 7.904319, 8)],
)
def test_all_ones_kernels(kernel, stride, size, exact, fourier):
    conv, shape = build_ones_conv(kernel, stride), (1, size, size)
    assert compute_bound(conv, shape, "exact") == pytest.approx(exact, abs=1e-5)
    assert compute_bound(conv, shape) == pytest.approx(fourier, abs=1e-5)
    assert compute_bound(conv, shape) > fourier  # rounded up


def test_the_adjoint_keeps_the_last_row_and_column():
    assert compute_bound(build_ones_conv(3, 2), (1, 4, 4), "power") == pytest.approx(
        3.618034, abs=1e-5
    )
    operator = Convolution(torch.ones(1, 1, 3, 3), (1, 16, 16), (2, 2), (1, 1))
    assert float(operator.compute_power_bound(8, 600)) == pytest.approx(4.8649, abs=1e-4)


def test_the_power_method_adds_its_error_term_before_it_converges():
    torch.manual_seed(0)
    operator = Convolution(torch.randn(3, 2, 3, 3), (2, 8, 8), (1, 1), (1, 1))
    assert (
        operator.compute_exact_norm()
        < operator.compute_power_bound(steps=20)
        < 3 * operator.compute_exact_norm()
    )


def test_batch_norm():
    norm = nn.BatchNorm2d(2, eps=2e-5)
    norm.weight.data, norm.running_var = torch.tensor([2.0, -3.0]), torch.tensor([0.25, 4.0])
    assert compute_bound(norm, (2, 3, 3)) == pytest.approx(3.999840, abs=1e-5)


@pytest.mark.parametrize(
    ("layer", "size", "factor"),
    [
        (nn.AvgPool2d(8), 8, 0.125),
        (nn.AdaptiveAvgPool2d(1), 8, 0.125),
        (nn.AvgPool2d(2), 8, 0.5),
        (nn.AvgPool2d(3, 2, 1), 8, 2 / 3),
        (nn.MaxPool2d(3, 2), 4, 1),
        (nn.MaxPool2d(3, 2, ceil_mode=True), 4, 2),
        (nn.MaxPool2d(3, 1, 1), 8, 3),
        (nn.Sigmoid(), 2, 0.25),
        (nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Dropout(0.4)), 2, 1),
        (nn.Sequential(*[nn.LeakyReLU(2.0)] * 3), 2, 8),
        (Residual(nn.Sigmoid()), 2, 1.25),
    ],
)
def test_fixed_factors(layer, size, factor):
    assert compute_bound(layer, (1, size, size)) == pytest.approx(factor, rel=1e-5)


@pytest.mark.parametrize(
    "layer", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ELU(2.0), nn.ReLU6(), nn.Hardtanh()]
)
def test_activations_are_no_steeper_than_their_bound(layer):
    x = torch.linspace(-8, 8, 20001, dtype=torch.float64)
    max_slope = float((layer(x).diff() / x.diff()).abs().max())
    assert max_slope - 1e-9 <= compute_bound(layer, (1,)) < 1.01 * max_slope


def test_power_iteration_steps():
    vector, matrix = torch.ones(1, 2) / math.sqrt(2), Matrix(torch.tensor([[3.0, 0], [0, 1]]))
    lengths = [float(run_power_step(matrix, vector).norm()) for _ in range(3)]
    assert lengths == pytest.approx([2.236068, 2.983696, 2.999797], abs=1e-5)


@given(
    seeds,
    generate_pairs(1, 4),
    generate_pairs(1, 3),
    generate_pairs(0, 3),
    generate_pairs(1, 2),
    generate_pairs(3, 8),
    generate_pairs(1, 2),
    st.data(),
)
def test_convolution_bounds_are_sound(seed, kernel, stride, padding, dilation, size, widths, data):
    assume(all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(size, padding, dilation, kernel)))
    torch.manual_seed(seed)
    groups = data.draw(st.integers(1, 2))
    inputs, outputs = (groups * width for width in widths)
    body = nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups))
    if data.draw(st.booleans()):
        body.append(build_random_batch_norm(outputs))
    shape = (inputs, *size)
    fourier, exact = compute_bound(body, shape), compute_bound(body, shape, "exact")
    true_norm = compute_jacobian_norm(body, torch.zeros(1, *shape))
    assert true_norm <= fourier
    assert true_norm <= exact <= true_norm * (1 + 2e-6)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    seeds,
    generate_pairs(1, 4),
    st.sampled_from(["same", "valid"]),
    st.sampled_from(["fourier", "exact"]),
)
def test_named_paddings_are_sound(seed, kernel, padding, method):
    torch.manual_seed(seed)
    conv = nn.Conv2d(2, 2, kernel, padding=padding)
    assert compute_bound(conv, (2, 4, 5), method) >= compute_jacobian_norm(
        conv, torch.zeros(1, 2, 4, 5)
    )


@given(
    generate_pairs(1, 4),
    generate_pairs(1, 3),
    generate_pairs(0, 2),
    generate_pairs(4, 8),
    st.booleans(),
    st.booleans(),
)
def test_pool_bounds_are_sound(kernel, stride, padding, size, ceil, count_padding):
    padding, shape = [min(p, k // 2) for p, k in zip(padding, kernel)], (1, *size)
    average = nn.AvgPool2d(kernel, stride, padding, ceil, count_padding)
    for pool in (average, nn.AdaptiveAvgPool2d(kernel)):
        assert (
            compute_bound(pool, shape)
            >= compute_jacobian_norm(pool, torch.zeros(1, *shape)) - 1e-12
        )
    # A max pool attains its bound when one input is the maximum of all of its windows.
    maximum = nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil)
    true_norm = float(
        maximum(torch.eye(math.prod(size)).view(-1, *shape)).flatten(1).norm(dim=1).max()
    )
    assert compute_bound(maximum, shape) == pytest.approx(true_norm, rel=2e-6)


@given(seeds, st.lists(st.tuples(st.integers(1, 2), st.booleans()), min_size=1, max_size=2))
def test_residual_nets_are_sound(seed, blocks):
    torch.manual_seed(seed)
    body = nn.Sequential()
    for stride, rectified in blocks:
        branch = nn.Sequential(
            build_random_batch_norm(2), nn.Conv2d(2, 2, 3, stride, 1), build_random_batch_norm(2)
        )
        shortcut = nn.Conv2d(2, 2, 1, stride) if stride > 1 else None
        body.extend([Residual(branch, shortcut), nn.ReLU() if rectified else nn.Identity()])
    if seed % 2:
        make_parseval(body)
        for block in body[::2]:
            nn.init.normal_(block.mix)
    assert compute_bound(body, (2, 5, 6)) >= compute_jacobian_norm(body, torch.randn(1, 2, 5, 6))


def test_training_estimates_approach_the_exact_bound_from_below():
    torch.manual_seed(0)
    branch = nn.Sequential(
        build_random_batch_norm(2), nn.ReLU(), nn.Conv2d(2, 2, 3, 2, 1), build_random_batch_norm(2)
    )
    network = append_head(Residual(branch, nn.AvgPool2d(2)), (2, 6, 6)).eval()
    body, _ = factorise_network(network, (2, 6, 6))
    x = torch.randn(4, 2, 6, 6)
    with torch.no_grad():
        estimates = [float(body(x, None)[1]) for _ in range(300)]
        torch.testing.assert_close(body(x, None)[0], network[:-1](x))
    exact = Certifier(network, (2, 6, 6), "exact").bound
    assert estimates[0] < 0.9 * exact < 0.995 * exact < estimates[-1] <= max(estimates) <= exact


def test_training_uses_the_biased_batch_variance_with_its_gradient():
    body, _ = factorise_network(nn.Sequential(nn.BatchNorm1d(1, eps=2e-5), nn.Linear(1, 2)), (1,))
    x = torch.tensor([[0.0], [4.0]], requires_grad=True)
    factor = body(x, None)[1]
    factor.backward()
    assert factor.item() == pytest.approx(0.5, abs=1e-5)
    assert x.grad.flatten().tolist() == pytest.approx([0.125, -0.125], abs=1e-5)


def test_the_wide_resnet_bound_follows_its_blocks():
    certifier = Certifier(wide_resnet(width=1, pooled_shortcuts=True), (3, 32, 32))

    def multiply_factors(prefix):
        return math.prod(f for name, f in certifier.factors.items() if name.startswith(prefix))

    expected = multiply_factors("network.0 ") * 0.125
    for first in (2, 6, 10):
        expected *= multiply_factors(f"network.{first}.branch") + multiply_factors(
            f"network.{first}.shortcut"
        )
        expected *= multiply_factors(f"network.{first + 1}.branch") + 1
        expected *= certifier.factors[f"network.{first + 2}"]
    assert certifier.bound == pytest.approx(expected, rel=1e-5)


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x


def build_hooked_layer():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.LayerNorm(4), r"network.0 \(LayerNorm\)"),
        (Residual(nn.Sequential(nn.Softmax(1))), r"network.0.branch.0 \(Softmax\)"),
        (Doubled(), "Doubled"),
        (build_hooked_layer(), "forward hook"),
        (nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"), "reflect"),
        (nn.BatchNorm2d(1, track_running_stats=False), "running statistics"),
        (Residual(nn.AvgPool2d(4)), "broadcasting"),
        (Residual(nn.SiLU(inplace=True)), "inplace=False"),
        (nn.Conv2d(3, 1, 1), r"cannot take inputs of shape \(1, 4, 4\)"),
    ],
)
def test_a_layer_without_a_rule_is_named(layer, message):
    with pytest.raises(UserError, match=message):
        Certifier(nn.Sequential(layer, nn.Flatten(), nn.Linear(16, 2)), (1, 4, 4))


def test_invalid_networks_and_inputs_are_rejected():
    network = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(UserError, match="must end in the nn.Linear"):
        Certifier(nn.Sequential(network, nn.ReLU()), (2,))
    with pytest.raises(UserError, match="Did you mean 'fourier'"):
        Certifier(network, (2,), "furier")
    with pytest.raises(UserError, match=r"input_shape=\(2,\), .* shape \(3, 2\)"):
        Certifier(network, (2,)).logits(torch.zeros(1, 3, 2))
    with pytest.raises(UserError, match="too large"):
        compute_bound(nn.Conv2d(16, 16, 3), (16, 32, 32), "exact")
    network[0].weight.data[0, 0] = math.nan
    with pytest.raises(UserError, match="0.weight contains NaN"):
        Certifier(network, (2,))
