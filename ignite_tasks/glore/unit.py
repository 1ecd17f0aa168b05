"""The global reasoning unit, for maps of one, two and three dimensions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BN_EPS = 1e-4


class _GloRe(nn.Module):
    """Projects a feature map onto a graph, convolves the graph, and adds the reprojection."""

    conv_type: type[nn.Conv1d | nn.Conv2d | nn.Conv3d]
    bn_type: type[nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d]

    def __init__(self, channels: int, nodes: int, normalize: bool = False) -> None:
        super().__init__()
        self.normalize = normalize
        self.conv_state = self.conv_type(channels, 2 * nodes, 1)
        self.conv_proj = self.conv_type(channels, nodes, 1)
        self.gcn = _GraphConvolution(nodes, 2 * nodes)
        self.conv_extend = self.conv_type(2 * nodes, channels, 1, bias=False)
        self.blocker = self.bn_type(channels, eps=BN_EPS)
        initialize_weights(self)
        nn.init.zeros_(self.blocker.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.conv_state.weight.dtype == torch.float16:
            raise TypeError(
                "A GloRe unit overflows with float16 weights. Use bfloat16 or autocast."
            )
        device = x.device.type
        autocast = not x.is_meta and torch.is_autocast_enabled(device)
        if autocast and torch.get_autocast_dtype(device) == torch.float16:
            # The branch is cubic in x and exceeds the range of float16.
            with torch.autocast(device, enabled=False):
                return x + self._compute_branch(x.float()).to(x.dtype)
        return x + self._compute_branch(x)

    def _compute_branch(self, x: Tensor) -> Tensor:
        positions = x.movedim(1, -1).flatten(1, -2)  # no copy when x is channels-last
        state = _apply_pointwise(self.conv_state, positions)
        assignment = _apply_pointwise(self.conv_proj, positions)
        nodes = state.mT @ assignment
        if self.normalize:
            nodes = nodes / positions.shape[1]
        # conv_extend is linear, so it is applied to the nodes instead of to every position.
        reprojected = assignment @ _apply_pointwise(self.conv_extend, self.gcn(nodes))
        return self.blocker(reprojected.unflatten(1, x.shape[2:]).movedim(-1, 1))


class GloRe1d(_GloRe):
    """The global reasoning unit for feature maps of B x C x L.

    A new unit is the identity function.

    Args:
        channels: The number of input and output channels (C).
        nodes: The number of graph nodes. Each has `2 * nodes` features.
        normalize: Whether to pool by the mean instead of the sum, for inputs of varying size.
    """

    conv_type, bn_type = nn.Conv1d, nn.BatchNorm1d


class GloRe2d(_GloRe):
    """The global reasoning unit for feature maps of B x C x H x W.

    A new unit is the identity function.

    Args:
        channels: The number of input and output channels (C).
        nodes: The number of graph nodes. Each has `2 * nodes` features.
        normalize: Whether to pool by the mean instead of the sum, for inputs of varying size.
    """

    conv_type, bn_type = nn.Conv2d, nn.BatchNorm2d


class GloRe3d(_GloRe):
    """The global reasoning unit for feature maps of B x C x T x H x W.

    A new unit is the identity function.

    Args:
        channels: The number of input and output channels (C).
        nodes: The number of graph nodes. Each has `2 * nodes` features.
        normalize: Whether to pool by the mean instead of the sum, for inputs of varying size.
    """

    conv_type, bn_type = nn.Conv3d, nn.BatchNorm3d


class _GraphConvolution(nn.Module):
    """Mixes nodes, then features: from B x features x nodes to B x nodes x features."""

    def __init__(self, nodes: int, features: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(nodes, nodes, 1)
        self.conv2 = nn.Conv1d(features, features, 1, bias=False)

    def forward(self, nodes: Tensor) -> Tensor:
        return _apply_pointwise(self.conv2, (nodes + _apply_pointwise(self.conv1, nodes)).relu().mT)


def _apply_pointwise(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    """Apply a convolution of kernel size 1 to `x`, whose last dimension is the channels."""
    return functional.linear(x, conv.weight.flatten(1), conv.bias)


def initialize_weights(module: nn.Module) -> None:
    """Give every convolution and linear layer Xavier uniform weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
