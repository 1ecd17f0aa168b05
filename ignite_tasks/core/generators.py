"""Random generators that an experiment creates itself, such as `np.random.default_rng()`."""

import gc
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ignite_tasks.core.user_code import is_user_file

type Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
GLOBAL_GENERATORS: tuple[Generator, ...] = (
    random._inst,
    np.random.mtrand._rand,
    torch.default_generator,
)
LEAF_TYPES = (str, bytes, int, float, np.ndarray, torch.Tensor)
PROCESS_WIDE_TYPES = (FrameType, logging.Logger, random.SystemRandom)


def find_generators(*roots: Any, excluded: Iterable[Any] = ()) -> list[Generator]:
    """The generators that `roots` reach through attributes, containers and the user's functions."""
    generators: list[Generator] = []
    visited, frontier = set(map(id, (*GLOBAL_GENERATORS, *excluded))), list(roots)
    while frontier:
        level, frontier = frontier, []
        for value in level:
            # A long list of samples is mostly tuples of plain values, which gc does not track.
            is_plain = type(value) is tuple and not gc.is_tracked(value)
            if is_plain or isinstance(value, LEAF_TYPES + PROCESS_WIDE_TYPES):
                continue
            if id(value) not in visited:
                visited.add(id(value))
                if isinstance(value, GENERATOR_TYPES):
                    generators.append(value)
                else:
                    frontier += _list_referents(value)
    return generators


def _list_referents(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        if not is_user_file(value.__code__.co_filename):
            return value.__closure__ or ()
        used_globals = [value.__globals__.get(name) for name in list_code_names(value.__code__)]
        return [*used_globals, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, type):
        functions = [member for member in vars(value).values() if isinstance(member, FunctionType)]
        is_user_class = any(is_user_file(function.__code__.co_filename) for function in functions)
        return [*(vars(value).values() if is_user_class else ()), *value.__bases__]
    if isinstance(value, ModuleType) or isinstance(value, dict) and "__spec__" in value:
        return ()
    return gc.get_referents(value)


def list_code_names(code: CodeType) -> list[str]:
    """The global and attribute names that `code` and its nested functions use."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for inner in nested for name in list_code_names(inner))]


def seed_generator(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed & 0xFFFFFFFF)


def get_generator_state(generator: Generator) -> Any:
    """The state, in types that a snapshot can store."""
    if isinstance(generator, np.random.Generator):
        return _convert_arrays_to_lists(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _convert_arrays_to_lists(generator.get_state(legacy=False))
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextmanager
def preserve_generators(generators: Sequence[Generator]) -> Iterator[None]:
    """Restore the state of `generators` after the block."""
    states = list(map(get_generator_state, generators))
    try:
        yield
    finally:
        set_generator_states(generators, states)


def set_generator_states(generators: Sequence[Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states):
        set_generator_state(generator, state)


def _convert_arrays_to_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _convert_arrays_to_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
