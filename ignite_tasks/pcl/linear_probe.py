"""One linear layer on a frozen backbone."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from extensions.extension import PRIORITY_GUARD, Extension
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.classifier import Classifier
from ignite_tasks.core.errors import RunError, format_truncated_list
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.pcl import encoders


class LinearProbe(Classifier):
    """A classifier that trains only its last linear layer.

    Args:
        arch: The name of a torchvision classifier, or a module that ends in a linear layer.
        classes: The number of classes.
    """

    def __init__(self, arch: str | nn.Module, classes: int) -> None:
        network = encoders.build_backbone(arch).requires_grad_(False)
        head, feature_count = encoders.find_head(network)
        layer = nn.Linear(feature_count, classes)
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(layer.bias)
        network.set_submodule(head, layer)
        super().__init__(network.to(memory_format=torch.channels_last), topk=5)
        self.head = head
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Keep the network in eval mode, so that its BN statistics do not change."""
        super().train(mode)
        self.network.eval()
        return self

    def head_parameters(self) -> list[nn.Parameter]:
        """Return the parameters to optimize."""
        return list(self.network.get_submodule(self.head).parameters())

    def get_backbone_state(self) -> dict[str, Tensor]:
        """Return the network's state dict without the head."""
        return encoders.remove_head(self.network.state_dict(), self.head)

    def adapt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert a file's tensors to this model's keys.

        Of a pre-training checkpoint, the projection head, the key encoder and the queue are
        dropped. Unknown tensors are returned, so that the loader can reject them.

        Args:
            state: A probe, a torchvision state dict, an export or a pre-training checkpoint.
        """
        if query := encoders.extract_query_encoder(state):
            unknown = {key: state[key] for key in state if not encoders.is_pretraining_key(key)}
            state = unknown | encoders.remove_head(query, self.head)
        state = {f"network.{key.removeprefix('network.')}": value for key, value in state.items()}
        return {f"network.{self.head}.{name}": None for name in ("weight", "bias")} | state


class BackboneUnchanged(Extension):
    """Fails the run if a LinearProbe's backbone differs from its state at the start of training.

    Args:
        probe: The model to check after each epoch.
    """

    priority = PRIORITY_GUARD
    trigger = EVERY_EPOCH
    read_only = True
    reads_checkpoints = False

    def __init__(self, probe: LinearProbe) -> None:
        self.probe = probe
        self._initial_state: dict[str, Tensor] = {}

    def initialize(self, trainer: Trainer) -> None:
        state = self.probe.get_backbone_state()
        self._initial_state = {key: value.clone() for key, value in state.items()}

    def __call__(self, trainer: Trainer) -> None:
        state = self.probe.get_backbone_state()
        changed = [key for key, value in self._initial_state.items() if not value.equal(state[key])]
        if changed:
            raise RunError(
                f"The linear probe changed its frozen backbone: {format_truncated_list(changed)}."
            )
