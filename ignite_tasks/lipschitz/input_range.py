"""The interval of valid input values, to which attacks confine their adversarial examples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_tasks.core.errors import UserError

InputRange = tuple[float, float]
UNIT_RANGE: InputRange = (0.0, 1.0)
RELATIVE_TOLERANCE = 1e-5  # normalising a pixel in float32 may round it past a limit


def parse_input_range(input_range: Sequence[float]) -> InputRange:
    """Return `input_range` as two floats, or raise UserError if it is no finite interval."""
    try:
        low, high = map(float, input_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UserError(
            f"input_range must be (low, high), finite and with low < high, got {input_range=}."
        )
    return low, high


def check_input_range(images: Tensor, input_range: InputRange, owner: str) -> None:
    """Raise UserError if a value of `images` is outside the `input_range` of the class `owner`."""
    if images.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a capture cannot synchronize; the eager updates before it were checked
    low, high = input_range
    tolerance = RELATIVE_TOLERANCE * (high - low)
    minimum, maximum = torch.stack(images.detach().aminmax()).tolist()
    if minimum < low - tolerance or maximum > high + tolerance:
        raise UserError(
            f"The inputs have values from {minimum:g} to {maximum:g}, outside "
            f"input_range=({low:g}, {high:g}). Pass the range of valid inputs as "
            f"{owner}(..., input_range=(low, high))."
        )
