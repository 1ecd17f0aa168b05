"""Motionformer (Patrick et al., 2021): attention along each patch's trajectory."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.core.errors import DataError
from ignite_tasks.temporal.backbone import Backbone
from ignite_tasks.temporal.vit import VIT_BASE, Attention, Block, Shape, ViT

# Both settings of `legacy_values` have the same parameters, so this buffer marks False.
PROJECTED_MARKER = "projected_values"


class TrajectoryAttention(Attention):
    """Trajectory attention over the class token, followed by the patches in frame order."""

    def __init__(self, shape: Shape, legacy_values: bool) -> None:
        super().__init__(shape)
        self.frames, self.legacy_values = shape.frames, legacy_values
        self.proj_q = nn.Linear(shape.width, shape.width)
        self.proj_kv = nn.Linear(shape.width, 2 * shape.width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, -1)
        class_token = self.compute_attention(query[:, :1], key, value)
        trajectories = self._compute_trajectories(query[:, 1:], key[:, 1:], value[:, 1:])
        return self.proj(torch.cat([class_token, self._pool_trajectories(trajectories)], 1))

    def _compute_trajectories(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend from each patch to each frame separately. The result is B x T x TN x D."""
        query = query.unsqueeze(1).expand(-1, self.frames, -1, -1)
        key, value = (
            tensor.unflatten(1, (self.frames, -1)).flatten(0, 1) for tensor in (key, value)
        )
        return self.compute_attention(query.flatten(0, 1), key, value).reshape(query.shape)

    def _pool_trajectories(self, trajectories: Tensor) -> Tensor:
        by_frame = trajectories.unflatten(2, (self.frames, -1))
        reference_tokens = by_frame.diagonal(dim1=1, dim2=2).movedim(3, 1).flatten(1, 2)
        query = self.proj_q(reference_tokens).unsqueeze(1)
        if self.legacy_values:
            weight, bias = self.proj_kv.weight.chunk(2)[0], self.proj_kv.bias.chunk(2)[0]
            key, value = functional.linear(trajectories, weight, bias), trajectories
        else:
            key, value = self.proj_kv(trajectories).chunk(2, -1)
        # With one query and T keys, elementwise products are faster than a matrix product.
        query, key, value = (
            tensor.unflatten(-1, (self.heads, -1)) for tensor in (query, key, value)
        )
        scores = (query * key).sum(-1, keepdim=True) * query.shape[-1] ** -0.5
        return (scores.softmax(1).to(value.dtype) * value).sum(1).flatten(2)


class Motionformer(ViT, Backbone):
    """A video transformer with trajectory attention.

    Args:
        classes: The number of classes.
        shape: The dimensions of the network and its input.
        drop_path: The stochastic depth rate of the last block.
        legacy_values: Whether the second attention stage uses unprojected values, as the published
            checkpoints require.
    """

    def __init__(
        self,
        classes: int,
        shape: Shape = VIT_BASE,
        drop_path: float = 0.2,
        legacy_values: bool = True,
    ) -> None:
        def build_block(rate: float) -> Block:
            return Block(shape, TrajectoryAttention(shape, legacy_values), rate)

        super().__init__(shape, build_block, drop_path)
        self.shape = shape
        self.temp_embed = nn.Parameter(torch.zeros(1, shape.frames, shape.width))
        self.pre_logits = nn.Sequential(
            OrderedDict(fc=self.build_head_layer(shape.width), act=nn.Tanh())
        )
        self.head = self.build_head_layer(classes)
        self.legacy_values = legacy_values
        if not legacy_values:
            self.register_buffer(PROJECTED_MARKER, torch.tensor(1))
            self.register_load_state_dict_pre_hook(_add_missing_marker)

    def adapt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert `state`, and refuse projected-value weights if `legacy_values` is True."""
        state = super().adapt_weights(state)
        if not self.legacy_values:
            return state | {PROJECTED_MARKER: self.get_buffer(PROJECTED_MARKER)}
        if PROJECTED_MARKER in state:
            raise DataError(
                "The weights were trained with legacy_values=False, but the model has "
                "legacy_values=True. Use --set legacy_values=false."
            )
        return state

    def classify_clips(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        class_token, patches = self.embed_clips(clips)
        patches = patches + self.temp_embed.unsqueeze(2)
        tokens = self.pre_logits(
            self.encode_tokens(torch.cat([class_token, patches.flatten(1, 2)], 1))
        )
        return self.head(tokens[:, 0]), tokens[:, 1:].view(patches.shape)


def _add_missing_marker(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The marker holds no trained value, so a state dict without it is complete."""
    state.setdefault(prefix + PROJECTED_MARKER, module.get_buffer(PROJECTED_MARKER))
