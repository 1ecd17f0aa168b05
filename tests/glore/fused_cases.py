"""The fused kernels against the ordinary network in float64. test_fused.py runs this file.

It needs its own process, because Triton reads TRITON_INTERPRET when it is imported. Without that
variable the cases run on a GPU.
"""

import copy
from collections import Counter

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from extensions import PreciseBN
from ignite_tasks import Classifier
from ignite_tasks.glore import GloReResNet, fused, fused_ops
from ignite_tasks.glore.resnet import _Stage

DEVICE = "cpu" if fused.IS_INTERPRETED else "cuda"
# The interpreter has no bfloat16 arithmetic.
HALF_DTYPES = [torch.float16] if fused.IS_INTERPRETED else [torch.float16, torch.bfloat16]
BATCH_SIZE = 2


@pytest.fixture(autouse=True)
def launch_counts(monkeypatch):
    """Count the launches of each kernel, with a fixed seed and without TF32."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    counts, launch_kernel = Counter(), fused_ops._launch_kernel

    def count_launch(name, *arguments):
        counts[name] += 1
        launch_kernel(name, *arguments)

    monkeypatch.setattr(fused_ops, "_launch_kernel", count_launch)
    return counts


def randomize_bn(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight, 0.5, 0.5)
            nn.init.normal_(layer.bias, 0.2, 0.5)
            layer.running_mean.normal_(0, 0.3)
            layer.running_var.uniform_(0.5, 2)
    return module.to(DEVICE)


def build_stage(number=2, in_channels=32, mid_channels=16):
    """Two blocks. In stage 2 both are temporal; in stage 3 the first is strided."""
    return randomize_bn(_Stage(number, 2, in_channels, mid_channels, ()))


def build_frames(channel_count=32, frame_count=3, height=5):
    """By default 210 rows: one whole row tile, and a partial one."""
    shape = BATCH_SIZE * frame_count, height, 7, channel_count
    return torch.randn(shape, device=DEVICE).movedim(-1, 1)


def compute_results(stage, frames, fused_kernels, autocast_dtype=None, wrap=lambda stage: stage):
    """Return the output, every gradient and every buffer of a copy of `stage`, by name."""
    stage = copy.deepcopy(stage).to(torch.promote_types(frames.dtype, torch.float32))
    frames = frames.detach().requires_grad_()
    forward = wrap(stage)
    with torch.autocast(DEVICE, autocast_dtype, enabled=autocast_dtype is not None):
        output = forward(frames, BATCH_SIZE, fused_kernels)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(gradient.to(output))
    results = {"output": output.detach(), "input gradient": frames.grad}
    results |= {name: value.grad for name, value in stage.named_parameters()}
    return results | dict(stage.named_buffers())


def compute_errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {
        name: ((actual[name] - value).double().norm() / (value.double().norm() + 1e-30)).item()
        for name, value in expected.items()
    }


def assert_close(actual, expected, tolerance):
    errors = compute_errors(actual, expected)
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def assert_matches_float64(stage, frames, tolerance=2e-5, **options):
    expected = compute_results(stage, frames.double(), False)
    assert_close(compute_results(stage, frames, True, **options), expected, tolerance)


@pytest.mark.parametrize(
    ("number", "in_channels", "mid_channels", "frame_count", "layer_count"),
    [(2, 32, 16, 3, 5), (3, 48, 48, 3, 4), (2, 16, 16, 1, 5)],
    ids=["temporal", "strided, several channel tiles", "one frame"],
)
def test_training(launch_counts, number, in_channels, mid_channels, frame_count, layer_count):
    stage = build_stage(number, in_channels, mid_channels)
    assert_matches_float64(stage, build_frames(in_channels, frame_count))
    assert launch_counts["forward_kernel"] == layer_count
    assert launch_counts["weight_gradient_kernel"] == layer_count


def test_input_that_is_not_channels_last(launch_counts):
    assert_matches_float64(build_stage(), build_frames(height=2).contiguous())
    assert launch_counts["forward_kernel"] == 5


@pytest.mark.parametrize("frozen_name", ["", "B01", "B02.conv_m1.bn"])
def test_eval_mode_and_frozen_bn(launch_counts, frozen_name):
    stage = build_stage()
    stage.get_submodule(frozen_name).eval()
    assert_matches_float64(stage, build_frames(height=2))
    assert launch_counts["forward_kernel"] == 5


def test_large_mean(launch_counts):
    """The second block's BN receives its moments from the first block's kernel."""
    stage, frames = build_stage(in_channels=64), build_frames(64) + 1000
    for layer in stage.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.bias, 8)  # rounding near 1000 must not switch any ReLU
    expected = compute_results(stage, frames.double(), False)
    actual = compute_results(stage, frames, True)
    # A BN cancels a constant shift, so without an active ReLU these gradients are 0.
    for name in [name for name in expected if name.endswith("bias")]:
        del expected[name], actual[name]
    assert_close(actual, expected, 1e-3)
    name = "B02.conv_m1.bn.running_var"
    torch.testing.assert_close(actual[name].double(), expected[name], rtol=1e-4, atol=0)
    assert launch_counts["forward_kernel"] == 4


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_autocast_is_as_accurate_as_the_ordinary_path(launch_counts, dtype):
    stage, frames = build_stage(), build_frames().to(dtype)
    expected = compute_results(stage, frames.double(), False)
    ordinary, actual = (compute_results(stage, frames, flag, dtype) for flag in (False, True))
    assert_close(actual, expected, 2 * max(compute_errors(ordinary, expected).values()))
    assert_close({"y": actual["output"]}, {"y": expected["output"]}, 4 * torch.finfo(dtype).eps)
    assert [value.dtype for value in actual.values()] == [
        value.dtype for value in ordinary.values()
    ]
    assert launch_counts["forward_kernel"] == 5


def test_nan_propagates():
    stage, frames = build_stage().eval(), build_frames(height=2)
    frames[0, 0, 0, 0] = torch.nan
    expected = stage(frames, BATCH_SIZE).isnan()
    assert expected.any()
    assert torch.equal(stage(frames, BATCH_SIZE, True).isnan(), expected)


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.slow
def test_compiles_under_ddp_without_graph_breaks(launch_counts, process_group, monkeypatch):
    # The compiler splits its graph at the boundaries of DDP's buckets, so these are made small.
    from torch._dynamo.utils import counters

    monkeypatch.setattr(distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 4096)
    counters.clear()

    def wrap(stage):
        return DistributedDataParallel(torch.compile(stage, fullgraph=True), bucket_cap_mb=0.02)

    assert_matches_float64(build_stage(in_channels=64), build_frames(64, height=2), wrap=wrap)
    assert counters["aot_autograd"]["total"] > 1
    assert launch_counts["forward_kernel"] == 4


def test_fake_implementations():
    x, y, normalization, weight = (
        torch.randn(shape, device=DEVICE) for shape in ((12, 16), (12, 32), (3, 16), (3, 16, 32))
    )
    for operator, arguments in [
        (fused_ops.compute_output, (y, 3, 2, True)),
        (fused_ops.compute_output, (None, 3, 2, False)),
        (fused_ops.compute_input_gradient, (y, None, x, 3, 2, True, False)),
        (fused_ops.compute_input_gradient, (y, None, None, 3, 2, False, True)),
        (fused_ops.compute_weight_gradient, (y, 3, 2)),
    ]:
        checks = ("test_schema", "test_faketensor")
        results = torch.library.opcheck(
            operator, (x, normalization, weight, *arguments), test_utils=checks
        )
        assert results == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("name", ["B01", "B01.conv_m3", "B01.conv_m1.bn"])
def test_a_block_with_a_hook_is_called_as_a_module(launch_counts, name):
    stage, frames, outputs = build_stage().eval(), build_frames(height=2), []
    stage.get_submodule(name).register_forward_hook(lambda *call: outputs.append(call[2].clone()))
    for fused_kernels in (False, True):
        stage(frames, BATCH_SIZE, fused_kernels)
    assert torch.equal(*outputs)
    assert launch_counts["forward_kernel"] == 2


@pytest.mark.parametrize(
    "case", ["float64", "float32 under autocast", "8 channels", "cumulative average", "SyncBN"]
)
def test_unsupported_blocks_take_the_ordinary_path(launch_counts, case):
    stage, frames = build_stage(mid_channels=8 if case == "8 channels" else 16), build_frames()
    autocast_dtype = None
    if case == "float64":
        frames = frames.double()
    elif case == "float32 under autocast":
        stage, frames = build_stage(in_channels=64), build_frames(64)
        autocast_dtype = torch.bfloat16
    elif case == "cumulative average":
        stage.B01.conv_m1.bn.momentum = stage.B02.conv_m3.bn.momentum = None
    elif case == "SyncBN":
        stage = nn.SyncBatchNorm.convert_sync_batchnorm(stage).eval()
    expected, actual = (
        compute_results(stage, frames, flag, autocast_dtype)["output"] for flag in (False, True)
    )
    assert torch.equal(actual, expected)
    assert not launch_counts


def test_training_run_with_precise_bn(launch_counts, train_objects):
    network = GloReResNet(3, blocks=(1, 1), width=32, dropout=0)
    dataset = TensorDataset(torch.randn(4, 3, 2, 16, 16), torch.arange(4) % 3)
    states = []
    for fused_kernels in (False, True):
        model = Classifier(copy.deepcopy(network))
        model.network.fused_kernels = fused_kernels
        train_objects(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
            dataset=(dataset, dataset),
            batchsize=4,
            epoch=1,
            extension=[PreciseBN(1)],
            gpu=-1 if DEVICE == "cpu" else 0,
        )
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)
    assert launch_counts["weight_gradient_kernel"] == 5
