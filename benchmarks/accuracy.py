"""Validation accuracy on real data over three seeds: the plain path beside the fast one.

Usage: python -m benchmarks.accuracy VIDEOS FASHION_MNIST YOUCOOK2_JSON
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.commands import time_our_command, time_training
from benchmarks.inputs import write_sentence_features

SEEDS = (0, 1, 2)
PLAIN = {"precision": "fp32", "compile": False, "cuda_graph": False}
FAST = {"precision": "bf16", "compile": "always", "cuda_graph": True}

CONV3D = """
from benchmarks.peers.glore import SLIM, plain_resnet

network = plain_resnet(len(dataset[0].classes), **SLIM, dropout=0.1)
network.load_state_dict(model.network.state_dict())
model = Classifier(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay)
"""
CUSTOM_VIDEOS = """
folder = VideoFolder({data!r})
train_set.folder = val_set.folder = folder
network.head = torch.nn.Linear(shape.width, len(folder.classes))
optimizer = build_optimizer(model, "adamw", lr, weight_decay=0.05)
"""
EXPLICIT_ATTENTION = """
from functools import partial
from benchmarks.peers import transformers

network.classify_clips = partial(transformers.classify_clips, network)
"""
FULL_SEARCH = """
from extensions import kmeans

kmeans.FULL_SEARCH_THRESHOLD = -1
"""
DEFAULT_COLLATE = """
for split in dataset:
    split.collate = torch.utils.data.default_collate
model.to(memory_format=torch.contiguous_format)
optimizer = torch.optim.Adam(model.parameters(), lr=lr)
"""
UNFOLDED_ATTENTION = """
from benchmarks.peers import hcn

model.forward = lambda *batch: hcn.compute_loss(network, *batch, smoothing)
"""
SMALL_HCN = {"width": 48, "heads": 2, "dropout": 0.1, "batchsize": 32, "lr": 3e-3}
SCORES = ("val/meteor", "val/knn_accuracy", "val/main/accuracy")


def iterate_comparisons(videos: str, images: str):
    """Yield each recipe with the extra source and the settings of its plain and fast paths."""
    yield (
        "demo",
        (CONV3D, PLAIN | {"data": videos, "epoch": 30}),
        ("", FAST | {"data": "prepared", "epoch": 30}),
    )
    yield (
        "demo_temporal",
        (CUSTOM_VIDEOS.format(data=videos) + EXPLICIT_ATTENTION, PLAIN),
        (CUSTOM_VIDEOS.format(data="prepared"), FAST),
    )
    yield "fashion_pcl", (FULL_SEARCH, PLAIN | {"data": images}), ("", FAST | {"data": images})
    margin = {"data": images, "mode": ["lmt", "lmt-fc"], "epoch": 3}
    yield "mnist_default", (DEFAULT_COLLATE, PLAIN | margin), ("", margin)
    captions = SMALL_HCN | {"data": "captions", "epoch": 8, "warm_up": 3}
    yield "youcook2_hcn", (UNFOLDED_ATTENTION, PLAIN | captions), ("", captions)


def measure_accuracy(directory: Path, recipe: str, extra_source: str, **settings) -> float:
    last = json.loads(
        (time_training(directory, recipe, extra_source, **settings)[1] / "log").read_text()
    )[-1]
    return 100 * next(last[key] for key in SCORES if key in last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, help="a labelled video directory")
    parser.add_argument("images", type=Path, help="the directory of Fashion-MNIST's files")
    parser.add_argument("captions", type=Path, help="YouCook2's annotations, or a part of them")
    options = parser.parse_args()
    videos, images = str(options.videos.absolute()), str(options.images.absolute())
    with tempfile.TemporaryDirectory() as name:
        time_our_command(directory := Path(name), "prepare", videos, "prepared")
        write_sentence_features(directory / "captions", options.captions)
        for recipe, *paths in iterate_comparisons(videos, images):
            for path, (extra_source, settings) in zip(("plain", "fast"), paths):
                scores = [
                    measure_accuracy(directory, recipe, extra_source, seed=seed, **settings)
                    for seed in SEEDS
                ]
                formatted = ", ".join(f"{score:.1f}" for score in scores)
                print(
                    f"{recipe}, {path}: {formatted} (mean {statistics.fmean(scores):.1f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
