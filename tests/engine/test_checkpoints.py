"""Reading weights files, and downloading them."""

import argparse
import http.server
import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn

from ignite_tasks import Classifier
from ignite_tasks.checkpoints import read_checkpoint
from ignite_tasks.core.errors import DataError
from ignite_tasks.data import cache
from ignite_tasks.weights import load_weights

BOTH_FORMATS = pytest.mark.parametrize("is_zip", [False, True])


def build_state():
    torch.manual_seed(0)
    matrix = torch.randn(4, 6)
    return {
        "view": matrix[1:, ::2].T,
        "matrix": matrix,
        "parameter": nn.Parameter(torch.randn(3)),
        "empty": torch.zeros(0, 2),
        **{
            str(t): (matrix * 9).to(t) for t in (torch.half, torch.bfloat16, torch.long, torch.bool)
        },
    }


@BOTH_FORMATS
def test_tensors_load_beside_numpy_values_and_a_namespace(tmp_path, is_zip):
    metadata = {"top1": np.float64(0.7), "epoch": np.int64(3), "history": np.arange(3.0)}
    metadata["args"] = argparse.Namespace(lr=np.float32(0.1), name="résumé")
    torch.save(
        {"state_dict": build_state(), **metadata},
        tmp_path / "w.pth",
        _use_new_zipfile_serialization=is_zip,
    )
    torch.testing.assert_close(
        read_checkpoint(tmp_path / "w.pth")["state_dict"], build_state(), rtol=0, atol=0
    )


@BOTH_FORMATS
def test_another_type_is_named_and_its_code_does_not_run(tmp_path, is_zip):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for value, name in (
        (CreatesDirectory(), "mkdir"),
        (nn.ReLU(), "torch.nn.modules.activation.ReLU"),
    ):
        torch.save({"extra": value}, tmp_path / "w.pth", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(DataError, match=f"object of type .*{name},"):
            read_checkpoint(tmp_path / "w.pth")
    assert not (tmp_path / "executed").exists()


@given(fraction=st.floats(0, 0.999))
def test_a_truncated_legacy_file_is_reported_as_damaged(tmp_path_factory, fraction):
    path = tmp_path_factory.getbasetemp() / "truncated.pth"
    torch.save(build_state(), path, _use_new_zipfile_serialization=False)
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(DataError, match="damaged"):
        read_checkpoint(path)


def build_network(depth=2):
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth)))


def test_a_deeper_networks_file_is_refused_unless_its_keys_are_listed(tmp_path):
    source, model = build_network(3), Classifier(build_network())
    torch.save(source.state_dict(), tmp_path / "w.pt")
    with pytest.raises(DataError, match=r"model lacks: 2\.weight, 2\.bias.*unused_weights='2\*'"):
        load_weights(model, tmp_path / "w.pt", False)
    load_weights(model, tmp_path / "w.pt", False, ["2*"])
    assert model.network[1].weight.equal(source[1].weight)


def test_a_removed_head_is_named(tmp_path, capsys):
    torch.save(build_network().state_dict() | {"fc.weight": torch.ones(2, 3)}, tmp_path / "w.pt")
    load_weights(build_network(), tmp_path / "w.pt", False)
    assert "no such head: fc.weight" in capsys.readouterr().err


def test_a_shared_tensor_that_is_stored_once_loads(tmp_path):
    source, target = build_network(), build_network()
    for network in (source, target):
        network[1].weight = network[0].weight
    save_model(source, tmp_path / "w.safetensors")
    load_weights(Classifier(target), tmp_path / "w.safetensors", True)
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.LazyLinear(3)),
        lambda: torch.compile(build_network(1), backend="eager"),
    ],
)
def test_lazy_and_compiled_models_load_their_own_weights(tmp_path, build):
    source, target, x = Classifier(build()), Classifier(build()), torch.ones(2, 3)
    expected = source.network(x)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt", True)
    assert target.network(x).equal(expected)


def test_the_weights_of_an_unfinished_run_are_refused(train_objects):
    def fail(trainer):
        raise KeyError

    with pytest.raises(KeyError):
        train_objects(run_name="first", extension=[(fail, (2, "epoch"))])
    run = train_objects(run_name="second").run_directory
    with pytest.raises(DataError, match="status is 'failed'"):
        train_objects(weights=run.with_name("first"))
    assert train_objects(weights=run).log[0]["main/loss"] < train_objects().log[0]["main/loss"]


@pytest.fixture
def serve_responses(monkeypatch, tmp_path):
    """Gives a URL that answers with each (status, body) of a list in turn."""
    monkeypatch.setenv("IGNITE_TASKS_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "RETRY_DELAYS", (0, 0))
    pending = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = pending.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    def queue_responses(*responses):
        pending.extend(responses)
        return f"http://127.0.0.1:{server.server_port}/w.pth"

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield queue_responses
        server.shutdown()
    assert not pending


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([(200, b"")], "empty file"),
        ([(200, b"\n <!DOCTYPE html><p>Log in")], "HTML page"),
        ([(404, b"")], "404"),
        ([(503, b"")] * 3, "503"),
    ],
)
def test_a_failed_download_is_not_cached(serve_responses, responses, message):
    url = serve_responses(*responses, (200, b"weights"))
    with pytest.raises(DataError, match=message):
        cache.download(url)
    assert cache.download(url).read_bytes() == b"weights"


def test_a_503_is_retried_and_a_cached_page_is_replaced(serve_responses):
    url = serve_responses((503, b""), (200, b"weights"), (200, b"again"))
    assert cache.download(url).read_bytes() == b"weights"
    cache.download(url).write_bytes(b"<html>")
    assert cache.download(url).read_bytes() == b"again"
