"""Video files with plain PyAV."""

import multiprocessing
from pathlib import Path

import av
import numpy as np

SHORT_SIDE = 288


def seek_and_decode(path: Path, indices: list[int]) -> np.ndarray:
    """One seek to the keyframe before the first index, and only requested frames converted."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        step, origin = 1 / (stream.average_rate * stream.time_base), stream.start_time or 0
        container.seek(origin + int(indices[0] * step), stream=stream)
        converter, frames = av.video.reformatter.VideoReformatter(), []
        for frame in container.decode(stream):
            if round((frame.pts - origin) / step) >= indices[len(frames)]:
                frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
                if len(frames) == len(indices):
                    break
        return np.stack(frames)


def read_header_frame_count(path: Path) -> int:
    with av.open(str(path)) as container:
        return container.streams.video[0].frames


def write_mpeg4(source: Path, target: Path) -> None:
    """The form that GloRe's authors advise."""
    with av.open(str(source)) as original, av.open(str(target), "w") as copy:
        video = original.streams.video[0]
        sides = video.codec_context.width, video.codec_context.height
        scale = min(1, SHORT_SIDE / min(sides))
        width, height = (round(side * scale / 2) * 2 for side in sides)
        stream = copy.add_stream("mpeg4", 30, {"g": "12", "b": "512k"}, width=width, height=height)
        converter = av.video.reformatter.VideoReformatter()
        for index, frame in enumerate(original.decode(video)):
            frame = converter.reformat(frame, width, height, "yuv420p")
            frame.pts, frame.time_base = index, 1 / stream.codec_context.framerate
            frame.pict_type = av.video.frame.PictureType.NONE
            copy.mux(stream.encode(frame))
        copy.mux(stream.encode())


def prepare(source: str, target: str) -> None:
    Path(target).mkdir()
    for path in Path(source).glob("*.txt"):
        (Path(target) / path.name).write_bytes(path.read_bytes())
    videos = [path for path in Path(source).iterdir() if path.suffix != ".txt"]
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.starmap(write_mpeg4, [(path, Path(target) / path.name) for path in videos], 1)
