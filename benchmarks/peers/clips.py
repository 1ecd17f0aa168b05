"""Clips with PyAV and torchvision's transforms, and plain scripts that use a network on them."""

import random
from pathlib import Path

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.models.video import S3D_Weights, s3d
from torchvision.transforms import v2

from benchmarks.peers.glore import LAYOUTS, plain_resnet
from benchmarks.peers.pyav import read_header_frame_count, seek_and_decode
from benchmarks.timing import DEVICE, ON_GPU, use_autocast

FRAMES, STRIDE = 8, 8


def read_windows(path: Path, windows: np.ndarray) -> torch.Tensor:
    """Windows x T x 3 x H x W, from one pass over the file."""
    requested_indices, positions = np.unique(windows, return_inverse=True)
    frames = torch.from_numpy(seek_and_decode(path, requested_indices.tolist())).permute(0, 3, 1, 2)
    return frames[positions.reshape(windows.shape)]


class Clips(Dataset):
    """A sample is a video's views, as views x 3 x T x H x W, and its label."""

    def __init__(self, videos: list[tuple[Path, int]], crop: int, training: bool, views: int = 1):
        self.videos, self.crop, self.training, self.views = videos, crop, training, views
        self.counts = {path: read_header_frame_count(path) for path in {path for path, _ in videos}}
        crop_transforms = (
            [v2.RandomCrop(crop), v2.RandomHorizontalFlip()] if training else [v2.CenterCrop(crop)]
        )
        normalize = v2.Normalize((124, 117, 104), (1 / 0.0167,) * 3)
        self.transform = v2.Compose([*crop_transforms, v2.ToDtype(torch.float32), normalize])

    @classmethod
    def listed(cls, data: str, split: str, crop: int, views: int = 1) -> "Clips":
        rows = map(str.split, (Path(data) / f"{split}.txt").read_text().splitlines())
        videos = [(Path(data) / name, int(label)) for name, label in rows]
        return cls(videos, crop, split == "train", views)

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.videos[index]
        last = self.counts[path] - 1
        last_start, side = max(0, last - (FRAMES - 1) * STRIDE), self.crop * 256 // 224
        starts = (
            np.linspace(0, last_start, self.views).astype(int)
            if self.views > 1
            else [last_start // 2]
        )
        if self.training:
            starts, side = (
                [random.randint(0, last_start)],
                random.randint(self.crop, side * 340 // 256),
            )
        windows = np.add.outer(starts, np.arange(FRAMES) * STRIDE).clip(max=last)
        clips = v2.functional.resize(self.read_windows(path, windows), [side], antialias=False)
        return self.transform(clips).transpose(1, 2), label

    def read_windows(self, path: Path, windows: np.ndarray) -> torch.Tensor:
        return read_windows(path, windows)


class TorchcodecClips(Clips):
    """Decodes with torchcodec in its fastest mode, which does not scan the file first.

    In a prepared file, that mode can return the next keyframe for the frames just before it. This
    can only make the peer faster.
    """

    def __init__(self, *arguments) -> None:
        from torchcodec.decoders import VideoDecoder  # once, before the workers start

        super().__init__(*arguments)
        self.decoder_type = VideoDecoder

    def read_windows(self, path: Path, windows: np.ndarray) -> torch.Tensor:
        decoder = self.decoder_type(path, seek_mode="approximate")
        return decoder.get_frames_at(windows.ravel().tolist()).data.unflatten(0, windows.shape)


def loader(dataset: Dataset, batchsize: int | None, workers: int, shuffle: bool = False):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": ON_GPU}
    return DataLoader(dataset, batchsize, shuffle, **options)


@torch.no_grad()
def _compute_scores(
    clips: Clips, layout: str, weights: str, batchsize: int, workers: int
) -> torch.Tensor:
    network = plain_resnet(400, **LAYOUTS[layout]).to(DEVICE).eval()
    state = torch.load(weights)
    network.load_state_dict({key.removeprefix("network."): value for key, value in state.items()})
    scores = []
    for views, _ in loader(clips, max(1, batchsize // clips.views), workers):
        with use_autocast():
            logits = network(views.flatten(0, 1).to(DEVICE, non_blocking=True))
        scores.append(logits.float().softmax(1).unflatten(0, views.shape[:2]).mean(1))
    return torch.cat(scores)


def test(data: str, crop: int, views: int, **options) -> None:
    print(_compute_scores(Clips.listed(data, "val", crop, views), **options).argmax(1))


def predict(files: list[str], crop: int, **options) -> None:
    print(
        _compute_scores(Clips([(Path(name), 0) for name in files], crop, False), **options).topk(5)
    )


class Windows(Dataset):
    """Each video's clips for S3D: 16 frames at 15 a second, around each second."""

    def __init__(self, folder: str) -> None:
        self.paths = sorted(path for path in Path(folder).iterdir() if path.suffix != ".txt")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        with av.open(str(self.paths[index])) as container:
            stream = container.streams.video[0]
            count, rate = stream.frames, float(stream.average_rate)
        centres = np.linspace(0, count, 2 * round(count / rate) + 1)[1::2]
        windows = np.add.outer(centres, (np.arange(16) - 7.5) * rate / 15).clip(0, count - 1)
        frames = read_windows(self.paths[index], windows.astype(int))
        return S3D_Weights.KINETICS400_V1.transforms()(frames)


@torch.no_grad()
def features(videos: str, out: str, weights: str, batchsize: int, workers: int) -> None:
    network = s3d().to(DEVICE).eval()
    network.load_state_dict(torch.load(weights))
    Path(out).mkdir()
    for index, clips in enumerate(loader(Windows(videos), None, workers)):
        maps = (network.features(part.to(DEVICE)) for part in clips.split(batchsize))
        pooled = torch.cat([network.avgpool(feature_map).mean((2, 3, 4)) for feature_map in maps])
        np.save(Path(out) / str(index), pooled.cpu().numpy())
