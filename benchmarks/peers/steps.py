"""Plain, eager updates on a batch that is already on the device."""

import itertools

import torch
from torch.nn import functional

from benchmarks.peers import glore, hcn, transformers
from benchmarks.timing import DEVICE, Stopwatch, use_autocast


def _run_updates(optimizer: torch.optim.Optimizer, compute_loss, clock: list[int]) -> None:
    torch.backends.cudnn.benchmark = True
    stopwatch = Stopwatch(*clock)
    while True:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        stopwatch.observe()


def train_conv3d(layout: str, batchsize: int, crop: int, clock: list[int]) -> None:
    network = glore.plain_resnet(400, **glore.LAYOUTS[layout]).to(DEVICE)
    clips = torch.randn(batchsize, 3, 8, crop, crop, device=DEVICE)
    labels = torch.randint(400, (batchsize,), device=DEVICE)
    compute_loss = use_autocast()(lambda: functional.cross_entropy(network(clips), labels))
    _run_updates(glore.build_sgd(network), compute_loss, clock)


def train_explicit_attention(backbone: str, depth: int, batchsize: int, clock: list[int]) -> None:
    from ignite_tasks.temporal import Shape, TimeLoss, build_network, build_optimizer

    model = TimeLoss(build_network(backbone, 174, Shape(depth=depth), 0.1)).to(DEVICE)
    batch = (
        torch.randn(batchsize, 3, 8, 224, 224, device=DEVICE),
        torch.randint(174, (batchsize,), device=DEVICE),
        torch.randint(9, (batchsize, 7, 196), device=DEVICE),
    )
    compute_loss = use_autocast()(
        lambda: sum(transformers.compute_losses(model.network, *batch).values())
    )
    _run_updates(build_optimizer(model, "adamw", 1e-4, 0.05), compute_loss, clock)


def train_float32_hcn(data: str, batchsize: int, modes: list[int], clock: list[int]) -> None:
    network, dataset = hcn.build_network_and_dataset(data)
    rows = torch.arange(sum(clock) * batchsize).view(-1, batchsize) % len(dataset)
    batches = [
        dataset.collate([dataset[index, mode] for index in row])
        for row, mode in zip(rows.tolist(), itertools.cycle(modes))
    ]
    batches = iter(torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(DEVICE), batches))
    optimizer = torch.optim.Adam(network.to(DEVICE).parameters(), lr=1e-4, betas=(0.9, 0.98))
    _run_updates(optimizer, lambda: hcn.compute_loss(network, *next(batches)), clock)
