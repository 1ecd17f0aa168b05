"""Every random draw is a function of the seed and of where in the run it is made."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import IntEnum

import numpy as np
import torch

from ignite_tasks.core.generators import (
    GLOBAL_GENERATORS,
    Generator,
    preserve_generators,
    seed_generator,
)

_MASK = 2**64 - 1


class SeedDomain(IntEnum):
    """Separates the draws that are made at the same position for different purposes."""

    EPOCH = 1
    EXTRA = 2
    MAP = 3
    UPDATE = 4
    EXTENSION = 5


def derive_seed(*parts: int) -> int:
    """Mix integers into one 64-bit seed, with SplitMix64's finaliser."""
    state = 0
    for part in parts:
        state = (state + int(part) + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state


def seed_all(
    seed: int, device: torch.device | None = None, generators: Sequence[Generator] = ()
) -> None:
    """Seed `random`, NumPy, torch and `generators`. It is much faster than `torch.manual_seed`."""
    random.seed(seed)
    # NumPy and torch share an algorithm, so they take different halves of the seed.
    np.random.seed((seed >> 32 or seed) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    for index, generator in enumerate(generators):
        seed_generator(generator, derive_seed(seed, index))


def preserve_global_generators() -> AbstractContextManager[None]:
    """Restore the host's global random state after the block."""
    return preserve_generators(GLOBAL_GENERATORS)
