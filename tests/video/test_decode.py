import random

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, needs_shared

from ignite_tasks.data import BadSample
from ignite_tasks.video import decode, frame_count, read_frames
from ignite_tasks.video.motion import write_video

REAL_CLIPS = sorted(SHARED.glob("clips/*/*"))


def decode_sequentially(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        width = round(stream.codec_context.width * float(stream.sample_aspect_ratio or 1))
        return [
            np.rot90(frame.to_ndarray(format="rgb24", width=width), frame.rotation // 90)
            for frame in container.decode(video=0)
        ]


def generate_drifting_frames(count):
    texture = np.random.default_rng(0).integers(0, 255, (8, 12, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)
    return [np.roll(texture, index, 1) for index in range(count)]


@needs_shared
@pytest.mark.parametrize("path", REAL_CLIPS, ids=lambda path: path.name)
def test_real_files_equal_a_sequential_decode(path):
    expected, rng = decode_sequentially(path), random.Random(0)
    assert frame_count(path) == len(expected)
    for indices in (rng.choices(range(len(expected)), k=6), [len(expected) - 1, 0, 0]):
        assert np.array_equal(read_frames(path, indices), [expected[i] for i in indices])


@pytest.fixture(scope="module")
def encodings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encodings")
    forms = {
        "pyramid.mp4": "keyint=20:bframes=5:b-adapt=0",
        "open.mkv": "keyint=12:bframes=3:b-adapt=0:open-gop=1",
        "plain.avi": "keyint=9",
    }
    for name, parameters in forms.items():
        write_video(directory / name, generate_drifting_frames(60), **{"x264-params": parameters})
    # A cut without re-encoding: an edit list hides the frames before the new start.
    with av.open(directory / "pyramid.mp4") as source, av.open(directory / "cut.mp4", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                shift = 7 * packet.duration
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift,
                    packet.dts - shift,
                    stream,
                )
                cut.mux(packet)
    return {path: decode_sequentially(path) for path in sorted(directory.iterdir())}


@given(data=st.data())
def test_any_indices_equal_a_sequential_decode(encodings, data):
    for path, expected in encodings.items():
        indices = data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=8))
        assert frame_count(path) == len(expected)
        assert np.array_equal(read_frames(path, indices), [expected[i] for i in indices])


def test_files_too_large_to_hold_read_alike(encodings, monkeypatch):
    monkeypatch.setattr(decode, "MAX_CACHED_BYTES", 0)
    for path, expected in encodings.items():
        assert frame_count(path) == len(expected)
        assert np.array_equal(read_frames(path, [50, 3]), [expected[50], expected[3]])


def test_metadata_need_not_be_utf8(tmp_path):
    write_video(path := tmp_path / "old.avi", generate_drifting_frames(5))
    expected, content = decode_sequentially(path), path.read_bytes()
    assert b"Lavf" in content  # the muxer's name
    path.write_bytes(content.replace(b"Lavf", "Lärm".encode("latin-1")))
    assert np.array_equal(read_frames(path, range(5)), expected)


def test_an_index_past_the_end_names_the_count(encodings):
    with pytest.raises(IndexError, match="has 60 frames"):
        read_frames(list(encodings)[-1], [60])


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>" * 100])
def test_a_file_that_is_no_video_is_named(tmp_path, content):
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(BadSample, match="bad.mp4"):
        frame_count(tmp_path / "bad.mp4")
