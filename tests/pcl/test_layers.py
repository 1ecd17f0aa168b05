from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ignite_tasks.pcl import PCL, SmallConvNet
from ignite_tasks.pcl.layers import DeterministicAdaptiveAvgPool2d


@contextmanager
def use_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


sides = st.integers(1, 9)


@given(st.tuples(sides, sides), sides | st.tuples(sides | st.none(), sides))
def test_deterministic_pooling_equals_adaptive_pooling(input_size, output_size):
    inputs = torch.randn(2, 3, *input_size, requires_grad=True)
    with use_deterministic_mode():
        actual = DeterministicAdaptiveAvgPool2d(output_size)(inputs)
    expected = nn.AdaptiveAvgPool2d(output_size)(inputs)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("arch", ["small", "alexnet", "resnet18"])
def test_deterministic_mode_uses_no_adaptive_pooling_kernel(arch):
    with torch.device("meta"):
        model = PCL(SmallConvNet(channels=3) if arch == "small" else arch)
        with use_deterministic_mode(), OperatorRecorder() as recorder:
            model.encoder_q(torch.empty(2, 3, 96, 96)).sum().backward()
    assert "convolution_backward" in recorder.names
    assert not [name for name in recorder.names if "adaptive" in name]


@pytest.mark.gpu
def test_an_update_runs_in_deterministic_mode_on_a_gpu(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model = PCL(SmallConvNet(), negatives=8).cuda()
    model.reserve_clusters([2], 4)
    with use_deterministic_mode():
        views, indices = torch.randn(2, 4, 1, 20, 20).cuda(), torch.arange(4).cuda()
        model(*views, indices)["loss"].backward()
    assert model.encoder_q.layers[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(("side", "dtype"), [(1, torch.float32), (2, torch.bfloat16)])
def test_a_strided_convolution_of_one_pixel_avoids_bfloat16(side, dtype):
    convolution = PCL(SmallConvNet(width=2)).encoder_q.layers[3]
    inputs = torch.randn(4, 2, side, side).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        output = convolution(inputs)
    assert output.dtype == dtype
    output.sum().backward()
    expected = inputs[:, :, 0, 0].float().sum(0).expand(4, 2)
    tolerance = 1e-6 if side == 1 else 0.05
    actual = convolution.weight.grad[:, :, 1, 1]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
