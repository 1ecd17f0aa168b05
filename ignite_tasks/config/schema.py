"""The top-level settings of an experiment: their defaults, types and valid values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Progress

PRECISIONS = ("fp32", "bf16", "fp16")
MAX_RECORDED_ITEMS = 100


def define_setting(default: Any, example: Any, expected: str, check: Callable[[Any], bool]) -> Any:
    """A field of `Experiment`.

    Args:
        default: Its value if the file omits it or sets it to None.
        example: A value of the type as which `--set` parses text; None lets the text decide.
        expected: What a valid value is, for the error message.
        check: Whether a value is valid.
    """
    return field(
        default=default, metadata={"example": example, "expected": expected, "check": check}
    )


def _define_count(default: int | None) -> Any:
    return define_setting(
        default, 1, "an integer >= 1", lambda v: isinstance(v, Integral) and int(v) > 0
    )


def _define_flag() -> Any:
    return define_setting(False, False, "True or False", lambda v: isinstance(v, bool))


def _define_list(example: list[Any], expected: str = "a list", check: Any = lambda _: True) -> Any:
    return define_setting(
        (), example, expected, lambda v: isinstance(v, list | tuple) and all(map(check, v))
    )


def _define_function() -> Any:
    return define_setting(None, None, "a function", callable)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_interval(value: Any) -> bool:
    is_pair = _is_pair(value) and isinstance(value[0], Real) and value[1] in Progress._fields
    return is_pair and value[0] > 0


def _define_interval() -> Any:
    return define_setting(None, (), "an interval such as (5, 'epoch')", _is_interval)


def is_valid_seed(value: Any) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) < 2**32


@dataclass(kw_only=True)
class Experiment:
    """What an experiment file defines. docs/experiments.md describes each setting."""

    dataset: Any
    model: Any
    optimizer: Any
    batchsize: int = _define_count(None)  # a DataLoader in `dataset` supplies the default
    epoch: int | None = _define_count(None)
    stop_trigger: Any = define_setting(
        None, (), "a trigger such as (1000, 'iteration')", lambda v: callable(v) or _is_interval(v)
    )
    epoch_length: int | None = _define_count(None)
    update_model: Callable[..., Any] | None = _define_function()
    hook: list[Any] = _define_list([], "a list of functions of the optimizer", callable)
    extension: list[Any] = _define_list([])
    disabled_extensions: list[str] = _define_list(
        [""], "a list of extension names", lambda v: isinstance(v, str)
    )
    validation_trigger: tuple[float, str] | None = _define_interval()
    snapshot_trigger: tuple[float, str] | None = _define_interval()
    mode: list[str] = _define_list([""])
    seed: int = define_setting(0, 0, "None or an integer from 0 to 2**32 - 1", is_valid_seed)
    weights: str | Path | None = define_setting(
        None, "", "a path or URL", lambda v: isinstance(v, str | Path)
    )
    unused_weights: list[str] = _define_list(
        [""], "a list of key patterns", lambda v: isinstance(v, str)
    )
    best: tuple[str, str] | None = define_setting(
        None,
        ("",),
        "a log key and 'max' or 'min'",
        lambda v: _is_pair(v) and v[1] in ("max", "min"),
    )
    accumulate: int = _define_count(1)
    micro_batchsize: int | None = _define_count(None)
    precision: str = define_setting("fp32", "", " or ".join(PRECISIONS), lambda v: v in PRECISIONS)
    compile: bool | str = define_setting(
        False, None, "True, False or 'always'", lambda v: v in (True, False, "always")
    )
    cuda_graph: bool = _define_flag()
    deterministic: bool = _define_flag()
    find_unused_parameters: bool = _define_flag()
    loader_timeout: float = define_setting(
        600.0, 0.0, "a number of seconds > 0", lambda v: isinstance(v, int | float) and v > 0
    )
    evaluate: Callable[..., dict[str, float]] | None = _define_function()
    predict: Callable[..., dict[str, Any]] | None = _define_function()

    def __post_init__(self) -> None:
        self.settings: dict[str, Any] = {}  # every plain top-level value, for the record
        self.learned: dict[str, Any] = {}
        for name, setting in OPTIONAL_SETTINGS.items():
            value = getattr(self, name)
            if value is not setting.default:
                require_value(
                    setting.metadata["check"](value), name, setting.metadata["expected"], value
                )
            if isinstance(value, Integral) and not isinstance(value, bool):
                setattr(self, name, int(value))  # NumPy's integers are not JSON

    @property
    def optimizers(self) -> dict[Any, Any]:
        """By name; those of a list, and a single one, by index."""
        if isinstance(self.optimizer, Mapping):
            return dict(self.optimizer)
        is_list = isinstance(self.optimizer, list | tuple)
        return dict(enumerate(self.optimizer if is_list else [self.optimizer]))

    @property
    def stop_limits(self) -> dict[str, float]:
        """The counters at which the run ends. A `stop_trigger` function adds none."""
        limits: dict[str, float] = {"epoch": self.epoch} if self.epoch else {}
        if self.stop_trigger and not callable(self.stop_trigger):
            limit, unit = self.stop_trigger
            limits[unit] = min(float(limit), limits.get(unit, math.inf))
        return limits

    def count_micro_batches(self, batch_size: int, world_size: int = 1) -> int:
        """The parts into which each rank splits its shard of a batch."""
        shard_size = math.ceil(batch_size / world_size)
        return max(self.accumulate, math.ceil(shard_size / (self.micro_batchsize or math.inf)))

    def get_micro_batch_size(self, world_size: int) -> int:
        """The most samples that a rank puts through the model at a time."""
        return math.ceil(
            self.batchsize / world_size / self.count_micro_batches(self.batchsize, world_size)
        )


REQUIRED_SETTINGS = [setting.name for setting in fields(Experiment) if setting.default is MISSING]
OPTIONAL_SETTINGS: dict[str, Field[Any]] = {
    setting.name: setting for setting in fields(Experiment) if setting.default is not MISSING
}


def require_value(is_valid: bool, name: str, expected: str, value: Any) -> None:
    if not is_valid:
        actual = repr(value) if is_plain_value(value) else f"a {type(value).__name__}"
        raise UserError(f"`{name}` must be {expected}, not {actual}.")


def is_plain_value(value: Any, is_outermost: bool = True) -> bool:
    """Whether run.json records `value` as a setting."""
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and is_plain_value(list(value.values()))
    if isinstance(value, list | tuple):
        return len(value) <= MAX_RECORDED_ITEMS and all(is_plain_value(v, False) for v in value)
    return isinstance(value, str | int | float | None) or is_outermost and isinstance(value, Path)
