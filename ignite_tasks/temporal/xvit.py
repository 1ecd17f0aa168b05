"""X-ViT (Bulat et al., 2021): an image ViT whose keys and values mix adjacent frames."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.temporal.backbone import Backbone
from ignite_tasks.temporal.vit import VIT_BASE, Attention, Block, Shape, ViT

DEFAULT_EPS = 1e-5  # PyTorch's default, used by the layer normalizations outside the ViT


class MixingAttention(Attention):
    """Space-time mixing attention. Each frame is one sequence, and a clip's frames are adjacent."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.frames = shape.frames

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, -1)
        return self.proj(
            self.compute_attention(query, self._shift_channels(key), self._shift_channels(value))
        )

    def _shift_channels(self, tokens: Tensor) -> Tensor:
        clips, quarter = tokens.unflatten(0, (-1, self.frames)), tokens.shape[-1] // 4
        from_next = functional.pad(clips[:, 1:, :, :quarter], (0, 0, 0, 0, 0, 1))
        from_previous = functional.pad(clips[:, :-1, :, quarter : 2 * quarter], (0, 0, 0, 0, 1, 0))
        return torch.cat([from_next, from_previous, clips[..., 2 * quarter :]], -1).flatten(0, 1)


class FrameEncoder(ViT):
    def __init__(self, shape: Shape, drop_path: float) -> None:
        super().__init__(shape, lambda rate: Block(shape, MixingAttention(shape), rate), drop_path)
        self.temp_embed = nn.Parameter(torch.zeros(1, shape.frames, 1, shape.width))

    def forward(self, clips: Tensor) -> Tensor:
        """Return the tokens of each frame, B x T x (1 + N) x D."""
        class_token, patches = self.embed_clips(clips)
        copies = class_token.unsqueeze(1).expand(-1, patches.shape[1], -1, -1)
        tokens = torch.cat([copies, patches], 2) + self.temp_embed
        return self.encode_tokens(tokens.flatten(0, 1)).view(tokens.shape)


class Consensus(nn.Module):
    """Aggregates the class tokens of the frames into the logits of the clip."""

    def __init__(self, classes: int, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.temporal_encoder = nn.Sequential(Block(shape, Attention(shape, qkv_bias=False)))
        self.mlp_head = nn.Sequential(
            shape.build_norm(), nn.Linear(shape.width, shape.width), nn.GELU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(shape.width, classes)

    def forward(self, frames: Tensor) -> Tensor:
        tokens = torch.cat([self.cls_token.expand(len(frames), -1, -1), frames], 1)
        return self.head(self.mlp_head(self.temporal_encoder(tokens)[:, 0]))


class XViT(Backbone):
    """A video transformer with space-time mixing attention.

    Args:
        classes: The number of classes.
        shape: The dimensions of the network and its input.
        drop_path: The stochastic depth rate of the last block.
        dropout: The dropout rate before the classification head.
    """

    vit_prefix = "base_model."

    def __init__(
        self, classes: int, shape: Shape = VIT_BASE, drop_path: float = 0.0, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.shape = shape
        self.base_model = FrameEncoder(shape, drop_path)
        self.consensus = Consensus(classes, replace(shape, eps=DEFAULT_EPS), dropout)

    def build_head_layer(self, outputs: int) -> nn.Module:
        return nn.Linear(self.shape.width, outputs)

    def build_head_norm(self) -> nn.Module:
        return nn.LayerNorm(self.shape.width, DEFAULT_EPS)

    def classify_clips(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.base_model(clips)
        return self.consensus(tokens[:, :, 0]), tokens[:, :, 1:]
