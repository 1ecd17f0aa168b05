"""Random clips that are already on the device, for timing a bare step."""

import torch
from torch.utils.data import Subset, TensorDataset

FRAMES, REPEATS = 8, 1000


class _Clips(TensorDataset):
    def on_device(self, clips, *rest):
        return clips.permute(0, 4, 1, 2, 3), *rest


def build_resident_clips(batchsize: int, size: int, *targets: torch.Tensor) -> Subset:
    clips = _Clips(torch.randn(batchsize, FRAMES, size, size, 3), *targets)
    return Subset(clips, list(range(batchsize)) * REPEATS)
