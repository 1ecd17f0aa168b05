"""Lipschitz-margin training of WideResNet-16-4 on SVHN, for a radius of 0.01."""

from svhn_default import *

mode = ["lmt", "lmt-fc"]
c = 0.01
weight_decay = 0.0
