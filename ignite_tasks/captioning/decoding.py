"""Greedy decoding and beam search."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_tasks.captioning.networks import CaptionNetwork, Decoder
from ignite_tasks.captioning.sources import Streams
from ignite_tasks.captioning.vocabulary import END, MAX_WORDS, PAD, START
from ignite_tasks.core.errors import UserError


class Search:
    """Decodes captions with beam search.

    Args:
        beam: The number of hypotheses kept for each event; 1 is greedy decoding.
        length_penalty: Finished hypotheses are ranked by log-probability / token count **
            `length_penalty`.
        max_tokens: The maximum number of decoded tokens, including the end token.
    """

    def __init__(
        self, beam: int = 1, length_penalty: float = 1.0, max_tokens: int = MAX_WORDS + 1
    ) -> None:
        if beam < 1:
            raise UserError(f"Search: beam must be >= 1, got beam={beam}.")
        self.beam, self.length_penalty, self.max_tokens = beam, length_penalty, max_tokens

    @torch.no_grad()
    def __call__(
        self, network: CaptionNetwork, event: Streams, neighbours: Sequence[Streams], mode: int
    ) -> list[list[int]]:
        """Return the token ids of each event's caption."""
        device = next(network.parameters()).device
        # Half-precision rounding depends on the batch size, enough to change the decoded tokens.
        with torch.autocast(device.type, enabled=False):
            return self.decode_memory(
                network.decoder, *network.encode_event(event, neighbours, mode)
            )

    def decode_memory(self, decoder: Decoder, memory: Tensor, mask: Tensor) -> list[list[int]]:
        beam, caches = self.beam, decoder.create_caches()
        captions: list[list[int]] = [[] for _ in memory]
        events = torch.arange(len(memory), device=memory.device)  # indices of the unfinished events
        scores = memory.new_full((len(memory), beam), -math.inf)
        scores[:, 0] = 0  # all beams start identical, so only the first is expanded
        words = events.new_full((len(memory) * beam, 1), START)
        memory, mask = memory.repeat_interleave(beam, 0), mask.repeat_interleave(beam, 0)
        for step in range(1, self.max_tokens + 1):
            log_probabilities = _mask_invalid_tokens(
                decoder(words[:, -1:], memory, mask, caches)[:, 0], words[:, -1]
            )
            size = log_probabilities.shape[1]
            scores, best = (scores.view(-1, 1) + log_probabilities).view(len(events), -1).topk(beam)
            rows = torch.arange(len(words), device=words.device).view(-1, beam)
            parents = rows.gather(1, best // size)
            extended = torch.cat([words[parents], (best % size).unsqueeze(-1)], -1)
            ended = _has_ended(extended[..., -1]) | scores.isinf()
            done = ended.all(1) | (step == self.max_tokens)
            if done.any():
                for event, ids in zip(
                    events[done].tolist(), self._select_best_beams(extended[done], scores[done])
                ):
                    captions[event] = ids
                active = (~done).nonzero()[:, 0]
                if not len(active):
                    break
                events, scores, parents, extended = (
                    t[active] for t in (events, scores, parents, extended)
                )
                memory, mask = memory[rows[active].flatten()], mask[rows[active].flatten()]
            words = extended.flatten(0, 1)
            for cache in caches:
                cache.select_rows(parents.flatten())
        return captions

    def _select_best_beams(self, words: Tensor, scores: Tensor) -> list[list[int]]:
        tokens = (words[..., 1:] != PAD).sum(-1)
        best_indices = (scores / tokens**self.length_penalty).argmax(1).tolist()
        return [
            [word for word in beams[index][1:] if word not in (END, PAD)]
            for beams, index in zip(words.tolist(), best_indices)
        ]


def _has_ended(last_tokens: Tensor) -> Tensor:
    return (last_tokens == END) | (last_tokens == PAD)


def _mask_invalid_tokens(log_probabilities: Tensor, last_tokens: Tensor) -> Tensor:
    """Allow only PAD, at no cost, after a finished caption, and forbid PAD and START elsewhere."""
    ended = _has_ended(last_tokens)
    log_probabilities = log_probabilities.masked_fill(ended.unsqueeze(1), -math.inf)
    log_probabilities[:, START] = -math.inf
    log_probabilities[:, PAD] = torch.where(ended, 0.0, -math.inf)
    return log_probabilities
