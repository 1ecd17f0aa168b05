"""PCL ResNet-50 from JPEG files against Lightning, and its clustering against faiss."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.commands import WORKERS, time_our_update, time_peer, time_peer_update, time_training
from benchmarks.inputs import Inputs, write_photo_dataset
from benchmarks.peers import moco
from benchmarks.timing import DEVICE, ON_GPU, Row, time_call
from extensions import kmeans
from ignite_tasks.data.image_folder import ImageFolders
from ignite_tasks.pcl import ViewPairs

BATCHSIZE, IMAGES, CLOCK = (256, 64_000, (100, 100)) if ON_GPU else (16, 128, (2, 3))
POINTS_AND_CLUSTERS = [(10_000, 200), (1_281_167, 100_000) if ON_GPU else (50_000, 2_500)]
LOADED_IMAGES = 128
REFRESH = """
class InitializeMark(Observer):
    def __init__(self, name, priority):
        self.name, self.priority = name, priority

    def initialize(self, trainer):
        print_mark(self.name)


extension += [InitializeMark("start", 1000), InitializeMark("stop", 150), FirstUpdate(0)]
"""


def run_suite(inputs: Inputs):
    directory, data = inputs.directory, write_photo_dataset(inputs.directory / "data", IMAGES)
    shared = {"data": data, "batchsize": BATCHSIZE}
    clusters = [IMAGES // cluster_size for cluster_size in (48, 24, 12)]
    settings = shared | {"warmup": 0, "clusters": clusters} | inputs.settings
    yield Row(
        f"ResNet-50 update from files, batch {BATCHSIZE}",
        time_peer_update(directory, "moco.train", CLOCK, workers=WORKERS, **shared),
        time_our_update(directory, "imagenet_pcl_v2", "", CLOCK, **settings),
        "2x" * ON_GPU,
    )
    datasets = moco.build_view_pairs(data), ViewPairs(ImageFolders(data).split("train"))
    yield Row("Loader: the two views of an image", *map(_time_loading, datasets))
    all_marks = (
        time_peer(directory, "moco.refresh_clusters", workers=WORKERS, clusters=clusters, **shared),
        time_training(directory, "imagenet_pcl_v2", REFRESH, **settings)[0],
    )
    yield Row(
        f"Cluster refresh, {IMAGES} images",
        *(marks["stop"] - marks["start"] for marks in all_marks),
    )
    for count, clusters in POINTS_AND_CLUSTERS:
        yield from _measure_clustering(count, clusters)


def _time_loading(dataset) -> float:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    total_seconds = sum(time_call(dataset.__getitem__, index)[0] for index in range(LOADED_IMAGES))
    torch.set_num_threads(thread_count)
    return total_seconds / LOADED_IMAGES


def find_nearest_in_float32(points: Tensor, centroids: Tensor) -> Tensor:
    offsets = -0.5 * centroids.square().sum(1)
    parts = points.split(4096)
    return torch.cat([torch.addmm(offsets, part, centroids.T).argmax(1) for part in parts])


def _compute_objective(points: Tensor, centroids: Tensor) -> float:
    assignments = find_nearest_in_float32(points, centroids)
    return float(kmeans.compute_squared_distances(points, centroids, assignments).mean())


def _measure_clustering(count: int, clusters: int):
    torch.manual_seed(0)
    centres = torch.randn(1000, 128)
    points = normalize(centres[torch.randint(1000, (count,))] + torch.randn(count, 128)).to(DEVICE)
    kmeans.run_kmeans(points, clusters, seed=0, iterations=1)  # imports and compiles
    size = f"{count:,} x 128 into {clusters:,}"
    times = [
        min(time_call(implementation, points, points[:clusters])[0] for _ in range(3))
        for implementation in (find_nearest_in_float32, kmeans.find_nearest)
    ]
    yield Row(f"Assignment, {size}", *times, "8x" * (clusters == 100_000))

    def fit_our_centroids() -> Tensor:
        centroids = kmeans.run_kmeans(points, clusters, seed=0).centroids.to(DEVICE)
        kmeans.find_nearest(points, centroids)
        return centroids

    peer_seconds, peer_centroids = time_call(
        moco.fit_faiss_centroids, points.cpu().numpy(), clusters, 1
    )
    our_seconds, our_centroids = time_call(fit_our_centroids)
    yield Row(f"k-means against faiss, {size}", peer_seconds, our_seconds)
    peer_objective = _compute_objective(points, torch.from_numpy(peer_centroids).to(DEVICE))
    ratio = _compute_objective(points, our_centroids) / peer_objective
    yield f"Objective for {size}: {ratio - 1:+.2%} against faiss's."
