"""X-ViT with the TIME losses on Something-Something v2."""

from ssv2_timesformer import *

backbone = "xvit"
drop_path = 0.0
