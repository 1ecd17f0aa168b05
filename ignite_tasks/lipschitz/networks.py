"""The paper's networks, as plain `nn.Sequential`s."""

import torch
from torch import nn

from ignite_tasks.core.errors import UserError
from ignite_tasks.lipschitz.layers import Residual

BN_EPSILON = 2e-5


def small_net(classes: int = 10, size: int = 28, channels: int = 1) -> nn.Sequential:
    """Build the paper's MNIST network: two strided convolutions and two linear layers.

    Args:
        classes: The number of classes.
        size: The side of the square images, in pixels.
        channels: The number of input channels.
    """
    return _build_sequential(
        nn.Conv2d(channels, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (size // 4) ** 2, 100),
        nn.ReLU(),
        nn.Linear(100, classes),
    )


def wide_resnet(
    classes: int = 10,
    depth: int = 16,
    width: int = 4,
    dropout: float = 0.4,
    pooled_shortcuts: bool = False,
) -> nn.Sequential:
    """Build a WideResNet for 3 x 32 x 32 images.

    Args:
        classes: The number of classes.
        depth: 6n + 4, for n residual blocks in each of the three groups.
        width: The multiplier of the channel counts.
        dropout: The dropout probability inside each residual branch.
        pooled_shortcuts: Whether shortcuts downsample by average pooling instead of a stride,
            which halves their bound.
    """
    if depth < 10 or (depth - 4) % 6:
        raise UserError(f"wide_resnet: depth must be 6n + 4 with n >= 1, got {depth=}.")
    layers: list[nn.Module] = [_build_conv(3, 16, 3), _build_batch_norm(16)]
    in_channels = 16
    for out_channels, stride in ((16 * width, 1), (32 * width, 2), (64 * width, 2)):
        shortcut: nn.Module
        if pooled_shortcuts and stride > 1:
            shortcut = nn.Sequential(
                nn.AvgPool2d(stride), _build_conv(in_channels, out_channels, 1)
            )
        else:
            shortcut = _build_conv(in_channels, out_channels, 1, stride)
        layers.append(
            Residual(
                nn.Sequential(*_build_branch(in_channels, out_channels, stride, dropout)), shortcut
            )
        )
        for _ in range((depth - 4) // 6 - 1):
            branch = _build_branch(out_channels, out_channels, 1, dropout)
            layers.append(
                Residual(nn.Sequential(_build_batch_norm(out_channels), nn.ReLU(), *branch))
            )
        layers += [_build_batch_norm(out_channels), nn.ReLU()]
        in_channels = out_channels
    return _build_sequential(
        *layers, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(in_channels, classes)
    )


def _build_branch(
    in_channels: int, out_channels: int, stride: int, dropout: float
) -> list[nn.Module]:
    first, second = (
        _build_conv(in_channels, out_channels, 3, stride),
        _build_conv(out_channels, out_channels, 3),
    )
    return [first, _build_batch_norm(out_channels), nn.ReLU(), nn.Dropout(dropout), second]


def _build_conv(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)


def _build_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=BN_EPSILON)


def _build_sequential(*layers: nn.Module) -> nn.Sequential:
    """Chain `layers`, and initialise their weights as the paper does."""
    network = nn.Sequential(*layers)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            gain = 2 if isinstance(layer, nn.Conv2d) else 1
            nn.init.normal_(layer.weight, std=(gain / layer.weight[0].numel()) ** 0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network.to(memory_format=torch.channels_last)
