import colorsys
import shutil
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    EXPERIMENTS,
    SHARED,
    needs_shared,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_training,
)

from ignite_tasks.video import clip_datasets, frame_count, motion_clips, read_frames
from ignite_tasks.video.augment import shift_hls
from ignite_tasks.video.motion import write_video
from ignite_tasks.video.sampling import compute_clip_indices, compute_view_start, sample_clip_start

DEMO = EXPERIMENTS / "demo.py"


@pytest.mark.parametrize(
    ("count", "starts"),
    [
        (300, [122]),
        (300, [33, 122, 211]),
        (300, list(range(0, 244, 27))),
        (250, [0, 21, 42, 64, 85, 107, 128, 150, 171, 193]),
    ],
)
def test_published_view_starts(count, starts):
    assert [
        compute_view_start(count, 57, view, len(starts)) for view in range(len(starts))
    ] == starts


@given(st.integers(1, 400), st.integers(1, 16), st.integers(1, 8), st.integers(1, 10))
def test_clips_lie_inside_the_video_and_a_short_one_is_spanned(count, frames, stride, views):
    span = (frames - 1) * stride + 1
    for view in range(views):
        indices = compute_clip_indices(
            count, frames, stride, compute_view_start(count, span, view, views)
        )
        assert len(indices) == frames
        assert indices == sorted(indices)
        assert 0 <= indices[0] <= indices[-1] < count
        assert indices[-1] - indices[0] + 1 == min(span, count)


def test_the_last_training_start_is_drawn():
    assert {sample_clip_start(59, 57) for _ in range(200)} == {0, 1, 2}


@given(st.tuples(*[st.integers(0, 255)] * 3), st.tuples(*[st.integers(-35, 35)] * 3))
def test_color_offsets_match_colorsys_and_hue_wraps(rgb, offsets):
    hue, lightness, saturation = colorsys.rgb_to_hls(*np.divide(rgb, 255))
    rest = np.clip(np.add([lightness, saturation], np.divide(offsets[1:], 255)), 0, 1)
    expected = np.multiply(colorsys.hls_to_rgb((hue + offsets[0] / 180) % 1, *rest), 255)
    shifted = shift_hls(torch.tensor(rgb).float().view(1, 1, 1, 1, 3), torch.tensor([offsets]))
    assert shifted.flatten().tolist() == pytest.approx(expected, abs=0.01)


