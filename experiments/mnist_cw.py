"""Adversarial training of the small net on MNIST: each batch becomes its C&W examples."""

from mnist_default import *

adversarial_steps = 30
