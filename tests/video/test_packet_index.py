"""Random access through an MP4's sample table, against PyAV's sequential decode."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, needs_shared

from ignite_tasks.video import decode, frame_count, open_video, packet_index, read_frames
from ignite_tasks.video.encode import transcode_video

FRAME_COUNT = 61
X264 = {"x264-params": "keyint=12:bframes=3:b-adapt=0:open-gop=1"}
X265 = {"x265-params": "keyint=12:min-keyint=12:log-level=0", "preset": "ultrafast"}
FORMS = {  # the codec, its options and the muxer's
    "version_0_1_0.mp4": ("mpeg4", {"g": "24", "bf": "7", "qmin": "6", "qmax": "6"}, {}),
    "open_gop.mov": ("libx264", X264, {"movflags": "faststart"}),
    "negative_offsets.mp4": ("libx264", X264, {"movflags": "negative_cts_offsets"}),
    "no_edit_list.mp4": ("libx264", X264, {"use_editlist": "0"}),
    "hevc.mp4": ("libx265", X265, {}),
    "fragmented.mp4": ("libx264", X264, {"movflags": "frag_keyframe"}),
}


def encode_texture(path, codec, options, muxer_options):
    """The video is the second track, and its frame rate varies."""
    texture = np.random.default_rng(0).integers(0, 255, (8, 12, 3), np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    with av.open(path, "w", container_options=muxer_options) as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        stream = container.add_stream(codec, 25, options, width=96, height=64)
        stream.codec_context.time_base = Fraction(1, 100)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 20000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux([*audio.encode(silence), *audio.encode()])
        for index in range(FRAME_COUNT):
            frame = av.VideoFrame.from_ndarray(np.roll(texture, index, 1))
            frame.pts, frame.time_base = 4 * index + index % 3, Fraction(1, 100)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def decode_sequentially(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        images = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
        return images, np.array([frame.time for frame in frames])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forms")
    for name, form in FORMS.items():
        encode_texture(directory / name, *form)
    transcode_video(directory / "open_gop.mov", directory / "prepared.mp4", 0)
    return {path.name: (path, *decode_sequentially(path)) for path in directory.iterdir()}


@pytest.mark.parametrize("name", [*FORMS, "prepared.mp4"])
@given(indices=st.lists(st.integers(0, FRAME_COUNT - 1), min_size=1, max_size=8))
def test_any_frames_are_exact_without_a_pass_over_the_file(files, name, indices):
    path, images, times = files[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(decode, "decode_timed_frames")
        if name != "fragmented.mp4":
            patch.delattr(packet_index, "DemuxedIndex")
        with open_video(path) as video:
            assert video.times == pytest.approx(times - times[0])
            assert np.array_equal(video.read(indices), images[indices])


@pytest.mark.parametrize("name", ["open_gop.mov", "prepared.mp4"])
def test_sequential_frames_match_the_index(files, name):
    path, images, _ = files[name]
    with open_video(path) as video:
        assert np.array_equal([f.to_ndarray(format="rgb24") for f in video.frames()], images)


def write_modified_copy(source, target, box, offset, value):
    """Overwrite a 32-bit field of the video track's `box`; `offset` counts from its type."""
    content = bytearray(source.read_bytes())
    struct.pack_into(">I", content, content.rindex(box) + offset, value)
    target.write_bytes(content)
    return target


@pytest.mark.parametrize("name", ["version_0_1_0.mp4", "no_edit_list.mp4", "prepared.mp4"])
def test_a_false_keyframe_in_the_header_is_not_trusted(files, tmp_path, name):
    path, images, _ = files[name]
    for number in (2, 6):  # replaces the second keyframe's 1-based position
        copy = write_modified_copy(path, tmp_path / "a.mp4", b"stss", 16, number)
        for index in range(14):
            assert np.array_equal(read_frames(copy, [index])[0], images[index])


def test_an_edit_list_hides_the_last_frames(files, tmp_path):
    path = files["prepared.mp4"][0]
    content = path.read_bytes()
    (duration,) = struct.unpack_from(">I", content, content.rindex(b"elst") + 12)
    copy = write_modified_copy(path, tmp_path / "a.mp4", b"elst", 12, duration * 9 // 10)
    images, _ = decode_sequentially(copy)
    assert frame_count(copy) == len(images) < FRAME_COUNT
    assert np.array_equal(read_frames(copy, [len(images) - 1, 3]), images[[-1, 3]])


@pytest.mark.parametrize(
    ("rate", "width", "height"), [(Fraction(1, 5), 33, 17), (Fraction(240), 4096, 16), (13, 1, 1)]
)
def test_any_rate_and_size_is_prepared(tmp_path, rate, width, height):
    with av.open(source := tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("png", rate, width=width, height=height, pix_fmt="rgb24")
        for index in range(15):
            image = np.full((height, width, 3), 16 * index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    transcode_video(source, tmp_path / "b.mp4", 0)
    with open_video(tmp_path / "b.mp4") as video:
        assert video.times == pytest.approx(np.arange(15) / float(rate))
        clip = video.read([14, 3])
    assert clip.shape == (2, height, width, 3)
    assert clip.float().mean((1, 2, 3)).tolist() == pytest.approx([224, 48], abs=4)


@needs_shared
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_packed_b_frames_are_exact_in_other_containers(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    original = SHARED / "clips/hmdb51/TrumanShow_wave_f_nm_np1_fr_med_26.avi"
    with av.open(original) as source, av.open(path, "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(p for p in source.demux(video=0) if p.size):
            packet.stream, packet.pts, packet.dts = stream, index, index
            copy.mux(packet)
    images, _ = decode_sequentially(path)
    assert np.array_equal(read_frames(path, range(0, 48, 5)), images[::5])
