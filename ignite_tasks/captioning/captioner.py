"""The training loss."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from ignite_tasks.captioning.networks import CaptionNetwork
from ignite_tasks.captioning.sources import Streams
from ignite_tasks.captioning.vocabulary import PAD
from ignite_tasks.core.errors import UserError


class Captioner(nn.Module):
    """Computes the label-smoothed loss of a caption network under teacher forcing.

    In training, a network with context also reports the loss as `mode<N>_loss`.

    Args:
        network: The result of `build_network`.
        smoothing: The probability mass that is spread over the incorrect tokens.
    """

    def __init__(self, network: CaptionNetwork, smoothing: float = 0.4) -> None:
        super().__init__()
        if not 0 <= smoothing < 1:
            raise UserError(f"Captioner: smoothing must be in [0, 1), got smoothing={smoothing}.")
        self.network, self.smoothing = network, smoothing

    def forward(
        self, event: Streams, neighbours: Sequence[Streams], caption: Tensor, mode: int
    ) -> dict[str, tuple[Tensor, Tensor]]:
        log_probabilities = self.network(event, neighbours, caption[:, :-1], mode)
        loss = compute_smoothed_loss(log_probabilities, caption[:, 1:], self.smoothing)
        by_mode = self.training and self.network.layout.context
        return {"loss": loss} | ({get_mode_loss_key(mode): loss} if by_mode else {})


def get_mode_loss_key(mode: int) -> str:
    return ("mode0_loss", "mode1_loss", "mode2_loss", "mode3_loss")[mode]


def compute_smoothed_loss(
    log_probabilities: Tensor, target: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return KL(smoothed target || model) per non-padding token, and the token count."""
    confidence, other_probability = 1 - smoothing, smoothing / (log_probabilities.shape[-1] - 2)
    entropy = -confidence * math.log(confidence) - (
        smoothing * math.log(other_probability) if smoothing else 0
    )
    target_term = log_probabilities.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    other_terms = log_probabilities.sum(-1) - target_term - log_probabilities[..., PAD]
    is_token = target != PAD
    token_count = is_token.sum()
    return (-confidence * target_term - other_probability * other_terms - entropy).where(
        is_token, 0
    ).sum() / token_count, token_count
