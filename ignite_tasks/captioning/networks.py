"""The context-free `base` network, and HCN's `uni_tricoder`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ignite_tasks.captioning.blocks import (
    CrossLayer,
    DecoderCache,
    DecoderLayer,
    Embed,
    Encoder,
    GatedUpdate,
    Mix,
    Shape,
)
from ignite_tasks.captioning.sources import SIDES, Layout, Streams
from ignite_tasks.core.errors import UserError

CONTEXTS = ("seg_frame", "frame")


class Decoder(nn.Module):
    def __init__(self, words: int, shape: Shape) -> None:
        super().__init__()
        self.embed = Embed(words, shape, is_text=True)
        self.layers = nn.ModuleList(DecoderLayer(shape) for _ in range(shape.layers))
        self.head = nn.Sequential(
            nn.Linear(shape.width, words),
            nn.ReLU(),
            nn.Dropout(shape.dropout),
            nn.Linear(words, words),
        )

    def create_caches(self) -> list[DecoderCache]:
        return [layer.create_cache() for layer in self.layers if isinstance(layer, DecoderLayer)]

    def forward(
        self, words: Tensor, memory: Tensor, mask: Tensor, caches: Sequence[DecoderCache] = ()
    ) -> Tensor:
        """Return next-token log-probabilities for `words`, which follow the tokens in `caches`."""
        caches = caches or self.create_caches()
        y = self.embed(words, 0 if caches[0].past is None else caches[0].past.shape[1])
        for layer, cache in zip(self.layers, caches):
            y = layer(y, memory, mask, cache)
        logits = self.head(y)
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


class CaptionNetwork(nn.Module):
    layout = Layout()

    def __init__(self, sizes: Mapping[str, int], words: int, shape: Shape) -> None:
        super().__init__()
        self.embed = nn.ModuleDict(
            {name: Embed(size, shape, is_text=name == "text") for name, size in sizes.items()}
        )
        self.decoder = Decoder(words, shape)

    def encode_event(
        self, event: Streams, neighbours: Sequence[Streams], mode: int
    ) -> tuple[Tensor, Tensor]:
        """Return the decoder's memory and its padding mask."""
        raise NotImplementedError

    def forward(
        self, event: Streams, neighbours: Sequence[Streams], words: Tensor, mode: int
    ) -> Tensor:
        return self.decoder(words, *self.encode_event(event, neighbours, mode))

    def _initialize_weights(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)


class Base(CaptionNetwork):
    """An encoder for each modality, and no context."""

    def __init__(self, sizes: Mapping[str, int], words: int, shape: Shape) -> None:
        super().__init__(sizes, words, shape)
        self.encoders = nn.ModuleDict({name: Encoder(shape) for name in sizes})
        self._initialize_weights()

    def encode_event(
        self, event: Streams, neighbours: Sequence[Streams], mode: int
    ) -> tuple[Tensor, Tensor]:
        encoded = [self.encoders[name](self.embed[name](x), m) for name, (x, m) in event.items()]
        return torch.cat(encoded, 1), torch.cat([mask for _, mask in event.values()], 1)


class UniTricoder(CaptionNetwork):
    """One encoder for all modalities, and for the event and its neighbours."""

    def __init__(
        self,
        sizes: Mapping[str, int],
        words: int,
        shape: Shape,
        context: str | None = "seg_frame",
        context_len: int = 10,
    ) -> None:
        super().__init__(sizes, words, shape)
        context = context if sizes.keys() - {"text"} else None
        self.layout = Layout(context, context_len, context_len if "video" in sizes else 0)
        self.role = nn.Embedding(2, shape.width)  # event or context
        self.side = nn.Embedding(3, shape.width)  # event, previous or next
        self.encoder = Encoder(shape)
        if context:
            self.cross = nn.ModuleList(CrossLayer(shape) for _ in range(shape.layers))
            self.gate = GatedUpdate(shape.width)
            self.mix_neighbours, self.mix_event = Mix(shape.width), Mix(shape.width)
        self._initialize_weights()

    def encode_event(
        self, event: Streams, neighbours: Sequence[Streams], mode: int
    ) -> tuple[Tensor, Tensor]:
        sides = SIDES[mode]
        # Each use of the event gets an independent dropout mask. All copies share one batch.
        copies = 3 if mode == 3 and self.training else 1
        encoded, encoded_mask = self._encode_groups([event] * copies, [0] * copies)
        encoded, encoded_mask = (
            encoded[:, self.layout.prefix :],
            encoded_mask[:, self.layout.prefix :],
        )
        events, mask = encoded.chunk(copies), encoded_mask.chunk(copies)[0]
        if not sides:
            return events[0], mask
        context, context_mask = self._encode_groups(neighbours, sides)
        queries = torch.cat([events[index % copies] for index in range(len(sides))])
        for layer in self.cross:
            context = layer(context, context_mask, queries)
            context_mask = mask.repeat(len(sides), 1)
        gated = self.gate(context, queries)
        if len(sides) == 1:
            return gated, mask
        return self.mix_event(self.mix_neighbours(*gated.chunk(2)), events[-1]), mask

    def _encode_groups(
        self, groups: Sequence[Streams], sides: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Encode the groups as one batch, with each group's streams concatenated in time."""
        rows, masks = [], []
        for streams, side in zip(groups, sides):
            joined = torch.cat([self.embed[name](x) for name, (x, _) in streams.items()], 1)
            rows.append(joined + (self.role.weight[min(side, 1)] + self.side.weight[side]))
            masks.append(torch.cat([mask for _, mask in streams.values()], 1))
        mask = torch.cat(masks)
        return self.encoder(torch.cat(rows), mask), mask


def build_network(
    architecture: str,
    sizes: Mapping[str, int],
    words: int,
    context: str | None = "seg_frame",
    context_len: int = 10,
    *,
    width: int = 512,
    heads: int = 8,
    hidden: int = 128,
    layers: int = 1,
    dropout: float = 0.4,
) -> CaptionNetwork:
    """Build a caption network. Pass its `layout` attribute to `CaptionDataset`.

    Args:
        architecture: "uni_tricoder" (HCN) or "base", which ignores the context arguments.
        sizes: The input size of each stream, from `Sources.sizes`.
        words: The vocabulary size.
        context: "seg_frame" for the neighbouring events, "frame" for the adjacent frames, or None.
        context_len: The number of frames in the "frame" context and in each event's prefix.
        width: The model width, which is also the width of each attention head.
        heads: The number of attention heads.
        hidden: The width of the feed-forward layers.
        layers: The number of layers in each encoder and in the decoder.
        dropout: The dropout rate.
    """
    shape = Shape(width, heads, hidden, layers, dropout)
    if min(width, heads, hidden, layers) < 1 or not 0 <= dropout < 1:
        raise UserError(f"build_network: sizes must be >= 1 and dropout in [0, 1), got {shape}.")
    if context and context not in CONTEXTS:
        raise UserError(f"context must be {', '.join(CONTEXTS)} or None, got context={context!r}.")
    if context_len < 0:
        raise UserError(f"context_len must be >= 0, got context_len={context_len}.")
    if architecture == "base":
        return Base(sizes, words, shape)
    if architecture == "uni_tricoder":
        return UniTricoder(sizes, words, shape, context or None, context_len)
    raise UserError(
        f"architecture must be uni_tricoder or base, got architecture={architecture!r}."
    )
