"""A backbone, the motion descriptors and a linear head, as one network from pixels to logits."""

from typing import Self

import torch
from torch import Tensor, nn

from ignite_tasks.core.errors import UserError
from ignite_tasks.finetune import motion
from ignite_tasks.finetune.backbone import Backbone
from ignite_tasks.finetune.datasets import SNIPPET_LENGTH, ImageDataset, SnippetDataset

RUNS_PER_SNIPPET = 2  # they share the snippet's middle frame
FEATURE_NORM = 10  # the typical length of the head's input, whatever its size
# Each kind of feature's share of that squared length, before the shares are normalised.
GLOBAL_SHARE, UNIFORM_POOL_SHARE, MOTION_POOL_SHARE = 1.0, 1.0, 3.0
FLOW_MEAN_SHARE, FLOW_DEVIATION_SHARE, STATISTICS_SHARE = 2.0, 1.0, 0.5


class SnippetEncoder(nn.Module):
    """Maps pixels from 0 to 255 to B x S x D features, for S snippets or for one image.

    It stays in eval mode, so that dropout is off and batch normalisation keeps its statistics.

    Args:
        backbone: An image model sees each snippet's middle frame, and a video model all of it.
        snippet_count: S for videos, or None for images.
        descriptor: Adds motion features, and pools the backbone's feature map where the motion is.
    """

    resize: Tensor

    def __init__(
        self,
        backbone: Backbone,
        snippet_count: int | None,
        descriptor: motion.MotionDescriptor | None,
    ) -> None:
        super().__init__()
        self.backbone, self.snippet_count, self.descriptor = backbone, snippet_count, descriptor
        pooled, feature_map = backbone.compute_probe_output()
        self.blocks = [(pooled.shape[1], GLOBAL_SHARE)]
        if feature_map is not None:
            share = MOTION_POOL_SHARE if descriptor else UNIFORM_POOL_SHARE
            self.blocks.append((feature_map.shape[1], share))
            resize = motion.build_resize_matrix(motion.CELL_COUNT, feature_map.shape[2])
            self.register_buffer("resize", resize, persistent=False)
        self._appearance_width = sum(width for width, _ in self.blocks)
        for share in (FLOW_MEAN_SHARE, FLOW_DEVIATION_SHARE) if descriptor else ():
            self.blocks += [(2 * motion.PROJECTION_COUNT, share)]
            self.blocks += [(motion.STATISTIC_COUNT, STATISTICS_SHARE)]
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.snippet_count is None:
            return self._encode_appearance(pixels, None)[:, None]
        snippets = pixels.unflatten(2, (self.snippet_count, -1))
        frames = snippets if self.backbone.clip_length else snippets[:, :, :, SNIPPET_LENGTH // 2]
        frames = frames.transpose(1, 2).flatten(0, 1)
        if self.descriptor is None:
            return self._encode_appearance(frames, None).unflatten(0, (-1, self.snippet_count))
        with torch.autocast(pixels.device.type, enabled=False):
            halves = snippets[:, :, :, : motion.RUN_LENGTH], snippets[:, :, :, -motion.RUN_LENGTH :]
            descriptions, energy = self.descriptor(torch.stack(halves, 3).flatten(2, 3))
        energy = energy.unflatten(1, (-1, RUNS_PER_SNIPPET)).mean(2).flatten(0, 1)
        appearance = self._encode_appearance(frames, energy).unflatten(0, (-1, self.snippet_count))
        descriptions = descriptions.unflatten(1, (-1, RUNS_PER_SNIPPET)).flatten(2)
        return torch.cat([appearance, descriptions], 2)

    def _encode_appearance(self, frames: Tensor, energy: Tensor | None) -> Tensor:
        pooled, feature_map = self.backbone(frames)
        if feature_map is None:
            return pooled.float()
        if energy is None:
            return torch.cat([pooled.float(), feature_map.float().mean((2, 3))], 1)
        weights = motion.normalize_energy((self.resize @ energy @ self.resize.T).float())
        return torch.cat([pooled.float(), (feature_map * weights[:, None]).sum((2, 3))], 1)

    def pool_snippets(self, features: Tensor) -> Tensor:
        """Return the mean over time, and the motion's deviation, in the order of `blocks`."""
        appearance = features[..., : self._appearance_width].mean(1)
        if self.descriptor is None:
            return appearance
        runs = features[..., self._appearance_width :].unflatten(2, (RUNS_PER_SNIPPET, -1))
        runs = runs.flatten(1, 2)
        return torch.cat([appearance, runs.mean(1), motion.compute_deviation(runs)], 1)


class FinetuneNetwork(nn.Module):
    """Gives logits for the batches of `train_set`: pixels, or the encoder's cached features.

    List `FeatureCache` as an extension, which fits the standardisation of the head's input.

    Args:
        backbone: The pretrained model.
        train_set: Determines the classes, the snippets, and whether mirroring keeps a label.
        freeze_backbone: Whether only the head trains.
        use_motion: Whether an image backbone gets motion features for videos.
    """

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(
        self,
        backbone: Backbone,
        train_set: SnippetDataset,
        freeze_backbone: bool,
        use_motion: bool = True,
    ) -> None:
        super().__init__()
        is_video, descriptor = not isinstance(train_set, ImageDataset), None
        if is_video and use_motion and not backbone.clip_length:
            descriptor = motion.MotionDescriptor(backbone.size, train_set.can_flip)
        self.is_frozen = freeze_backbone
        backbone.requires_grad_(not freeze_backbone)
        self.encoder = SnippetEncoder(
            backbone, train_set.snippets if is_video else None, descriptor
        )
        width = sum(width for width, _ in self.encoder.blocks)
        self.register_buffer("feature_mean", torch.zeros(width))
        self.register_buffer("feature_scale", torch.zeros(width))
        self.head = nn.Linear(width, len(train_set.classes))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    @property
    def has_statistics(self) -> bool:
        return bool(self.feature_scale.any())

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs if inputs.ndim == 3 else self.encoder(inputs)
        pooled = self.encoder.pool_snippets(features)
        with torch.autocast(inputs.device.type, enabled=False):
            return self.head((pooled - self.feature_mean) * self.feature_scale)

    def fit_statistics(self, features: Tensor) -> None:
        """Standardise each feature of N x S x D samples, and weight each block by its share."""
        if not features.isfinite().all():
            raise UserError(f"backbone={self.encoder.backbone.name} gives non-finite features.")
        pooled = self.encoder.pool_snippets(features)
        widths, shares = zip(*self.encoder.blocks)
        scales = [
            (share / sum(shares) / len(variances) / (variances + variances.mean() / 1e3 + 1e-8))
            for variances, share in zip(pooled.var(0, correction=0).split(widths), shares)
        ]
        self.feature_mean.copy_(pooled.mean(0))
        self.feature_scale.copy_(FEATURE_NORM * torch.cat(scales).sqrt())

    def describe_recipe(self, view_count: int) -> str:
        encoder, backbone = self.encoder, self.encoder.backbone
        inputs = (
            f"{encoder.snippet_count} snippets per video" if encoder.snippet_count else "images"
        )
        views = f"{view_count} view{'s' * (view_count > 1)} of each sample"
        return (
            f"{backbone.name} on {inputs} at {backbone.size} x {backbone.size}"
            + ", with motion features" * (encoder.descriptor is not None)
            + (
                f"; a head trains on cached features of {views} (freeze_backbone=True)"
                if self.is_frozen
                else "; the backbone trains too, with layer-wise rates (freeze_backbone=False)"
            )
        )
