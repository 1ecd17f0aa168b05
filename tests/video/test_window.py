"""Training clips that convert only their crop, against `transform` on whole frames."""

import random
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ignite_tasks.video import ClipDataset, VideoFolder, augment, read_frames
from ignite_tasks.video.encode import transcode_video

HEIGHT, WIDTH, FRAME_COUNT = 240, 322, 3  # a clip of 4 frames repeats one
TAGS = {
    "plain": {},
    "bt709": {"colorspace": 1},
    "wide_pixels": {"sample_aspect_ratio": Fraction(4, 3)},
    "full_range": {"color_range": 2},
    "rotated": {},
}


def encode_images(path, images, tags, degrees=0):
    with av.open(path, "w") as container:
        options = {"crf": "5", "preset": "ultrafast"}
        stream = container.add_stream("libx264", 25, options, width=WIDTH, height=HEIGHT)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if degrees:
            stream.set_display_rotation(degrees)
        for image in images:
            frame = av.VideoFrame.from_ndarray(image).reformat(
                format="yuv420p",
                dst_colorspace=tags.get("colorspace"),
                dst_color_range=tags.get("color_range"),
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("windows")
    (directory / "a").mkdir()
    # Red encodes x, green encodes y, and blue encodes the frame's index.
    y, x = np.mgrid[0 : 255 : HEIGHT * 1j, 0 : 255 : WIDTH * 1j]
    images = [
        np.dstack([x, y, np.full_like(x, 40 + 80 * i)]).astype("u1") for i in range(FRAME_COUNT)
    ]
    for name, tags in TAGS.items():
        encode_images(directory / f"a/{name}.mp4", images, tags, 90 * (name == "rotated"))
    return directory


def load_both_ways(dataset, path, seed):
    random.seed(seed)
    actual, state = dataset.load(path), random.getstate()
    random.seed(seed)
    expected = dataset.transform(read_frames(path, dataset.frame_indices(FRAME_COUNT, 0)), 0)
    assert random.getstate() == state
    assert actual.shape == expected.shape
    return actual.float(), expected.float()


@pytest.mark.parametrize("name", ["plain", "bt709", "wide_pixels"])
@given(crop=st.sampled_from([64, 111, 158, 176, 224]), seed=st.integers(0, 2**32))
def test_a_crop_shows_the_window_that_transform_draws(directory, name, crop, seed):
    dataset = ClipDataset(VideoFolder(directory, 0), "train", frames=4, crop=crop)
    actual, expected = load_both_ways(dataset, directory / f"a/{name}.mp4", seed)
    # A level is about one pixel. Rounding the window and the colors accounts for a few levels.
    assert (actual - expected).abs().mean() < 2
    assert (actual - expected).abs().max() < 10


@pytest.mark.parametrize("name", ["full_range", "rotated"])
def test_other_frames_take_the_general_path(directory, name):
    dataset = ClipDataset(VideoFolder(directory, 0), "train", frames=4)
    assert torch.equal(*load_both_ways(dataset, directory / f"a/{name}.mp4", 0))


def test_plain_frames_are_never_converted_whole(directory, monkeypatch):
    monkeypatch.delattr(augment.VideoFile, "convert_frames")
    dataset = ClipDataset(VideoFolder(directory, 0), "train")
    assert dataset.load(directory / "a/plain.mp4").shape == (8, 224, 224, 3)


def test_an_overriding_transform_receives_whole_frames(directory):
    class WholeFrames(ClipDataset):
        def transform(self, clip, view):
            return clip

    path = directory / "a/plain.mp4"
    clip = WholeFrames(VideoFolder(directory, 0), "train", FRAME_COUNT, 1).load(path)
    assert torch.equal(clip, read_frames(path, range(FRAME_COUNT)))


@pytest.mark.parametrize("crop", [96, 192])
def test_a_crop_is_as_sharp_as_that_of_transform(directory, tmp_path, crop):
    noise = np.random.default_rng(0).integers(40, 216, (FRAME_COUNT, HEIGHT, WIDTH, 1), np.uint8)
    path = encode_images(tmp_path / "noise.mp4", noise.repeat(3, -1), {})
    dataset = ClipDataset(VideoFolder(directory, 0), "train", frames=4, crop=crop)
    deviations = [[c.std() for c in load_both_ways(dataset, path, seed)] for seed in range(10)]
    actual, expected = np.mean(deviations, 0)
    assert actual == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("short_side", [0, 120])
@pytest.mark.parametrize("name", TAGS)
def test_a_prepared_copy_keeps_the_colors(directory, tmp_path, name, short_side):
    transcode_video(path := directory / f"a/{name}.mp4", copy := tmp_path / "a.mp4", short_side)
    original, prepared = (
        torch.nn.functional.adaptive_avg_pool2d(read_frames(file, [0, 2]).movedim(3, 1).float(), 10)
        for file in (path, copy)
    )
    assert (original - prepared).abs().mean() < 2.5
