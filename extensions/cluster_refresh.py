"""Clusters the training set before each epoch, for a model that learns from prototypes."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from extensions import kmeans
from extensions.extension import PRIORITY_EDITOR, Extension
from ignite_tasks.core.errors import DataError, RunError, UserError, import_extra, print_note
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.core.tensors import build_loaded_mask

UNASSIGNED = -1
MIN_POINTS_PER_CLUSTER = 10
POINT_TOLERANCE = 1e-6  # unit vectors within this distance differ only by rounding


class Clustering(NamedTuple):
    """The result of k-means for one number of clusters.

    Args:
        assignments: The cluster of each training sample, or UNASSIGNED if it could not be read.
        prototypes: The centroids, normalised to unit length.
        concentrations: The temperature of each cluster.
    """

    assignments: Tensor
    prototypes: Tensor
    concentrations: Tensor


class ClusteredModel(Protocol):
    """The members that ClusterRefresh requires of the model.

    Attributes:
        temperature: The mean to which the concentrations are scaled.
    """

    temperature: float

    def embed(self, *batch: Any) -> Tensor:
        """Return a unit vector for each sample of a batch of ClusterRefresh's dataset."""

    def reserve_clusters(self, counts: Sequence[int], samples: int) -> None:
        """Allocate the buffers that `set_clusters` fills. It is called before the first update.

        Args:
            counts: The number of clusters of each clustering.
            samples: The number of training samples.
        """

    def set_clusters(self, clusterings: Sequence[Clustering]) -> None:
        """Copy the clusters into the buffers in place, because a CUDA graph reads those buffers.

        Args:
            clusterings: One entry for each of the `counts` given to `reserve_clusters`.
        """


def compute_spreads(points: Tensor, centroids: Tensor, assignments: Tensor) -> Tensor:
    """Return mean distance / ln(size + 10), or the maximum of that for identical members."""
    count = len(centroids)
    sizes = assignments.bincount(minlength=count)
    distances = kmeans.compute_squared_distances(points, centroids, assignments).sqrt()
    values = assignments.bincount(distances, count) / sizes.clamp_min(1) / (sizes + 10).log()
    # Members are compared with each other, because splitting a cluster perturbs its centroid.
    rows = torch.arange(len(points))
    representatives = torch.zeros_like(sizes).scatter_reduce_(0, assignments, rows, "amax")
    is_distinct = (
        kmeans.compute_squared_distances(points, points[representatives], assignments)
        > POINT_TOLERANCE**2
    )
    has_spread = assignments[is_distinct].bincount(minlength=count) > 0
    return values.where(has_spread, values[has_spread].max() if has_spread.any() else 1.0)


def compute_concentrations(spreads: Tensor, temperature: float) -> Tensor:
    """Clip `spreads` to their 10th and 90th percentiles, and scale their mean to `temperature`."""
    clipped = spreads.clamp(spreads.quantile(0.1), spreads.quantile(0.9))
    return clipped * (temperature / clipped.mean())


