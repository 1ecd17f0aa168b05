"""Frames as a player shows them, from the original file and from its prepared copy."""

from fractions import Fraction

import av
import numpy as np
import pytest

from ignite_tasks.cli import main
from ignite_tasks.core.errors import BadSample, UserError
from ignite_tasks.video import Video, clip_datasets, frame_count, open_video, read_frames
from ignite_tasks.video.encode import transcode_video

COLORS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 60]]], np.uint8)
IMAGE = COLORS.repeat(16, 0).repeat(32, 1)


def encode_video(path, frames, configure_stream=None, times=None, codec="libx264", **options):
    """`frames` are RGB arrays or VideoFrames, and `times` are in milliseconds."""
    frames = [av.VideoFrame.from_ndarray(f) if isinstance(f, np.ndarray) else f for f in frames]
    with av.open(str(path), "w", container_options=options.pop("muxer", {})) as container:
        stream = container.add_stream(codec, 25, {"crf": "5"} | options)
        stream.codec_context.width, stream.codec_context.height = frames[0].width, frames[0].height
        stream.codec_context.time_base = Fraction(1, 1000)
        if configure_stream:
            configure_stream(stream)
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = times[index] if times else 40 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def assert_displayed(path, expected, tolerance=5):
    transcode_video(path, copy := path.with_name("copy.mp4"), 0)
    for file in (path, copy):
        (actual,) = read_frames(file, [0]).numpy()
        assert actual.shape == expected.shape
        assert np.abs(actual.astype(int) - expected).mean() < tolerance


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_rotated_video_is_upright(tmp_path, degrees, hflip, vflip):
    def configure_stream(stream):
        stream.set_display_rotation(degrees, hflip=hflip, vflip=vflip)

    # FFmpeg defines the matrix as a counter-clockwise rotation, followed by the flips.
    expected = np.rot90(IMAGE, degrees // 90)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    assert_displayed(encode_video(tmp_path / "a.mp4", [IMAGE] * 2, configure_stream), expected)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
def test_wide_pixels_are_stretched(tmp_path, suffix):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = encode_video(tmp_path / f"a{suffix}", [IMAGE] * 30, configure_stream)
    assert_displayed(path, IMAGE.repeat(2, 1), 8)  # interpolation blurs the edges


def encode_planes(path, planes, pixel_format, **tags):
    def configure_stream(stream):
        stream.codec_context.pix_fmt = pixel_format
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(planes), pixel_format)
    for name, value in tags.items():
        setattr(frame, name, value)
    return encode_video(path, [frame], configure_stream)


@pytest.mark.parametrize("is_full_range", [False, True])
def test_ycgco(tmp_path, is_full_range):
    matrix = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
    gains, offsets = (1, 0) if is_full_range else (219 / 255, 16)
    planes = (IMAGE * gains) @ matrix.T + [offsets, 128, 128]
    planes = planes.round().astype(np.uint8).transpose(2, 0, 1)
    tags = {"colorspace": 8, "color_range": 2 if is_full_range else 1}
    assert_displayed(encode_planes(tmp_path / "a.mp4", planes, "yuv444p", **tags), IMAGE)


def test_pq_is_tone_mapped_to_its_sdr_source(tmp_path):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    luminance = (IMAGE / 255) ** 2.4 @ np.transpose(to_bt2020) * 203 / 10_000
    power = luminance**0.1593017578125
    signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luma = signal @ [0.2627, 0.6780, 0.0593]
    chroma = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    planes = np.stack([16 + 219 * luma, *(128 + 224 * c for c in chroma)]).round().astype(np.uint8)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16, "color_range": 1}
    assert_displayed(encode_planes(tmp_path / "a.mp4", planes, "yuv444p", **tags), IMAGE, 12)


