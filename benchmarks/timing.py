"""One wall clock for every side. A timed process prints marks, and the benchmark reads them."""

import os
import signal
import time
from typing import NamedTuple

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BFLOAT16 = ON_GPU or torch.cpu._is_avx512_bf16_supported()


class Row(NamedTuple):
    """The seconds that a job took. `peer` is None where nothing else does that job."""

    job: str
    peer: float | None
    ours: float
    target: str = ""


def read_clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.time()


def time_call(work, *arguments):
    """How long `work` takes, and its result."""
    started = read_clock()
    result = work(*arguments)
    return read_clock() - started, result


def print_mark(name: str) -> None:
    print(f"\nmark {name} {read_clock()}", flush=True)


def use_autocast():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=BFLOAT16)


class Observer:
    """An extension that only observes."""

    priority = 1000
    read_only = True

    def trigger(self, trainer) -> bool:
        return False

    def __call__(self, trainer) -> None:
        raise AssertionError


class Stopwatch(Observer):
    """Marks `start` after the warm-up and `stop` after the timed updates, then ends the process."""

    def __init__(self, warm_up: int, updates: int) -> None:
        self._marks = {1: "first"} | {warm_up: "start", warm_up + updates: "stop"}
        self._count = 0

    def observe(self, *_) -> None:
        self._count += 1
        if name := self._marks.get(self._count):
            print_mark(name)
        if name == "stop":
            os._exit(0)


class Phase(Observer):
    """Marks `<name><epoch>` at each epoch's end, once the extensions above `priority` have run."""

    def __init__(self, name: str, priority: int) -> None:
        self.name, self.priority = name, priority

    def observe(self, trainer) -> None:
        if trainer.epoch == trainer.epoch_detail:
            print_mark(f"{self.name}{trainer.epoch}")


class FirstUpdate(Observer):
    """Marks `first`, and asks the run to stop at each update past `epochs`."""

    def __init__(self, epochs: int) -> None:
        self.epochs, self._marked = epochs, False

    def observe(self, trainer) -> None:
        if not self._marked:
            print_mark("first")
        self._marked = True
        if trainer.epoch_detail > self.epochs:
            signal.raise_signal(signal.SIGTERM)
