"""The optimizers of a run, with their hooks and gradient scalers."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ignite_tasks.core.errors import UserError
from ignite_tasks.inference.backend import Precision

DEVICE_OPTIONS = ("fused", "capturable", "foreach")  # they follow the device, and are not restored
FUSABLE_TYPES = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class OptimizerSet:
    """Steps optimizers, and tracks the groups that are added to them.

    Args:
        optimizers: By name or index.
        hooks: Functions of an optimizer, which run before each of its steps.
        model: Gives the parameters their names in snapshots.
        precision: With float16, gradients are scaled.
        prefers_fused: Selects the fused form of an optimizer for which the user has not chosen.
    """

    def __init__(
        self,
        optimizers: dict[Any, Optimizer],
        hooks: Sequence[Callable[[Optimizer], object]],
        model: nn.Module,
        precision: Precision,
        prefers_fused: bool = False,
    ) -> None:
        self.by_name, self.hooks = optimizers, hooks
        self.optimizers = list(optimizers.values())
        self.needs_closure = any(map(_needs_closure, self.optimizers))
        self._model, self._precision = model, precision
        self._fused_by_us = [
            optimizer for optimizer in self.optimizers if prefers_fused and _can_fuse(optimizer)
        ]
        self._initial_groups: dict[Optimizer, list[dict[str, Any]]] = {
            o: [] for o in self.optimizers
        }
        self._scalers: dict[str, GradScaler] = {}
        self.register_added_groups()

    def list_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def get_initial_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return self._initial_groups[optimizer]

    def register_added_groups(self) -> bool:
        """Record the initial options of groups that are new, and return whether there were any."""
        has_added = False
        for optimizer, initial in self._initial_groups.items():
            if added := optimizer.param_groups[len(initial) :]:
                initial += map(copy_options, added)
                has_added = True
                if optimizer in self._fused_by_us:
                    _set_fused(optimizer, all(map(_can_fuse_group, optimizer.param_groups)))
        return has_added

    def get_scaler(self, name: Any = None) -> GradScaler:
        """The scaler of the backward passes for the optimizer `name`, or for all of them."""
        key = "" if name is None else str(name)
        if key not in self._scalers:
            is_enabled = self._precision.half_dtype == torch.float16
            self._scalers[key] = GradScaler(self._precision.device.type, enabled=is_enabled)
        return self._scalers[key]

    def discard_unfinished_step(self) -> None:
        """Make the scalers forget an update that failed between `unscale_` and `update`."""
        for scaler in self._scalers.values():
            if scaler.is_enabled():
                scaler._per_optimizer_states.clear()

    def run_hooks(self, optimizer: Optimizer) -> None:
        for hook in self.hooks:
            hook(optimizer)

    def step_optimizer(self, optimizer: Optimizer, scaler: GradScaler) -> None:
        """Run the hooks and the step. The gradients must already be unscaled."""
        self.run_hooks(optimizer)
        if isinstance(optimizer, torch.optim.SGD) and optimizer.param_groups[0]["fused"]:
            self._prepare_fused_sgd(optimizer)
        scaler.step(optimizer)

    def _prepare_fused_sgd(self, optimizer: Optimizer) -> None:
        """The fused kernel creates all momentum buffers or none, and not in a skipped step.

        Without dampening, a zero buffer gives the same first step.
        """
        for group in optimizer.param_groups:
            needs_buffers = group["momentum"] and not group["dampening"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.grad.is_sparse and optimizer in self._fused_by_us:
                    self._fused_by_us.remove(optimizer)
                    _set_fused(optimizer, False)
                    return
                if needs_buffers and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def state_dict(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        optimizers = [
            {
                "optimizer": optimizer.state_dict(),
                "initial_groups": self._initial_groups[optimizer],
                "parameter_names": [
                    [names.get(p) for p in g["params"]] for g in optimizer.param_groups
                ],
            }
            for optimizer in self.optimizers
        ]
        return {
            "optimizers": optimizers,
            "scalers": {key: scaler.state_dict() for key, scaler in self._scalers.items()},
            "hooks": [
                hook.state_dict() if hasattr(hook, "state_dict") else None for hook in self.hooks
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            self._restore_optimizer(optimizer, saved)
        for key, scaler_state in state["scalers"].items():
            if scaler_state:
                self.get_scaler(key).load_state_dict(scaler_state)
        stateful = [hook for hook in self.hooks if hasattr(hook, "load_state_dict")]
        for hook, hook_state in zip(stateful, [s for s in state["hooks"] if s is not None]):
            hook.load_state_dict(hook_state)

    def _restore_optimizer(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        saved_groups, count = saved["optimizer"]["param_groups"], len(optimizer.param_groups)
        added = list(zip(saved["parameter_names"][count:], saved["initial_groups"][count:]))
        if count + len(added) != len(saved_groups) or any(None in names for names, _ in added):
            raise UserError(
                f"The snapshot's optimizer has {len(saved_groups)} parameter groups and the "
                f"experiment's {count}. Create all groups in the experiment."
            )
        for names, options in added:  # by an extension, as when it unfreezes layers
            optimizer.add_param_group(
                {"params": list(map(self._model.get_parameter, names)), **options}
            )
        self.register_added_groups()
        groups = optimizer.param_groups, self._initial_groups[optimizer], saved["initial_groups"]
        for group, current, initial, saved_initial in zip(saved_groups, *groups):
            group.update({name: current[name] for name in DEVICE_OPTIONS if name in current})
            # An option that a --set has changed since then takes precedence over the snapshot.
            group.update({k: v for k, v in initial.items() if v != saved_initial.get(k, v)})
        optimizer.load_state_dict(saved["optimizer"])


def list_parameters(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    return [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty  # as in L-BFGS


def copy_options(group: dict[str, Any]) -> dict[str, Any]:
    ignored = ("params", "param_names", *DEVICE_OPTIONS)
    return {name: copy.deepcopy(value) for name, value in group.items() if name not in ignored}


def _can_fuse(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return type(optimizer) in FUSABLE_TYPES and all(
        g["fused"] is None and not g["foreach"] for g in groups
    )


def _can_fuse_group(group: dict[str, Any]) -> bool:
    is_real = all(parameter.is_floating_point() for parameter in group["params"])
    return is_real and not (group.get("dampening") or group["foreach"] or group["differentiable"])


def _set_fused(optimizer: Optimizer, is_fused: bool) -> None:
    for group in optimizer.param_groups:
        group["fused"] = is_fused or None
    optimizer._step_supports_amp_scaling = is_fused  # type: ignore[attr-defined]
