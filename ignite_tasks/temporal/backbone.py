"""The base class of the video transformers: outputs, auxiliary heads and weight loading."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.temporal import pretrained
from ignite_tasks.temporal.flow import FLOW_CLASSES
from ignite_tasks.temporal.vit import Shape, initialize_linears


class Backbone(nn.Module):
    """Maps clips of B x 3 x T x H x W, with values in [-1, 1], to class logits.

    `TimeLoss` adds the auxiliary heads, which have the published state dict keys.
    """

    shape: Shape
    vit_prefix = ""  # the prefix of the image model's state dict keys

    def classify_clips(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and the final patch tokens, B x T x N x D."""
        raise NotImplementedError

    def forward(self, clips: Tensor) -> Tensor:
        return self.classify_clips(clips)[0]

    def build_head_layer(self, outputs: int) -> nn.Module:
        return initialize_linears(nn.Linear(self.shape.width, outputs))

    def build_head_norm(self) -> nn.Module:
        return self.shape.build_norm()

    def add_order_head(self) -> None:
        self.temp_head = self.build_head_layer(self.shape.frames)

    def add_flow_head(self) -> None:
        layers = (self.build_head_layer(self.shape.width) for _ in range(4))
        self.mlp_q, self.mlp_k, self.mlp_v, self.mlp_proj = layers
        self.mlp_norm, self.flow_head = self.build_head_norm(), self.build_head_layer(FLOW_CLASSES)

    def compute_order_logits(self, patches: Tensor) -> Tensor:
        """Return B x T x T logits that predict each frame's index in the clip."""
        return self.temp_head(patches.mean(2))

    def compute_flow_logits(self, patches: Tensor) -> Tensor:
        """Return B x (T - 1) x N x 9 logits that predict each patch's flow direction."""
        earlier, later = patches[:, :-1], patches[:, 1:]
        mixed = functional.scaled_dot_product_attention(
            self.mlp_q(later), self.mlp_k(earlier), self.mlp_v(earlier)
        )
        return self.flow_head(self.mlp_norm(self.mlp_proj(mixed)))

    def fetch_weights(self, name: str) -> Path | None:
        """Return the cached file of the hub model `name`, or None if `name` is not a hub ViT."""
        return pretrained.fetch_hub_weights(name)

    def adapt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert `state`, from an image ViT or a video checkpoint, to this network's layout."""
        return pretrained.adapt_state_dict(state, self.state_dict(), self.vit_prefix)