def test_a_one_frame_video_gives_a_full_normalized_clip(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        write_video(
            tmp_path / split / f"a/{split}.mp4", [np.full((20, 30, 3), (200, 117, 20), np.uint8)]
        )
    _, val_set = clip_datasets(tmp_path, crop=16)
    (clips,) = val_set.on_device(val_set[0][0][None])
    assert clips.shape == (1, 3, 8, 16, 16)
    assert clips.mean((0, 2, 3, 4)).tolist() == pytest.approx([1.269, 0, -1.403], abs=0.06)


def test_the_demo_learns_motion_and_its_copy_evaluates_and_predicts(tmp_path):
    shutil.copytree(motion_clips(), tmp_path / "data")
    run = run_training(DEMO, "-l", 1, cwd=tmp_path, data="data", epoch=6).run
    assert read_log(run)[-1]["val/main/accuracy"] >= 0.9
    assert (run / "inputs.png").exists()
    run = run.rename(tmp_path / "moved")
    scores = read_json(run_command("evaluate", run, "-g", -1, cwd=run).run)
    assert scores["top1"] >= 0.9
    assert scores["videos"] == 64

    inputs = (tmp_path / "data/val/left").rename(tmp_path / "inputs")
    shutil.rmtree(tmp_path / "data")
    (inputs / "000.mp4").write_text("broken")
    (tmp_path / "out").write_text(
        run_command("predict", run, inputs, "--json", cwd=run, status=2).stdout
    )
    first, *rest = read_json(tmp_path / "out")
    assert "error" in first
    assert [prediction["label"] for prediction in rest].count("left") >= 13
    run_command("export", run, "exported.pt", cwd=tmp_path)
    exported = read_checkpoint(tmp_path, "exported.pt")
    assert exported["classes"] == ["down", "left", "right", "up"]
    assert exported["state_dict"]["classifier.bias"].equal(
        read_checkpoint(run, "best.pt")["network.classifier.bias"]
    )


GREYS = """
import torch
from ignite_tasks import video

video.frame_count("data/train/dark/1.mp4")  # the parent has decoded before it forks

class Check(torch.nn.Linear):
    def forward(self, clips, labels):
        agree = (clips.mean((1, 2, 3, 4)) > 0) == labels
        fractions = {"agree": agree.float().mean(), "light": labels.float().mean()}
        return {"loss": self.bias.square(), **fractions}

batchsize = 4
epoch = 2
dataset = video.clip_datasets("data", crop=8)
model = Check(1, 1)
optimizer = torch.optim.SGD(model.parameters())
"""


def test_a_corrupt_video_is_replaced_with_its_label_but_never_in_evaluation(tmp_path):
    for split in ("train", "val"):
        for name, grey in (("dark", 10), ("light", 245)):
            (directory := tmp_path / "data" / split / name).mkdir(parents=True)
            for number in range(2):
                write_video(
                    directory / f"{number}.mp4", [np.full((16, 16, 3), grey, np.uint8)] * len(split)
                )
        (tmp_path / "data" / split / "dark/0.mp4").write_text(f"broken {split}")
    (tmp_path / "greys.py").write_text(GREYS)
    result = run_training("greys.py", "-l", 2, cwd=tmp_path)
    assert result.stderr.count("train/dark/0.mp4") == result.stderr.count("val/dark/0.mp4") == 1
    for entry in read_log(result.run):
        assert entry["main/bad_samples"] >= 1 == entry["val/bad_samples"] == entry["main/agree"]
        assert entry["val/main/light"] == pytest.approx(2 / 3)
    for number in range(2, 14):
        (tmp_path / f"data/train/dark/{number}.mp4").touch()
        shutil.copy(directory / "0.mp4", tmp_path / f"data/train/light/{number}.mp4")
    assert "cannot be read" in run_training("greys.py", cwd=tmp_path, status=2).stderr


def test_prepare_repeats_refuses_and_names_what_it_cannot_read(tmp_path):
    (directory := tmp_path / "src/a").mkdir(parents=True)
    frames = [np.full((400, 600, 3), 8 * index, np.uint8) for index in range(30)]
    write_video(directory / "1.avi", frames)
    (directory / "2.mp4").write_text("broken")
    (tmp_path / "src/train.txt").write_text(f"{directory}/1.avi 0")
    before = {path: path.stat().st_mtime_ns for path in directory.parent.rglob("*")}
    assert "src/a/2.mp4" in run_command("prepare", "src", "dst", cwd=tmp_path).stderr
    copy = read_frames(tmp_path / "dst/a/1.mp4", range(30))
    assert copy.shape == (30, 288, 432, 3)
    assert copy.float().mean((1, 2, 3)).tolist() == pytest.approx(range(0, 240, 8), abs=4)
    assert clip_datasets(tmp_path / "dst")[0].describe(0) == str(tmp_path / "dst/a/1.mp4")
    assert (
        "0 files written, 2 up to date" in run_command("prepare", "src", "dst", cwd=tmp_path).stdout
    )
    assert "overlap" in run_command("prepare", "src", "src/fast", cwd=tmp_path, status=2).stderr
    assert "other files" in run_command("prepare", "dst", "src", cwd=tmp_path, status=2).stderr
    assert {path: path.stat().st_mtime_ns for path in directory.parent.rglob("*")} == before
    shutil.copy(directory / "1.avi", directory / "1.mkv")
    assert "would both be" in run_command("prepare", "src", "dst", cwd=tmp_path, status=2).stderr


@needs_shared
def test_every_real_file_is_prepared_frame_for_frame_and_trains(tmp_path):
    assert " 0 unreadable" in run_command("prepare", SHARED / "clips", "dst", cwd=tmp_path).stdout
    for path in SHARED.glob("clips/*/*"):
        copy = tmp_path / "dst" / path.parent.name / f"{path.stem}.mp4"
        assert frame_count(copy) == (count := frame_count(path))
        original, prepared = (read_frames(file, [count // 2]).float() for file in (path, copy))
        sizes = [
            (frame.shape[1] // 8 or 1, frame.shape[2] // 8 or 1) for frame in (original, prepared)
        ]
        assert sizes[0][0] / sizes[0][1] == pytest.approx(sizes[1][0] / sizes[1][1], rel=0.05)
        pooled = [
            torch.nn.functional.adaptive_avg_pool2d(f.movedim(3, 1), sizes[1])
            for f in (original, prepared)
        ]
        assert (pooled[0] - pooled[1]).abs().mean() < 5, path
    result = run_training(DEMO, cwd=tmp_path, data=SHARED / "clips", epoch=1, precise_bn=1)
    assert not any("bad_samples" in key for key in read_log(result.run)[0])


@needs_shared
@pytest.mark.slow
def test_the_demo_learns_real_actions(tmp_path):
    runs = [
        run_training(DEMO, cwd=tmp_path, data=SHARED / "actions", epoch=30, seed=n).run
        for n in range(3)
    ]
    assert statistics.median(read_log(run)[-1]["val/main/accuracy"] for run in runs) >= 0.5


@pytest.mark.slow
def test_memory_and_open_files_stay_flat(tmp_path):
    shutil.copy(DEMO, tmp_path)
    (tmp_path / "watched.py").write_text(
        """
import psutil
from demo import *
def measure(trainer):
    processes = [psutil.Process(), *psutil.Process().children()]
    trainer.observation["megabytes"] = sum(p.memory_full_info().uss for p in processes) / 2**20
    trainer.observation["files"] = sum(p.num_fds() for p in processes)
extension = [*extension, (measure, (1, "epoch"))]
"""
    )
    log = read_log(run_training("watched.py", "-l", 1, cwd=tmp_path, epoch=50).run)
    for key, tolerance in (("megabytes", 30), ("files", 4)):
        early, late = (statistics.median(e[key] for e in part) for part in (log[10:20], log[40:]))
        print(key, early, late)
        assert late <= early + tolerance
