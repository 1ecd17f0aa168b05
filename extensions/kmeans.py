"""faiss's k-means loop, with restarts distributed over the ranks and assignment on the device."""

import functools
import importlib.util
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ignite_tasks.core.errors import import_extra
from ignite_tasks.core.protocols import Run

MAX_POINTS_PER_CLUSTER = 1000
RESTART_SEED_STEP = 15486557  # as in faiss
MAX_SCORES_PER_CHUNK = {"cpu": 2**20, "cuda": 2**28}
MAX_TRITON_WIDTH = 256  # wider tiles exceed a GPU's shared memory
MIN_TRITON_CAPABILITY = (8, 0)  # Ampere
MIN_FAISS_CAPABILITY = (7, 0)  # Volta; the faiss-gpu wheel has no kernels for older GPUs
CENTROID_TOLERANCE = 1e-6  # relative; a GPU sums the same members in a varying order
FULL_SEARCH_THRESHOLD = 0.7  # above this fraction of moved centroids, a full search is as fast


class KMeansResult(NamedTuple):
    """The sum of squared distances, and the centroids on the CPU."""

    error: float
    centroids: Tensor


def select_backend(device: torch.device, width: int) -> str:
    """Return "triton", "faiss" or "torch": the search for `width`-dimensional points."""
    if device.type != "cuda":
        return "torch"
    capability = torch.cuda.get_device_capability(device)
    fits_kernel = width <= MAX_TRITON_WIDTH and capability >= MIN_TRITON_CAPABILITY
    if fits_kernel and importlib.util.find_spec("triton") is not None:
        return "triton"
    faiss = import_extra("faiss", "pcl")
    has_gpu_index = hasattr(faiss, "GpuIndexFlatL2") and faiss.get_num_gpus() > 0
    return "faiss" if has_gpu_index and capability >= MIN_FAISS_CAPABILITY else "torch"


def find_nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """Return the index of each point's nearest centroid."""
    backend = select_backend(points.device, points.shape[1])
    if backend == "triton":
        from extensions.kmeans_kernel import find_nearest_with_triton

        return find_nearest_with_triton(points, centroids)
    if backend == "faiss":
        return find_nearest_with_faiss(points, centroids)
    return find_nearest_with_torch(points, centroids)


def find_nearest_with_faiss(points: Tensor, centroids: Tensor) -> Tensor:
    """Search faiss's exact GPU index in float32, without copying the tensors to the host."""
    faiss = import_extra("faiss", "pcl")
    import_extra("faiss.contrib.torch_utils", "pcl")  # makes indexes accept tensors
    config = faiss.GpuIndexFlatConfig()
    config.device = points.get_device()
    with torch.cuda.device(config.device):  # faiss uses the current device's stream
        torch.cuda.empty_cache()  # faiss cannot allocate memory that torch has cached
        index = faiss.GpuIndexFlatL2(_get_faiss_resources(), points.shape[1], config)
        index.add(centroids.contiguous())
        return index.search(points.contiguous(), 1)[1][:, 0]


@functools.cache
def _get_faiss_resources() -> Any:
    resources = import_extra("faiss", "pcl").StandardGpuResources()
    resources.noTempMemory()  # a reserved arena would be unavailable to training
    return resources


