"""What the trainer offers to extensions, and what it looks up on datasets and models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    import torch
    from ignite.engine import Engine

type Batch = tuple[Any, ...]
type Trigger = tuple[float, str] | Callable[[Trainer], bool]


class Progress(NamedTuple):
    """Completed units. They are the same on every rank."""

    iteration: int = 0
    epoch: float = 0.0
    sample: int = 0
    minute: float = 0.0


class Count(int):
    """An observed value that the log sums, over updates and ranks, instead of averaging."""


class Failure(NamedTuple):
    """A sample that could not be loaded."""

    key: Any
    name: str
    reason: str


class DatasetMembers(Protocol):
    """The optional members of a dataset. One that the dataset lacks is None."""

    order: Callable[[int, int, np.random.Generator], Iterable[Sequence[Any]]] | None
    collate: Callable[[list[Any]], Any] | None
    on_device: Callable[..., Any] | None
    describe: Callable[[Any], str] | None
    preview: Callable[..., tuple[torch.Tensor, Sequence[str]] | None] | None
    predict: Callable[[Run, Path], dict[str, Any]] | None
    # The predictions for consecutive intervals of a file, each with its `start` and `end`.
    predict_timeline: Callable[[Run, Path, float], Iterable[dict[str, Any]]] | None
    list_groups: Callable[[], Sequence[Any]] | None  # equal for samples that are not independent
    list_labels: Callable[[], Any] | None  # every sample's label, without reading its input
    classes: Sequence[str] | None
    suffixes: Collection[str] | None
    preprocessing: Mapping[str, Any] | None
    fixed_files: bool | None
    max_failures: int | None
    loading_advice: str | None
    metrics: Mapping[str, Any] | None  # whole-set metrics that `evaluate` reports
    # Switches the dataset in place to a split, a path or both: `evaluate --split` and `--data`.
    select_samples: Callable[[str | None, Path | None], None] | None


class ModelMembers(Protocol):
    """The optional members of a model. Each may be absent."""

    network: torch.nn.Module  # the bare network inside a loss wrapper
    modes: Collection[str]  # the flags that the `mode` setting accepts
    loss_reduction: str  # "sum" if the loss is a sum over the batch instead of a mean

    def prepare_training(self, train_set: Any) -> None:
        """Called on the device before the first update, on a resume too."""

    def fetch_weights(self, name: str) -> str | Path | None:
        """The file for a `weights` setting that is neither a path nor a URL."""

    def adapt_weights(self, state: dict[str, Any]) -> Mapping[str, torch.Tensor | None]:
        """A file's tensors under the model's own keys. None keeps the initial value."""

    def exported_weights(self) -> Mapping[str, torch.Tensor]:
        """What `export` writes in place of the network's state dict."""

    def forward_with_predictions(self, *batch: Any) -> tuple[Any, tuple[Any, Any]]:
        """The output of `forward`, and the prediction and target for whole-set metrics."""


class Run(Protocol):
    """What an experiment's `evaluate` and `predict` are given."""

    @property
    def model(self) -> torch.nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def out(self) -> Path: ...

    @property
    def batchsize(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def train_set(self) -> Any: ...

    @property
    def val_set(self) -> Any: ...

    @property
    def has_custom_update(self) -> bool:
        """Whether the experiment defines `update_model`, so that the model need not give a loss."""

    def map(
        self, dataset: Any, fn: Callable[..., Any], batchsize: int | None = None
    ) -> tuple[Any, list[Failure]]:
        """`fn(model, *batch)` in eval mode: the outputs per loaded sample, and the failures."""

    def map_batches(
        self, dataset: Any, fn: Callable[..., Any], batchsize: int | None = None
    ) -> tuple[list[tuple[int, Any]], list[Failure]]:
        """As `map`, but each batch's size and output stay separate."""

    def reduce_batches(
        self,
        dataset: Any,
        fn: Callable[..., Any],
        accumulate: Callable[[int, Any], object],
        batchsize: int | None = None,
    ) -> list[Failure]:
        """As `map_batches`, but each size and output is passed to `accumulate` and not kept."""

    def read_input(self, read: Callable[[Path], torch.Tensor], path: Path) -> torch.Tensor:
        """`read(path)`, on the device. In `predict`, loader processes prefetch the next inputs."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. All ranks must call it."""

    def raise_if_stopped(self) -> None:
        """Let a stop signal end long work. All ranks must call it."""

    def autocast(self) -> AbstractContextManager[Any]:
        """A context with the experiment's precision."""

    def output(self, name: str) -> Path:
        """The path for the result file `name`, distinct from those of other evaluations."""


class Trainer(Run, Protocol):
    """What an extension is given."""

    max_epoch: float  # infinite if only `stop_trigger` ends the run
    progress: Progress
    previous: Progress  # before the last update
    observation: dict[str, Any]
    update_values: dict[str, tuple[Any, Any]]  # the last update's own values, with their weights
    log: list[dict[str, Any]]
    keys: Sequence[Any]  # this rank's samples in the last update
    best: tuple[str, str] | None
    is_check: bool

    @property
    def engine(self) -> Engine: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def optimizers(self) -> Mapping[Any, torch.optim.Optimizer]:
        """All optimizers, by name; those of a list by index."""

    @property
    def extensions(self) -> list[Any]: ...

    @property
    def train_members(self) -> DatasetMembers: ...

    @property
    def iteration(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def epoch_detail(self) -> float: ...

    @property
    def elapsed_time(self) -> float: ...

    @property
    def completed_fraction(self) -> float | None:
        """From 0 to 1, or None if only a function knows when the run ends."""

    @property
    def epoch_length(self) -> int | None:
        """The updates of the current epoch, or None for one pass of a stream."""

    @property
    def planned_progress(self) -> Progress | None:
        """The counters at the run's end, if all epochs are as long as the current one."""

    @property
    def compiled(self) -> bool: ...

    @property
    def done(self) -> bool:
        """Whether the last update has been made."""

    def get_initial_groups(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
        """The options of each parameter group when it was created."""

    def batches(self, count: int) -> Iterator[Batch]:
        """Extra training batches, ready for the model. The training position is unchanged."""

    def get_last_batch(self) -> Batch:
        """The first micro-batch of the last update on this rank, ready for the model."""

    def use_result_weights(self) -> AbstractContextManager[object]:
        """A context in which the model holds the weights to validate and save, such as EMA's."""

    def invalidate_graphs(self) -> None:
        """Report that a Python value which the update reads has changed."""

    def write_later(self, write: Callable[[], object]) -> None:
        """Call `write` in another thread. It ends before any user's extension is called."""

    def mark_saved(self) -> None:
        """Report that a snapshot holds the current state, so that a stop need not write one."""

    def finish(self) -> None:
        """End the run, as finished, after this update. All ranks must call it."""

    def state_dict(self) -> dict[str, Any]:
        """Everything that a resume needs. All ranks must call it."""
