import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_sine_tensor, fill_for_checks
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers.glore import RESNET50, RESNET101, plain_resnet
from ignite_tasks.glore import GloReResNet, resnet50, resnet101

SLIM = {"blocks": (2, 2, 1, 2), "units": {3: (1,), 4: (1,)}, "width": 4, "dropout": 0.0}


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def list_shapes(module):
    return [(key, tensor.shape) for key, tensor in module.state_dict().items()]


def count_macs(network):
    with FlopCounterMode(display=False) as counter:
        network(torch.empty(1, 3, 8, 224, 224, device="meta"))
    return counter.get_total_flops() // 2


def get_gradients(network):
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@pytest.mark.parametrize(
    ("build", "layout", "parameters", "tensors", "macs"),
    [
        (resnet50, RESNET50, 33_731_952, 213, 31_775_883_264),
        (resnet101, RESNET101, 57_442_672, 366, 50_324_144_128),
    ],
)
def test_published_sizes(build, layout, parameters, tensors, macs):
    with torch.device("meta"):
        network, plain = build(400), plain_resnet(400, **layout)
    assert (count_parameters(network), len(list(network.parameters()))) == (parameters, tensors)
    assert list_shapes(network) == list_shapes(plain)
    assert count_macs(plain) == macs

    def count_saved_macs(nodes, positions):
        """A unit extends its nodes, not its positions, and then spreads twice the channels."""
        return 8 * nodes**2 * (positions - nodes) - 2 * nodes**2 * positions

    saved = 2 * count_saved_macs(128, 4 * 28 * 28) + 3 * count_saved_macs(256, 4 * 14 * 14)
    assert count_macs(network) == macs - saved


def test_published_unit_sizes():
    with torch.device("meta"):
        network = resnet50(400)
    assert (
        count_parameters(network.conv3.B03_extra),
        count_parameters(network.conv4.B05_extra),
    ) == (411_136, 1_641_472)


@pytest.mark.parametrize(
    ("build", "logits"),
    [(resnet50, [-0.779513, 0.269305, -0.120688]), (resnet101, [-0.774794, 0.304209, -0.147164])],
)
def test_published_logits(build, logits):
    network = fill_for_checks(build(400, dropout=0.0).double())
    with torch.no_grad():
        output = network(build_sine_tensor((1, 3, 8, 64, 64)))
    assert output[0, :3].tolist() == pytest.approx(logits, abs=2e-5)


@settings(max_examples=12)
@given(
    st.integers(2, 3), st.integers(1, 9), st.integers(33, 48), st.integers(17, 48), st.booleans()
)
def test_folded_equals_conv3d(batch, frames, height, width, channels_last):
    folded = fill_for_checks(GloReResNet(5, **SLIM).double())
    plain = fill_for_checks(plain_resnet(5, **SLIM).double())
    results = []
    for network in (folded, plain):
        clips = build_sine_tensor((batch, 3, frames, height, width))
        if channels_last and network is folded:
            clips = clips.contiguous(memory_format=torch.channels_last_3d)
        logits = network(clips.requires_grad_())
        nn.functional.cross_entropy(logits, torch.arange(batch)).backward()
        results.append(
            (
                logits,
                clips.grad,
                get_gradients(network),
                network.state_dict(),
                network.eval()(clips),
            )
        )
    torch.testing.assert_close(*results)


def test_bfloat16_stays_close_to_float32():
    torch.manual_seed(0)
    network, clips = GloReResNet(5, **SLIM), torch.randn(4, 3, 8, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        logits = network(clips)
    torch.testing.assert_close(logits.float(), network(clips), rtol=0, atol=0.1)


def test_every_batch_norm_is_called_once_on_a_channels_last_map():
    network = GloReResNet(5, **SLIM)
    layers = [m for m in network.modules() if isinstance(m, nn.BatchNorm2d | nn.BatchNorm3d)]
    recorded_calls = []
    for layer in layers:
        layer.register_forward_pre_hook(
            lambda m, inputs: recorded_calls.append((m, inputs[0].stride(1)))
        )
    network(torch.zeros(2, 3, 8, 64, 64))
    assert recorded_calls == [(layer, 1) for layer in layers]


def test_the_compiler_sees_one_graph():
    network = GloReResNet(5, (1, 1), 4, dropout=0.0)
    clips = build_sine_tensor((2, 3, 4, 32, 32)).float()
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(clips), network(clips))


def test_initial_values():
    torch.manual_seed(0)
    for name, tensor in GloReResNet(50, (1, 1), 16).named_parameters():
        if tensor.ndim > 1:
            bound = (6 / (tensor[0].numel() + tensor[:, 0].numel())) ** 0.5
            assert 0.9 * bound < tensor.abs().max() <= bound, name
        else:
            assert tensor.eq(name.endswith("bn.weight")).all(), name


def test_invalid_arguments_are_reported():
    with pytest.raises(ValueError, match="one to four"):
        GloReResNet(5, blocks=(1,) * 5)
    with pytest.raises(ValueError, match="block 2, which conv3 lacks"):
        GloReResNet(5, blocks=(1, 1), units={3: (2,)})
    with pytest.raises(ValueError, match=r"B x 3 x T x H x W, got \(1, 8, 3, 32, 32\)"):
        GloReResNet(5, **SLIM)(torch.zeros(1, 8, 3, 32, 32))