def find_nearest_with_torch(points: Tensor, centroids: Tensor) -> Tensor:
    """Search by float32 matrix products, in chunks of points."""
    offsets = -0.5 * centroids.square().sum(1)
    chunk_size = max(256, MAX_SCORES_PER_CHUNK[points.device.type] // len(centroids))
    scores = (torch.addmm(offsets, chunk, centroids.T) for chunk in points.split(chunk_size))
    if points.is_cpu:  # NumPy's argmax is vectorised, and torch's is not
        return torch.from_numpy(np.concatenate([chunk.numpy().argmax(1) for chunk in scores]))
    return torch.cat([chunk.argmax(1) for chunk in scores])


def compute_squared_distances(points: Tensor, centroids: Tensor, assignments: Tensor) -> Tensor:
    """Return each point's squared distance to its assigned centroid."""
    return (points - centroids[assignments]).square_().sum(1)


class _IncrementalAssigner:
    """Implements the `DatasetAssign` interface of `faiss.contrib.clustering.kmeans`."""

    def __init__(self, points: Tensor) -> None:
        self._points = points
        self._previous: tuple[Tensor, Tensor, Tensor] | None = None

    def count(self) -> int:
        return len(self._points)

    def dim(self) -> int:
        return self._points.shape[1]

    def get_subset(self, indices: np.ndarray) -> Tensor:
        return self._points[torch.from_numpy(indices)]

    def assign_to(self, centroids: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
        assignments, distances = self._update_assignments(centroids)
        self._previous = centroids.clone(), assignments, distances
        sums = torch.zeros_like(centroids).index_add_(0, assignments, self._points)
        return assignments.cpu().numpy(), distances, sums

    def _update_assignments(self, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """A point whose centroid did not move can only be reassigned to a centroid that did."""
        if self._previous is None:
            return _assign_points(self._points, centroids)
        previous, assignments, distances = self._previous
        moved = (centroids - previous).abs().amax(1) > CENTROID_TOLERANCE * previous.abs().amax(1)
        if (moved_fraction := float(moved.float().mean())) > FULL_SEARCH_THRESHOLD:
            return _assign_points(self._points, centroids)
        if not moved_fraction:
            return assignments, distances
        moved_indices = moved.nonzero()[:, 0]
        candidates, candidate_distances = _assign_points(self._points, centroids[moved_indices])
        # No unmoved centroid is nearer to a point than the point's previous centroid was.
        is_closer = candidate_distances < distances
        unresolved = (moved[assignments] & ~is_closer).nonzero()[:, 0]
        assignments = moved_indices[candidates].where(is_closer, assignments)
        distances = candidate_distances.where(is_closer, distances)
        if len(unresolved):
            points = self._points[unresolved]
            assignments[unresolved], distances[unresolved] = _assign_points(points, centroids)
        return assignments, distances


def _assign_points(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    assignments = find_nearest(points, centroids)
    return assignments, compute_squared_distances(points, centroids, assignments)


def run_kmeans(
    points: Tensor, cluster_count: int, seed: int, restart: int = 0, iterations: int = 20
) -> KMeansResult:
    """Run Euclidean k-means from one random initialisation.

    Args:
        points: N x D, in float32. At most 1,000 per cluster are used.
        cluster_count: The number of centroids.
        seed: Selects the subset of `points`, which is the same for every `restart`.
        restart: Together with `seed`, selects the initial centroids.
        iterations: The number of Lloyd iterations.
    """
    clustering = import_extra("faiss.contrib.clustering", "pcl")
    if len(points) > (limit := MAX_POINTS_PER_CLUSTER * cluster_count):
        indices = np.random.default_rng(seed).permutation(len(points))[:limit]
        points = points[torch.from_numpy(indices)]
    restart_seed = (seed + 1 + restart * RESTART_SEED_STEP) % 2**32
    assigner = _IncrementalAssigner(points)
    with redirect_stdout(io.StringIO()):  # faiss prints even with verbose=False
        centroids, history = clustering.kmeans(
            cluster_count, assigner, iterations, restart_seed, verbose=False, return_stats=True
        )
    return KMeansResult(history[-1]["obj"], centroids.cpu())


def find_best_centroids(
    run: Run, points: Tensor, cluster_counts: Sequence[int], iterations: int, restarts: int
) -> list[Tensor]:
    """Return the best restart's centroids for each of `cluster_counts`. All ranks must call it."""
    jobs = [(index, restart) for index in range(len(cluster_counts)) for restart in range(restarts)]
    jobs.sort(key=lambda job: -cluster_counts[job[0]])  # concurrent jobs then take equally long
    best: dict[int, KMeansResult] = {}
    for start in range(0, len(jobs), run.world_size):
        run.raise_if_stopped()
        concurrent_jobs, local_result = jobs[start : start + run.world_size], None
        if run.rank < len(concurrent_jobs):
            index, restart = concurrent_jobs[run.rank]
            local_result = run_kmeans(points, cluster_counts[index], index, restart, iterations)
        for (index, _), result in zip(concurrent_jobs, run.gather(local_result)):
            if index not in best or result.error < best[index].error:
                best[index] = result
    return [best[index].centroids for index in range(len(cluster_counts))]
