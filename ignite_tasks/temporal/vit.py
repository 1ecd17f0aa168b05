"""The image transformer that the three backbones extend, with timm's state dict keys."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.core.errors import UserError

INIT_STD = 0.02


@dataclass(frozen=True)
class Shape:
    """The dimensions of a backbone and its input. The defaults are ViT-B/16 on 8 frames.

    Args:
        frames: The number of frames in a clip (T).
        size: The height and width of a frame in pixels; a multiple of `patch`.
        patch: The side length of a patch in pixels.
        width: The token dimension (D); a multiple of `heads`.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        eps: The epsilon of the layer normalizations.
    """

    frames: int = 8
    size: int = 224
    patch: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value <= 0:
                raise UserError(f"Shape: {name} must be > 0, got {name}={value}.")
        for dividend, divisor in (("size", "patch"), ("width", "heads")):
            if getattr(self, dividend) % getattr(self, divisor):
                raise UserError(
                    f"Shape: {dividend}={getattr(self, dividend)} must be a multiple of "
                    f"{divisor}={getattr(self, divisor)}."
                )

    @property
    def patches(self) -> int:
        """The number of patches in a frame (N)."""
        return (self.size // self.patch) ** 2

    def build_norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.width, self.eps)


VIT_BASE = Shape()


class DropPath(nn.Module):
    """Stochastic depth, sampled independently for each index of the first `dims` dimensions."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor, dims: int = 1) -> Tensor:
        if not self.training or not self.rate:
            return branch
        random_values = torch.rand(
            *branch.shape[:dims], *[1] * (branch.ndim - dims), device=branch.device
        )
        return branch * (random_values >= self.rate) / (1 - self.rate)


class Attention(nn.Module):
    def __init__(self, shape: Shape, qkv_bias: bool = True) -> None:
        super().__init__()
        self.heads = shape.heads
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=qkv_bias)
        self.proj = nn.Linear(shape.width, shape.width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.proj(self.compute_attention(*self.qkv(tokens).chunk(3, -1)))

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Apply multi-head attention. Inputs and output are sequences x tokens x width."""
        query, key, value = (
            tensor.unflatten(-1, (self.heads, -1)).transpose(1, 2) for tensor in (query, key, value)
        )
        if query.is_cpu and query.dtype == torch.bfloat16 and mask is None:
            # On a CPU in bfloat16, the fused kernel is slower than explicit attention.
            mixed = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return mixed.transpose(1, 2).flatten(2)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(tokens)))


class Block(nn.Module):
    def __init__(self, shape: Shape, attention: Attention, drop_path: float = 0.0) -> None:
        super().__init__()
        self.norm1, self.attn = shape.build_norm(), attention
        self.norm2, self.mlp = shape.build_norm(), Mlp(shape.width)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens)))
        return self.apply_mlp(tokens)

    def apply_mlp(self, tokens: Tensor) -> Tensor:
        return tokens + self.drop_path(self.mlp(self.norm2(tokens)))


class PatchEmbedding(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.proj = nn.Conv2d(3, shape.width, shape.patch, shape.patch)

    def forward(self, clips: Tensor) -> Tensor:
        """Map clips of B x 3 x T x H x W to tokens of B x T x N x D."""
        frames, size, patch = self.shape.frames, self.shape.size, self.shape.patch
        if clips.shape[1:] != (3, frames, size, size):
            raise UserError(
                f"clips must have the shape B x 3 x {frames} x {size} x {size}, "
                f"got {list(clips.shape)}."
            )
        # Patches do not overlap, so the convolution is one matrix product.
        grid = clips.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))
        pixels = grid.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(2, 3)
        return functional.linear(pixels, self.proj.weight.flatten(1), self.proj.bias)


class ViT(nn.Module):
    """The layers of the image model.

    Args:
        shape: The dimensions of the model.
        build_block: Builds one block from its stochastic depth rate.
        drop_path: The stochastic depth rate of the last block.
    """

    def __init__(
        self, shape: Shape, build_block: Callable[[float], Block], drop_path: float
    ) -> None:
        super().__init__()
        if not 0 <= drop_path < 1:
            raise UserError(f"drop_path must be in [0, 1), got drop_path={drop_path}.")
        self.patch_embed = PatchEmbedding(shape)
        self.cls_token = nn.Parameter(torch.randn(1, 1, shape.width) * INIT_STD)
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + shape.patches, shape.width) * INIT_STD)
        rates = [drop_path * index / max(shape.depth - 1, 1) for index in range(shape.depth)]
        self.blocks = nn.ModuleList(map(build_block, rates))
        self.norm = shape.build_norm()
        initialize_linears(self)

    def embed_clips(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the position-embedded class token (B x 1 x D) and patches (B x T x N x D)."""
        class_token = (self.cls_token + self.pos_embed[:, :1]).expand(len(clips), -1, -1)
        return class_token, self.patch_embed(clips) + self.pos_embed[:, 1:]

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens)


def initialize_linears(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=INIT_STD)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module
