"""The last update's observation in a snapshot, for the extensions that have yet to read it."""

from collections.abc import Sequence
from typing import Any

import torch

from ignite_tasks.core.observation import is_scalar, split_weight
from ignite_tasks.core.protocols import Count


def serialize_observation(
    observation: dict[str, Any], update_values: dict[str, tuple[Any, Any]], sample_count: int
) -> dict[str, Any]:
    values, counts, weights = {}, {}, {}
    for key, value in observation.items():
        if isinstance(value, Count):
            counts[key] = int(value)
        elif is_scalar(value):
            values[key] = (
                tuple(map(_to_float, value)) if isinstance(value, tuple) else _to_float(value)
            )
            if key in update_values and value is update_values[key][0]:
                weights[key] = _to_float(update_values[key][1])
    return {"values": values, "counts": counts, "weights": weights, "samples": sample_count}


def deserialize_observation(
    state: dict[str, Any], is_new_rank: bool
) -> tuple[dict[str, Any], dict[str, tuple[Any, Any]], Sequence[Any]]:
    """The observation, the update's values with their weights, and placeholders for its keys."""
    counts = {} if is_new_rank else {key: Count(count) for key, count in state["counts"].items()}
    update_values = {
        key: split_weight(value, state["weights"].get(key, state["samples"]))
        for key, value in state["values"].items()
        if key.startswith("main/")
    }
    return state["values"] | counts, update_values, [None] * state["samples"]


def _to_float(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
