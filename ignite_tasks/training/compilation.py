"""The options under which a compiled update equals an eager one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch._functorch.config
from torch import nn

from ignite_tasks.core.tensors import has_forward


def should_compile(setting: bool | str, device: torch.device) -> bool:
    return setting == "always" or bool(setting) and device.type == "cuda"


def compile_callable(function: Any, uses_cuda_graphs: bool = False) -> Callable[..., Any]:
    # Eager's own random kernels, so that compiling changes no draw.
    options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": uses_cuda_graphs}
    return torch.compile(function, options=options)


def use_compiler_settings(is_compiled: bool, **settings: Any) -> AbstractContextManager[Any]:
    """By default the compiler applies autocast to the backward pass, also of a float32 region."""
    if not is_compiled:
        return nullcontext()
    return torch._functorch.config.patch(backward_pass_autocast="off", **settings)


class CompiledForwards:
    """Compiles a model and its sub-networks for a function that calls them directly."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards = {
            module: compile_callable(module.forward) for module in _list_networks(model)
        }

    @contextmanager
    def use_compiled_forwards(self) -> Iterator[None]:
        """Outside the block the modules stay eager, for validation and forward hooks."""
        replaced = {module: vars(module).get("forward") for module in self._forwards}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module, original in replaced.items():
                del vars(module)["forward"]
                if original:
                    vars(module)["forward"] = original


def _list_networks(model: nn.Module) -> list[nn.Module]:
    """The model and its children, through containers that have no `forward`."""
    networks = [model] if has_forward(model) else []
    for child in model.children():
        networks += [child] if has_forward(child) else _list_networks(child)
    return networks
