"""A resumed run on the fast path against an unbroken one on Conv3d, with a changing LR."""

import pytest
import torch
from support import read_checkpoint, read_log, run_command, run_training

EXPERIMENT = """
import torch
from torch.utils.data import TensorDataset

from benchmarks.peers.glore import plain_resnet
from extensions import PreciseBN, Schedule, Steps, WarmUp
from ignite_tasks import Classifier
from ignite_tasks.glore import GloReResNet, parameter_groups

plain = False
dtype = "float64"
batchsize = 4
epoch = 2

clips = torch.randn(24, 3, 4, 32, 32).to(getattr(torch, dtype))
dataset = (TensorDataset(clips, torch.arange(24) % 3),) * 2
layout = {"blocks": (1, 1), "units": {3: (1,)}, "width": 8}
networks = GloReResNet(3, **layout), plain_resnet(3, **layout)
networks[1].load_state_dict(networks[0].state_dict())
model = Classifier(networks[plain].to(clips.dtype))
groups = parameter_groups(model.network, 0.02, 1e-4, {"*.conv_m2.*": 0.5})
optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True)
extension = [Schedule(WarmUp(6, "iteration", 0.1, then=Steps([44], "sample"))), PreciseBN(2)]
"""


@pytest.mark.parametrize(
    ("gpu", "dtype", "fast", "tolerance"),
    [
        pytest.param(-1, "float64", {}, 1e-6, id="folded"),
        pytest.param(
            -1, "float64", {"compile": "always"}, 1e-6, id="compiled", marks=pytest.mark.slow
        ),
        pytest.param(
            0,
            "float32",
            {"compile": True, "cuda_graph": True},
            1e-2,
            id="captured",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_same_training(tmp_path, gpu, dtype, fast, tolerance):
    (tmp_path / "slim.py").write_text(EXPERIMENT)
    device, env = ("-g", gpu, "-l", 0), {"NVIDIA_TF32_OVERRIDE": "0"}
    plain = run_training("slim.py", *device, cwd=tmp_path, env=env, dtype=dtype, plain=True).run
    first = run_training("slim.py", *device, cwd=tmp_path, env=env, dtype=dtype, epoch=1, **fast)
    resume = ("train", "--resume", first.run, "--set", "epoch=2")
    second = run_command(*resume, *device, cwd=tmp_path, env=env)

    assert "cuda_graph is off" not in first.stderr + second.stderr
    assert [entry["iteration"] for entry in read_log(plain)] == [6, 12]
    for results in (read_log, read_checkpoint):
        torch.testing.assert_close(
            results(first.run), results(plain), rtol=tolerance, atol=tolerance
        )
