"""The expert's update: Conv3d in `channels_last_3d` and bf16, under `torch.compile`."""

import torch
from torch.nn import functional

from benchmarks.peers import glore
from benchmarks.peers.steps import _run_updates
from benchmarks.timing import DEVICE, use_autocast


def train_conv3d(layout: str, batchsize: int, crop: int, clock: list[int], compile: bool) -> None:
    placement = {"device": DEVICE, "memory_format": torch.channels_last_3d}
    network = glore.plain_resnet(400, **glore.LAYOUTS[layout]).to(**placement)
    if compile:
        network.compile()
    clips = torch.randn(batchsize, 3, 8, crop, crop).to(**placement)
    labels = torch.randint(400, (batchsize,), device=DEVICE)
    compute_loss = use_autocast()(lambda: functional.cross_entropy(network(clips), labels))
    _run_updates(glore.build_sgd(network), compute_loss, clock)
