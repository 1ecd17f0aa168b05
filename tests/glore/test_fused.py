"""The `fused_kernels` setting, in Triton's interpreter and on a GPU."""

import importlib.util
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import read_checkpoint, run_training

from ignite_tasks.glore import fused_ops

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

ORDINARY_PATH_SCRIPT = """
import sys
import torch
from ignite_tasks.glore import GloReResNet

network, clips = GloReResNet(3, (1,), 32, dropout=0), torch.randn(2, 3, 2, 16, 16)
expected = network(clips)
network.fused_kernels = True
assert torch.equal(network(clips), expected)
assert "triton" not in sys.modules
"""

# One run trains a fused and an ordinary network side by side, from the same weights.
EXPERIMENT = """
import atexit
import sys

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from extensions import PreciseBN
from ignite_tasks.glore import GloReResNet


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ordinary = GloReResNet(3, (2,), 32, dropout=0)
        self.fused = GloReResNet(3, (2,), 32, dropout=0, fused_kernels=True)
        self.fused.load_state_dict(self.ordinary.state_dict())

    def forward(self, clips, labels):
        return sum(cross_entropy(network(clips), labels) for network in self.children())


torch.backends.cudnn.allow_tf32 = False
batchsize = 4
epoch = 1
dataset = (TensorDataset(torch.randn(8, 3, 2, 16, 16), torch.arange(8) % 3),) * 2
model = Pair()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
extension = [PreciseBN(1)]
# One string, because the ranks' separate writes could interleave.
atexit.register(lambda: print(f"kernels: {'ignite_tasks.glore.fused_kernels' in sys.modules}"))
"""

POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}
SHARED_MEMORY_BYTES = {86: 99 * 1024, 90: 227 * 1024}  # the limit for a thread block


def run_python(*arguments, is_interpreted):
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": str(int(is_interpreted))},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    ("is_interpreted", "markers"),
    [
        pytest.param(True, "not slow", id="interpreter"),
        pytest.param(True, "slow", id="interpreter under Inductor", marks=pytest.mark.slow),
        pytest.param(False, "", id="GPU", marks=pytest.mark.gpu),
    ],
)
def test_cases(is_interpreted, markers):
    arguments = "-m", "pytest", "-q", "--tb=short", "-m", markers, "tests/glore/fused_cases.py"
    run_python(*arguments, is_interpreted=is_interpreted)


def test_a_cpu_takes_the_ordinary_path_without_importing_triton():
    run_python("-c", ORDINARY_PATH_SCRIPT, is_interpreted=False)


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        pytest.param("-1,-1", {}, id="two ranks", marks=pytest.mark.slow),
        pytest.param(
            "0",
            {"compile": True, "cuda_graph": True, "epoch": 4},
            id="compiled and captured",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_same_training(tmp_path, devices, settings):
    (tmp_path / "pair.py").write_text(EXPERIMENT)
    env = {"TRITON_INTERPRET": str(int(devices != "0"))}
    result = run_training("pair.py", "-g", devices, "-l", 0, cwd=tmp_path, env=env, **settings)
    assert "kernels: True" in result.stdout
    assert "cuda_graph is off" not in result.stderr
    state = read_checkpoint(tmp_path / "results" / "pair-00")
    fused, ordinary = (
        {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for prefix in ("fused.", "ordinary.")
    )
    assert fused["conv2.B02.conv_m1.bn.bias"].any()
    tolerance = 1e-2 if devices == "0" else 1e-5
    torch.testing.assert_close(fused, ordinary, rtol=tolerance, atol=tolerance)


class CompilingLauncher:
    """Replaces a kernel. A launch compiles it for a GPU instead of running it."""

    def __init__(self, kernel, capability, binaries):
        self.kernel, self.capability, self.binaries = kernel, capability, binaries

    def __getitem__(self, grid):
        return self.compile_kernel

    def compile_kernel(self, *arguments, **options):
        import triton
        from triton.backends.compiler import GPUTarget

        signature, constants, attributes = {}, {}, {}
        names = inspect.signature(self.kernel.fn).parameters
        for index, (name, value) in enumerate(zip(names, arguments, strict=True)):
            if value is None or name.isupper():
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = POINTER_TYPES[value.dtype] if torch.is_tensor(value) else "i32"
                attributes[index,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(self.kernel, signature, constants, attributes)
        self.binaries.append(
            triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(90, torch.bfloat16), (86, torch.float32)])
def test_the_largest_tiles_compile_for_a_gpu(monkeypatch, tmp_path, capability, dtype):
    from ignite_tasks.glore import fused_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binaries = []
    for name in ("forward_kernel", "input_gradient_kernel", "weight_gradient_kernel"):
        launcher = CompilingLauncher(getattr(fused_kernels, name), capability, binaries)
        monkeypatch.setattr(fused_kernels, name, launcher)
    x, y, weight = (
        torch.zeros(shape, dtype=dtype) for shape in ((784, 512), (784, 128), (3, 512, 128))
    )
    operands = x, torch.zeros(3, 512), weight
    fused_ops.compute_output(*operands, y, 4, 196, True)
    fused_ops.compute_input_gradient(*operands, y, torch.zeros(2, 512), x, 4, 196, True, True)
    fused_ops.compute_weight_gradient(*operands, y, 4, 196)

    assert len(binaries) == 3
    for binary in binaries:
        assert binary.asm["cubin"]
        assert "mma" in binary.asm["ptx"]  # tensor cores
        assert binary.metadata.shared <= SHARED_MEMORY_BYTES[capability], binary.name
