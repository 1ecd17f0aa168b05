"""The MNIST net as Lightning's tutorial would train it, on floats that are ready in memory."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import Stopwatch
from ignite_tasks import lipschitz


class Module(lightning.LightningModule):
    def __init__(self, mode: list[str], stopwatch: Stopwatch) -> None:
        super().__init__()
        model = lipschitz.LipschitzClassifier(lipschitz.small_net(), (1, 28, 28), mode=mode)
        self.model, self.stopwatch = model.to(memory_format=torch.contiguous_format), stopwatch

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        values = self.model(*batch)
        self.log_dict(values)
        return values["loss"]

    def on_train_batch_end(self, *_: object) -> None:
        self.stopwatch.observe()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def train(data: str, mode: list[str], clock: list[int]) -> None:
    pixels, labels = lipschitz.mnist(data)[0].tensors
    batches = DataLoader(TensorDataset(pixels / 255, labels), 50, shuffle=True)
    lightning.Trainer(max_epochs=1, devices=1).fit(Module(mode, Stopwatch(*clock)), batches)
