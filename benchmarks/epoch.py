"""A whole epoch against the sum of its work on the device. The difference is time spent waiting.

With a GPU, the work is its kernels' time. Without one, a network that sleeps stands in for the
device, and has as many values to save as ResNet-50 and its optimizer.
"""

import json
import time

import torch

from benchmarks import glore
from benchmarks.commands import time_our_command, time_training
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import ON_GPU, Observer, Row, read_clock

BATCHSIZE, FILES = (64, 256) if ON_GPU else (16, 16)
# Updates, and batches of precise BN and of validation. On a GPU, the sizes are UCF101's.
CASES = [(150, 50, 59)] if ON_GPU else [(10, 4, 4), (40, 12, 12)]
SAVED_VALUES = 66_000_000
FORWARD_SECONDS, UPDATE_SECONDS = 0.15, 0.3  # slow enough for one loader process to keep up
ADDED = """
from benchmarks.epoch import Sleeper, ThirdEpoch

if not ON_GPU:
    model = Sleeper()
    optimizer = torch.optim.SGD(model.parameters())
    train_set.on_device = val_set.on_device = None
    train_set.preview = lambda clips, labels: (clips[:1].movedim(4, 2), [""])
extension += [ThirdEpoch(), FirstUpdate(3)]
"""


class Sleeper(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bn = torch.nn.BatchNorm1d(1)
        self.values = torch.nn.Parameter(torch.zeros(SAVED_VALUES))
        self.slept = 0.0

    def forward(self, clips: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        started = time.time()
        time.sleep(UPDATE_SECONDS if torch.is_grad_enabled() else FORWARD_SECONDS)
        self.slept += time.time() - started
        return self.bn(labels[:, None].float()).square().mean()


class ThirdEpoch(Observer):
    priority = -200

    def observe(self, trainer) -> None:
        if trainer.epoch_detail == 2:
            trainer.model.slept = 0.0
            if ON_GPU:
                self.profile = torch.profiler.profile(
                    activities=[torch.profiler.ProfilerActivity.CUDA]
                )
                self.profile.start()
            self.started = read_clock()
        elif trainer.epoch_detail == 3:
            elapsed, work = read_clock() - self.started, trainer.model.slept
            if ON_GPU:
                self.profile.stop()
                work = (
                    sum(item.self_device_time_total for item in self.profile.key_averages()) / 1e6
                )
            (trainer.out / "epoch.json").write_text(json.dumps([work, elapsed]))


def run_suite(inputs: Inputs):
    directory = inputs.directory
    write_video_dataset(directory / "data", inputs.by_size["340x256"], FILES, FILES, glore.CLASSES)
    time_our_command(directory, "prepare", "data", "prepared")
    for updates, precise_bn, validated in CASES:
        for split, batches in (("train", updates), ("val", validated)):
            rows = (directory / "data" / f"{split}.txt").read_text()
            (directory / "prepared" / f"{split}.txt").write_text(
                rows * (batches * BATCHSIZE // FILES)
            )
        settings = glore.build_settings("ResNet-50", BATCHSIZE, glore.CROP)
        _, run = time_training(
            directory, "kinetics_r50", ADDED, data="prepared", precise_bn=precise_bn, **settings
        )
        job = f"Device work and whole epoch, {updates} + {precise_bn} + {validated} batches"
        yield Row(job, *json.loads((run / "epoch.json").read_text()), "0.87x")
