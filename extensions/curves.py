"""Curves for Schedule. Each gives a factor from the completed units and the batch size."""

import math
from collections.abc import Callable, Sequence

from extensions.triggers import ROUNDING, get_unit_index
from ignite_tasks.core.protocols import Progress

Curve = Callable[[Progress, int], float]


class Steps:
    """Multiplies by `factor` at each of `points`, from the first update that goes past it.

    Args:
        points: The counter values at which the factor changes.
        unit: "iteration", "epoch", "sample" or "minute".
        factor: The multiplier at each point.
    """

    def __init__(self, points: Sequence[float], unit: str, factor: float = 0.1) -> None:
        self.points, self.unit, self.factor = list(points), unit, factor
        self._unit = get_unit_index(unit)

    def __call__(self, progress: Progress, batchsize: int) -> float:
        reached = progress[self._unit] + (batchsize - 1 if self.unit == "sample" else ROUNDING)
        return self.factor ** sum(point <= reached for point in self.points)


class Linear:
    """A straight line from `start` to `end`, and `end` from there on.

    Args:
        length: The duration.
        unit: "iteration", "epoch", "sample" or "minute".
        start: The first factor.
        end: The last factor.
    """

    def __init__(self, length: float, unit: str, start: float = 1.0, end: float = 0.0) -> None:
        self.length, self.start, self.end = length, start, end
        self._unit = get_unit_index(unit)

    def __call__(self, progress: Progress, batchsize: int) -> float:
        if progress[self._unit] >= self.length:
            return self.end
        return self.start + (self.end - self.start) * self._interpolate_fraction(
            progress[self._unit] / self.length
        )

    def _interpolate_fraction(self, fraction: float) -> float:
        return fraction


class Cosine(Linear):
    """Half a cosine wave from `start` to `end`, and then `end`. The arguments are `Linear`'s."""

    def _interpolate_fraction(self, fraction: float) -> float:
        return (1 - math.cos(math.pi * fraction)) / 2


class WarmUp:
    """A line from `start` to the value that the curve `then` has after `length` units.

    Updates count from 1, so the first one already moves and update `length` has the full rate.

    Args:
        length: The duration.
        unit: "iteration", "epoch", "sample" or "minute".
        start: The first factor.
        then: The curve after the warm-up. The default is a constant 1.
    """

    def __init__(
        self, length: float, unit: str, start: float = 0.0, then: Curve | None = None
    ) -> None:
        self.length, self.unit, self.start = length, unit, start
        self.then = then or (lambda progress, batchsize: 1.0)
        self._unit = get_unit_index(unit)

    def __call__(self, progress: Progress, batchsize: int) -> float:
        position = progress[self._unit] + (self.unit == "iteration")
        if position >= self.length:
            return self.then(progress, batchsize)
        at_end = progress._replace(**{self.unit: self.length})  # type: ignore[arg-type]
        return self.start + (self.then(at_end, batchsize) - self.start) * position / self.length
