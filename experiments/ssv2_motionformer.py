"""Motionformer with the TIME losses on Something-Something v2."""

from ssv2_timesformer import *

backbone = "motionformer"
drop_path = 0.2
