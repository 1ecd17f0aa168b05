"""GloRe ResNet-101 on Kinetics-400."""

from kinetics_r50 import *

depth = 101
weights = "https://dl.fbaipublicfiles.com/glore/kinetics/pretrained/resnet101-lite.pth"
