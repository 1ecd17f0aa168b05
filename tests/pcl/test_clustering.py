import os
import subprocess
import sys
from types import SimpleNamespace

import faiss
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from torch.nn.functional import normalize

from extensions import ClusterRefresh, kmeans
from extensions.cluster_refresh import compute_concentrations, compute_spreads
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Failure
from ignite_tasks.pcl import PCL, SmallConvNet


def build_unit_vectors(*degrees):
    angles = torch.tensor(degrees).float().deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def build_stub_trainer(points, failed=(), **overrides):
    """A trainer on one rank, whose embeddings are `points`."""
    values = {
        "model": PCL(SmallConvNet(width=2), dimensions=points.shape[1], negatives=4),
        "train_set": range(len(points) + len(failed)),
        "map": lambda *_: (points, [Failure(key, "", "") for key in failed]),
        "gather": lambda value: [value],
        "raise_if_stopped": lambda: None,
        "device": torch.device("cpu"),
        "rank": 0,
        "world_size": 1,
        "epoch": 0,
        "iteration": 0,
        "max_epoch": 2,
        "done": False,
        "is_check": False,
    }
    return SimpleNamespace(**values | overrides)


def test_concentration_check_values():
    points = build_unit_vectors(-10, 10, 70, 90, 110, 150, 170, 190, 210, 270)
    centroids = torch.stack([part.mean(0) for part in points.split([2, 3, 4, 1])])
    spread = compute_spreads(points, centroids, torch.tensor([0, 0, 1, 1, 1, 2, 2, 2, 2, 3]))
    assert spread.tolist() == pytest.approx([0.069881, 0.094274, 0.130167, 0.130167], abs=1e-5)
    phi = compute_concentrations(spread, 0.2)
    assert phi.tolist() == pytest.approx([0.143025, 0.174659, 0.241158, 0.241158], abs=1e-5)
    limits = phi[[0, 3]] * spread[1] / phi[1]  # the second value is not clipped
    assert limits.tolist() == pytest.approx([0.077199, 0.130167], abs=1e-5)


def test_zero_spread():
    points, assignments = build_unit_vectors(0, 0, 80, 100), torch.tensor([0, 0, 1, 1])
    centroids = build_unit_vectors(0.1, 90, 180)
    assert len(compute_spreads(points, centroids, assignments).unique()) == 1
    singletons = compute_spreads(centroids, centroids, torch.arange(3))
    assert compute_concentrations(singletons, 0.2).tolist() == pytest.approx([0.2] * 3)


@given(st.lists(st.integers(0, 5), min_size=4, max_size=20))
def test_repeated_points_give_usable_prototypes(positions):
    trainer = build_stub_trainer(build_unit_vectors(*(50 * position for position in positions)))
    ClusterRefresh(trainer.train_set, [4], iterations=3, restarts=1).initialize(trainer)
    phi = trainer.model.concentrations
    assert phi.min() > 0.01
    assert phi.mean().item() == pytest.approx(0.2)
    assert trainer.model.prototypes.isfinite().all()


def test_refresh_skips_unreadable_samples_and_fills_in_place():
    trainer = build_stub_trainer(build_unit_vectors(-10, 10, 80, 100, 170, 190), failed=[2])
    refresh = ClusterRefresh(trainer.train_set, [3], warmup=1)
    refresh.initialize(trainer)
    assignments = trainer.model.assignments
    assert (assignments == -1).all()
    trainer.epoch = 1
    refresh(trainer)
    clusters = assignments[0]
    assert clusters[2] == -1
    expected = build_unit_vectors(0, 0, 90, 90, 180, 180)
    torch.testing.assert_close(trainer.model.prototypes[clusters[clusters >= 0]], expected)
    trainer.iteration, trainer.observation = 1, {}
    refresh.observe(trainer)
    assert trainer.observation["cluster/objective"] == pytest.approx(0.030154, abs=1e-5)  # sin² 10°
    assert trainer.observation["cluster/empty"] == 0

    resumed = build_stub_trainer(torch.zeros(7, 2), epoch=1, map=None)
    restored = ClusterRefresh(resumed.train_set, [3], warmup=1)
    restored.load_state_dict(refresh.state_dict())
    restored.initialize(resumed)
    assert resumed.model.assignments.equal(assignments)


def test_messages_before_training(capsys):
    trainer = build_stub_trainer(torch.eye(30), map=None)
    with pytest.raises(UserError, match="30 samples cannot form 31 clusters"):
        ClusterRefresh(range(30), [2, 31], warmup=1).initialize(trainer)
    ClusterRefresh(range(30), [4], warmup=2).initialize(trainer)
    notes = capsys.readouterr().err
    assert "few for 4 clusters" in notes
    assert "never clusters" in notes


