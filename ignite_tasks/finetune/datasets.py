"""Videos and images as a backbone's input, or as the features that were cached from them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tasks.core.errors import BadSample, DataError, UserError, check_choice
from ignite_tasks.data.image_files import SUFFIXES, read_image
from ignite_tasks.data.learned import Learned
from ignite_tasks.finetune.backbone import Backbone
from ignite_tasks.finetune.image_directory import ImageDirectory
from ignite_tasks.video import scoring
from ignite_tasks.video.clips import ClipDataset
from ignite_tasks.video.folder import VideoFolder
from ignite_tasks.video.inspection import is_image_dataset
from ignite_tasks.video.records import Segment
from ignite_tasks.video.timeline import TimedFrames, select_frames

MAX_ASPECT = 4 / 3  # a frame is cropped to this ratio, and then resized to a square
MEDIA = ("video", "image")
SNIPPET_LENGTH = 9  # frames, for an image backbone


@dataclass(eq=False)
class SnippetDataset(ClipDataset):
    """Videos as `snippets` short runs of frames, one from each of as many equal segments.

    `on_device` gives uint8 B x 3 x T x H x W, because the network normalises. Once `features` is
    set, a sample is S x D features of S snippets instead. Of `ClipDataset`'s arguments, only
    `folder`, `split`, `frames`, `crop` and `flip` apply.

    Args:
        snippets: The number of runs into which `frames` is divided.
        snippet_fps: Within a run, every n-th frame is taken, for the n that comes nearest to this
            rate. None takes consecutive frames.
        min_area: The smallest random crop of a training sample, as a fraction of its area.
        min_epoch_updates: An epoch repeats the samples until it has this many batches.
    """

    snippets: int = 1
    snippet_fps: float | None = None
    min_area: float = 0.6
    min_epoch_updates: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.min_area <= 1:
            raise UserError(f"min_area must be > 0 and <= 1, got min_area={self.min_area}.")
        self.features: Tensor | None = None  # samples x views x snippets x D
        self.unreadable: dict[int, tuple[str, str]] = {}  # the name and reason, by index

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if self.features is None:
            return super().__getitem__(index)
        if index in self.unreadable:
            raise BadSample(*self.unreadable[index])
        views, label = self.features[index], self.records.labels[index]
        # Each segment's snippet comes from a view of its own, which multiplies the combinations.
        rows = torch.randint(len(views), (self.snippets,))
        target = torch.tensor(label) if label.ndim else int(label)
        return views[rows, torch.arange(self.snippets)], target

    def order(self, epoch: int, batchsize: int, rng: np.random.Generator) -> list[list[int]]:
        key_count = batchsize * max(self.min_epoch_updates, math.ceil(len(self) / batchsize))
        passes = [rng.permutation(len(self)) for _ in range(math.ceil(key_count / len(self)))]
        return np.concatenate(passes)[:key_count].reshape(-1, batchsize).tolist()

    def select_timeline(self, video: TimedFrames, segment: Segment | None) -> Sequence[int]:
        # A whole step, since resampling to the exact rate would make the motion uneven.
        step = max(1, round(video.rate / self.snippet_fps)) if self.snippet_fps else 1
        return select_frames(video, segment, None)[::step]

    def frame_indices(self, count: int, view: int) -> list[int]:
        length, indices = self.frames // self.snippets, []
        for snippet in range(self.snippets):
            offset = random.randrange(2 * count) if self.training else count
            center = (2 * snippet * count + offset) // (2 * self.snippets)
            start = max(0, min(center - length // 2, count - length))
            indices += [min(start + step, count - 1) for step in range(length)]
        return indices

    def transform(self, clip: Tensor, view: int) -> Tensor:
        height, width = clip.shape[1:3]
        limit = int(MAX_ASPECT * min(height, width))
        top, left = max(0, height - limit) // 2, max(0, width - limit) // 2
        clip = clip[:, top : height - top, left : width - left]
        if self.training:
            scale = random.uniform(self.min_area, 1) ** 0.5
            height, width = (max(1, round(scale * side)) for side in clip.shape[1:3])
            top = random.randint(0, clip.shape[1] - height)
            left = random.randint(0, clip.shape[2] - width)
            clip = clip[:, top : top + height, left : left + width]
        planes = clip.contiguous().permute(0, 3, 1, 2)
        planes = torch.nn.functional.interpolate(planes, self.crop, mode="bilinear", antialias=True)
        if self.training and self.can_flip and random.random() < 0.5:
            planes = planes.flip(3)
        return planes.permute(0, 2, 3, 1)

    @property
    def can_flip(self) -> bool:
        return self.flip and not self.folder.has_mirrored_classes

    def on_device(self, clips: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        return clips.movedim(-1, 1) if clips.dtype == torch.uint8 else clips, *rest

    def preview(self, clips: Tensor, labels: Tensor, *rest: Tensor) -> Any:
        if clips.ndim == 3:
            return None
        frames = clips[:, None] if clips.ndim == 4 else clips.transpose(1, 2)
        length = self.frames // self.snippets
        frames = frames[:, length // 2 :: length] if length == SNIPPET_LENGTH else frames
        return frames, scoring.format_targets(labels, self.classes)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {
            "layout": "B x 3 x T x H x W, RGB from 0 to 255; the network normalises it",
            "sampling": "`snippets` runs of frames at about `snippet_fps`, each centered on one of "
            "as many equal segments",
            "frames": self.frames,
            "snippets": self.snippets,
            "snippet_fps": self.snippet_fps,
            "resize": "the central part with at most `max_aspect` is resized to `crop` x `crop`",
            "crop": self.crop,
            "max_aspect": MAX_ASPECT,
            "antialias": True,
            "crop_rounding": "floor",
        }


class ImageDataset(SnippetDataset):
    """Images, transformed as the frames of `SnippetDataset`. `on_device` gives B x 3 x H x W."""

    suffixes = SUFFIXES  # type: ignore[assignment]
    loading_advice = None  # type: ignore[assignment]
    predict_timeline = None  # type: ignore[assignment]

    def load(self, path: Path, view: int = 0, segment: Segment | None = None) -> Tensor:
        return self.transform(read_image(path, 2 * self.crop)[None], view)[0]

    @property
    def preprocessing(self) -> dict[str, Any]:
        omitted = ("sampling", "frames", "snippets", "snippet_fps")
        description = {k: v for k, v in super().preprocessing.items() if k not in omitted}
        return description | {"layout": description["layout"].replace(" x T", "")}


def open_data(data: str | Path, media: str | None = None, **options: Any) -> VideoFolder:
    """Return the data set, once its classes have been read.

    Args:
        data: A directory of videos or images, or a list of videos.
        media: "video" or "image". The default is what `data` holds, which the run stores.
        **options: Arguments of `VideoFolder`.
    """

    def inspect_files() -> str:
        root = Path(data).expanduser()
        return "image" if root.is_dir() and is_image_dataset(root) else "video"

    if not data:
        raise DataError("`data` is not set. Name the videos or images: --set data=DIRECTORY")
    media = check_choice("media", media or Learned("media", inspect_files).value, MEDIA)
    source = (ImageDirectory if media == "image" else VideoFolder)(data, **options)
    if len(source.classes) < 2 and source.label_type == "class":
        raise DataError(f"{data} has only the class {source.classes}. A classifier needs two.")
    return source


def build_datasets(
    source: VideoFolder,
    backbone: Backbone,
    snippets: int = 4,
    fps: float | None = 15,
    flip: bool = True,
    min_area: float = 0.6,
    min_epoch_updates: int = 1,
) -> tuple[SnippetDataset, SnippetDataset]:
    """Return the training and the validation set.

    Args:
        source: The result of `open_data`.
        backbone: Determines the frame size, and the length of a snippet.
        snippets: The number of snippets per video.
        fps: The approximate frame rate within a snippet, or None for the file's own.
        flip: Mirror half of the training samples.
        min_area: The smallest random crop, as a fraction of the frame's area.
        min_epoch_updates: An epoch repeats the samples until it has this many batches.
    """
    if not isinstance(snippets, int) or snippets < 1:
        raise UserError(f"`snippets` must be an integer >= 1, got snippets={snippets!r}.")
    if fps is not None and not fps > 0:
        raise UserError(f"`fps` must be a number > 0 or None, got fps={fps!r}.")
    options: dict[str, Any] = {"crop": backbone.size, "flip": flip, "min_area": min_area}
    options |= {"frames": 1, "min_epoch_updates": min_epoch_updates}
    dataset_type = ImageDataset if isinstance(source, ImageDirectory) else SnippetDataset
    if dataset_type is SnippetDataset:
        frames = snippets * (backbone.clip_length or SNIPPET_LENGTH)
        options |= {"frames": frames, "snippets": snippets, "snippet_fps": fps}
    elif backbone.clip_length:
        raise UserError(f"backbone={backbone.name} takes videos, but {source.root} holds images.")
    return dataset_type(source, "train", **options), dataset_type(source, "val", **options)