def test_cover_art_is_not_the_video(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        cover = container.add_stream("png", width=8, height=8, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic
        stream = container.add_stream("libx264", 25, width=64, height=32)
        for output, image in [(cover, IMAGE[:8, :8].copy()), *[(stream, IMAGE)] * 5]:
            container.mux(output.encode(av.VideoFrame.from_ndarray(image)))
        container.mux([*cover.encode(), *stream.encode()])
    # FFmpeg writes the metadata after the tracks. Other muxers write it first.
    content = (tmp_path / "a.mp4").read_bytes()
    track, metadata = content.index(b"trak") - 4, content.rindex(b"udta") - 4
    (tmp_path / "a.mp4").write_bytes(content[:track] + content[metadata:] + content[track:metadata])
    with av.open(tmp_path / "a.mp4") as container:
        assert container.streams.video[0].codec_context.width == 8
    assert read_frames(tmp_path / "a.mp4", range(5)).shape == (5, 32, 64, 3)


def generate_ramp(count):
    """Frame i has the gray level 2 i."""
    return [np.full((32, 32, 3), 2 * index, np.uint8) for index in range(count)]


def get_indices(clip):
    return (clip.float().mean((1, 2, 3)) / 2).tolist()


@pytest.mark.parametrize("damage", ["truncated", "length", "payload"])
def test_a_damaged_file_gives_its_intact_frames(tmp_path, capsys, damage):
    (tmp_path / "a").mkdir()
    path = encode_video(
        tmp_path / "a/1.mp4", generate_ramp(40), g="1", muxer={"movflags": "faststart"}
    )
    with av.open(path) as container:
        packet = list(container.demux(video=0))[20]
    content = bytearray(path.read_bytes())
    start = packet.pos + {"truncated": 6, "length": 0, "payload": 5}[damage]
    end = len(content) if damage == "truncated" else packet.pos + packet.size
    content[start:end] = b"" if damage == "truncated" else bytes(end - start)
    path.write_bytes(content)
    expected = {
        "truncated": [*range(20)],
        "length": [*range(20), *range(21, 40)],
        "payload": [*range(20), 19, *range(21, 40)],
    }[damage]
    assert get_indices(read_frames(path, range(frame_count(path)))) == pytest.approx(
        expected, abs=0.6
    )
    assert main(["inspect", str(tmp_path), "--verify-decode"]) == 2
    assert "1.mp4: 1 damaged packets" in capsys.readouterr().out


def test_a_variable_rate_keeps_its_times(tmp_path):
    times = [*range(0, 1000, 20), *range(1000, 4001, 100)]
    frames = [np.full((32, 32, 3), time // 20, np.uint8) for time in times]
    transcode_video(encode_video(tmp_path / "a.mp4", frames, times=times), tmp_path / "b.mp4", 0)
    for path in (tmp_path / "a.mp4", tmp_path / "b.mp4"):
        with open_video(path) as file:
            assert file.times * 1000 == pytest.approx(times, abs=3)
        with Video(path) as video:
            seconds = [frame.to_ndarray(format="rgb24").mean() / 50 for frame in video.frames()]
            assert seconds == pytest.approx(np.arange(video.count) / video.rate, abs=0.15)


def load_clips(root, text, **options):
    (root / "val.csv").write_text(text)
    return clip_datasets(root, crop=16, **options)[1]


@pytest.mark.parametrize(("fps", "step"), [(None, 4), (25, 4), (12.5, 8), (50, 2)])
def test_stride_counts_frames_at_fps(tmp_path, fps, step):
    encode_video(tmp_path / "a.mp4", generate_ramp(100))
    clip, _ = load_clips(tmp_path, "a.mp4,0", frames=4, stride=4, fps=fps)[0]
    assert np.diff(get_indices(clip)) == pytest.approx([step] * 3, abs=0.6)


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("path,label,start,end\nAbCdEfGhIjK.mp4,a,1,2", 25, 49),
        ("path,label,start_ms,end_ms\nAbCdEfGhIjK.mp4,a,3000,9000", 75, 99),
        ("path,label,start_frame,end_frame\nAbCdEfGhIjK.mp4,a,10,20", 10, 19),
        ("a,AbCdEfGhIjK,2,4,val", 50, 99),
        ("a,AbCdEfGhIjK,100,104,val", 0, 99),  # the file is trimmed already
    ],
)
def test_clips_lie_inside_their_segment(tmp_path, text, first, last):
    encode_video(tmp_path / "AbCdEfGhIjK.mp4", generate_ramp(100))
    dataset = load_clips(tmp_path, text, frames=2, stride=200)
    for clip, _ in (dataset[0], dataset.with_views(2)[1]):
        assert get_indices(clip) == pytest.approx([first, last], abs=0.6)


def test_a_segment_after_the_end_is_a_bad_sample(tmp_path):
    encode_video(tmp_path / "a.mp4", generate_ramp(5))
    with pytest.raises(BadSample, match="no frame between start=8 and end=9"):
        load_clips(tmp_path, "path,label,start,end\na.mp4,a,8,9")[0]


def test_frames_have_no_rate(tmp_path):
    (tmp_path / "a/1").mkdir(parents=True)
    av.VideoFrame.from_ndarray(IMAGE).to_image().save(tmp_path / "a/1/1.png")
    with pytest.raises(UserError, match="has no frame rate"):
        load_clips(tmp_path, "a/1 1 0", fps=30)[0]


def test_a_frame_list_names_video_files_only_if_its_counts_match(tmp_path):
    encode_video(tmp_path / "a.mp4", generate_ramp(30))
    assert load_clips(tmp_path, "a 30 2").records.labels.tolist() == [2]
    with pytest.raises(UserError, match="not the frame count of a.mp4.*column_map"):
        len(load_clips(tmp_path, "a 2 30"))
