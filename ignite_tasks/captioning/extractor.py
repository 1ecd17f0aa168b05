"""Extracts features from a video with torchvision's S3D or the network of a trained run."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ignite_tasks.core.errors import BadSample, DataError, UserError
from ignite_tasks.data.cache import download
from ignite_tasks.video.augment import crop_clip_center, resize_clip
from ignite_tasks.video.decode import Video
from ignite_tasks.video.stream import convert_to_upright_rgb

S3D = "s3d"
S3D_FRAMES, S3D_FRAME_RATE = 16, 15
CLIP_BATCH_SIZES = {"cpu": 2, "cuda": 16}


class Backbone(NamedTuple):
    """A clip classifier, its clip dataset's `preprocessing`, and the path of its weights."""

    network: nn.Module
    preprocessing: dict[str, Any]
    weights: str | None


# Loads a backbone from a run directory and a weights file, as `open_run` does.
RunOpener = Callable[[str, str | None], Backbone]


class Extractor:
    """Extracts features: each is the input of the network's last layer for one clip.

    Args:
        network: "s3d", or the directory of a run that classifies clips.
        weights: A weights file, or None for the network's default weights.
        rate: The number of features per second of video.
        device: The device that runs the network.
        open_run: Loads the network of a run. It is required unless `network` is "s3d".
    """

    def __init__(
        self,
        network: str,
        weights: str | None,
        rate: float,
        device: torch.device,
        open_run: RunOpener | None = None,
    ) -> None:
        if not 0 < rate < float("inf"):
            raise UserError(f"rate must be > 0 features per second, got rate={rate}.")
        if network == S3D:
            backbone = _load_s3d(weights)
        elif open_run:
            network = str(Path(network).absolute())
            backbone = open_run(network, weights)
        else:
            raise UserError(f"To use the features of {network}, pass open_run to EventCaptions.")
        self.rate, self.device, self._preprocessing = rate, device, backbone.preprocessing
        self.description = {
            "network": network,
            "weights": backbone.weights,
            "digest": _hash_weights(backbone.network),
            "rate": rate,
        }
        self._network = backbone.network.to(device).eval()
        self._last_input: Tensor | None = None
        self._network_lock = threading.Lock()  # decoding threads share the network
        for layer in self._network.modules():
            if isinstance(layer, nn.Linear | nn.Conv3d):
                layer.register_forward_pre_hook(self._record_input)

    def _record_input(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._last_input = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv3d) else inputs[0]

    def __call__(self, path: Path) -> tuple[np.ndarray, float]:
        """Return the features of a video, frames x channels, and its duration in seconds."""
        with Video(path) as video:
            clips, features = self._iterate_clips(video), []
            while batch := list(itertools.islice(clips, CLIP_BATCH_SIZES[self.device.type])):
                with self._network_lock:
                    features.append(self._extract_features(torch.stack(batch)))
            return torch.cat(features).cpu().numpy(), video.count / video.rate

    @torch.no_grad()
    def _extract_features(self, clips: Tensor) -> Tensor:
        mean, scale = (
            torch.tensor(self._preprocessing[k], device=self.device) for k in ("mean", "scale")
        )
        normalized = (clips.to(self.device).float() - mean) * scale
        inputs = normalized.permute(0, 4, 1, 2, 3)
        self._network(inputs if self._preprocessing.get("channels_last") else inputs.contiguous())
        if self._last_input is None:
            raise UserError("The network has no Linear or Conv3d layer to take features from.")
        return self._last_input.reshape(len(clips), -1, self._last_input.shape[-1]).mean(1).float()

    def _iterate_clips(self, video: Video) -> Iterator[Tensor]:
        """Yield clips centred on evenly spaced times, decoding the file once."""
        count = max(1, round(video.count / video.rate * self.rate))
        stride = self._preprocessing.get("stride") or video.rate / self._preprocessing["frame_rate"]
        offsets = (
            np.arange(self._preprocessing["frames"]) - (self._preprocessing["frames"] - 1) / 2
        ) * stride
        centres = (np.arange(count) + 0.5) * video.count / count
        windows = np.floor(centres[:, None] + offsets).clip(0, video.count - 1).astype(int).tolist()
        requested_indices = set(itertools.chain(*windows))
        frames = (
            (index, frame)
            for index, frame in enumerate(video.frames())
            if index in requested_indices
        )
        cached_frames: dict[int, Tensor] = {}
        for window in windows:
            cached_frames = {
                index: image for index, image in cached_frames.items() if index >= window[0]
            }
            while window[-1] not in cached_frames:
                if (decoded := next(frames, None)) is None:
                    raise BadSample(video.path, f"frame {window[-1]} cannot be decoded")
                cached_frames[decoded[0]] = self._crop_frame(
                    torch.from_numpy(convert_to_upright_rgb([decoded[1]]))
                )
            yield torch.cat([cached_frames[index] for index in window])

    def _crop_frame(self, image: Tensor) -> Tensor:
        side = self._preprocessing["short_side"]
        square = resize_clip(image, side, side) if self._preprocessing.get("square") else image
        return crop_clip_center(square, self._preprocessing["crop"], side).clone()


def _load_s3d(weights: str | None) -> Backbone:
    from torchvision.models.video import S3D_Weights, s3d

    published = S3D_Weights.KINETICS400_V1
    try:
        path = Path(weights).expanduser().absolute() if weights else download(published.url)
    except DataError as error:
        raise DataError(f"{error} Fetch it elsewhere, and name it with --weights FILE.") from None
    if not path.is_file():
        raise DataError(f"The weights {path} do not exist.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        network = s3d(num_classes=len(state["classifier.1.bias"]))
        network.load_state_dict(state)
    except Exception as error:  # torch.load raises many exception types for invalid files
        raise DataError(f"{path} is not a state dict of torchvision's S3D.") from error
    transform = published.transforms()
    preprocessing = {
        "frames": S3D_FRAMES,
        "frame_rate": S3D_FRAME_RATE,
        "square": True,
        "channels_last": True,
        "short_side": transform.resize_size[0],
        "crop": transform.crop_size[0],
        "mean": [255 * mean for mean in transform.mean],
        "scale": [1 / (255 * deviation) for deviation in transform.std],
    }
    network.to(memory_format=torch.channels_last_3d)
    return Backbone(network, preprocessing, str(path) if weights else None)


def _hash_weights(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
