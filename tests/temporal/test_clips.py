import random

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import SHARED, needs_shared

from ignite_tasks.temporal import RandAugment, SegmentClips, flow_labels
from ignite_tasks.temporal.flow import compute_direction_labels
from ignite_tasks.temporal.rand_augment import OPERATIONS, OperationParameters
from ignite_tasks.video import VideoFolder, read_frames
from ignite_tasks.video.motion import write_video

SHIFTS = [(2, 1), (1, 2), (-1, 2), (-2, 1), (-2, -1), (-1, -2), (1, -2), (2, -1)]


def build_dataset(split, **options):
    return SegmentClips(VideoFolder("unread"), split, **options)


def build_wave_image():
    y, x = np.mgrid[:224, :224]
    return np.round(128 + 50 * np.sin(x / 5) + 50 * np.sin(y / 7))


def stack_frames(*greys):
    return torch.from_numpy(np.stack(greys)).byte()[..., None].repeat(1, 1, 1, 3)


def generate_noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


@pytest.mark.parametrize(("label", "shift"), list(enumerate(SHIFTS, start=1)))
def test_flow_check_values(label, shift):
    moved = build_wave_image()
    moved[64:160, 64:160] = np.roll(moved, shift, axis=(1, 0))[64:160, 64:160]
    labels = flow_labels(stack_frames(build_wave_image(), moved)).view(14, 14)
    assert labels[5:9, 5:9].unique().tolist() == [label]
    assert labels[0, 0] == 0


def test_floor_keeps_noise_from_counting_as_motion():
    frames = stack_frames(
        build_wave_image(),
        build_wave_image() + np.random.default_rng(0).integers(-1, 2, (224, 224)),
    )
    assert flow_labels(frames).count_nonzero() > 150
    assert not flow_labels(frames, floor=0.1).any()


def test_direction_edges():
    assert compute_direction_labels(np.ones((1, 3, 2))).tolist() == [[0, 0, 0]]
    flow = np.array([[[0, 0], [0.009, 0], [0.011, 0], [1, -1e-20], [0, 1]]], np.float32)
    assert compute_direction_labels(flow).tolist() == [[0, 0, 1, 8, 3]]


