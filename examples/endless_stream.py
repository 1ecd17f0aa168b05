"""Regression on an endless stream, which resumes through its state_dict."""

import torch
from torch import distributed, nn
from torch.utils.data import IterableDataset, TensorDataset

from extensions import Cosine, Schedule
from ignite_tasks import Classifier


def build_sample(index):
    x = torch.tensor([index * 0.618 % 1 * 6 - 3])
    return x, x.sin()


class SineStream(IterableDataset):
    """Each rank takes every n-th sample."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        is_job = distributed.is_initialized()
        rank, count = (distributed.get_rank(), distributed.get_world_size()) if is_job else (0, 1)
        while True:
            self.position += 1
            yield build_sample((self.position - 1) * count + rank)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


update_count = 450

batchsize = 32
stop_trigger = update_count, "iteration"
epoch_length = 100  # updates between validations, log entries and snapshots
grid = torch.linspace(-3, 3, 101)[:, None]
dataset = SineStream(), TensorDataset(grid, grid.sin())
network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
model = Classifier(network, nn.functional.mse_loss)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
extension = [Schedule(Cosine(update_count, "iteration"))]
