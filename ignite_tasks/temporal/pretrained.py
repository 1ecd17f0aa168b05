"""Converts image ViTs and published video checkpoints to a backbone's state dict layout."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ignite_tasks.core.errors import DataError, import_extra, print_note

# The pattern is narrow, so that a mistyped local path is never sent to the hub.
HUB_NAME = re.compile(r"google/vit-[\w-]+")
HUB_TO_TIMM = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
VIT_KEY = re.compile(
    r"cls_token|pos_embed|(patch_embed|norm|blocks\.\d+\.(norm[12]|mlp|attn\.(qkv|proj)))\..+"
)
TIME_EMBEDDINGS = ("time_embed", "temp_embed")
IMAGE_HEADS = ("head", "classifier", "pooler", "pre_logits")
EXTRA_HEADS = ("temp_head", "mlp_q", "mlp_k", "mlp_v", "mlp_proj", "mlp_norm", "flow_head")


def fetch_hub_weights(name: str) -> Path | None:
    """Download a `google/vit-*` model from the Hugging Face hub. Return None for other names."""
    if not HUB_NAME.fullmatch(name):
        return None
    hub = import_extra("huggingface_hub", "temporal")
    if isinstance(cached := hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # the exception classes depend on the huggingface_hub version
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(f"Could not download {name}: {reason}.") from None


def adapt_state_dict(
    state: dict[str, Any], model_state: dict[str, Tensor], vit_prefix: str
) -> dict[str, Any]:
    """Convert `state` to the keys and shapes of `model_state`.

    A value of None marks a tensor that keeps its initial value. An image model's heads, and the
    auxiliary heads that the model lacks, are dropped. Any other unknown tensor is passed on, so
    that the weight loader refuses it.
    """
    state = {re.sub(r"^(network|model|vit)\.", "", key): value for key, value in state.items()}
    if "embeddings.cls_token" in state:
        state = _convert_hub_keys(state)
    if (depth := _count_blocks(state)) > _count_blocks(model_state):
        raise DataError(f"The weights have {depth} blocks, but depth={_count_blocks(model_state)}.")
    if not any(key.endswith(TIME_EMBEDDINGS) for key in state):
        state = _convert_image_weights(state, model_state, vit_prefix)
    else:
        state = {
            k: v for k, v in state.items() if k in model_state or not _is_in_modules(k, EXTRA_HEADS)
        }
        state |= _fill_missing_heads(state, model_state)
    for key, expected in model_state.items():
        tensor = state.get(key)
        if (
            tensor is None
            or tensor.shape == expected.shape
            or tensor.shape[-1] != expected.shape[-1]
        ):
            continue
        if key.endswith("pos_embed"):
            state[key] = _resize_position_embedding(tensor, expected.shape[1] - 1)
        elif key.endswith(TIME_EMBEDDINGS):
            frames = expected.shape[1]
            state[key] = tensor[:, torch.arange(frames) * tensor.shape[1] // frames]
    return state


def _is_in_modules(key: str, module_names: tuple[str, ...]) -> bool:
    return key.partition(".")[0] in module_names


def _count_blocks(state: dict[str, Any]) -> int:
    return sum(bool(re.search(r"blocks\.\d+\.norm2\.weight", key)) for key in state)


def _convert_hub_keys(state: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, value in state.items():
        for old, new in HUB_TO_TIMM.items():
            key = key.replace(old, new)
        renamed[key] = value
    for key in [key for key in renamed if ".attention.attention.query." in key]:
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            joined = torch.cat([renamed.pop(part) for part in parts])
            renamed[key.replace("attention.attention.query", "attn.qkv")] = joined
    return renamed


def _convert_image_weights(
    image_state: dict[str, Tensor], model_state: dict[str, Tensor], vit_prefix: str
) -> dict[str, Any]:
    """Map an image ViT's tensors to the backbone. A ViT tensor that is missing stays missing."""
    if "pos_embed" not in image_state:
        return image_state
    state: dict[str, Any] = {
        k: v for k, v in image_state.items() if not _is_in_modules(k, IMAGE_HEADS)
    }
    for key in model_state:
        source = re.sub(r"temporal_(?=attn|norm1)", "", key.removeprefix(vit_prefix))
        if not VIT_KEY.fullmatch(source):
            state[key] = None
        elif source in image_state:
            if vit_prefix:
                state.pop(source)
            state[key] = image_state[source]
    return state


def _fill_missing_heads(
    state: dict[str, Tensor], model_state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return initial values for missing auxiliary heads, which only training uses."""
    missing = {
        key: value
        for key, value in model_state.items()
        if _is_in_modules(key, EXTRA_HEADS)
        and (key not in state or state[key].shape != value.shape)
    }
    if missing:
        heads = dict.fromkeys(key.partition(".")[0] for key in missing)
        print_note(
            f"These heads, which only training uses, keep their initial values: {', '.join(heads)}."
        )
    return missing


def _resize_position_embedding(positions: Tensor, patches: int) -> Tensor:
    side = math.isqrt(positions.shape[1] - 1)
    if side**2 != positions.shape[1] - 1:
        raise DataError(
            f"The weights have {positions.shape[1]} positions, which is not a class token and a "
            "square patch grid."
        )
    grid = positions[:, 1:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, math.isqrt(patches), mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], 1)
