"""The clusters of a trained encoder, as files to look at and as the answer of `predict`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extensions import kmeans
from extensions.pictures import draw_contact_sheet, save_picture, write_figure
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.csv_files import write_csv
from ignite_tasks.core.errors import DataError, UserError, print_note
from ignite_tasks.core.protocols import Run
from ignite_tasks.core.tensors import build_loaded_mask, hash_weights, save_checkpoint
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.inference.sample_frames import read_sample_frames
from ignite_tasks.pcl.prediction import features_of_file

ITERATIONS, RESTARTS = 20, 5
MAX_SHEETS, IMAGES_PER_SHEET = 200, 32
MAX_OVERVIEW_CLUSTERS, OVERVIEW_IMAGES = 60, 4
MAX_IMAGES_FOR_PREDICT = 20_000  # above this, `predict` leaves the clustering to `evaluate`


class ClusterReport:
    """Runs k-means on the final embeddings. Its methods are an experiment's functions.

    The clusters are numbered by descending size. They are not those of the last epoch, which
    ClusterRefresh computed from earlier weights.

    Args:
        dataset: The images, without augmentation. It has a `model_input` method.
        clusters: The experiment's numbers of clusters. The first one is used.
    """

    def __init__(self, dataset: Any, clusters: Sequence[int]) -> None:
        self.dataset, self.cluster_count = dataset, next(iter(clusters or ()), None)
        self._centroids: Tensor | None = None
        self._has_searched = False

    def evaluate(self, run: Run) -> dict[str, float]:
        """Write clusters.csv, embeddings.npy, clusters.png and a sheet for each cluster.

        Args:
            run: Provides the model and the output paths.
        """
        keys, embeddings, centroids = self._cluster_images(run)
        assignments = kmeans.find_nearest_with_torch(embeddings, centroids)
        distances = kmeans.compute_squared_distances(embeddings, centroids, assignments).sqrt()
        if run.rank == 0:
            adapter = DatasetAdapter(self.dataset)
            rows = zip(
                map(adapter.describe, keys),
                assignments.tolist(),
                (round(distance, 6) for distance in distances.tolist()),
            )
            write_csv(run.output("clusters.csv"), ("path", "cluster", "distance"), rows)
            with write_atomically(run.output("embeddings.npy")) as path, path.open("wb") as file:
                np.save(file, embeddings.numpy())
            members: list[list[int]] = [[] for _ in centroids]
            order = distances.argsort(stable=True)
            for row, cluster in zip(order.tolist(), assignments[order].tolist()):
                members[cluster].append(keys[row])
            _save_sheets(run, adapter, members)
        objective = distances.square().mean().item()
        return {"images": len(keys), "clusters": len(centroids), "cluster/objective": objective}

    def predict(self, run: Run, path: Path) -> dict[str, Any]:
        """Return the image's `cluster`, its `distance` from the centroid, and its `features`.

        Args:
            run: Provides the model and the stored centroids.
            path: The image file.
        """
        result = features_of_file(self.dataset, run, path)
        if not self._has_searched:
            self._centroids, self._has_searched = self._load_centroids(run), True
        if self._centroids is None:
            return result
        model: Any = run.model
        with run.autocast():
            embedding = model.embed(self.dataset.model_input(run, path)).float().cpu()
        distance, cluster = (self._centroids - embedding).norm(dim=1).min(0)
        return {"cluster": int(cluster), "distance": float(distance), **result}

    def _load_centroids(self, run: Run) -> Tensor | None:
        """Those that `evaluate` has stored for these weights, or else new ones."""
        if self.cluster_count is None:
            return None
        if (path := run.output("centroids.pt")).exists():
            stored = torch.load(path, weights_only=True)
            if stored["weights"] == hash_weights(run.model):
                return stored["centroids"]
        with suppress(DataError):  # the training images are absent, or too few
            if self.cluster_count <= len(self.dataset) <= MAX_IMAGES_FOR_PREDICT:
                print_note(f"Clustering the {len(self.dataset):,} training images first.")
                return self._cluster_images(run)[2]
        print_note("These weights have no clusters yet. `evaluate` computes them from the images.")
        return None

    def _cluster_images(self, run: Run) -> tuple[list[int], Tensor, Tensor]:
        """Return the readable images' keys, their embeddings and the centroids, which it stores."""
        if (count := self.cluster_count) is None:
            raise UserError("`clusters` is empty. Give a number of clusters: --set clusters=20")
        embeddings, failures = run.map(self.dataset, lambda model, *batch: model.embed(*batch))
        if len(embeddings) < count:
            raise DataError(f"{len(embeddings)} images cannot form {count} clusters.")
        if not embeddings.isfinite().all():
            raise DataError("The embeddings are not finite, so they cannot be clustered.")
        embeddings = embeddings.float()
        points = embeddings.to(run.device)
        (centroids,) = kmeans.find_best_centroids(run, points, [count], ITERATIONS, RESTARTS)
        sizes = kmeans.find_nearest_with_torch(embeddings, centroids).bincount(minlength=count)
        centroids = centroids[sizes.argsort(descending=True, stable=True)[: sizes.count_nonzero()]]
        if run.rank == 0:
            content = {"centroids": centroids, "weights": hash_weights(run.model)}
            save_checkpoint(run.output("centroids.pt"), content)
        keys = build_loaded_mask(len(self.dataset), failures).nonzero()[:, 0].tolist()
        return keys, embeddings, centroids


def _save_sheets(run: Run, adapter: DatasetAdapter, members: list[list[int]]) -> None:
    """`members` has the keys of each cluster, from the nearest to its centroid to the farthest."""
    directory = run.output("clusters")
    directory.mkdir(exist_ok=True)
    for old_sheet in directory.glob("cluster_*.png"):
        old_sheet.unlink()
    if len(members) > MAX_SHEETS:
        print_note(f"Only the {MAX_SHEETS} largest of {len(members):,} clusters get a sheet.")
    strips, captions = [], []
    for cluster, keys in enumerate(members[:MAX_SHEETS]):
        ranks = np.linspace(0, len(keys) - 1, min(len(keys), IMAGES_PER_SHEET)).round().astype(int)
        images: list[Any] = [read_sample_frames(adapter, keys[r], run.device) for r in ranks]
        if not images or images[0] is None:
            continue
        names = [os.path.basename(adapter.describe(keys[rank])) for rank in ranks]
        title = (
            f"Cluster {cluster}: {len(images)} of {len(keys):,} images, from the most typical to "
            "the least"
        )
        sheet = draw_contact_sheet(images, names, title)
        write_figure(directory / f"cluster_{cluster:03}.png", sheet)
        if cluster < MAX_OVERVIEW_CLUSTERS:
            strips.append(torch.cat(images[:: max(1, len(images) // OVERVIEW_IMAGES)]))
            captions.append(f"Cluster {cluster}: {len(keys):,} images")
    if strips:
        strips = [strip[:OVERVIEW_IMAGES] for strip in strips]
        title = f"The {len(strips)} largest of {len(members):,} clusters"
        save_picture(run, "clusters", draw_contact_sheet(strips, captions, title))
