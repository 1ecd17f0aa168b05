"""HCN's layers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Shape(NamedTuple):
    width: int = 512
    heads: int = 8
    hidden: int = 128  # the width of the feed-forward layers
    layers: int = 1
    dropout: float = 0.4


class FoldedAttention(NamedTuple):
    """Attention whose keys and values are the source itself, shared by all heads."""

    query_weight: Tensor
    query_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __call__(self, target: Tensor, source: Tensor, visible: Tensor | None) -> Tensor:
        """Attend from `target` to `source`. `visible` broadcasts to batch x target x source."""
        batch, length, width = target.shape
        queries = F.linear(target, self.query_weight, self.query_bias).view(batch, -1, width)
        source = source.to(queries.dtype)
        scores = queries @ source.mT
        if visible is not None:
            by_head = scores.view(batch, length, -1, source.shape[1])
            scores = by_head.where(visible.unsqueeze(-2), -math.inf).flatten(1, 2)
        mixed = scores.softmax(-1).to(source.dtype) @ source
        return F.linear(mixed.view(batch, length, -1), self.output_weight, self.output_bias)


class Attention(nn.Module):
    """Multi-head attention in which every head has the full model width.

    The key projection can therefore be multiplied into the query projection, and the value
    projection into the output projection, without enlarging either. The function is unchanged, and
    each token needs two projections instead of four.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, inner = shape.width, shape.heads * shape.width
        self.query, self.key, self.value = (nn.Linear(width, inner) for _ in range(3))
        self.output = nn.Linear(inner, width)

    def fold_projections(self) -> FoldedAttention:
        width = self.query.in_features
        query, key, value = (
            layer.weight.view(-1, width, width) for layer in (self.query, self.key, self.value)
        )
        key = key.mT / math.sqrt(width)
        output = self.output.weight.view(width, -1, width).transpose(0, 1)
        # The softmax cancels the key bias. It stays in the graph, because DDP expects a gradient.
        query_bias = (key @ self.query.bias.view(-1, width, 1)).flatten() + 0 * self.key.bias
        return FoldedAttention(
            (key @ query).flatten(0, 1),
            query_bias,
            (output @ value).transpose(0, 1).flatten(1),
            self.output(self.value.bias),
        )

    def forward(self, target: Tensor, source: Tensor, mask: Tensor) -> Tensor:
        return self.fold_projections()(target, source, mask.unsqueeze(1))


class Embed(nn.Module):
    def __init__(self, size: int, shape: Shape, is_text: bool) -> None:
        super().__init__()
        self.project = (nn.Embedding if is_text else nn.Linear)(size, shape.width)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, values: Tensor, first_position: int = 0) -> Tensor:
        x = self.project(values)
        _, length, width = x.shape
        dtype = torch.promote_types(x.dtype, torch.float32)
        channel = torch.arange(width, device=x.device, dtype=dtype)
        position = torch.arange(length, device=x.device, dtype=dtype) + first_position
        angle = position.unsqueeze(1) / 10000 ** ((channel - channel % 2) / width)
        return self.dropout(math.sqrt(width) * x + angle.sin().where(channel % 2 == 0, angle.cos()))


class _Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.attention = Attention(shape)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, shape.hidden), nn.ReLU(), nn.Linear(shape.hidden, width)
        )
        self.attention_norm, self.feed_norm, self.norm = (nn.LayerNorm(width) for _ in range(3))
        self.dropout = nn.Dropout(shape.dropout)

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.feed_forward(self.feed_norm(x)))


class EncoderLayer(_Layer):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        x = x + self.dropout(self.attention(normed, normed, mask))
        return self.norm(x + self.apply_feed_forward(x))


class CrossLayer(_Layer):
    """Cross-attention from the event to a neighbour, without residual connections."""

    def forward(self, context: Tensor, mask: Tensor, event: Tensor) -> Tensor:
        attended = self.dropout(self.attention(event, self.attention_norm(context), mask))
        return self.norm(self.apply_feed_forward(attended))


class DecoderCache:
    """One layer's folded weights, and the keys (also the values) of the decoded tokens."""

    def __init__(self, self_attention: FoldedAttention, cross_attention: FoldedAttention) -> None:
        self.self_attention, self.cross_attention = self_attention, cross_attention
        self.past: Tensor | None = None

    def select_rows(self, rows: Tensor) -> None:
        if self.past is not None:
            self.past = self.past[rows]


class DecoderLayer(_Layer):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.memory_attention = Attention(shape)
        self.memory_norm = nn.LayerNorm(shape.width)

    def create_cache(self) -> DecoderCache:
        return DecoderCache(
            self.attention.fold_projections(), self.memory_attention.fold_projections()
        )

    def forward(self, y: Tensor, memory: Tensor, mask: Tensor, cache: DecoderCache) -> Tensor:
        """Process the tokens `y` that follow those in `cache`. The causal mask hides padding."""
        normed = self.attention_norm(y)
        cache.past = normed if cache.past is None else torch.cat([cache.past, normed], 1)
        new_count, total_count = y.shape[1], cache.past.shape[1]
        causal = (
            mask.new_ones(new_count, total_count).tril(total_count - new_count)
            if new_count > 1
            else None
        )
        y = y + self.dropout(cache.self_attention(normed, cache.past, causal))
        y = y + self.dropout(cache.cross_attention(self.memory_norm(y), memory, mask.unsqueeze(1)))
        return self.norm(y + self.apply_feed_forward(y))


class Encoder(nn.ModuleList):
    def __init__(self, shape: Shape) -> None:
        super().__init__(EncoderLayer(shape) for _ in range(shape.layers))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, mask)
        return x


class GatedUpdate(nn.Module):
    """The paper's GRU cell, which updates `state` from `observation`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reset, self.update, self.proposal = (nn.Linear(2 * width, width) for _ in range(3))

    def forward(self, state: Tensor, observation: Tensor) -> Tensor:
        concatenated = torch.cat([state, observation], -1)
        reset, update = self.reset(concatenated).sigmoid(), self.update(concatenated).sigmoid()
        proposal = self.proposal(torch.cat([reset * state, observation], -1)).tanh()
        return (1 - update) * state + update * proposal


class Mix(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        gate = (self.first(a) + self.second(b)).sigmoid()
        return (1 - gate) * a + gate * b
