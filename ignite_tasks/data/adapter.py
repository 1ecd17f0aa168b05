"""Resolves a dataset's optional members once, through its wrappers."""

import bisect
import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.generators import Generator, find_generators, list_code_names
from ignite_tasks.core.protocols import DatasetMembers


class DatasetAdapter(DatasetMembers):
    """A dataset, or the dataset of a `DataLoader`, with the members of `DatasetMembers`.

    Args:
        source: A map-style dataset, an `IterableDataset` or a `DataLoader`.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.data_loader = source if isinstance(source, DataLoader) else None
        self.dataset = dataset = source.dataset if self.data_loader is not None else source
        self.is_stream = isinstance(dataset, IterableDataset)
        # Their results change what the model is fed, or what its outputs mean.
        self.collate = _resolve_member(dataset, "collate", must_agree=True)
        self.on_device = _resolve_member(dataset, "on_device", must_agree=True)
        self.classes = _resolve_member(dataset, "classes", must_agree=True)
        self.preview = _resolve_member(dataset, "preview")
        self.predict = _resolve_member(dataset, "predict")
        self.predict_timeline = _resolve_member(dataset, "predict_timeline")
        self.suffixes = _resolve_member(dataset, "suffixes")
        self.loading_advice = _resolve_member(dataset, "loading_advice")
        self.metrics = _resolve_member(dataset, "metrics")
        # Not resolved through wrappers, whose indices would not fit other samples.
        self.select_samples = getattr(dataset, "select_samples", None)
        self.list_groups = getattr(dataset, "list_groups", None)
        self.list_labels = getattr(dataset, "list_labels", None)
        self.fixed_files = all(_list_members(dataset, "fixed_files"))
        limits = _list_members(dataset, "max_failures")
        self.max_failures = None if None in limits else sum(limits)
        self.describe = lambda key: _describe_sample(dataset, key)
        self.order = getattr(dataset, "order", None)
        self.worker_init_fn: Callable[[int], None] | None = None
        if self.data_loader is not None:
            self._adopt_data_loader(self.data_loader)

    @cached_property
    def preprocessing(self) -> Any:  # type: ignore[override]
        """Resolved on first use, because it may read the data."""
        return _resolve_member(self.dataset, "preprocessing", must_agree=True)

    @cached_property
    def generators(self) -> list[Generator]:
        """The random generators that the dataset, its transforms and its sampler own."""
        return find_generators(self.source)

    @property
    def has_own_order(self) -> bool:
        return self.order is not None or self.data_loader is not None

    def check_order_is_reachable(self) -> None:
        if not self.has_own_order and any(_list_members(self.dataset, "order")):
            raise UserError(
                f"The training set is a {type(self.dataset).__name__} of a dataset that defines "
                "order(), whose keys it cannot translate. Define order() on the outer dataset."
            )

    def _adopt_data_loader(self, loader: DataLoader[Any]) -> None:
        if loader.batch_sampler is None:
            raise UserError("A DataLoader with batch_size=None cannot be adopted. Give it a size.")
        if isinstance(getattr(loader.batch_sampler, "sampler", None), DistributedSampler):
            raise UserError(
                "Remove the DistributedSampler: the trainer shards each batch over the ranks."
            )
        if self.order is not None:
            raise UserError("A dataset that defines order() must be given without a DataLoader.")
        if loader.collate_fn is not default_collate:
            self.collate = loader.collate_fn
        if loader.num_workers:  # as in DataLoader, which otherwise never calls it
            self.worker_init_fn = loader.worker_init_fn


def _list_children(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset | ChainDataset) else []


def _list_members(dataset: Any, name: str) -> list[Any]:
    """The member of the outermost dataset that has it, on each path through the wrappers."""
    if (member := getattr(dataset, name, None)) is not None:
        return [member]
    children = _list_children(dataset)
    return [member for child in children for member in _list_members(child, name)] or [None]


def _resolve_member(dataset: Any, name: str, must_agree: bool = False) -> Any:
    first, *others = _list_members(dataset, name)
    if name == "classes":  # a part without class names contradicts nothing
        first, *others = [names for names in (first, *others) if names is not None] or [None]
    if not must_agree:
        return None if None in others else first
    for other in others:
        if difference := next(_iterate_differences(first, other, name), None):
            raise UserError(
                f"The parts of a {type(dataset).__name__} differ in `{difference}`, so a batch "
                f"that mixes them has no one `{name}`. Make them equal, or set `{name}` on the "
                "outer dataset."
            )
    return first


def _iterate_differences(first: Any, second: Any, name: str) -> Iterator[str]:
    """Two methods are equal if they share their code and the attributes that it names."""
    if not (inspect.ismethod(first) and inspect.ismethod(second)):
        if not is_equal(first, second):
            yield name
    elif first.__func__ is not second.__func__:
        yield name
    else:
        owners = first.__self__, second.__self__
        for attribute in _list_used_attributes(first):
            if not is_equal(*(getattr(owner, attribute, None) for owner in owners)):
                yield attribute


def _list_used_attributes(method: Any) -> list[str]:
    """The attributes that `method` names, directly or through other methods of its object."""
    owner, attributes = method.__self__, []
    functions: list[Callable[..., Any]] = [method.__func__]
    for function in functions:
        for name in list_code_names(inspect.unwrap(function).__code__):
            overrides = [vars(base).get(name) for base in type(owner).__mro__]
            methods = [member for member in overrides if inspect.isfunction(member)]
            functions += [member for member in methods if member not in functions]
            attributes += [] if methods else [name]
    return attributes


def is_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_equal, first, second))
    if type(first) is not type(second):
        return isinstance(first, int | float) and first == second
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_equal(first[k], second[k]) for k in first)
    if inspect.isfunction(first):
        cells = [[cell.cell_contents for cell in f.__closure__ or ()] for f in (first, second)]
        is_same_code = first.__code__ is second.__code__
        return (
            is_same_code and is_equal(first.__defaults__, second.__defaults__) and is_equal(*cells)
        )
    if type(first).__eq__ is object.__eq__ and hasattr(first, "__dict__"):
        return is_equal(first.__reduce_ex__(2)[1:3], second.__reduce_ex__(2)[1:3])
    return bool(first == second)


def _describe_sample(dataset: Any, key: Any) -> str:
    inner, inner_key = dataset, key
    while key is not None and not hasattr(inner, "describe"):
        if isinstance(inner, Subset):
            inner_key = int(inner.indices[inner_key])
            inner = inner.dataset
        elif isinstance(inner, ConcatDataset):
            index = bisect.bisect_right(inner.cumulative_sizes, inner_key)
            offset = inner.cumulative_sizes[index - 1] if index else 0
            inner, inner_key = inner.datasets[index], inner_key - offset
        elif hasattr(inner, "class_to_idx") and hasattr(inner, "samples"):  # as in ImageFolder
            return str(inner.samples[inner_key][0])
        else:
            return str(key)
    return str(key if key is None else inner.describe(inner_key))
