"""The benchmarks compare variants that compute the same function."""

import copy

import numpy as np
import pytest
import torch

from benchmarks import stem
from benchmarks.peers.clips import Clips, TorchcodecClips
from benchmarks.peers.glore import SLIM, plain_resnet
from ignite_tasks.glore import GloReResNet
from ignite_tasks.video.motion import write_video


@pytest.mark.parametrize(("block_side", "channel_count"), stem.LAYOUTS)
def test_stem_layouts(block_side, channel_count):
    module = GloReResNet(2, (1,), 8).conv1.double()
    clips = torch.randn(2, 3, 4, 12, 16, dtype=torch.float64)
    torch.testing.assert_close(
        stem.run_stem(module, clips, block_side, channel_count), module(clips)
    )


@pytest.mark.slow
def test_the_experts_precise_bn_equals_update_bn():
    pytest.importorskip("lightning")
    from benchmarks.peers.kinetics import average_bn_statistics

    network, batches = plain_resnet(2, **SLIM).eval(), torch.randn(3, 2, 3, 2, 16, 16)
    expected = copy.deepcopy(network)
    torch.optim.swa_utils.update_bn(batches, expected)
    average_bn_statistics(batches, network)
    torch.testing.assert_close(network.state_dict(), expected.state_dict())
    assert not network.training


def test_torchcodec_clips_have_the_requested_windows(tmp_path):
    pytest.importorskip("torchcodec")
    path = tmp_path / "ramp.mp4"
    write_video(path, (np.full((48, 64, 3), 8 * index, np.uint8) for index in range(30)))
    windows = np.array([[0, 8, 16, 24], [13, 21, 29, 29]])
    actual, expected = (
        clips_type([(path, 0)], 32, False).read_windows(path, windows).int()
        for clips_type in (TorchcodecClips, Clips)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=3)  # adjacent frames differ by 8
