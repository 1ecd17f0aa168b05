"""What a plain PyTorch loop needs in order to see the trainer's batches and random draws."""

from types import SimpleNamespace

import numpy as np
import torch

from ignite_tasks.data.seeds import SeedDomain, derive_seed


def run_experiment_file(path, **replacements):
    """The file's top-level names, from plain Python. A keyword replaces an assignment's line."""
    lines = path.read_text().splitlines()
    for name, value in replacements.items():
        index = next(i for i, line in enumerate(lines) if line.startswith(f"{name} = "))
        lines[index] = f"{name} = {value!r}"
    torch.manual_seed(0)
    names = {}
    exec(compile("\n".join(lines), path, "exec"), names)
    return SimpleNamespace(**names)


def get_epoch_seed(epoch):
    return derive_seed(0, SeedDomain.EPOCH, epoch)


def list_batch_indices(size, batchsize, epoch):
    permutation = np.random.default_rng(get_epoch_seed(epoch)).permutation(size)
    return torch.tensor(np.resize(permutation, (-(-size // batchsize), batchsize)))


def seed_update(iteration, rank=0):
    torch.manual_seed(derive_seed(0, SeedDomain.UPDATE, iteration, rank))


def split_rows(rows, count):
    return [rows[len(rows) * i // count : len(rows) * (i + 1) // count] for i in range(count)]
