"""A digit classifier with averaged weights, whose best epoch is selected by macro F1."""

import torch
from ignite.metrics import Fbeta
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from extensions import EMA, Evaluator
from ignite_tasks import Classifier

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)

batchsize = 64
epoch = 8
dataset = TensorDataset(images[:1408], labels[:1408]), TensorDataset(images[1408:], labels[1408:])
layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)]
model = Classifier(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
extension = [EMA(0.9), Evaluator(metrics={"macro_f1": Fbeta(1.0)})]
best = "val/macro_f1", "max"
