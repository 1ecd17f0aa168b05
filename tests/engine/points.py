"""The base of the engine tests' experiments. `write_experiment` appends lines to a copy.

`noise` turns on everything that a resume could get wrong: dropout, BN and random augmentation.
"""

import os  # noqa: F401
import random
import time
from pathlib import Path  # noqa: F401

import numpy as np
import torch
from torch import nn

from extensions import *  # noqa: F403
from ignite_tasks import Classifier

lr = 0.1
size = 50
width = 8
noise = False
pause = 0.0
batchsize = 8
epoch = 3


class Points(torch.utils.data.Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(pause)
        offset = random.random() + np.random.rand() + torch.rand(4)
        return self.x[index] + 0.1 * noise * offset, int(self.x[index, 0] > 0)


dataset = Points(size), Points(21)
middle = [nn.BatchNorm1d(width), nn.Dropout(0.2)] if noise else []
model = Classifier(nn.Sequential(nn.Linear(4, width), *middle, nn.Tanh(), nn.Linear(width, 2)))
optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
