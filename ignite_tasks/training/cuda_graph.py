"""Replays the whole update as one CUDA graph, and never with a stale Python value."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_tasks.core.batches import list_leaves, map_leaves, map_tensors
from ignite_tasks.core.errors import print_note
from ignite_tasks.core.generators import GLOBAL_GENERATORS, Generator, get_generator_state
from ignite_tasks.data.reading import LoadedBatch
from ignite_tasks.training.optimizers import list_parameters
from ignite_tasks.training.packed_metrics import PackedMetrics
from ignite_tasks.training.updater import Updater

WARM_UP_UPDATES = 3  # real ones, in which the compiler, cuDNN and the optimizer initialise
MAX_GRAPHS = 16
MAX_WASTED_WARM_UPS = 20  # invalidations in a row that come before any capture
PLAIN_TYPES = (bool, int, float, str, type(None))


class CudaRecorder:
    """The calls into CUDA, separate from the logic so that the logic can be tested anywhere."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self.reset_pool()

    def reset_pool(self) -> None:
        """A memory pool cannot be reused once its last graph is gone."""
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, update: Callable[[], PackedMetrics]) -> PackedMetrics:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            metrics = update()
        torch.cuda.current_stream().wait_stream(self._stream)
        return metrics

    def capture_graph(
        self, update: Callable[[], PackedMetrics]
    ) -> tuple[Callable[[], None], PackedMetrics]:
        """Capture `update` without running it. Gives the replay, and its output tensors."""
        graph = torch.cuda.CUDAGraph()
        # The loader's thread pins memory meanwhile, which the global mode would refuse.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            metrics = update()
        return graph.replay, metrics


class Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    metrics: PackedMetrics
    gradients: dict[nn.Parameter, Tensor | None]


