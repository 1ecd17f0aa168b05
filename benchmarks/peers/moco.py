"""MoCo with Lightning, bf16, channels-last and torchvision's views in the loader.

It omits ProtoNCE and shuffled BN. Its cluster refresh uses faiss's own k-kmeans.
"""

import copy
from pathlib import Path

import faiss
import lightning
import numpy as np
import torch
from torch.nn import functional
from torchvision import datasets, models
from torchvision.transforms import v2

from benchmarks.peers.clips import loader
from benchmarks.timing import BFLOAT16, DEVICE, ON_GPU, Stopwatch, print_mark, use_autocast

NORMALIZE_TRANSFORMS = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


def build_view_pairs(data: str) -> datasets.ImageFolder:
    view = v2.Compose(
        [
            v2.RandomResizedCrop(224, (0.2, 1)),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(13, (0.1, 2))], 0.5),
            v2.RandomHorizontalFlip(),
            *NORMALIZE_TRANSFORMS,
        ]
    )
    return datasets.ImageFolder(Path(data) / "train", lambda image: (view(image), view(image)))


def build_encoder() -> torch.nn.Module:
    network = models.resnet50(num_classes=128)
    network.fc = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.ReLU(), network.fc)
    return network.to(memory_format=torch.channels_last)


class MoCo(lightning.LightningModule):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.query, self.stopwatch = build_encoder(), stopwatch
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", functional.normalize(torch.randn(16384, 128)))

    def training_step(self, batch: list) -> torch.Tensor:
        first, second = (view.contiguous(memory_format=torch.channels_last) for view in batch[0])
        with torch.no_grad():
            torch._foreach_lerp_(list(self.key.parameters()), list(self.query.parameters()), 1e-3)
            keys = functional.normalize(self.key(second).float())
        queries = functional.normalize(self.query(first).float())
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T], 1)
        self.queue = torch.cat([self.queue[len(keys) :], keys])
        return functional.cross_entropy(logits / 0.2, torch.zeros_like(batch[1]))

    def on_train_batch_end(self, *_: object) -> None:
        self.stopwatch.observe()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.query.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)


def train(data: str, batchsize: int, workers: int, clock: list[int]) -> None:
    precision = "bf16-mixed" if BFLOAT16 else "32-true"
    trainer = lightning.Trainer(devices=1, precision=precision, benchmark=True, barebones=True)
    trainer.fit(
        MoCo(Stopwatch(*clock)), loader(build_view_pairs(data), batchsize, workers, shuffle=True)
    )


def fit_faiss_centroids(points: np.ndarray, count: int, restarts: int) -> np.ndarray:
    limits = {"max_points_per_centroid": 1000, "min_points_per_centroid": 1}
    kmeans = faiss.Kmeans(points.shape[1], count, niter=20, nredo=restarts, gpu=ON_GPU, **limits)
    kmeans.train(points)
    kmeans.assign(points)
    return kmeans.centroids


@torch.no_grad()
def refresh_clusters(data: str, batchsize: int, workers: int, clusters: list[int]) -> None:
    network = build_encoder().to(DEVICE).eval()
    center_crop = v2.Compose([v2.Resize(256), v2.CenterCrop(224), *NORMALIZE_TRANSFORMS])
    batches = loader(datasets.ImageFolder(Path(data) / "train", center_crop), batchsize, workers)
    print_mark("start")
    with use_autocast():
        parts = [network(x.to(DEVICE, memory_format=torch.channels_last)) for x, _ in batches]
    points = functional.normalize(torch.cat(parts).float()).cpu().numpy()
    for count in clusters:
        fit_faiss_centroids(points, count, restarts=5)
    print_mark("stop")
