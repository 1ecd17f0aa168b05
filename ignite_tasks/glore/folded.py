"""3D convolutions computed as 2D ones, on clips whose time is folded into the batch.

A folded map is (B * T) x C x H x W and channels-last, so every reshape here is a view.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def fold_time(clips: Tensor) -> Tensor:
    """Reshape B x C x T x H x W to (B * T) x C x H x W."""
    return clips.movedim(1, -1).flatten(0, 1).movedim(-1, 1)


def unfold_time(frames: Tensor, batch_size: int) -> Tensor:
    """Reshape (B * T) x C x H x W to B x C x T x H x W."""
    return frames.movedim(1, -1).unflatten(0, (batch_size, -1)).movedim(-1, 1)


def _subsample_frames(step: int, frames: Tensor, batch_size: int) -> Tensor:
    """Keep every `step`th frame. Slicing channels-last keeps the gradient channels-last."""
    return (
        frames.movedim(1, -1).unflatten(0, (batch_size, -1))[:, ::step].flatten(0, 1).movedim(-1, 1)
    )


class FoldedConv(nn.Conv3d):
    """A Conv3d without bias, padded by half its kernel."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: tuple[int, int, int],
        stride: tuple[int, int, int] = (1, 1, 1),
    ) -> None:
        padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
        super().__init__(in_channels, out_channels, kernel, stride, padding, bias=False)

    def convolve_folded(self, frames: Tensor, batch_size: int) -> Tensor:
        """Convolve a folded map. The kernel is 1 x k x k, or k x 1 x 1 with stride 1."""
        if self.kernel_size[0] > 1:
            return self._convolve_temporally(frames, batch_size)
        if self.stride[0] > 1:
            frames = _subsample_frames(self.stride[0], frames, batch_size)
        return self._convolve_spatially(frames, self.weight.squeeze(2))

    def convolve_clips(self, clips: Tensor) -> Tensor:
        """Convolve clips into a folded map with any kernel, by stacking frames as channels."""
        kernel_frames, length = self.kernel_size[0], clips.shape[2]
        padded = functional.pad(
            clips.movedim(1, -1), (0, 0) * 3 + (kernel_frames // 2, kernel_frames // 2)
        )
        shifted = [
            padded[:, start : start + length : self.stride[0]] for start in range(kernel_frames)
        ]
        frames = fold_time(torch.cat(shifted, -1).movedim(-1, 1))
        return self._convolve_spatially(frames, self.weight.transpose(1, 2).flatten(1, 2))

    def _convolve_spatially(self, frames: Tensor, weight: Tensor) -> Tensor:
        return functional.conv2d(frames, weight, None, self.stride[1:], self.padding[1:])

    def _convolve_temporally(self, frames: Tensor, batch_size: int) -> Tensor:
        height, width = frames.shape[2:]
        rows = frames.movedim(1, -1).flatten(1, 2).unflatten(0, (batch_size, -1)).movedim(-1, 1)
        rows = functional.conv2d(rows, self.weight.squeeze(4), padding=self.padding[:2])
        return rows.movedim(1, -1).flatten(0, 1).unflatten(1, (height, width)).movedim(-1, 1)
