"""Predicts with the ONNX model beside this file. Written by `ignite-tasks export`.

    pip install av onnxruntime
    python NAME_predict.py FILE...

It prints one JSON array. For images, also install Pillow: PyAV rounds JPEG pixels differently.
"""

import json
import math
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import onnxruntime


def decode_frames(path: str) -> Iterator[tuple[float, Any, float]]:
    """Yield each frame's time in seconds, the frame, and the aspect of its pixels."""
    with av.open(str(Path(path).absolute())) as container:
        cover_art = av.stream.Disposition.attached_pic
        stream = next(s for s in container.streams.video if not s.disposition & cover_art)
        aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
        period = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        time, previous = 0.0, None
        for index, frame in enumerate(container.decode(stream)):
            current = None if container.format.name == "avi" else frame.time  # AVI's can be wrong
            step = 0 if current is None or previous is None else current - previous
            time, previous = time + (step if step > 0 else period) * (index > 0), current
            yield time, frame, aspect if abs(aspect - 1) > 0.01 and 0.1 < aspect < 10 else 1


def convert_frame(frame: Any, aspect: float) -> np.ndarray:
    """Return upright RGB with square pixels, H x W x 3."""
    if frame.color_trc in (16, 18) or frame.colorspace > 6 and frame.colorspace != 9:
        raise ValueError("HDR or an unusual color matrix: convert the file to SDR BT.709 first")
    pixels = frame.to_ndarray(width=round(frame.width * aspect), format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    xx, xy, _, yx, yy = struct.unpack_from("5i", matrix)
    sign = -1 if xx * yy < xy * yx else 1  # negative for a mirror image
    return np.rot90(pixels, round(math.atan2(-xy, sign * xx) / (math.pi / 2)))[:, ::sign]


def select_indices(times: np.ndarray, rule: dict[str, Any]) -> np.ndarray:
    """Return the indices of the frames that the model takes."""
    timeline, frames, stride = np.arange(len(times)), rule["frames"], rule.get("stride") or 1
    rate = round((len(times) - 1) / times[-1], 6) if len(times) > 1 else 1
    if fps := rule.get("fps"):  # the video is first resampled to this rate
        instants = np.arange(max(1, round((times[-1] + 1 / rate) * fps))) / fps
        timeline = np.searchsorted(times, instants + min(1 / rate, 1 / fps) / 2, "right") - 1
        stride = round(fps / rule["frame_rate"]) if "frame_rate" in rule else stride
    if snippet_count := rule.get("snippets"):  # short runs of frames, centered on equal segments
        timeline = timeline[
            :: max(1, round(rate / rule["snippet_fps"])) if rule["snippet_fps"] else 1
        ]
        count, length = len(timeline), frames // snippet_count
        centers = (2 * np.arange(snippet_count) + 1) * count // (2 * snippet_count)
        starts = (centers - length // 2).clip(0, max(0, count - length))
        return timeline[(starts[:, None] + np.arange(length)).clip(max=count - 1).ravel()]
    count, span = len(timeline), (frames - 1) * stride + 1
    if "stride" not in rule:  # the middle frame of equal segments
        bounds = np.round((count - 1) * np.arange(frames + 1) / frames).astype(int)
        return timeline[(bounds[:-1] + bounds[1:]) // 2]
    if count < span:  # too short for the stride
        return timeline[np.arange(frames) * (count - 1) // (frames - 1)]
    return timeline[(count - span + 1) // 2 + stride * np.arange(frames)]


def resize_axis(pixels: np.ndarray, axis: int, size: int, antialias: bool) -> np.ndarray:
    """Bilinear resampling in 16-bit fixed point, as PyTorch does it for uint8."""
    pixels = np.moveaxis(pixels, axis, -1)
    scale = pixels.shape[-1] / size
    radius, centers = max(scale, 1) if antialias else 1, (np.arange(size) + 0.5) * scale
    taps = (
        np.floor(centers - radius + 0.5).astype(int) + np.arange(2 * math.ceil(radius) + 1)[:, None]
    )
    weights = (
        (1 - abs(taps + 0.5 - centers) / radius).clip(0) * (taps >= 0) * (taps < pixels.shape[-1])
    )
    weights /= weights.sum(0)
    bits = next(n for n in range(23) if n == 22 or int(0.5 + weights.max() * 2 ** (n + 1)) >= 2**15)
    total = 2 ** (bits - 1)
    for indices, row in zip(taps, (weights * 2**bits + 0.5).astype(np.int32)):
        total = total + pixels.take(indices, -1, mode="clip") * row
    return np.moveaxis((total >> bits).clip(0, 255).astype(np.uint8), -1, axis)


def crop_frame(pixels: np.ndarray, rule: dict[str, Any]) -> np.ndarray:
    """Limit the aspect ratio, resize, and return the central square."""
    crop, shorter = rule["crop"], min(pixels.shape[:2])
    top, left = (max(0, side - int(rule["max_aspect"] * shorter)) // 2 for side in pixels.shape[:2])
    pixels = pixels[top : pixels.shape[0] - top, left : pixels.shape[1] - left]
    for axis in (1, 0):
        size = pixels.shape[axis] * rule["short_side"] // shorter if "short_side" in rule else crop
        rounding = {"floor": math.floor, "ceil": math.ceil, "round": round}[rule["crop_rounding"]]
        start = rounding((size - crop) / 2)  # type: ignore[operator]
        pixels = resize_axis(pixels, axis, size, rule["antialias"]).take(
            start + np.arange(crop), axis
        )
    return pixels


def read_image(path: str, min_side: int) -> np.ndarray:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        _, frame, _ = next(decode_frames(path))
        if any(component.is_alpha for component in frame.format.components):
            raise ValueError("it has an alpha channel, which needs Pillow") from None
        return convert_frame(frame, 1)
    with Image.open(path) as image:
        if image.mode[0] in "IF":
            raise ValueError("it has more than 8 bits per pixel")
        image.draft(None, (min_side, min_side))
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright))[
        ..., :3
    ]


def read_input(path: str, rule: dict[str, Any]) -> np.ndarray:
    """Return one sample of the model's input: uint8 (T x) H x W x 3."""
    if "frames" not in rule:
        return crop_frame(read_image(path, 2 * rule.get("short_side", rule["crop"])), rule)
    indices = select_indices(np.array([time for time, *_ in decode_frames(path)]), rule).tolist()
    frames = {
        index: crop_frame(convert_frame(frame, aspect), rule)
        for index, (_, frame, aspect) in zip(range(max(indices) + 1), decode_frames(path))
        if index in indices
    }
    return np.stack([frames[index] for index in indices])


def predict_file(session: Any, path: str) -> dict[str, Any]:
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    pixels = read_input(path, metadata["preprocessing"])
    values = session.run(None, {"pixels": pixels[None]})[0][0].tolist()
    if metadata["label_type"] == "regression":
        return {"value": values[0]}
    scores = dict(sorted(zip(metadata["classes"], values), key=lambda pair: -pair[1]))
    if metadata["label_type"] == "multilabel":
        return {"labels": [name for name in scores if scores[name] > 0.5], "scores": scores}
    return {"label": next(iter(scores)), "scores": scores}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    model = onnxruntime.InferenceSession(__file__.removesuffix("_predict.py") + ".onnx")
    results = []
    for name in sys.argv[1:]:
        try:
            results.append({"input": name, **predict_file(model, name)})
        except Exception as error:
            results.append({"input": name, "error": str(error) or "it has no video frames"})
    print("[" + ",\n ".join(map(json.dumps, results)) + "]")
    sys.exit(2 if any("error" in result for result in results) else 0)
