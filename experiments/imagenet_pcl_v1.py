"""PCL v1 on ImageNet: a linear head, no blur, and a stepped learning rate."""

from imagenet_pcl_v2 import *

mlp = False
views = "v1"
cosine = False