class CudaGraphUpdater:
    """Wraps an updater, with one graph for each batch signature.

    Args:
        updater: Makes the warm-up updates, and is captured.
        model: If the update changes a Python attribute of it or of a hook, it is not captured.
        generators: The experiment's own. A draw on the host would be a constant in a graph.
        recorder: A `CudaRecorder`.
    """

    def __init__(
        self, updater: Updater, model: nn.Module, generators: Sequence[Generator], recorder: Any
    ) -> None:
        self.optimizers, self.is_compiled = updater.optimizers, updater.is_compiled
        self.capture_obstacle: str | None = None
        self._updater, self._model, self._recorder = updater, model, recorder
        self._device = next(model.parameters()).device
        # Without a GPU, torch's generator is the device's own.
        host_generators = GLOBAL_GENERATORS[: 2 if self._device.type == "cpu" else None]
        self._generators = [*host_generators, *generators]
        self._graphs: dict[Hashable, Graph] = {}
        self._warm_up_counts: Counter[Hashable] = Counter()
        self._wasted_warm_up_count = 0
        self._gradient_signature: Hashable = None  # of the graph whose gradients `.grad` holds
        self._options: list[Any] = []
        self._rate_tensors: list[Tensor] = []
        self._rates: list[float | None] = []
        self._prepare_groups()

    def run_update(self, batch: LoadedBatch, iteration: int) -> PackedMetrics:
        def update(inputs: LoadedBatch = batch) -> PackedMetrics:
            self._gradient_signature = None
            with self._use_rate_tensors():
                return self._updater.run_update(inputs, iteration)

        if not self.capture_obstacle:
            self._synchronize_groups()
            tensors, signature = self._flatten_batch(batch)
        if self.capture_obstacle:
            return self._updater.run_update(batch, iteration)
        if signature not in self._graphs:
            if len(self._graphs) == MAX_GRAPHS or len(self._warm_up_counts) > 100 * MAX_GRAPHS:
                return update()
            self._warm_up_counts[signature] += 1
            if self._warm_up_counts[signature] <= WARM_UP_UPDATES:
                return self._warm_up(update, self._warm_up_counts[signature] == WARM_UP_UPDATES)
            if not self._capture_graph(signature, batch, update):
                return self._updater.run_update(batch, iteration)
        graph = self._graphs[signature]
        torch._foreach_copy_(graph.inputs, tensors)
        graph.replay()
        if signature != self._gradient_signature:
            self._gradient_signature = signature
            for parameter, gradient in graph.gradients.items():
                parameter.grad = gradient
        return PackedMetrics(graph.metrics.slots, graph.metrics.numbers.clone())

    def invalidate_caches(self) -> None:
        self._updater.invalidate_caches()
        if self._warm_up_counts:
            self._wasted_warm_up_count = 0 if self._graphs else self._wasted_warm_up_count + 1
            if self._wasted_warm_up_count == MAX_WASTED_WARM_UPS:
                print_note(
                    "cuda_graph has no effect while an extension that is not `read_only` runs, or "
                    "an option other than `lr` changes, every few updates."
                )
            self._graphs.clear()
            self._warm_up_counts.clear()
            self._recorder.reset_pool()

    def _flatten_batch(self, batch: LoadedBatch) -> tuple[list[Tensor], Hashable]:
        leaves: list[Any] = [item for micro_batch in batch.micro_batches for item in micro_batch]
        structure = None
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            leaves = list_leaves(batch.micro_batches)
            structure = repr(map_leaves(lambda leaf: None, batch.micro_batches))
            if not all(isinstance(leaf, (Tensor, *PLAIN_TYPES)) for leaf in leaves):
                self._disable_capture("a batch holds more than tensors and plain values")
        types = tuple(
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves
        )
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return tensors, (types, structure, batch.global_batch_size, *batch.sizes)

    def _warm_up(self, update: Callable[[], PackedMetrics], is_last: bool) -> PackedMetrics:
        if not is_last:  # earlier, the compiler may draw, and lazy layers initialise
            return self._recorder.warm_up(update)
        random_state, attributes = self._get_random_state(), self._list_attributes()
        metrics = self._recorder.warm_up(update)
        changed = [
            key[1]
            for key, value in self._list_attributes().items()
            if not _is_same_value(value, attributes.get(key))
        ]
        if obstacle := self._updater.capture_obstacle:
            self._disable_capture(obstacle)
        elif self._get_random_state() != random_state:
            self._disable_capture("the update draws random numbers on the host")
        elif changed:
            self._disable_capture(
                f"the update changes `{changed[0]}`. Keep it in a buffer, and fill that"
            )
        elif not all(
            group.get("fused") or "capturable" in group for group in self.optimizers.list_groups()
        ):
            self._disable_capture("the optimizer has neither a fused nor a capturable form")
        return metrics

    def _get_random_state(self) -> list[Any]:
        states = map(get_generator_state, self._generators)
        return [state.tolist() if isinstance(state, Tensor) else state for state in states]

    def _list_attributes(self) -> dict[tuple[int, str], Any]:
        """A replay runs no Python, so an update that assigns one of these cannot be replayed."""
        modules = list(self._model.modules())
        namespaces = [
            getattr(owner, "__dict__", {}) for owner in (*modules, *self.optimizers.hooks)
        ]
        values = {
            (index, name): value
            for index, namespace in enumerate(namespaces)
            for name, value in namespace.items()
            # A tensor with a gradient function cannot pass from one update to the next.
            if isinstance(value, PLAIN_TYPES) or isinstance(value, Tensor) and not value.grad_fn
        }
        return values | {(-1, name): buffer for name, buffer in self._model.named_buffers()}

    def _capture_graph(
        self, signature: Hashable, batch: LoadedBatch, update: Callable[..., Any]
    ) -> bool:
        inputs = map_tensors(Tensor.clone, batch.micro_batches)
        try:
            replay, metrics = self._recorder.capture_graph(
                lambda: update(batch._replace(micro_batches=inputs))
            )
        except RuntimeError as error:
            cause = str(error.__context__ or error).splitlines()[0]
            self._disable_capture(f"the update cannot be captured ({cause})")
            self.optimizers.discard_unfinished_step()
            return False
        tensors = [leaf for leaf in list_leaves(inputs) if isinstance(leaf, Tensor)]
        gradients = {p: p.grad for p in list_parameters(self.optimizers.optimizers)}
        self._graphs[signature] = Graph(tensors, replay, metrics, gradients)
        return True

    def _prepare_groups(self) -> None:
        groups = self.optimizers.list_groups()
        if obstacle := self._updater.capture_obstacle:
            self._disable_capture(obstacle)
        elif not all(group.get("fused") or "capturable" in group for group in groups):
            self._disable_capture("the optimizer has neither a fused nor a capturable form")
        for group in groups[len(self._rates) :]:
            if "capturable" in group and self._device.type == "cuda":
                group["capturable"] = True
            self._rate_tensors.append(torch.zeros((), device=self._device))
            self._rates.append(None)

    def _synchronize_groups(self) -> None:
        """Copy the learning rates to the device. Any other option is a constant in the graphs."""
        groups = self.optimizers.list_groups()
        if len(groups) > len(self._rates):
            self._prepare_groups()
        options = [group | {"lr": None, "params": len(group["params"])} for group in groups]
        if options != self._options:
            self._options = options
            self.invalidate_caches()
        for index, group in enumerate(groups):
            if isinstance(group["lr"], Tensor) or group["lr"] != self._rates[index]:
                self._rate_tensors[index].fill_(group["lr"])
                self._rates[index] = group["lr"]

    @contextmanager
    def _use_rate_tensors(self) -> Iterator[None]:
        """Schedulers and snapshots see floats; only the update sees the tensors."""
        groups = self.optimizers.list_groups()
        rates = [group["lr"] for group in groups]
        for group, tensor in zip(groups, self._rate_tensors):
            group["lr"] = tensor
        versions = [tensor._version for tensor in self._rate_tensors]
        try:
            yield
        finally:
            for group, rate, tensor, version in zip(groups, rates, self._rate_tensors, versions):
                is_unchanged = group["lr"] is tensor and tensor._version == version
                group["lr"] = rate if is_unchanged else float(group["lr"])
                if not is_unchanged:
                    self._disable_capture("the update sets `lr`. List its scheduler in `extension`")

    def _disable_capture(self, reason: str) -> None:
        if not self.capture_obstacle:
            print_note(f"cuda_graph is off from here on, because {reason}.")
        self.capture_obstacle = reason
        self._graphs.clear()


def _is_same_value(first: Any, second: Any) -> bool:
    has_tensor = isinstance(first, Tensor) or isinstance(second, Tensor)
    return first is second or not has_tensor and first == second
