"""Which layers are in eval mode during training, and which parameters are frozen."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from ignite_tasks.core.errors import print_note
from ignite_tasks.core.tensors import set_training_modes
from ignite_tasks.training.optimizers import list_parameters


class ModelModes:
    """Calls `model.train()` as a plain loop does, but keeps what the experiment has frozen.

    A single layer that is put in eval mode stays so, as for frozen BN. So does a sub-network
    without trainable parameters, until it gets some. A sub-network that is being trained goes back
    to training mode: it was loaded in eval mode, or an extension has evaluated it. Whatever
    the model's own `train()` leaves in eval mode stays so.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._reported_modules: set[nn.Module] = set()
        in_eval_mode = _list_outermost_eval_modules(model) if model.training else []
        frozen = [module for module in in_eval_mode if not self._report_if_trained(module)]
        model.train()
        for module in frozen:
            module.eval()
        self._modes = self._list_modes()
        self._initial_state = self._get_flags()

    def _report_if_trained(self, module: nn.Module) -> bool:
        if _is_layer(module) or not self._is_trained(module) or self._is_held_in_eval_mode(module):
            return False
        if module not in self._reported_modules:
            self._reported_modules.add(module)
            name = next(name for name, other in self._model.named_modules() if other is module)
            print_note(
                f"`{name}` was in eval mode, but has trainable parameters, so it trains in "
                "training mode. To keep BN statistics fixed, call eval() on those layers "
                "themselves."
            )
        return True

    def _is_trained(self, module: nn.Module) -> bool:
        optimized = set(list_parameters(self._optimizers))
        return any(value.requires_grad and value in optimized for value in module.parameters())

    def _is_held_in_eval_mode(self, module: nn.Module) -> bool:
        modes = self._list_modes()
        self._model.train()
        is_held = not module.training
        set_training_modes(modes)
        return is_held

    def _list_modes(self) -> list[tuple[nn.Module, bool]]:
        return [(module, module.training) for module in self._model.modules()]

    def restore_training_mode(self) -> bool:
        """Undo a `model.eval()` that an extension or handler left behind. True if there was one."""
        if self._model.training or not self._modes[0][1]:
            return False
        set_training_modes(self._modes)
        return True

    def record_changes(self) -> None:
        """Adopt the modes that an extension has set."""
        self.restore_training_mode()
        previous = dict(self._modes)
        for module in _list_outermost_eval_modules(self._model):
            if self._report_if_trained(module):
                was_frozen = not previous.get(module, True)
                set_training_modes(
                    (m, was_frozen or previous.get(m, True)) for m in module.modules()
                )
        self._modes = self._list_modes()

    def _get_flags(self) -> dict[str, dict[str, bool]]:
        model = self._model
        return {
            "training": {name: module.training for name, module in model.named_modules()},
            "requires_grad": {
                name: value.requires_grad for name, value in model.named_parameters()
            },
        }

    def state_dict(self) -> dict[str, Any]:
        """Only what has changed during the run, so that a new `--set` still takes effect."""
        self.restore_training_mode()
        return {
            kind: {
                name: flag
                for name, flag in flags.items()
                if self._initial_state[kind].get(name) != flag
            }
            for kind, flags in self._get_flags().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, flag in state["requires_grad"].items():
            self._model.get_parameter(name).requires_grad_(flag)
        flags = self._initial_state["training"] | state["training"]
        set_training_modes((module, flags[name]) for name, module in self._model.named_modules())
        self._modes = self._list_modes()


def _list_outermost_eval_modules(parent: nn.Module) -> list[nn.Module]:
    modules = []
    for child in parent.children():
        modules += _list_outermost_eval_modules(child) if child.training else [child]
    return modules


def _is_layer(module: nn.Module) -> bool:
    """A normalisation layer may hold its activation as a child, as timm's do."""
    return isinstance(module, _NormBase) or next(module.children(), None) is None
