"""Kinetics with Lightning, Conv3d, PyAV and torchvision's transforms, in bf16.

The expert's setup has `channels_last_3d`, torchcodec in place of PyAV, and a precise BN that
compiles to one graph.
Each leaves out the recipe's colour offsets and noise, which can only make it faster.
"""

import itertools
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional

from benchmarks.peers.clips import Clips, TorchcodecClips, loader
from benchmarks.peers.glore import LAYOUTS, build_sgd, plain_resnet
from benchmarks.timing import BFLOAT16, print_mark, use_autocast


@torch.no_grad()
def average_bn_statistics(batches, network: torch.nn.Module) -> None:
    """swa_utils.update_bn without its momentum=None, which reads a count on the host."""
    layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm3d)]
    buffers = [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var)]
    averages = [torch.zeros_like(buffer) for buffer in buffers]
    was_training, momentum = network.training, layers[0].momentum
    for layer in layers:
        layer.momentum = 1.0
    network.train()
    for count, clips in enumerate(batches, 1):
        network(clips)
        torch._foreach_lerp_(averages, buffers, 1 / count)
    torch._foreach_copy_(buffers, averages)
    network.train(was_training)
    for layer in layers:
        layer.momentum = momentum


class Module(lightning.LightningModule):
    def __init__(self, layout: str, bn_clips, bn_batches: int, epochs: int, expert: bool) -> None:
        super().__init__()
        self.memory_format = torch.channels_last_3d if expert else torch.preserve_format
        self.network = plain_resnet(400, **LAYOUTS[layout]).to(memory_format=self.memory_format)
        self.update_bn = average_bn_statistics if expert else torch.optim.swa_utils.update_bn
        self.bn_clips, self.bn_batches, self.epochs = bn_clips, bn_batches, epochs
        self.has_marked_first_update = False

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.compute_loss(batch, "")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.compute_loss(batch, "val_")

    def extract_clips(self, batch: list[torch.Tensor]) -> torch.Tensor:
        clips = batch[0].flatten(0, 1).to(self.device, non_blocking=True)
        return clips.to(memory_format=self.memory_format)

    def compute_loss(self, batch: list[torch.Tensor], prefix: str) -> torch.Tensor:
        logits = self.network(self.extract_clips(batch))
        loss = functional.cross_entropy(logits, batch[1])
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        self.log_dict({f"{prefix}loss": loss, f"{prefix}accuracy": accuracy})
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        if not self.has_marked_first_update:
            print_mark("first")
        self.has_marked_first_update = True
        if self.current_epoch >= self.epochs:
            os._exit(0)

    def on_validation_start(self) -> None:
        print_mark(f"trained{self.current_epoch + 1}")
        batches = itertools.islice(self.bn_clips, self.bn_batches)
        with use_autocast():
            self.update_bn(map(self.extract_clips, batches), self.network)
        print_mark(f"normalised{self.current_epoch + 1}")

    def on_validation_epoch_end(self) -> None:
        print_mark(f"validated{self.current_epoch + 1}")

    def on_train_epoch_start(self) -> None:
        print_mark(f"saved{self.current_epoch}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_sgd(self.network)


def train(
    data, layout, crop, batchsize, precise_bn, workers, epochs, out, compile=False, expert=False
) -> None:
    """Resume from a checkpoint in `out`, if any, and exit at the first update after `epochs`."""
    clips_type = TorchcodecClips if expert else Clips
    clips, val_clips = (clips_type.listed(data, split, crop) for split in ("train", "val"))
    bn_clips = torch.utils.data.Subset(clips, range(precise_bn * batchsize))
    module = Module(layout, loader(bn_clips, batchsize, workers), precise_bn, epochs, expert)
    if compile:
        module.network.compile()
    best = ModelCheckpoint(out, monitor="val_accuracy", mode="max", save_weights_only=True)
    trainer = lightning.Trainer(
        devices=1,
        precision="bf16-mixed" if BFLOAT16 else "32-true",
        benchmark=True,
        max_epochs=epochs + 1,
        num_sanity_val_steps=0,
        default_root_dir=out,
        callbacks=[best, ModelCheckpoint(out, "newest")],
    )
    newest = Path(out) / "newest.ckpt"
    trainer.fit(
        module,
        loader(clips, batchsize, workers, shuffle=True),
        loader(val_clips, batchsize, workers),
        ckpt_path=newest if newest.exists() else None,
    )
