"""Graph-Based Global Reasoning Networks (Chen et al., CVPR 2019)."""

from ignite_tasks.glore.groups import parameter_groups
from ignite_tasks.glore.resnet import GloReResNet, resnet50, resnet101
from ignite_tasks.glore.unit import GloRe1d, GloRe2d, GloRe3d

__all__ = [
    "GloRe1d",
    "GloRe2d",
    "GloRe3d",
    "GloReResNet",
    "parameter_groups",
    "resnet50",
    "resnet101",
]
