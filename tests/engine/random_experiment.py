"""A small experiment whose layers, loss, scheduler and dataset wrappers follow from `case`."""

import os
import random
import signal

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from extensions import ManualScheduleTrigger
from ignite_tasks import Classifier

case = 0
batchsize = 12
epoch = 3

choices = random.Random(case)
torch.manual_seed(case)
x, y = torch.randn(80, 5), torch.randint(3, (80,))


class Samples:
    def __init__(self, start, stop):
        self.rows = range(start, stop)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return x[self.rows[index]] * 255, y[self.rows[index]]

    def on_device(self, inputs, labels):
        return inputs / 255, labels


train_set, train_rows = choices.choice(
    [
        (TensorDataset(x[:40], y[:40]), range(40)),
        (Subset(TensorDataset(x, y), range(3, 60, 2)), range(3, 60, 2)),
        (Samples(0, 40), range(40)),
        (
            ConcatDataset([Samples(0, 15), Subset(Samples(20, 60), range(20))]),
            [*range(15), *range(20, 40)],
        ),
    ]
)
dataset = train_set, Samples(60, 80)

has_bn, has_dropout = choices.random() < 0.4, choices.random() < 0.4
middle = [nn.BatchNorm1d(6)] * has_bn + [nn.Dropout(0.3)] * has_dropout
network = nn.Sequential(nn.Linear(5, 6, bias=False), *middle, nn.Tanh(), nn.Linear(6, 3))
class_weights = choices.choice([None, torch.tensor([1.0, 0.2, 9.0])])
if choices.random() < 0.5:
    y[::3] = -100
model = Classifier(network, nn.CrossEntropyLoss(class_weights))

starts_frozen, flips_freezing = choices.random() < 0.5, choices.random() < 0.7
network[0].requires_grad_(not starts_frozen)
optimizer = choices.choice(
    [
        lambda: torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=0.01),
        lambda: torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3),
    ]
)()
update_count = epoch * -(-len(train_set) // batchsize)
scheduler, scheduler_unit = choices.choice(
    [
        lambda: (lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch"),
        lambda: (lr_scheduler.CosineAnnealingLR(optimizer, update_count), "iteration"),
        lambda: (lr_scheduler.OneCycleLR(optimizer, 0.1, update_count), "iteration"),
    ]
)()


def flip_freezing(trainer):
    if flips_freezing:
        network[0].requires_grad_(starts_frozen)


def request_stop(trainer):
    if str(trainer.iteration) == os.environ.get("STOP_ITERATION"):
        signal.raise_signal(signal.SIGTERM)


request_stop.read_only = True
extension = [
    (scheduler, (1, scheduler_unit)),
    (flip_freezing, ManualScheduleTrigger(4, "iteration")),
    request_stop,
]
