"""TimeSformer (Bertasius et al., 2021): attention over time, then within each frame."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.temporal.backbone import Backbone
from ignite_tasks.temporal.vit import VIT_BASE, Attention, Block, Shape, ViT

GPU_TILE = 128  # the tile size of fused attention kernels, in tokens


class DividedBlock(Block):
    """Divided attention over the class token, followed by T tokens for each patch position."""

    def __init__(self, shape: Shape, drop_path: float) -> None:
        super().__init__(shape, Attention(shape), drop_path)
        self.temporal_norm1, self.temporal_attn = shape.build_norm(), Attention(shape)
        self.temporal_fc = nn.Linear(shape.width, shape.width)
        self.frames = shape.frames
        group_sizes = range(1, max(GPU_TILE // shape.frames, 1) + 1)
        self.positions_per_tile = max(count for count in group_sizes if shape.patches % count == 0)

    def forward(self, tokens: Tensor) -> Tensor:
        class_token, patches = tokens[:, :1], tokens[:, 1:].unflatten(1, (-1, self.frames))
        group_size = self.positions_per_tile if tokens.is_cuda else 1
        patches = patches + self.compute_temporal_branch(patches, group_size)

        copies = class_token.unsqueeze(1).expand(-1, self.frames, -1, -1)
        frames = torch.cat([copies, patches.transpose(1, 2)], 2)
        update = self.drop_path(self.attn(self.norm1(frames.flatten(0, 1)))).view(frames.shape)
        class_token = class_token + update[:, :, :1].mean(1)
        patches = patches + update[:, :, 1:].transpose(1, 2)
        return self.apply_mlp(torch.cat([class_token, patches.flatten(1, 2)], 1))

    def compute_temporal_branch(self, patches: Tensor, group_size: int) -> Tensor:
        """Apply temporal attention to `patches` of B x N x T x D.

        A sequence of T tokens would leave most of a GPU tile unused, so `group_size` positions
        share one sequence under a block-diagonal mask.
        """
        attention, fc = self.temporal_attn, self.temporal_fc
        length, mask = group_size * self.frames, None
        if group_size > 1:
            position = torch.arange(length, device=patches.device) // self.frames
            mask = position[:, None] == position
        sequences = self.temporal_norm1(patches).reshape(-1, length, patches.shape[-1])
        query, key, value = attention.qkv(sequences).chunk(3, -1)
        mixed = attention.compute_attention(query, key, value, mask).reshape(patches.shape)
        # DropPath only scales, so `proj` and `temporal_fc` merge into one matrix product.
        weight, bias = fc.weight @ attention.proj.weight, fc.weight @ attention.proj.bias
        return self.drop_path(functional.linear(mixed, weight, bias), dims=2) + fc.bias


class TimeSformer(ViT, Backbone):
    """A video transformer with divided space-time attention.

    Args:
        classes: The number of classes.
        shape: The dimensions of the network and its input.
        drop_path: The stochastic depth rate of the last block.
    """

    def __init__(self, classes: int, shape: Shape = VIT_BASE, drop_path: float = 0.1) -> None:
        super().__init__(shape, lambda rate: DividedBlock(shape, rate), drop_path)
        self.shape = shape
        self.time_embed = nn.Parameter(torch.zeros(1, shape.frames, shape.width))
        self.head = self.build_head_layer(classes)
        for block in self.blocks:
            nn.init.zeros_(block.get_parameter("temporal_fc.weight"))

    def classify_clips(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        class_token, patches = self.embed_clips(clips)
        patches = patches.transpose(1, 2) + self.time_embed
        tokens = self.encode_tokens(torch.cat([class_token, patches.flatten(1, 2)], 1))
        return self.head(tokens[:, 0]), tokens[:, 1:].view(patches.shape).transpose(1, 2)
