"""A reference implementation of `uni_tricoder` that uses our network's parameters."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.inputs import YOUCOOK2_FILE
from ignite_tasks import captioning
from ignite_tasks.captioning.vocabulary import END, PAD, START


def build_network_and_dataset(data):
    """Build the full-size network and the training set of a YouCook2-style directory."""
    events = captioning.Annotations(Path(data) / YOUCOOK2_FILE, "training")
    sources = captioning.Sources("v", captioning.Vocabulary(events), Path(data) / "features")
    network = captioning.build_network("uni_tricoder", sources.sizes, len(sources.vocabulary))
    return network, captioning.CaptionDataset(events, sources, network.layout)


def compute_attention(attention, target, source, visible):
    width = target.shape[-1]
    query, key, value = (
        layer(x).unflatten(-1, (-1, width)).transpose(1, 2)
        for layer, x in zip(attention.children(), (target, source, source))
    )
    scores = (query @ key.mT / math.sqrt(width)).masked_fill(~visible[:, None], -math.inf)
    return attention.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


def encode_streams(network, streams, side):
    x = torch.cat([network.embed[name](values) for name, (values, _) in streams.items()], 1)
    x = x + network.role.weight[min(side, 1)] + network.side.weight[side]
    mask = torch.cat([mask for _, mask in streams.values()], 1)
    for layer in network.encoder:
        normed = layer.attention_norm(x)
        x = x + layer.dropout(compute_attention(layer.attention, normed, normed, mask[:, None]))
        x = layer.norm(x + layer.apply_feed_forward(x))
    return x, mask


def compute_memory(network, event, neighbours, mode):
    def encode_event():
        return [tensor[:, network.layout.prefix :] for tensor in encode_streams(network, event, 0)]

    event_states, mask = encode_event()

    def resample_event():
        return encode_event()[0] if network.training else event_states

    def compute_gated_context(streams, side, queries):
        context, visible = encode_streams(network, streams, side)
        for layer in network.cross:
            attended = compute_attention(
                layer.attention, queries, layer.attention_norm(context), visible[:, None]
            )
            context, visible = layer.norm(layer.apply_feed_forward(layer.dropout(attended))), mask
        return network.gate(context, queries)

    if mode < 3:
        return compute_gated_context(
            neighbours[0], mode, event_states
        ) if mode else event_states, mask
    both = network.mix_neighbours(
        compute_gated_context(neighbours[0], 1, event_states),
        compute_gated_context(neighbours[1], 2, resample_event()),
    )
    return network.mix_event(both, resample_event()), mask


def run_decoder(decoder, words, memory, mask):
    y = decoder.embed(words)
    causal = mask.new_ones(1, words.shape[1], words.shape[1]).tril()
    for layer in decoder.layers:
        normed = layer.attention_norm(y)
        y = y + layer.dropout(compute_attention(layer.attention, normed, normed, causal))
        attended = compute_attention(
            layer.memory_attention, layer.memory_norm(y), memory, mask[:, None]
        )
        y = y + layer.dropout(attended)
        y = layer.norm(y + layer.apply_feed_forward(y))
    return y


def compute_loss(network, event, neighbours, caption, mode, smoothing=0.4) -> Tensor:
    y = run_decoder(
        network.decoder, caption[:, :-1], *compute_memory(network, event, neighbours, mode)
    )
    predicted, target = network.decoder.head(y).log_softmax(-1), caption[:, 1:, None]
    expected = torch.full_like(predicted, smoothing / (predicted.shape[-1] - 2))
    expected.scatter_(-1, target, 1 - smoothing)
    expected[..., PAD] = 0
    return F.kl_div(predicted, expected * (target != PAD), reduction="sum") / (target != PAD).sum()


@torch.no_grad()
def decode_greedily(network, event, neighbours, mode, max_tokens) -> list[list[int]]:
    """Decode without a cache: each step runs the decoder over all previous tokens."""
    memory, mask = compute_memory(network, event, neighbours, mode)
    words = torch.full((len(memory), 1), START, device=memory.device)
    while words.shape[1] <= max_tokens and not (words == END).any(1).all():
        logits = network.decoder.head(run_decoder(network.decoder, words, memory, mask)[:, -1])
        logits[:, [START, PAD]] = -math.inf
        words = torch.cat([words, logits.argmax(-1, keepdim=True)], 1)
    return [row[1 : [*row, END].index(END)] for row in words.tolist()]