def compute_reference_labels(model_input):
    red, green, blue = model_input.numpy()
    grey, labels = 128 * (0.299 * red + 0.587 * green + 0.114 * blue), []
    for pair in zip(grey, grey[1:]):
        flow = cv2.calcOpticalFlowFarneback(*pair, None, 0.5, 3, 15, 3, 5, 1.2, 0)
        dx, dy = flow.reshape(len(flow) // 16, 16, -1, 16, 2).mean((1, 3)).reshape(-1, 2).T
        length, angle = np.hypot(dx, dy), np.arctan2(dy, dx) % (2 * np.pi)
        moving = (length - length.min()) / np.ptp(length) >= 0.01
        labels.append(moving * (1 + angle // (np.pi / 4)))
    return np.stack(labels)


def assert_flow_is_of_the_final_frames(root, **options):
    dataset = SegmentClips(
        VideoFolder(root, 0), "train", rand_augment=RandAugment(1), flow_patch=16, **options
    )
    for index in range(len(dataset)):
        random.seed(index)
        clip, _, flow = dataset[index]
        (model_input,) = dataset.on_device(clip[None])[0]
        torch.testing.assert_close(model_input, (clip.permute(3, 0, 1, 2) / 255 - 0.5) / 0.5)
        assert (flow.numpy() == compute_reference_labels(model_input)).mean() > 0.99


@pytest.fixture
def video_directory(tmp_path):
    (tmp_path / "a").mkdir()
    texture = cv2.resize(generate_noise(10, 16, 3).numpy(), (128, 80))
    write_video(tmp_path / "a" / "0.mp4", (np.roll(texture, i, 1) for i in range(45)))
    return tmp_path


def test_flow_is_of_the_final_frames(video_directory):
    assert_flow_is_of_the_final_frames(video_directory, crop=64)
    assert len(SegmentClips(VideoFolder(video_directory), "train", crop=64)[0]) == 2


@needs_shared
def test_flow_of_real_clips(tmp_path):
    (tmp_path / "a").symlink_to(SHARED / "clips" / "ssv2")
    assert_flow_is_of_the_final_frames(tmp_path)


def test_evaluation_frames():
    assert build_dataset("val").frame_indices(45, 0) == [3, 8, 13, 19, 25, 30, 35, 41]
    views = build_dataset("val").for_test(clips=4, crops=3)
    assert len({tuple(views.frame_indices(45, view)) for view in range(12)}) == 4


@given(st.integers(1, 300), st.integers(1, 32), st.integers(1, 5), st.integers())
def test_frames_are_in_order_and_in_their_segments(count, frames, views, seed):
    random.seed(seed)
    tested = build_dataset("val", frames=frames).for_test(views, 1)
    drawn = [build_dataset("train", frames=frames).frame_indices(count, 0)]
    for indices in drawn + [tested.frame_indices(count, view) for view in range(views)]:
        edges = np.linspace(0, count - 1, frames + 1)
        assert indices == sorted(indices)
        assert 0 <= indices[0] <= indices[-1] < count
        assert (edges[:-1] - 0.501 < indices).all()
        assert (indices < edges[1:] + 0.501).all()


def test_training_reaches_both_ends_of_a_segment():
    random.seed(0)
    assert {build_dataset("train").frame_indices(45, 0)[1] for _ in range(200)} == set(range(6, 12))


@pytest.mark.parametrize("upright", [False, True])
def test_three_crops(upright):
    clip = generate_noise(1, 240, 427, 3)
    resized = torch.from_numpy(cv2.resize(clip[0].numpy(), (398, 224))).int()
    orient = (lambda frames: frames.transpose(1, 2)) if upright else (lambda frames: frames)
    for view, left in enumerate([0, 87, 174]):
        crop = orient(build_dataset("val").for_test().transform(orient(clip), view))
        assert (crop[0] - resized[:, left : left + 224]).abs().max() <= 2
    assert torch.equal(
        build_dataset("val").transform(clip, 0), build_dataset("val").for_test().transform(clip, 1)
    )


def test_centre_offset_rounds_up():
    columns = torch.arange(7).byte().view(1, 1, 7, 1).expand(1, 4, 7, 3)
    assert build_dataset("val", crop=4).transform(columns, 0)[0, 0, :, 0].tolist() == [2, 3, 4, 5]


def test_random_crops_reach_every_offset_and_never_mirror():
    random.seed(0)
    columns = torch.arange(6).byte().view(1, 1, 6, 1).expand(1, 4, 6, 3)
    dataset = build_dataset("train", crop=4, train_short_side=(4, 4))
    observed = {tuple(dataset.transform(columns, 0)[0, 0, :, 0].tolist()) for _ in range(50)}
    assert observed == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}
    assert build_dataset("train").train_short_side == (256, 320)


def test_views_show_their_own_frames_and_are_shuffled_only_on_request(video_directory):
    path, dataset = video_directory / "a" / "0.mp4", build_dataset("val", crop=80)
    views = dataset.for_test(clips=2)
    for view in (0, 1, 2, 3, 5, 0):
        frames = read_frames(path, views.frame_indices(45, view))
        assert torch.equal(views.load(path, view), frames[:, :, 24 * (view % 3) :][:, :, :80])
    random.seed(0)
    mixed = dataset.for_test(crops=1, shuffle_frames=True).load(path).flatten(1).tolist()
    ordered = dataset.load(path).flatten(1).tolist()
    assert mixed != ordered
    assert sorted(mixed) == sorted(ordered)


@given(st.integers(), st.floats(0, 20))
def test_rand_augment_treats_frames_alike_and_leaves_global_generators(seed, level):
    before = random.getstate(), np.random.get_state()[1].tolist()
    still = generate_noise(1, 12, 16, 3).repeat(3, 1, 1, 1)
    frames = RandAugment(1, level=level)(still, random.Random(seed))
    assert frames.shape == still.shape
    assert (frames == frames[0]).all()
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_rand_augment_draws():
    rng = random.Random(0)
    drawn = list(filter(None, (RandAugment().sample_operations(rng) for _ in range(2000))))
    assert 930 < len(drawn) < 1070
    assert len({name for steps in drawn for name, _ in steps}) == 15
    assert {(a.signed_strength, b.signed_strength) for (_, a), (_, b) in drawn} == {
        (1, 1),
        (-1, -1),
    }
    assert any(first == second for (first, _), (second, _) in drawn)


def test_operations_at_full_strength():
    pixels = generate_noise(20, 20, 3).numpy()

    def apply_operation(name, sign=1):
        parameters = OperationParameters(1.0, sign, Image.Resampling.BILINEAR)
        return np.asarray(OPERATIONS[name](Image.fromarray(pixels), parameters))

    assert (apply_operation("posterize") == pixels & 128).all()
    assert (apply_operation("solarize") == 255 - pixels).all()
    assert (apply_operation("solarize_add") == pixels + 110 * (pixels < 128)).all()
    assert np.abs(apply_operation("brightness", -1) - 0.1 * pixels).max() <= 1
    assert (apply_operation("translate_x")[:, :11] == pixels[:, 9:]).all()
    assert (apply_operation("translate_y", -1)[9:] == pixels[:11]).all()
    assert (apply_operation("translate_y", -1)[:9] == 128).all()
    assert (apply_operation("shear_x")[19, 14:] == 128).all()
    assert (apply_operation("shear_y")[14:, 19] == 128).all()
    assert (apply_operation("rotate")[0, 0] == 128).all()
