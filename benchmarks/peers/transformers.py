"""Reference implementations of the TIME models: explicit attention and a second debias pass.

They use our network's layers, so the outputs of the two implementations are comparable.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def split_heads(layer: nn.Module, tokens: Tensor) -> Tensor:
    """Return the queries, keys and values, each as sequences x heads x tokens x width."""
    return layer.qkv(tokens).unflatten(2, (3, layer.heads, -1)).permute(2, 0, 3, 1, 4)


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
    return (weights @ value).transpose(1, 2).flatten(2)


def apply_attention(layer: nn.Module, tokens: Tensor) -> Tensor:
    return layer.proj(compute_attention(*split_heads(layer, tokens)))


def apply_trajectory_attention(layer: nn.Module, tokens: Tensor, frames: int) -> Tensor:
    query, key, value = split_heads(layer, tokens)
    class_token, scale = compute_attention(query[:, :, :1], key, value), query.shape[-1] ** -0.5
    weights = (query[:, :, 1:] @ key[:, :, 1:].mT * scale).unflatten(3, (frames, -1)).softmax(-1)
    by_frame = value[:, :, 1:].unflatten(2, (frames, -1))
    trajectories = torch.einsum("bhqfn,bhfnd->bqfhd", weights, by_frame).flatten(3)
    reference_tokens = (
        trajectories.unflatten(1, (frames, -1)).diagonal(dim1=1, dim2=3).movedim(3, 1).flatten(1, 2)
    )
    key, value = layer.proj_kv(trajectories).chunk(2, -1)
    query, key, value = (
        tensor.unflatten(-1, (layer.heads, -1))
        for tensor in (
            layer.proj_q(reference_tokens),
            key,
            trajectories if layer.legacy_values else value,
        )
    )
    weights = (torch.einsum("bqhd,bqfhd->bqhf", query, key) * scale).softmax(-1)
    pooled = torch.einsum("bqhf,bqfhd->bqhd", weights, value).flatten(2)
    return layer.proj(torch.cat([class_token, pooled], 1))


def apply_mixing_attention(layer: nn.Module, tokens: Tensor, frames: int) -> Tensor:
    def shift_channels(heads: Tensor) -> Tensor:
        clips = heads.transpose(1, 2).flatten(2).unflatten(0, (-1, frames))
        result, quarter = torch.zeros_like(clips), clips.shape[-1] // 4
        result[:, :-1, :, :quarter] = clips[:, 1:, :, :quarter]
        result[:, 1:, :, quarter : 2 * quarter] = clips[:, :-1, :, quarter : 2 * quarter]
        result[..., 2 * quarter :] = clips[..., 2 * quarter :]
        return result.flatten(0, 1).unflatten(2, (layer.heads, -1)).transpose(1, 2)

    query, key, value = split_heads(layer, tokens)
    return layer.proj(compute_attention(query, shift_channels(key), shift_channels(value)))


def encode_tokens(vit: nn.Module, tokens: Tensor, attention_function, frames: int) -> Tensor:
    for block in vit.blocks:
        tokens = tokens + block.drop_path(
            attention_function(block.attn, block.norm1(tokens), frames)
        )
        tokens = tokens + block.drop_path(block.mlp(block.norm2(tokens)))
    return vit.norm(tokens)


def apply_divided_block(block: nn.Module, tokens: Tensor, frames: int) -> Tensor:
    count, _, width = tokens.shape
    class_token, patches = tokens[:, :1], tokens[:, 1:]
    by_position = patches.reshape(-1, frames, width)
    update = block.drop_path(
        apply_attention(block.temporal_attn, block.temporal_norm1(by_position))
    )
    patches = patches + block.temporal_fc(update.reshape(patches.shape))

    by_frame = patches.reshape(count, -1, frames, width).transpose(1, 2).flatten(0, 1)
    by_frame = torch.cat([class_token.repeat_interleave(frames, 0), by_frame], 1)
    update = block.drop_path(apply_attention(block.attn, block.norm1(by_frame)))
    update = update.reshape(count, frames, -1, width)
    parts = update[:, :, :1].mean(1), update[:, :, 1:].transpose(1, 2).flatten(1, 2)
    tokens = torch.cat([class_token, patches], 1) + torch.cat(parts, 1)
    return tokens + block.drop_path(block.mlp(block.norm2(tokens)))


def embed_clips(vit: nn.Module, clips: Tensor) -> tuple[Tensor, Tensor]:
    patches = vit.patch_embed.proj(clips.transpose(1, 2).flatten(0, 1)).flatten(2).mT
    class_token = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(clips), -1, -1)
    return class_token, (patches + vit.pos_embed[:, 1:]).unflatten(0, (len(clips), -1))


def run_timesformer(network: nn.Module, clips: Tensor) -> tuple[Tensor, Tensor]:
    class_token, patches = embed_clips(network, clips)
    patches = patches.transpose(1, 2) + network.time_embed
    tokens = torch.cat([class_token, patches.flatten(1, 2)], 1)
    for block in network.blocks:
        tokens = apply_divided_block(block, tokens, clips.shape[2])
    tokens = network.norm(tokens)
    return network.head(tokens[:, 0]), tokens[:, 1:].reshape(patches.shape).transpose(1, 2)


def run_motionformer(network: nn.Module, clips: Tensor) -> tuple[Tensor, Tensor]:
    class_token, patches = embed_clips(network, clips)
    tokens = torch.cat([class_token, (patches + network.temp_embed[:, :, None]).flatten(1, 2)], 1)
    tokens = network.pre_logits(
        encode_tokens(network, tokens, apply_trajectory_attention, clips.shape[2])
    )
    return network.head(tokens[:, 0]), tokens[:, 1:].reshape(patches.shape)


def run_xvit(network: nn.Module, clips: Tensor) -> tuple[Tensor, Tensor]:
    vit, frames = network.base_model, clips.shape[2]
    class_token, patches = embed_clips(vit, clips)
    tokens = torch.cat([class_token[:, None].repeat(1, frames, 1, 1), patches], 2) + vit.temp_embed
    tokens = encode_tokens(vit, tokens.flatten(0, 1), apply_mixing_attention, frames).view(
        tokens.shape
    )
    return network.consensus(tokens[:, :, 0]), tokens[:, :, 1:]


def classify_clips(network: nn.Module, clips: Tensor) -> tuple[Tensor, Tensor]:
    implementations = {
        "TimeSformer": run_timesformer,
        "Motionformer": run_motionformer,
        "XViT": run_xvit,
    }
    return implementations[type(network).__name__](network, clips)


def compute_losses(
    network: nn.Module, clips: Tensor, labels: Tensor, flow: Tensor
) -> dict[str, Tensor]:
    def compute_smoothed_loss(logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits.movedim(-1, 1), targets, label_smoothing=0.2)

    frames = clips.shape[2]
    permutation = torch.rand(frames, device=clips.device).argsort()
    logits, patches = classify_clips(network, clips)
    frame_indices = torch.arange(frames, device=clips.device).repeat(len(clips), 1)
    scores = network.mlp_q(patches[:, 1:]) @ network.mlp_k(patches[:, :-1]).mT
    mixed = (scores * patches.shape[-1] ** -0.5).softmax(-1) @ network.mlp_v(patches[:, :-1])
    return {
        "class_loss": compute_smoothed_loss(logits, labels),
        "order_loss": compute_smoothed_loss(network.temp_head(patches.mean(2)), frame_indices),
        "debias_loss": -classify_clips(network, clips[:, :, permutation])[0].log_softmax(1).mean(),
        "flow_loss": compute_smoothed_loss(
            network.flow_head(network.mlp_norm(network.mlp_proj(mixed))), flow
        ),
    }
