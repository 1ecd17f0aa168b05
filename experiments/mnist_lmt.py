"""Lipschitz-margin training of the small net on MNIST, for a radius of 1."""

from mnist_default import *

mode = ["lmt", "lmt-fc"]
c = 1.0
