"""Uses each kind of state that a snapshot stores."""

import os
import signal

import torch
from points import Points, classes
from torch import nn

from extensions import (
    EarlyStopping,
    GradientClipping,
    Linear,
    MinValueTrigger,
    PreciseBN,
    Schedule,
    Snapshot,
)
from ignite_tasks import Classifier

batchsize = 8
epoch = 4
dataset = Points(0, 50, noise=0.1), Points(50, 21, noise=0.0)
layers = [nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2)]
model = Classifier(nn.Sequential(*layers, nn.Linear(6, len(classes.value))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=0.01)


class CallCounter:
    call_count = 0

    def __call__(self, trainer):
        self.call_count += 1
        trainer.observation["call_count"] = self.call_count

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


def request_stop(trainer):
    if str(trainer.iteration) == os.environ.get("STOP_ITERATION"):
        signal.raise_signal(signal.SIGTERM)


hook = [GradientClipping(1.0)]
extension = [
    (torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), (1, "epoch")),
    Schedule(Linear(epoch, "epoch"), "weight_decay"),
    PreciseBN(2),
    EarlyStopping(patience=10),
    (CallCounter(), MinValueTrigger("val/main/loss")),
    Snapshot(keep=1),
    request_stop,
]
