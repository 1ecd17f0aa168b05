"""Initializes a 3D network from the weights of the 2D network."""

from collections.abc import Mapping

from torch import Tensor

from ignite_tasks.core.errors import DataError

STEM = "conv1.conv.weight"
TORCHVISION_BLOCK = "layer1.0.conv1.weight"


def inflate_weights(
    state: Mapping[str, Tensor], model_state: Mapping[str, Tensor]
) -> Mapping[str, Tensor | None]:
    """Convert 2D weights to the shapes of `model_state`, and return 3D weights unchanged.

    Each 2D kernel is repeated over time and divided by the kernel's length. A value of None marks a
    tensor that keeps its initial value. A 2D network's `fc` head and GloRe units are dropped, and
    any other unknown tensor is passed on, so that the weight loader refuses it.
    """
    if TORCHVISION_BLOCK in state:
        raise DataError(
            "These are the weights of a torchvision or timm ResNet, which do not fit: GloRe's "
            "ResNets are pre-activation, with another stem. Use resnet50-lite.pth or "
            "resnet101-lite.pth, or train from scratch with --set weights=None."
        )
    if STEM not in state or state[STEM].ndim != 4:
        return state
    result: dict[str, Tensor | None] = {
        key: tensor
        for key, tensor in state.items()
        if not key.startswith("fc.") and "_extra." not in key
    }
    for key, target in model_state.items():
        if "_extra." in key or (key.startswith("classifier.") and key not in state):
            result[key] = None
        elif key in state and target.ndim == 5 and state[key].ndim == 4:
            kernel_frames = target.shape[2]
            result[key] = state[key].unsqueeze(2).repeat(1, 1, kernel_frames, 1, 1) / kernel_frames
    return result