def test_a_check_does_not_report_that_the_run_never_clusters(capsys):
    trainer = build_stub_trainer(torch.eye(30), map=None, is_check=True)
    ClusterRefresh(range(30), [3], warmup=2).initialize(trainer)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("device", "capability", "width", "has_triton", "faiss_gpu_count", "expected"),
    [
        ("cpu", (9, 0), 128, True, 1, "torch"),
        ("cuda", (8, 0), 256, True, 1, "triton"),
        ("cuda", (8, 0), 257, True, 1, "faiss"),
        ("cuda", (7, 5), 128, True, 1, "faiss"),
        ("cuda", (9, 0), 128, False, 1, "faiss"),
        ("cuda", (7, 5), 128, True, 0, "torch"),
        ("cuda", (7, 5), 128, True, None, "torch"),  # faiss-cpu
        ("cuda", (6, 1), 128, True, 1, "torch"),
    ],
)
def test_backend_selection(
    monkeypatch, device, capability, width, has_triton, faiss_gpu_count, expected
):
    stub_faiss = SimpleNamespace()
    if faiss_gpu_count is not None:
        stub_faiss = SimpleNamespace(GpuIndexFlatL2=None, get_num_gpus=lambda: faiss_gpu_count)
    monkeypatch.setitem(sys.modules, "faiss", stub_faiss)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(kmeans.importlib.util, "find_spec", lambda name: has_triton or None)
    assert kmeans.select_backend(torch.device(device), width) == expected


@pytest.mark.skipif(not hasattr(faiss, "GpuIndexFlatL2"), reason="needs faiss-gpu")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_wide_points_are_assigned_by_a_faiss_index(monkeypatch, device):
    """Without a GPU, faiss's CPU index replaces the GPU index, whose interface it shares."""
    if device == "cpu":
        monkeypatch.setattr(kmeans, "select_backend", lambda device, width: "faiss")
        monkeypatch.setattr(kmeans, "_get_faiss_resources", lambda: None)
        monkeypatch.setattr(faiss, "GpuIndexFlatL2", lambda _, width, __: faiss.IndexFlatL2(width))
    monkeypatch.delattr(kmeans, "find_nearest_with_torch")
    points, centroids = torch.randn(300, 500, device=device).T, torch.randn(40, 300, device=device)
    distances = torch.cdist(points.double(), centroids.double())
    selected = distances.gather(1, kmeans.find_nearest(points, centroids)[:, None])[:, 0]
    torch.testing.assert_close(selected, distances.amin(1), rtol=1e-5, atol=0)
    errors = [kmeans.run_kmeans(points, 40, 0, iterations=count).error for count in (1, 10)]
    assert errors[1] < 0.7 * errors[0]


def test_objective_matches_faiss_kmeans():
    torch.manual_seed(0)
    points = normalize(torch.randn(2000, 8))
    (centroids,) = kmeans.find_best_centroids(build_stub_trainer(points), points, [20], 20, 5)
    results = [kmeans.run_kmeans(points, 20, 0, restart) for restart in range(5)]
    assert len({result.error for result in results}) == 5
    assert centroids.equal(min(results, key=lambda result: result.error).centroids)
    reference = faiss.Kmeans(8, 20, niter=20, nredo=5, seed=0, max_points_per_centroid=1000)
    reference.train(points.numpy())
    our_error, reference_error = (
        torch.cdist(points, candidate).amin(1).square().sum().item()
        for candidate in (centroids, torch.from_numpy(reference.centroids))
    )
    assert our_error == pytest.approx(reference_error, rel=0.01)


def test_large_sets_are_subsampled():
    points = torch.tensor([[-1.0], [1.0], [99.0], [101.0]]).repeat(2000, 1)
    assert min(kmeans.run_kmeans(points, 2, 0, n).error for n in range(3)) == pytest.approx(
        2000, rel=0.01
    )


KERNEL_CHECK = """
import sys, torch
from extensions.kmeans_kernel import find_nearest_with_triton
torch.manual_seed(0)
for scale, width in (1, 128), (1e6, 5):
    points, centroids = (scale * torch.randn(n, width, device=sys.argv[1]) for n in (200, 150))
    distances = torch.cdist(points, centroids)
    chosen = distances.gather(1, find_nearest_with_triton(points, centroids)[:, None])[:, 0]
    torch.testing.assert_close(chosen, distances.amin(1), rtol=2e-3, atol=0)
"""


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_fused_kernel(device):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    subprocess.run([sys.executable, "-c", KERNEL_CHECK, device], cwd=ROOT, env=env, check=True)


@pytest.mark.parametrize(
    ("count", "clusters", "width"), [(3000, 300, 16), (500, 7, 2), (60, 50, 3)]
)
def test_searching_only_moved_centroids_gives_the_full_searchs_fit(
    monkeypatch, count, clusters, width
):
    torch.manual_seed(0)
    points = torch.randn(count, width)
    comparison_counts = []

    def count_comparisons(points, centroids):
        comparison_counts.append(len(points) * len(centroids))
        return kmeans.find_nearest_with_torch(points, centroids)

    monkeypatch.setattr(kmeans, "find_nearest", count_comparisons)
    incremental, comparison_count = (
        kmeans.run_kmeans(points, clusters, 0, iterations=40),
        sum(comparison_counts),
    )
    monkeypatch.setattr(kmeans, "FULL_SEARCH_THRESHOLD", -1)
    torch.testing.assert_close(incremental, kmeans.run_kmeans(points, clusters, 0, iterations=40))
    assert comparison_count < 0.7 * 40 * count * clusters
