"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from extensions.extension import PRIORITY_GUARD, Extension
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer


class EMA(Extension):
    """After each update, sets `average = decay * average + (1 - decay) * weights`.

    The average starts at the initial weights, and includes buffers such as BN statistics.
    Validation, precise BN, `best.pt` and `model.pt` use it, and so do the commands that read those
    files.

    Args:
        decay: From 0 to 1. The average spans about 1 / (1 - decay) updates.
        warmup: Limits the decay of update n to (1 + n) / (10 + n), so that a short run forgets the
            initial weights.
    """

    priority = PRIORITY_GUARD - 50  # before precise BN
    read_only = True
    reads_checkpoints = False

    def __init__(self, decay: float, warmup: bool = False) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"EMA: decay must be >= 0 and < 1, got decay={decay}.")
        self.decay, self.warmup = decay, warmup
        self._averages: dict[str, Tensor] = {}
        self._copied_names: list[str] = []  # of integer tensors, and of masks with infinities
        self._slots: dict[str, tuple[nn.Module, str]] = {}
        self._is_swapped = False

    def initialize(self, trainer: Trainer) -> None:
        if sum(isinstance(other, EMA) for other in trainer.extensions) > 1:
            raise UserError("`extension` lists EMA twice, but a run has one set of result weights.")
        model = trainer.model
        persistent = model.state_dict(keep_vars=True).keys()
        names = (name for name, _ in (*model.named_parameters(), *model.named_buffers()))
        # Tensors are looked up at each use, because a forward pass may replace a buffer.
        paths = {name: name.rpartition(".") for name in names if name in persistent}
        self._slots = {name: (model.get_submodule(p[0]), p[2]) for name, p in paths.items()}
        self._averages = {name: value.to(trainer.device) for name, value in self._averages.items()}
        self._pair_tensors()

    def _pair_tensors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each average with the model's tensor. A lazy layer joins once it has run."""
        pairs = {}
        for name, (module, attribute) in self._slots.items():
            if not nn.parameter.is_lazy(value := getattr(module, attribute)):
                if name not in self._averages:
                    is_half = value.dtype in (torch.float16, torch.bfloat16)  # too coarse
                    dtype = torch.float32 if is_half else value.dtype
                    self._averages[name] = value.detach().to(dtype, copy=True)
                    is_inexact = value.is_floating_point() or value.is_complex()
                    if not is_inexact or not value.isfinite().all():
                        self._copied_names.append(name)
                pairs[name] = self._averages[name], value
        return pairs

    @torch.no_grad()
    def __call__(self, trainer: Trainer) -> None:
        count = trainer.iteration
        decay = min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay
        averages, values = [], []
        pairs = self._pair_tensors()
        for average, value in map(pairs.pop, self._copied_names):
            average.copy_(value)
        for average, value in pairs.values():
            averages.append(average)
            values.append(value if value.dtype == average.dtype else value.to(average.dtype))
        torch._foreach_lerp_(averages, values, 1 - decay)

    @contextmanager
    def use_weights(self) -> Iterator[None]:
        if self._is_swapped:
            yield
            return
        pairs = self._pair_tensors().values()
        trained = [value.detach().clone() for _, value in pairs]
        with torch.no_grad():
            for average, value in pairs:
                value.copy_(average)
        self._is_swapped = True
        try:
            yield
        finally:
            self._is_swapped = False
            with torch.no_grad():
                for (average, value), trained_value in zip(self._pair_tensors().values(), trained):
                    if not isinstance(value, nn.Parameter) and value.dtype == average.dtype:
                        average.copy_(value)  # precise BN sets the average's statistics
                    value.copy_(trained_value)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "copied_names": list(self._copied_names)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages, self._copied_names = dict(state["averages"]), list(state["copied_names"])
