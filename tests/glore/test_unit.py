import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import build_sine_tensor, fill_for_checks

from benchmarks.peers.glore import Unit
from ignite_tasks.glore import GloRe1d, GloRe2d, GloRe3d

UNITS = {1: GloRe1d, 2: GloRe2d, 3: GloRe3d}


@pytest.mark.parametrize("size", [(8,), (2, 4), (2, 2, 2)])
@pytest.mark.parametrize(
    ("normalize", "start", "total"),
    [
        (False, [-0.138440, 0.906853, -0.761393], -3.57012),
        (True, [-0.0140303, 0.847290, -0.763482], -3.80936),
    ],
)
def test_published_values(size, normalize, start, total):
    unit = fill_for_checks(UNITS[len(size)](4, 2, normalize).double()).eval()
    output = unit(build_sine_tensor((1, 4, *size))).detach()
    assert output.flatten()[:3].tolist() == pytest.approx(start, abs=1e-6)
    assert output.sum().item() == pytest.approx(total, abs=1e-5)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.integers(1, 6),
    st.integers(1, 4),
    st.booleans(),
)
def test_any_map_gives_what_the_formula_gives(size, channels, nodes, channels_last):
    unit = fill_for_checks(UNITS[len(size)](channels, nodes).double())
    plain = fill_for_checks(Unit(channels, nodes).double())
    x = build_sine_tensor((3, channels, *size))
    expected = plain(x.view(3, channels, 1, 1, -1)).view_as(x)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(unit(x), expected)


def test_a_new_unit_is_the_identity():
    x = build_sine_tensor((2, 8, 5, 5)).float()
    assert torch.equal(GloRe2d(8, 4)(x), x)


def test_float16_autocast_does_not_overflow():
    unit = fill_for_checks(GloRe3d(8, 4))
    x = (30 * build_sine_tensor((2, 8, 4, 8, 8))).half()
    peaks = []
    unit.blocker.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
    expected = unit(x.float())
    assert peaks[0] > torch.finfo(torch.float16).max
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(unit(x), expected.half(), rtol=2e-3, atol=2e-2)


def test_float16_weights_are_refused():
    with pytest.raises(TypeError, match="bfloat16"):
        GloRe1d(4, 2).half()(torch.zeros(2, 4, 3).half())
