"""Whole-set metrics of Ignite and torchmetrics, behind one interface."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ignite_tasks.core.batches import map_tensors
from ignite_tasks.core.errors import UserError

MAX_VALUES_PER_METRIC = 1000


class MetricSet:
    """Every rank feeds its metrics all samples, on the CPU, so they never synchronise themselves.

    Their own synchronisation would fail on a rank without samples.
    """

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = dict(metrics)
        for name, metric in self._metrics.items():
            is_metric = all(hasattr(metric, method) for method in ("reset", "update", "compute"))
            if not is_metric or isinstance(metric, type):
                raise UserError(
                    f"Evaluator: metrics[{name!r}] must be a metric object of Ignite or "
                    f"torchmetrics, with reset(), update() and compute(), not {metric!r}."
                )
        # A composed metric of Ignite, such as Fbeta, only reads the metrics that it is made of.
        leaves = (leaf for metric in self._metrics.values() for leaf in _iterate_leaves(metric))
        self._leaves = list({id(leaf): leaf for leaf in leaves}.values())

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def reset_metrics(self) -> None:
        for metric in self._leaves:
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.cpu()

    def update_metrics(self, output: Any) -> None:
        for metric in self._leaves:
            # Copies, because some metrics change their inputs. NumPy has no bfloat16.
            arguments = map_tensors(_copy_in_full_precision, output)
            if isinstance(metric, nn.Module):
                metric.update(*arguments if isinstance(arguments, tuple | list) else [arguments])  # type: ignore[operator]
            elif hasattr(metric, "iteration_completed"):
                from ignite.engine import Engine

                engine = Engine(lambda engine, batch: None)
                engine.state.output = arguments
                metric.iteration_completed(engine)  # applies its output_transform
            else:
                metric.update(arguments)

    def compute_values(self) -> dict[str, float]:
        if not self._metrics:
            return {}
        with _hide_process_group():
            results = {name: metric.compute() for name, metric in self._metrics.items()}
        return dict(
            pair for name, value in results.items() for pair in _flatten_result(name, value)
        )


def _copy_in_full_precision(tensor: Tensor) -> Tensor:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if is_half else tensor.clone()


def _iterate_leaves(metric: Any) -> Iterator[Any]:
    ignite_metrics = sys.modules.get("ignite.metrics")
    if ignite_metrics and isinstance(metric, ignite_metrics.MetricsLambda):
        for argument in (*metric.args, *metric.kwargs.values()):
            if isinstance(argument, ignite_metrics.Metric):
                yield from _iterate_leaves(argument)
    else:
        yield metric


def _flatten_result(key: str, value: Any) -> Iterator[tuple[str, float]]:
    """A mapping or a vector, such as a score per class, gives one key for each item."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten_result(f"{key}/{name}", item)
        return
    numbers = torch.as_tensor(value, dtype=torch.float64)
    if numbers.numel() > MAX_VALUES_PER_METRIC:
        raise UserError(
            f"The metric {key!r} has shape {tuple(numbers.shape)}, but the log takes at most "
            f"{MAX_VALUES_PER_METRIC} values of one metric. Average it."
        )
    if numbers.numel() == 1:
        yield key, numbers.item()
    else:
        yield from _flatten_result(key, dict(enumerate(numbers)))


@contextmanager
def _hide_process_group() -> Iterator[None]:
    if not distributed.is_initialized():
        yield
        return
    import ignite.distributed

    world, distributed.group.WORLD = distributed.group.WORLD, None
    ignite.distributed.sync(temporary=True)
    try:
        yield
    finally:
        distributed.group.WORLD = world
        ignite.distributed.sync(temporary=True)