class ClusterRefresh(Extension):
    """Embeds the training set before each epoch, runs k-means and gives the model the clusters.

    The model implements ClusteredModel. The `cluster/*` statistics of a refresh are logged with the
    epoch that trains on its clusters.

    Args:
        dataset: The training samples in the training set's order, without augmentation.
        clusters: The number of clusters of each clustering. An empty list disables the extension.
        warmup: The number of epochs before the first clustering.
        iterations: The number of k-means iterations per restart.
        restarts: The number of random initialisations, of which the best is kept.
        batchsize: The batch size for embedding. None uses that of training.
    """

    priority = PRIORITY_EDITOR
    read_only = True
    reads_checkpoints = False

    def __init__(
        self,
        dataset: Any,
        clusters: Sequence[int],
        warmup: int = 0,
        iterations: int = 20,
        restarts: int = 5,
        batchsize: int | None = None,
    ) -> None:
        self.dataset, self.clusters, self.warmup = dataset, list(clusters or ()), warmup
        self.iterations, self.restarts, self.batchsize = iterations, restarts, batchsize
        if not all(isinstance(count, int) and count >= 2 for count in self.clusters):
            raise UserError(f"ClusterRefresh: clusters must be integers >= 2, got {clusters=}.")
        limits = ("iterations", iterations, 1), ("restarts", restarts, 1), ("warmup", warmup, 0)
        for name, value, minimum in limits:
            if value < minimum:
                raise UserError(f"ClusterRefresh: {name} must be >= {minimum}, got {name}={value}.")
        self._state: dict[str, Any] = {}

    def initialize(self, trainer: Trainer) -> None:
        if not self.clusters:
            return
        self._check_settings(trainer)
        model = cast(ClusteredModel, trainer.model)
        model.reserve_clusters(self.clusters, len(self.dataset))
        if self._state.get("clusters") != self.clusters or trainer.epoch < self.warmup:
            self._state = {}  # `clusters` or `warmup` has changed since the snapshot
        if self._state:
            model.set_clusters([Clustering(*fields) for fields in self._state["clusterings"]])
        self(trainer)

    def _check_settings(self, trainer: Trainer) -> None:
        import_extra("faiss", "pcl")
        sample_count, largest = len(self.dataset), max(self.clusters)
        if sample_count != len(trainer.train_set):
            raise UserError(
                f"ClusterRefresh: dataset has {sample_count} samples, but the training set has "
                f"{len(trainer.train_set)}. Both must have the same samples in the same order."
            )
        self._check_sample_count(sample_count)
        if trainer.rank == 0 and sample_count < MIN_POINTS_PER_CLUSTER * largest:
            print_note(
                f"{sample_count} samples are too few for {largest} clusters: k-means needs at "
                f"least {MIN_POINTS_PER_CLUSTER} per cluster to be stable. Lower `clusters`."
            )
        # --check shortens max_epoch, so the comparison says nothing about the real run.
        if trainer.rank == 0 and not trainer.is_check and self.warmup >= trainer.max_epoch:
            print_note(
                f"This run ends after epoch {trainer.max_epoch}, within warmup={self.warmup}, "
                "so it never clusters."
            )

    def _check_sample_count(self, sample_count: int) -> None:
        if sample_count < max(self.clusters):
            raise DataError(
                f"{sample_count} samples cannot form {max(self.clusters)} clusters. Lower "
                f"`clusters`, preferably to {max(2, sample_count // MIN_POINTS_PER_CLUSTER)}."
            )

    def observe(self, trainer: Trainer) -> None:
        if self._state.get("iteration") == trainer.iteration - 1:
            trainer.observation.update(self._state["figures"])

    def trigger(self, trainer: Trainer) -> bool:
        is_stale = trainer.epoch >= self.warmup and trainer.epoch != self._state.get("epoch")
        return is_stale and bool(self.clusters) and not trainer.done

    def __call__(self, trainer: Trainer) -> None:
        if not self.trigger(trainer):
            return
        start_time, model = time.perf_counter(), cast(ClusteredModel, trainer.model)
        points, is_readable = self._embed_dataset(trainer)
        device_points = points.to(trainer.device)
        all_centroids = kmeans.find_best_centroids(
            trainer, device_points, self.clusters, self.iterations, self.restarts
        )
        clusterings, objective, empty_count = [], 0.0, 0
        for centroids in all_centroids:
            nearest = kmeans.find_nearest(device_points, centroids.to(trainer.device)).cpu()
            assignments = torch.full(is_readable.shape, UNASSIGNED).masked_scatter_(
                is_readable, nearest
            )
            phi = compute_concentrations(
                compute_spreads(points, centroids, nearest), model.temperature
            )
            clusterings.append(Clustering(assignments, functional.normalize(centroids), phi))
            objective += float(kmeans.compute_squared_distances(points, centroids, nearest).mean())
            empty_count += len(centroids) - len(nearest.unique())
        model.set_clusters(clusterings)
        self._state = {
            "epoch": trainer.epoch,
            "iteration": trainer.iteration,
            "clusters": self.clusters,
            "clusterings": [list(clustering) for clustering in clusterings],
            "figures": {
                "cluster/objective": objective / len(all_centroids),
                "cluster/empty": empty_count,
                "cluster/elapsed_time": time.perf_counter() - start_time,
            },
        }

    def _embed_dataset(self, trainer: Trainer) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the is_readable samples, and a mask of those samples."""
        points, failures = trainer.map(
            self.dataset, lambda model, *batch: model.embed(*batch), self.batchsize
        )
        self._check_sample_count(len(points))
        if not points.isfinite().all():
            raise RunError("The embeddings to cluster are not finite. Try a lower learning rate.")
        return points.float(), build_loaded_mask(len(self.dataset), failures)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
