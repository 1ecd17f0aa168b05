"""Observed values and their means, which stay on the device until they are needed."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Count, Run, Trainer

MAX_BUFFERED_VALUES = 1024  # read from the device in one transfer
WEIGHT_SUFFIX = "/weight"


class WeightedValue(NamedTuple):
    """A value whose weight the model gave under the key `<name>/weight`."""

    value: Any
    weight: Any


def split_weight(value: Any, default_weight: Any = None) -> tuple[Any, Any]:
    """A `(value, weight)` pair as it is, and anything else with `default_weight`."""
    return value if isinstance(value, tuple) and len(value) == 2 else (value, default_weight)


def is_scalar(value: Any) -> bool:
    """Whether `value` is one number, or a `(value, weight)` pair of numbers."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    if isinstance(value, tuple) and len(value) == 2:
        return not isinstance(value[0], tuple) and is_scalar(value[0]) and is_scalar(value[1])
    return type(value) is float or isinstance(value, Real)


def extract_scalars(output: Any) -> dict[str, Any]:
    """The scalars and `(value, weight)` pairs in a model's output. A bare one is the loss."""
    values = output if isinstance(output, Mapping) else {"loss": output}
    scalars = {name: value for name, value in values.items() if is_scalar(value)}
    for weight_key in [key for key in scalars if str(key).endswith(WEIGHT_SUFFIX)]:
        if (name := weight_key.removesuffix(WEIGHT_SUFFIX)) in scalars:
            scalars[name] = WeightedValue(scalars[name], scalars.pop(weight_key))
    return scalars


def extract_scalars_with_loss(output: Any) -> dict[str, Any]:
    scalars = extract_scalars(output)
    if "loss" in scalars:
        return scalars
    if isinstance(output, Mapping) and "loss" not in output:
        raise UserError(f"The model returned the keys {list(output)}, without 'loss'.")
    loss = split_weight(output["loss"] if isinstance(output, Mapping) else output)[0]
    actual = f"has shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"is {type(loss)}"
    raise UserError(
        f"The model's loss must be one number, but it {actual}. A model returns its loss, or a "
        "mapping with a 'loss'; Classifier(network) does that for logits."
    )


class Summary:
    """Weighted means by key. Values are summed in order, so a resume changes no rounding."""

    def __init__(self) -> None:
        self._buffered: list[tuple[str, Any, Any]] = []
        self._sums: dict[str, list[float]] = {}  # weighted total, and total weight
        self._counts: dict[str, int] = {}

    def add_values(self, values: Mapping[str, Any], default_weight: float = 1) -> None:
        for key, value in values.items():
            self._add_value(key, value, default_weight)
        self._flush_if_full()

    def add_observation(self, trainer: Trainer, keys: Iterable[str] | None = None) -> None:
        """Add the trainer's observed values, or only those under `keys`."""
        observation, sample_count = trainer.observation, len(trainer.keys)
        for key in observation if keys is None else keys:
            value, pair = observation[key], trainer.update_values.get(key)
            if pair is not None and (value is pair or value is pair[0]):
                self._buffered.append((key, *pair))  # the update's own tensors need no copy
            elif type(value) is tuple and list(map(type, value)) == [float, float]:
                self._buffered.append((key, value[0], value[1]))
            else:
                self._add_value(key, value, sample_count)
        self._flush_if_full()

    def _add_value(self, key: str, value: Any, default_weight: float) -> None:
        if type(value) is float:
            self._buffered.append((key, value, default_weight))
        elif isinstance(value, Count):
            self._counts[key] = self._counts.get(key, 0) + value
        elif is_scalar(value):
            value, weight = split_weight(value, default_weight)
            self._buffered.append((key, _copy_scalar(value), _copy_scalar(weight)))

    def _flush_if_full(self) -> None:
        if len(self._buffered) >= MAX_BUFFERED_VALUES:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        numbers = to_floats([part for _, *pair in self._buffered for part in pair])
        for (key, _, _), value, weight in zip(self._buffered, numbers[::2], numbers[1::2]):
            if weight:
                self._add_sums(key, value * weight, weight)
        self._buffered.clear()

    def _add_sums(self, key: str, total: float, weight: float) -> None:
        sums = self._sums.setdefault(key, [0.0, 0.0])
        sums[0] += total
        sums[1] += weight

    def _merge_state(self, state: dict[str, Any]) -> None:
        for key, (total, weight) in state["sums"].items():
            self._add_sums(key, total, weight)
        for key, count in state["counts"].items():
            self._counts[key] = self._counts.get(key, 0) + count

    def compute_means(self) -> dict[str, float]:
        self._flush_buffer()
        return {key: total / weight for key, (total, weight) in self._sums.items()} | self._counts

    def pop_means(self, run: Run) -> dict[str, float]:
        """The means over all ranks. The summary is empty afterwards."""
        pooled = Summary()
        for state in self.gather_states(run):
            pooled._merge_state(state)
        self._sums, self._counts = {}, {}
        return pooled.compute_means()

    def gather_states(self, run: Run) -> list[dict[str, Any]]:
        """Every rank's sums."""
        self._flush_buffer()
        sums = {key: list(pair) for key, pair in self._sums.items()}
        return run.gather({"sums": sums, "counts": dict(self._counts)})

    def restore_states(self, run: Run, states: list[dict[str, Any]]) -> None:
        """Load this rank's shard of the result of `gather_states`, on any number of ranks."""
        self._buffered, self._sums, self._counts = [], {}, {}
        for state in states[run.rank :: run.world_size]:
            self._merge_state(state)


def _copy_scalar(value: Any) -> Any:
    """A tensor may be a buffer that changes before it is read."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def to_floats(values: list[Any]) -> list[float]:
    """Scalars as floats, with one transfer for all that are on a GPU."""
    floats, remote = [], {}
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            remote[index], value = value.reshape(()) if value.ndim else value, 0.0
        floats.append(float(value))
    if remote:
        for index, number in zip(remote, torch.stack(list(remote.values())).tolist()):
            floats[index] = number
    return floats


def is_loss_summed(model: Any) -> bool:
    return getattr(model, "loss_reduction", None) == "sum"


def scale_summed_loss(values: dict[str, Any], size: int, batch_size: int) -> dict[str, Any]:
    """Scale a loss over `size` samples, so that the mean of such parts is the sum over a batch."""
    if size in (0, batch_size) or isinstance(values.get("loss", ()), tuple):
        return values
    return values | {"loss": values["loss"] * (batch_size / size)}
