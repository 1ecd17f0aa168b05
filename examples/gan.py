"""A GAN for points on a circle, with two optimizers and its own update."""

import torch
from torch import nn
from torch.nn.functional import normalize, softplus
from torch.utils.data import TensorDataset

from extensions import Linear, Schedule

batchsize = 64
epoch = 30
dataset = TensorDataset(normalize(torch.randn(1024, 2))), None

model = nn.ModuleDict(
    {
        "g": nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2)),
        "d": nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1)),
    }
)
optimizer = {
    "d": torch.optim.Adam(model.d.parameters(), lr=4e-3, betas=(0.5, 0.999)),
    "g": torch.optim.Adam(model.g.parameters(), lr=1e-3, betas=(0.5, 0.999)),
}
extension = [Schedule(Linear(epoch, "epoch"), optimizer_name="g")]


def update_model(context, real):
    fake = model.g(torch.randn(len(real), 8, device=real.device))
    d_loss = softplus(-model.d(real)).mean() + softplus(model.d(fake.detach())).mean()
    context.backward(d_loss, "d")
    context.step_optimizer("d")
    g_loss = softplus(-model.d(fake)).mean()
    context.backward(g_loss, "g")
    context.step_optimizer("g")
    return {"d_loss": d_loss, "g_loss": g_loss, "radius": fake.norm(dim=1).mean()}
