"""Clips with one frame from each of T equal segments of a video, and their flow labels."""

import random
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from ignite_tasks.core.errors import UserError
from ignite_tasks.temporal.flow import flow_labels
from ignite_tasks.temporal.rand_augment import RandAugment
from ignite_tasks.video.augment import resize_short_side
from ignite_tasks.video.clips import ClipDataset


@dataclass(eq=False)
class SegmentClips(ClipDataset):
    """A `ClipDataset` that samples one frame from each of `frames` equal segments of a video.

    The other arguments are those of `ClipDataset`; `stride` has no effect.

    Args:
        flip: Must be False, because mirroring changes direction-dependent labels.
        jitter: Whether training clips get `ClipDataset`'s colour jitter.
        mean: The RGB values that are subtracted from pixels in [0, 255].
        scale: The factors applied after subtracting `mean`.
        rand_augment: The augmentation of training clips, or None.
        flow_patch: The patch size in pixels of the flow labels, which are the third element of each
            training sample. None omits them.
        flow_floor: The flow magnitude in pixels below which a patch is labelled as still.
        crops: 1 or 3. Each group of `crops` consecutive views has the same frames.
        shuffle_frames: Whether evaluation clips have their frames in random order.
    """

    flip: bool = False
    jitter: bool = False
    mean: tuple[float, ...] = (127.5,) * 3
    scale: tuple[float, ...] = (1 / 127.5,) * 3
    rand_augment: RandAugment | None = None
    flow_patch: int | None = None
    flow_floor: float = 0.0
    crops: int = 1
    shuffle_frames: bool = False

    def __post_init__(self) -> None:
        self.train_short_side = self.train_short_side or (self.crop * 8 / 7, self.crop * 10 / 7)
        self.test_short_side = self.test_short_side or self.crop
        if self.crops not in (1, 3):
            raise UserError(f"SegmentClips: crops must be 1 or 3, got crops={self.crops}.")
        if self.flip:
            raise UserError(f"SegmentClips: flip must be False, got flip={self.flip}.")
        super().__post_init__()

    def for_test(self, clips: int = 1, crops: int = 3, shuffle_frames: bool = False) -> Self:
        """Return a copy of the dataset with `clips * crops` views of each video.

        Args:
            clips: The number of temporal views.
            crops: The number of spatial crops of each temporal view, 1 or 3.
            shuffle_frames: Whether to shuffle each view's frames, which measures the accuracy
                without temporal order.
        """
        if clips < 1:
            raise UserError(f"SegmentClips.for_test: clips must be >= 1, got clips={clips}.")
        return replace(self, views=clips * crops, crops=crops, shuffle_frames=shuffle_frames)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        clip, label = super().__getitem__(index)
        if self.training and self.flow_patch:
            return clip, label, flow_labels(clip, self.flow_patch, self.flow_floor)
        return clip, label

    def frame_indices(self, count: int, view: int) -> list[int]:
        bounds = [round((count - 1) * i / self.frames) for i in range(self.frames + 1)]
        segments = zip(bounds, bounds[1:])
        if self.training:
            return [random.randint(first, last) for first, last in segments]
        clip, clips = view // self.crops, self.views // self.crops
        return [first + (last - first) * (2 * clip + 1) // (2 * clips) for first, last in segments]

    def transform(self, clip: Tensor, view: int) -> Tensor:
        if self.training:
            return self._augment_clip(clip)
        clip = resize_short_side(clip, self._test_side)
        margins = [side - self.crop for side in clip.shape[1:3]]
        corner = [(margin + 1) // 2 for margin in margins]
        if self.crops == 3:
            long_axis = 0 if margins[0] > margins[1] else 1
            corner[long_axis] = (0, corner[long_axis], margins[long_axis])[view % 3]
        clip = self._crop_clip(clip, *corner)
        return clip[random.sample(range(len(clip)), len(clip))] if self.shuffle_frames else clip

    def _augment_clip(self, clip: Tensor) -> Tensor:
        if self.rand_augment:
            clip = self.rand_augment(clip, random.Random(random.getrandbits(64)))
        shortest, longest = self._train_sides
        clip = resize_short_side(clip, round(1 / random.uniform(1 / longest, 1 / shortest)))
        return self._crop_clip(clip, *(random.randint(0, s - self.crop) for s in clip.shape[1:3]))

    def _crop_clip(self, clip: Tensor, top: int, left: int) -> Tensor:
        return clip[:, top : top + self.crop, left : left + self.crop]

    @property
    def preprocessing(self) -> dict[str, Any]:
        description = super().preprocessing | {"sampling": "the middle frame of equal segments"}
        del description["stride"]
        return description | {"crop_rounding": "ceil"}
