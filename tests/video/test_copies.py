"""`prepare` and `features` follow their sources, and remove only their own files."""

import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from ignite_tasks.captioning.extraction import videos_by_id, write_features
from ignite_tasks.core.errors import UserError
from ignite_tasks.video import frame_count, prepare
from ignite_tasks.video.manifest import MANIFEST_FILE
from ignite_tasks.video.motion import write_video


def write_clip(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, [np.zeros((16, 16, 3), np.uint8)] * count)
    os.utime(path, (1e9, 1e9))  # a replaced file may have the same time


@pytest.fixture
def source(tmp_path):
    for count, name in enumerate(["hop/a", "hop/b", "wave/c", "sit/d"], start=1):
        write_clip(tmp_path / f"source/{name}.mp4", count)
    return tmp_path / "source"


def modify_source(source):
    (source / "hop/a.mp4").rename(source / "wave/a.mp4")
    write_clip(source / "hop/b.mp4", 9)
    (source / "sit/d.mp4").unlink()


def prepare_copy(source):
    return prepare.prepare_dataset(source, source.with_name("copy"), 0, 2)


def count_frames(root):
    return {str(path.relative_to(root)): frame_count(path) for path in root.glob("*/*.mp4")}


def test_prepare_follows_moved_replaced_and_deleted_sources(source, capsys):
    prepare_copy(source)
    write_clip((copy := source.with_name("copy")) / "hop/own.mp4", 7)
    modify_source(source)
    result = prepare_copy(source)
    assert count_frames(copy) == count_frames(source) | {"hop/own.mp4": 7}
    assert (result.written_count, result.current_count) == (2, 1)
    assert result.removed == ["hop/a.mp4", "sit/d.mp4"]
    assert not (copy / "sit").exists()
    assert "hop/own.mp4" in capsys.readouterr().err


def test_prepare_keeps_a_copy_that_the_user_replaced(source):
    prepare_copy(source)
    for name in ("hop/b.mp4", "sit/d.mp4"):
        write_clip(source.with_name("copy") / name, 7)
    modify_source(source)
    with pytest.raises(UserError, match="would overwrite: hop/b.mp4"):
        prepare_copy(source)
    (source.with_name("copy") / "hop/b.mp4").unlink()
    assert prepare_copy(source).removed == ["hop/a.mp4"]
    assert frame_count(source.with_name("copy") / "sit/d.mp4") == 7


def test_a_copy_without_a_manifest_is_continued_but_never_pruned(source):
    prepare_copy(source)
    (manifest := source.with_name("copy") / MANIFEST_FILE).unlink()
    assert prepare_copy(source).current_count == 4
    manifest.unlink()
    modify_source(source)
    with pytest.raises(UserError, match="without a source .*: hop/a.mp4, sit/d.mp4"):
        prepare_copy(source)


def test_a_crashing_decoder_does_not_abort_prepare(source, monkeypatch):
    def transcode_or_crash(path, *arguments, transcode=prepare.transcode_video):
        if path.name == "b.mp4":
            os.kill(os.getpid(), signal.SIGKILL)
        transcode(path, *arguments)

    monkeypatch.setattr(prepare, "transcode_video", transcode_or_crash)
    (error,) = prepare_copy(source).errors
    assert "b.mp4: the process that converted it crashed" in error
    assert count_frames(source.with_name("copy")) == {
        "hop/a.mp4": 1,
        "wave/c.mp4": 3,
        "sit/d.mp4": 4,
    }


class FrameCounter(SimpleNamespace):
    def __call__(self, path):
        self.names.append(path.name)
        return np.zeros((frame_count(path), 1), np.float32), 1.0


def test_features_follow_their_sources(source):
    extractor = FrameCounter(description={"digest": "0", "rate": 1}, names=[])
    target, other = source.with_name("features"), source.with_name("other")
    write_clip(other / "e.mp4", 5)
    for directory in (source, other):
        write_features(videos_by_id(directory), target, extractor, directory)
    np.save(target / "own.npy", np.zeros((7, 1)))
    modify_source(source)
    extractor.names.clear()
    write_features(videos_by_id(source), target, extractor, source)
    assert extractor.names == ["b.mp4"]
    lengths = {path.stem: len(np.load(path)) for path in target.glob("*.npy")}
    assert lengths == {"a": 1, "b": 9, "c": 3, "e": 5, "own": 7}
    write_clip(other / "c.mp4", 6)
    with pytest.raises(UserError, match="would share"):
        write_features(videos_by_id(other), target, extractor, other)
