import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from support import build_sine_tensor, fill_for_checks
from torchvision.models import resnet18

from ignite_tasks import Classifier
from ignite_tasks.core.errors import DataError
from ignite_tasks.glore import GloReResNet
from ignite_tasks.weights import load_weights


def build_slim_network(classes):
    return GloReResNet(classes, (1, 2, 1), 4)


def build_trained_state(classes):
    state = fill_for_checks(build_slim_network(classes)).state_dict()
    return {key: value for key, value in state.items() if "num_batches_tracked" not in key}


def build_imagenet_state():
    """A bare 2D state dict, without units."""
    state = {key: value for key, value in build_trained_state(1000).items() if "_extra" not in key}
    return {key: value[:, :, 0] if value.ndim == 5 else value for key, value in state.items()}


def save_and_load(content, directory, classes=5, complete=False):
    """The network's state before and after loading."""
    model = Classifier(build_slim_network(classes))
    before = {key: value.clone() for key, value in model.network.state_dict().items()}
    torch.save(content, directory / "weights.pth")
    load_weights(model, directory / "weights.pth", complete)
    return before, model.network.state_dict()


@pytest.mark.parametrize("with_classifier", [True, False])
def test_inflation(tmp_path, with_classifier):
    state_2d = {
        k: v for k, v in build_imagenet_state().items() if with_classifier or "classifier" not in k
    }
    before, after = save_and_load(state_2d, tmp_path)
    for key, value in after.items():
        if key not in state_2d or "classifier" in key:
            assert torch.equal(value, before[key]), key
        elif value.ndim == 5:
            for time_slice in value.unbind(2):
                torch.testing.assert_close(time_slice * value.shape[2], state_2d[key])
        else:
            assert torch.equal(value, state_2d[key]), key


def test_an_inflated_kernel_sees_a_still_clip_as_the_image(tmp_path):
    kernel = save_and_load(build_imagenet_state(), tmp_path)[1]["conv1.conv.weight"]
    image = build_sine_tensor((1, 3, 9, 9)).float()
    still = torch.conv3d(image.unsqueeze(2).expand(-1, -1, 3, -1, -1), kernel)
    torch.testing.assert_close(
        still[:, :, 0], torch.conv2d(image, build_imagenet_state()["conv1.conv.weight"])
    )


@pytest.mark.parametrize("prefix", ["module.", ""])
@pytest.mark.parametrize("others", [{}, {"epoch": 7, "optimizer": {"state": {}}}])
def test_released_layout(tmp_path, prefix, others):
    state = build_trained_state(5)
    checkpoint = {"state_dict": {prefix + key: value for key, value in state.items()}, **others}
    _, after = save_and_load(checkpoint, tmp_path, complete=True)
    torch.testing.assert_close({key: after[key] for key in state}, state, rtol=0, atol=0)


def test_fine_tuning_loads_all_but_the_classifier(tmp_path):
    state = build_trained_state(400)
    before, after = save_and_load({"state_dict": state}, tmp_path)
    for key in state:
        assert torch.equal(after[key], (before if "classifier" in key else state)[key]), key


@pytest.mark.parametrize(
    ("state", "key"),
    [
        (build_imagenet_state, "conv2.B01.conv_m1.conv.weight"),
        (partial(build_trained_state, 5), "conv3.B01_extra.gcn"),
    ],
)
def test_a_missing_tensor_is_an_error(tmp_path, state, key):
    with pytest.raises(DataError, match=f"lacks .*{key}"):
        save_and_load({k: v for k, v in state().items() if not k.startswith(key)}, tmp_path)


def test_imagenet_weights_cannot_be_evaluated(tmp_path):
    with pytest.raises(DataError, match="no trained values for conv3.B01_extra"):
        save_and_load(build_imagenet_state(), tmp_path, classes=1000, complete=True)


def test_a_torchvision_resnet_is_explained(tmp_path):
    with pytest.raises(DataError, match="torchvision or timm.*resnet50-lite.pth"):
        save_and_load(resnet18().layer1.state_dict(prefix="layer1."), tmp_path)


def test_a_url_is_downloaded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Files from 2019 predate the zip format.
    torch.save(build_imagenet_state(), tmp_path / "lite.pth", _use_new_zipfile_serialization=False)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/lite.pth"
        try:
            for _ in range(2):
                model = Classifier(build_slim_network(5))
                load_weights(model, url, complete=False)
                assert torch.equal(
                    model.network.tail.bn.bias, build_imagenet_state()["tail.bn.bias"]
                )
                (tmp_path / "lite.pth").unlink(missing_ok=True)
            with pytest.raises(DataError, match="Could not download.*--set weights=None"):
                load_weights(model, f"{url}.absent", complete=False)
        finally:
            server.shutdown()


def test_only_the_2d_head_is_dropped():
    network, tensor = build_slim_network(5), torch.ones(1)
    state = build_imagenet_state() | {"fc.weight": tensor, "conv5.B01.conv_m1.bn.bias": tensor}
    unused_keys = network.adapt_weights(state).keys() - network.state_dict().keys()
    assert unused_keys == {"conv5.B01.conv_m1.bn.bias"}
