"""Lipschitz-margin training on SVHN for a radius of 0.1, with average-pooled shortcuts."""

from svhn_lmt_001 import *

c = 0.1
pooled_shortcuts = True
