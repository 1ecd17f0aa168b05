from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.neighbors import KNeighborsClassifier

from ignite_tasks.core.errors import DataError, RunError
from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.pcl import PCL, BackboneUnchanged, LinearProbe, SmallConvNet, svm, svm_report, voc
from ignite_tasks.pcl.knn import compute_knn_accuracy
from ignite_tasks.weights import load_weights


def test_average_precision():
    ranked = np.array([1, 0, 0, 1, 1])
    assert svm.compute_average_precision(ranked, -np.arange(5)) == pytest.approx(0.733333, abs=1e-5)
    assert svm.compute_average_precision(ranked, np.zeros(5)) == pytest.approx(0.6)


def test_svm_minimises_the_published_objective():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3))
    targets = x[:, 0] + rng.normal(size=40) > 0.5
    y, weights = np.where(targets, 1, -1), np.where(targets, 2, 1)

    def compute_objective(w):
        return w @ w / 2 + 0.5 * weights @ np.maximum(0, 1 - y * (x @ w[:3] + w[3])) ** 2

    w = minimize(compute_objective, np.zeros(4)).x
    scores = svm.compute_decision_scores(x, targets[:, None], x, 0.5, voc.POSITIVE_WEIGHT)
    assert scores[:, 0] == pytest.approx(x @ w[:3] + w[3], abs=1e-3)


def test_cost_is_chosen_on_held_out_samples():
    rng = np.random.default_rng(0)
    signs, nuisance = np.resize([1, -1], 90), 10 * rng.normal(size=90)
    x = np.stack([nuisance + signs, nuisance], axis=1)  # only a weak penalty cancels the nuisance
    assert svm.choose_cost(x, (signs > 0)[:, None], [1e-8, 10, 1e-7], 1) == 10


def test_knn_matches_scikit_learn():
    torch.manual_seed(0)
    bank, queries, labels = torch.randn(200, 5), torch.randn(600, 5), torch.randint(4, (200,))
    peer = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    predictions = torch.from_numpy(peer.fit(bank, labels).predict(queries))
    assert compute_knn_accuracy(bank, labels, queries, predictions) == 1
    assert compute_knn_accuracy(bank, labels, queries, predictions + 1) == 0


def test_low_shot_keeps_repeats():
    rows = voc.sample_low_shot_indices(
        np.array([[1, 1], [0, 0], [1, 1]], bool), 2, np.random.default_rng(0)
    )
    assert sorted(rows) == [0, 0, 2, 2]


def test_voc_lists(tmp_path):
    path = tmp_path / "cat_test.txt"
    path.write_bytes(b"\xef\xbb\xbf01  1\r\n02\t-1\r\n\r\n03  0\r\n")
    assert voc.read_class_list(path) == {"01": True, "02": False, "03": False}
    path.write_text("01 1\n02 yes\n")
    with pytest.raises(DataError, match="line 2"):
        voc.read_class_list(path)
    with pytest.raises(DataError, match="--set voc="):
        voc.VOCSplit(tmp_path, "test")


def test_report_never_fits_on_the_test_labels(tmp_path):
    def build_crops(labels):
        return CenterCrops(SimpleNamespace(classes=["a", "b"], labels=torch.tensor(labels)))

    features = torch.eye(2).repeat_interleave(2, 0)
    run = SimpleNamespace(rank=1, map=lambda data, *_: ((features, data.images.labels), []))
    scores = svm_report(run, build_crops([0, 0, 1, 1]), build_crops([1, 1, 0, 0]))
    assert (scores["svm/roc_auc"], scores["svm/f1"], scores["svm/map"]) == (0, 0, 0.5)


@pytest.fixture
def saved_checkpoint(tmp_path):
    model = PCL(SmallConvNet(width=2), mlp=True, negatives=6)
    for tensor in model.state_dict().values():
        tensor.add_(1 + torch.randint(3, tensor.shape))
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    path = tmp_path / "checkpoint_0199.pth.tar"
    torch.save({"epoch": 200, "arch": "resnet50", "optimizer": {}, "state_dict": state}, path)
    return model, path


def test_published_checkpoints_load(saved_checkpoint):
    source, path = saved_checkpoint
    same, shorter = (PCL(SmallConvNet(width=2), mlp=True, negatives=n) for n in (6, 4))
    for model in (same, shorter):
        load_weights(model, path, complete=True)
    torch.testing.assert_close(same.state_dict(), source.state_dict())
    torch.testing.assert_close(shorter.encoder_k.state_dict(), source.encoder_k.state_dict())


def test_probe_takes_the_backbone_and_keeps_it(saved_checkpoint):
    source, path = saved_checkpoint
    probe = LinearProbe(SmallConvNet(width=2), 128)
    load_weights(probe, path, complete=False)
    assert probe.network.fc.weight.std().item() == pytest.approx(0.01, rel=0.1)
    guard = BackboneUnchanged(probe)
    guard.initialize(None)
    probe.train()(torch.randn(4, 1, 8, 8), torch.arange(4))["loss"].backward()
    guard(None)
    torch.testing.assert_close(probe.get_backbone_state(), source.exported_weights())
    assert sum(p.grad is not None for p in probe.parameters()) == 2
    probe.network.layers[1].running_mean += 1
    with pytest.raises(RunError, match="running_mean"):
        guard(None)


@pytest.mark.parametrize("negatives", [6, 4])
def test_adapt_weights_drops_only_what_it_discards(negatives):
    checkpoint = PCL(
        SmallConvNet(width=2), mlp=True, negatives=6, mask_same_class=True
    ).state_dict()
    backbone = SmallConvNet(width=2).state_dict()
    models = (
        PCL(SmallConvNet(width=2), mlp=True, negatives=negatives, mask_same_image=False),
        PCL(SmallConvNet(width=2), mlp=True, negatives=negatives),
        LinearProbe(SmallConvNet(width=2), 3),
    )
    for model in models:
        expected = model.state_dict().keys()
        for state, prefix in ((checkpoint, ""), (checkpoint, "encoder_q."), (backbone, "")):
            assert model.adapt_weights(dict(state)).keys() == expected
            adapted = model.adapt_weights(state | {f"{prefix}extra.weight": torch.ones(1)})
            assert {key.split(".")[-2] for key in adapted.keys() - expected} == {"extra"}


def test_a_checkpoint_of_a_deeper_backbone_is_rejected(tmp_path):
    deeper = SmallConvNet(width=2)
    deeper.layers.append(torch.nn.Linear(32, 32))
    torch.save(PCL(deeper).state_dict(), tmp_path / "deeper.pt")
    for model in (PCL(SmallConvNet(width=2)), LinearProbe(SmallConvNet(width=2), 3)):
        with pytest.raises(DataError, match=r"the model lacks: \w+\.layers\.11\.weight"):
            load_weights(model, tmp_path / "deeper.pt", complete=False)


def test_wrong_weights_are_never_evaluated(tmp_path):
    torch.save({"encoder.weight": torch.ones(1)}, tmp_path / "other.pt")
    for model in (PCL(SmallConvNet(width=2)), LinearProbe(SmallConvNet(width=2), 3)):
        for name, message in ("other.pt", "lacks"), ("absent.pt", "does not exist"):
            with pytest.raises(DataError, match=message):
                load_weights(model, tmp_path / name, complete=False)
