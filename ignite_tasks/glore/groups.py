"""The optimizer's parameter groups."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ignite_tasks.core.errors import UserError, format_truncated_list


def parameter_groups(
    network: nn.Module, lr: float, weight_decay: float, multipliers: Mapping[str, float] | None
) -> list[dict[str, Any]]:
    """Build optimizer parameter groups, with weight decay on all parameters except biases.

    Groups with a factor of 1 come first, because the log reports the first group's learning rate.

    Args:
        network: The module whose parameters are grouped.
        lr: The base learning rate.
        weight_decay: The weight decay.
        multipliers: Maps glob patterns on parameter names, such as `*.conv_m2.*`, to factors on
            `lr`. The first matching pattern applies, and the default factor is 1.
    """
    multipliers = multipliers or {}
    named_parameters = dict(network.named_parameters())
    for pattern in multipliers:
        if not any(fnmatchcase(name, pattern) for name in named_parameters):
            raise UserError(
                f"multipliers: the pattern {pattern!r} matches no parameter. A pattern must match "
                "a full name, with * as the wildcard. The names are "
                f"{format_truncated_list(named_parameters, 3)}."
            )
    groups = defaultdict(list)
    for name, parameter in named_parameters.items():
        factor = next((f for pattern, f in multipliers.items() if fnmatchcase(name, pattern)), 1)
        groups[factor, 0.0 if name.endswith("bias") else weight_decay].append(parameter)
    return [
        {"params": groups[factor, decay], "lr": lr * factor, "weight_decay": decay}
        for factor, decay in sorted(groups, key=lambda group: group[0] != 1)
    ]
