"""Random experiments equal a plain loop, under random loaders, splits, ranks and stops."""

import random
from pathlib import Path

import pytest
import torch
from plain_loop import list_batch_indices, run_experiment_file, seed_update, split_rows
from support import read_checkpoint, read_log, run_on_ranks
from torch.nn.functional import cross_entropy

EXPERIMENT = Path(__file__).with_name("random_experiment.py")


def compute_loss_sum(names, rows):
    return cross_entropy(
        names.network(names.x[rows]), names.y[rows], names.class_weights, reduction="sum"
    )


def compute_weight_sum(names, rows):
    labels = names.y[rows][names.y[rows] >= 0]
    return len(labels) if names.class_weights is None else names.class_weights[labels].sum()


def train_plainly(names, world_size, accumulate):
    """Returns each epoch's validation loss."""
    if not (names.has_bn or names.has_dropout):  # only these see how a batch is split
        world_size = accumulate = 1
    train_rows, val_rows, iteration, losses = (
        torch.tensor(names.train_rows),
        torch.arange(60, 80),
        0,
        [],
    )
    for epoch in range(names.epoch):
        names.model.train()
        for rows in train_rows[list_batch_indices(len(train_rows), names.batchsize, epoch)]:
            names.optimizer.zero_grad()
            for rank, shard in enumerate(split_rows(rows, world_size)):
                seed_update(iteration, rank)
                buffers = [buffer.clone() for buffer in names.model.buffers()]
                for part in split_rows(shard, accumulate):
                    (compute_loss_sum(names, part) / compute_weight_sum(names, rows)).backward()
                for buffer, value in zip(names.model.buffers(), buffers if rank else ()):
                    buffer.copy_(value)  # rank 0's statistics are the ones that count
            names.optimizer.step()
            iteration += 1
            if names.scheduler_unit == "iteration":
                names.scheduler.step()
            if iteration == 4:
                names.flip_freezing(None)
        if names.scheduler_unit == "epoch":
            names.scheduler.step()
        names.model.eval()
        losses.append(
            (compute_loss_sum(names, val_rows) / compute_weight_sum(names, val_rows)).item()
        )
    return losses


@pytest.mark.parametrize(
    "case", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 30))]
)
def test_a_random_experiment_equals_its_plain_loop(case, tmp_path):
    rng = random.Random(1000 + case)
    world_size, accumulate = rng.choice([1, 1, 2]), rng.choice([1, 2, 3])
    stops = sorted(rng.sample(range(1, 9), rng.choice([0, 1, 2])))
    split = (
        f"accumulate={accumulate}"
        if rng.random() < 0.5
        else f"micro_batchsize={12 // world_size // accumulate}"
    )
    arguments = ["train", EXPERIMENT, "--name", "run", "--set", f"case={case}", "--set", split]
    for stop in (*stops, None):
        options = {"status": 143 if stop else 0, "env": {"STOP_ITERATION": str(stop)}}
        run = run_on_ranks(
            world_size, *arguments, "-l", rng.randrange(3), cwd=tmp_path, **options
        ).run

    names = run_experiment_file(EXPERIMENT, case=case)
    expected_losses = train_plainly(names, world_size, accumulate)
    torch.testing.assert_close(read_checkpoint(run), names.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert [entry["val/main/loss"] for entry in read_log(run)] == pytest.approx(
        expected_losses, rel=1e-4
    )
