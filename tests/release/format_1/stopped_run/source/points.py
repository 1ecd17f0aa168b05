"""A dataset with random augmentation."""

import torch

from ignite_tasks.data import Learned

classes = Learned("classes", lambda: ["negative", "positive"])


class Points(torch.utils.data.Dataset):
    preprocessing = {"features": 4}

    def __init__(self, start, count, noise):
        self.x = torch.arange(4 * start, 4 * (start + count)).square().sin().view(count, 4)
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(4), int(self.x[index].sum() > 0)
