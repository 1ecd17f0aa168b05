"""Clip datasets, which give any model B x 3 x T x H x W."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Run
from ignite_tasks.data.metrics import build_target_metrics
from ignite_tasks.video import augment, sampling, scoring
from ignite_tasks.video.decode import MAX_CACHED_BYTES, VideoFile, open_video
from ignite_tasks.video.files import VIDEO_SUFFIXES
from ignite_tasks.video.folder import VideoFolder
from ignite_tasks.video.frame_folder import FrameDirectory
from ignite_tasks.video.intervals import iterate_interval_clips
from ignite_tasks.video.records import Records, Segment
from ignite_tasks.video.splits import list_group_keys
from ignite_tasks.video.timeline import TimedFrames, select_frames


@dataclass(eq=False)
class ClipDataset(Dataset[tuple[Tensor, Any]]):
    """Samples of uint8 T x H x W x 3 and a target. `on_device` converts them to the model's input.

    The target is a class index, a bool vector over the classes (multi-label) or a float32 vector
    of one value (regression).

    Args:
        folder: The data set.
        split: "train", which is augmented, "val" or "test".
        frames: The number of frames in a clip.
        stride: The distance between them, in frames.
        crop: The side of the square crop, in pixels.
        train_short_side: The range of the short side before the crop. The default is 224 to 340,
            scaled by `crop` / 224.
        test_short_side: The short side outside training. The default is 256, scaled likewise.
        flip: Mirror half of the training clips.
        jitter: Add color offsets and noise to the training clips.
        mean: Subtracted from the RGB values, which range from 0 to 255.
        scale: Multiplies them afterwards.
        channels_last: Saves a copy, but the network must not call `view` on its features.
        views: The number of consecutive samples that each video gives.
        fps: The frame rate at which `stride` counts. By default it counts the file's own frames.
        color_jitter: The largest hue, lightness and saturation offsets, in OpenCV's 8-bit units.
        noise: The largest amplitude of the uniform noise, from 0 to 255.
    """

    folder: VideoFolder
    split: str
    frames: int = 8
    stride: int = 8
    crop: int = 224
    train_short_side: tuple[float, float] | None = None
    test_short_side: int | None = None
    flip: bool = True
    jitter: bool = True
    mean: Sequence[float] = (124, 117, 104)
    scale: Sequence[float] = (0.0167, 0.0167, 0.0167)
    channels_last: bool = False
    views: int = 1
    _: KW_ONLY
    fps: float | None = None
    color_jitter: Sequence[int] = augment.HLS_OFFSETS
    noise: float = augment.NOISE

    suffixes = VIDEO_SUFFIXES
    fixed_files = True
    loading_advice = (
        "Videos decode much faster after `ignite-tasks prepare SRC DST`; then train with "
        "--set data=DST."
    )

    def __post_init__(self) -> None:
        self._train_sides = self.train_short_side or (self.crop, self.crop * 340 / 224)
        self._test_side = self.test_short_side or self.crop * 256 // 224
        self._decoded: dict[tuple[Path, Segment | None, int], list[Tensor]] = {}
        for name in ("frames", "stride", "crop", "views"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise UserError(f"`{name}` must be an integer >= 1, got {name}={value!r}.")
        is_rate = isinstance(self.fps, int | float) and 0 < self.fps < math.inf
        if not is_rate and self.fps is not None:
            raise UserError(f"`fps` must be a number > 0 or None, got fps={self.fps!r}.")
        if len(self.color_jitter) != 3 or min(*self.color_jitter, self.noise) < 0:
            raise UserError(
                "`color_jitter` must be three numbers >= 0 and `noise` one, got "
                f"color_jitter={self.color_jitter} and noise={self.noise}."
            )
        if (side := min(*self._train_sides, self._test_side)) < self.crop:
            raise UserError(f"A crop of {self.crop} does not fit in a short side of {side}.")

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def classes(self) -> list[str]:
        return self.folder.classes

    @property
    def records(self) -> Records:
        return self.folder.split(self.split)

    @property
    def metrics(self) -> dict[str, Any]:
        """The whole-set metrics of the label type, for `Evaluator(metrics=...)`."""
        return build_target_metrics(self.folder.label_type)

    def select_samples(self, split: str | None, data: Path | None) -> None:
        """Serve another split, or all videos of another list or directory, with this transform.

        The change is made in the `VideoFolder`, so that copies from `with_views` follow it.
        """
        folder = self.folder
        records = folder.read_samples(data, split) if data else folder.split(split or self.split)
        folder.replace_split(self.split, records)

    def with_views(self, views: int) -> Self:
        """Return a copy that gives `views` evenly spaced clips of each video."""
        dataset = copy.copy(self)
        dataset.views = views
        dataset.__post_init__()
        return dataset

    def __len__(self) -> int:
        return len(self.records) * self.views

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        video, view = divmod(range(len(self))[index], self.views)
        records = self.records
        clip = self.load(records.path(video), view, records.get_segment(video))
        label = records.labels[video]
        return clip, torch.tensor(label) if label.ndim else int(label)

    def describe(self, index: int) -> str:
        return self.records.describe(index // self.views)

    def list_labels(self) -> Any:
        return self.records.labels.repeat(self.views, 0)

    def list_groups(self) -> list[str]:
        groups = list_group_keys(self.records, self.folder.group_pattern, is_strict=False)
        return [group for group in groups for _ in range(self.views)]

    def select_timeline(self, video: TimedFrames, segment: Segment | None) -> Sequence[int]:
        """Return the stored frames among which `frame_indices` selects."""
        return select_frames(video, segment, self.fps)

    def load(self, path: Path, view: int = 0, segment: Segment | None = None) -> Tensor:
        """Return one transformed clip from `segment` of the video, or from all of it."""
        if self.training or self.views == 1:
            with open_video(path) as video:
                timeline = self.select_timeline(video, segment)
                return self._read_clip(video, self._sample_frames(timeline, view), view)
        if (path, segment, view) not in self._decoded:
            self._decoded = {}  # first, so that two videos are never in memory at once
            clips = self._decode_views(path, segment, view)
            self._decoded = {(path, segment, index): clip for index, clip in clips.items()}
        return self.transform(torch.stack(self._decoded[path, segment, view]), view)

    def _read_clip(
        self, video: VideoFile | FrameDirectory, indices: list[int], view: int
    ) -> Tensor:
        # An overriding `transform` must receive whole frames.
        has_own_transform = getattr(self.transform, "__func__", None) is not ClipDataset.transform
        if self.training and isinstance(video, VideoFile) and not has_own_transform:
            return augment.read_random_crop(video, indices, *self._get_crop_arguments())
        return self.transform(video.read(indices), view)

    def _get_crop_arguments(self) -> tuple[int, tuple[float, float], bool]:
        # Something-Something's classes tell left from right, and a mirror would swap them.
        return self.crop, self._train_sides, self.flip and not self.folder.has_mirrored_classes

    def _sample_frames(self, timeline: Sequence[int], view: int) -> list[int]:
        return [timeline[index] for index in self.frame_indices(len(timeline), view)]

    def _decode_views(
        self, path: Path, segment: Segment | None, first_view: int
    ) -> dict[int, list[Tensor]]:
        """A video's views are requested in order, so one pass decodes as many as fit in memory."""
        with open_video(path) as video:
            timeline = self.select_timeline(video, segment)
            views = {first_view: self._sample_frames(timeline, first_view)}
            requested = set(views[first_view])
            limit = MAX_CACHED_BYTES // video.frame_bytes if video.frame_bytes else 0
            for view in range(first_view + 1, self.views):
                indices = self._sample_frames(timeline, view)
                if len(requested.union(indices)) > max(limit, len(requested)):
                    break
                views[view] = indices
                requested.update(indices)
            frames = dict(zip(requested, video.read(requested)))
        return {view: [frames[index] for index in indices] for view, indices in views.items()}

    def frame_indices(self, count: int, view: int) -> list[int]:
        length = sampling.compute_clip_span(self.frames, self.stride)
        if self.training:
            start = sampling.sample_clip_start(count, length)
        else:
            start = sampling.compute_view_start(count, length, view, self.views)
        return sampling.compute_clip_indices(count, self.frames, self.stride, start)

    def transform(self, clip: Tensor, view: int) -> Tensor:
        if self.training:
            return augment.crop_clip_randomly(clip, *self._get_crop_arguments())
        return augment.crop_clip_center(clip, self.crop, self._test_side)

    def on_device(self, clips: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        rgb = clips.float()
        if self.training and self.jitter:
            rgb = augment.apply_jitter(rgb, self.color_jitter, self.noise)
        # Python numbers, since a tensor made from them would be a copy from the host each time.
        planes = [(rgb[..., i] - self.mean[i]) * self.scale[i] for i in range(3)]
        if self.channels_last:
            return torch.stack(planes, -1).permute(0, 4, 1, 2, 3), *rest
        return torch.stack(planes, 1), *rest

    def preview(self, clips: Tensor, labels: Tensor, *rest: Tensor) -> tuple[Tensor, list[str]]:
        planes = [clips[:, i] / self.scale[i] + self.mean[i] for i in range(3)]
        return torch.stack(planes, 2), scoring.format_targets(labels, self.classes)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {
            "layout": "B x 3 x T x H x W, RGB",
            "frames": self.frames,
            "stride": None if self.fps else self.stride,
            **({"fps": self.fps, "frame_rate": self.fps / self.stride} if self.fps else {}),
            "sampling": "the central clip; a shorter video has its frames spread evenly",
            "short_side": self._test_side,
            "crop": self.crop,
            **augment.RESIZE_RULE,
            "formula": "(pixel in 0-255 - mean) * scale",
            "mean": list(self.mean),
            "scale": list(self.scale),
        }

    def _copy_for_test(self) -> Self:
        test_set = copy.copy(self)
        test_set.split = "val"
        return test_set

    def _load_test_views(self, path: Path) -> Tensor:
        test_set = self._copy_for_test()
        return torch.stack([test_set.load(path, view) for view in range(self.views)])

    def predict(self, run: Run, path: Path) -> dict[str, Any]:
        return self._predict_views(run, run.read_input(self._load_test_views, path))

    def _predict_views(self, run: Run, views: Tensor) -> dict[str, Any]:
        clips = self._copy_for_test().on_device(views)[0]
        with run.autocast():
            logits = compute_class_logits(run.model, clips)
        return scoring.build_prediction(logits, self.classes, self.folder.label_type)

    def predict_timeline(self, run: Run, path: Path, interval: float) -> Iterator[dict[str, Any]]:
        for (start, end, _), views in iterate_interval_clips(self._copy_for_test(), path, interval):
            yield {"start": start, "end": end, **self._predict_views(run, views.to(run.device))}


def compute_class_logits(model: Any, clips: Tensor) -> Tensor:
    if not hasattr(model, "network"):
        raise UserError(
            "Scoring clips takes the network that gives logits: wrap it as Classifier(network), "
            "or keep it in the model's attribute `network`."
        )
    return model.network(clips)


def clip_datasets(
    data: str | Path | VideoFolder, *, val_stride: int | None = None, **options: Any
) -> tuple[ClipDataset, ClipDataset]:
    """Return the training and the validation set of a data directory.

    Args:
        data: The data directory, or a `VideoFolder`.
        val_stride: The validation set's `stride`, if it differs from the training set's.
        **options: Arguments of `VideoFolder` and of `ClipDataset`.
    """
    names = inspect.signature(VideoFolder).parameters.keys() & options.keys()
    reader_options = {name: options.pop(name) for name in sorted(names)}
    if isinstance(data, VideoFolder) and reader_options:
        raise UserError(f"Pass {', '.join(reader_options)} to the VideoFolder that is `data`.")
    folder = data if isinstance(data, VideoFolder) else VideoFolder(data, **reader_options)
    val_options = options if val_stride is None else options | {"stride": val_stride}
    return ClipDataset(folder, "train", **options), ClipDataset(folder, "val", **val_options)
