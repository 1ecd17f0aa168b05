"""Published layouts, the options of VideoFolder, and splits that do not leak."""

import hashlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED, needs_shared

from ignite_tasks.cli import main
from ignite_tasks.core.errors import DataError, UserError
from ignite_tasks.data import learned
from ignite_tasks.video import VideoFolder


def write_files(root, videos="", texts=None):
    """Each video's content is its own name."""
    for name, text in ({name: name for name in videos.split()} | (texts or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def format_split(folder, split):
    records = folder.split(split)
    names = (records.path(index).stem for index in range(len(records)))
    return " ".join(f"{name}:{folder.classes[n]}" for name, n in zip(names, records.labels))


def list_names(folder, split):
    return set(folder.split(split).iterate_names())


@pytest.fixture
def open_run():
    """Open a VideoFolder as an experiment does, and return it with what the run would store."""

    def open_run(root, stored=None, **options):
        values = learned.start_recording(json.loads(json.dumps(stored or {})))
        return VideoFolder(root, **options), values

    yield open_run
    learned.stop_recording()


FLAT = "v/1.mp4 v/2.mp4 v/3.mp4 v/4.mp4"
TABLE = "path,label,split\nv/1.mp4,a,train\nv/2.mp4,b,Training\nv/3.mp4,a,val\nv/4.mp4,b,val"
NUMBERED = {"train.txt": "v/1.mp4 0\nv/2.mp4 1", "val.txt": "v/3.mp4 0\nv/4.mp4 1"}


def format_paths(train, val):
    return " ".join(t.format(c, n) for t, c, n in zip([train, train, val, val], "abab", "1234"))


@pytest.mark.parametrize(
    ("videos", "texts", "options"),
    [
        (format_paths("train_256/{}/{}.mp4", "val_256/{}/{}.mp4"), {}, {}),
        (format_paths("k4-train/{}/{}.mp4", "k4-val/{}/{}.mp4"), {}, {}),
        (format_paths("TrainSet/{}/{}.mp4", "Testing/{}/{}.mp4"), {}, {}),
        (format_paths("x/y/train/{}/{}.mp4", "x/y/val/{}/{}.mp4"), {}, {}),
        (format_paths("train/train/{}/{}.mp4", "val/videos/{}/{}.mp4"), {}, {}),
        (format_paths("{}/train/{}.mp4", "{}/test/{}.mp4"), {}, {}),
        (format_paths("train/{}/{}/1.jpg", "val/{}/{}/1.jpg"), {}, {}),
        (format_paths("p/{}/{}.mp4", "q/{}/{}.mp4"), {}, {"train_path": "p", "val_path": "q"}),
        (format_paths("train_set/{}/{}.mp4", "val_split/{}/{}.mp4"), {}, {}),
        (format_paths("train/{}/{}.mp4", "eval/{}/{}.mp4"), {}, {}),
        (
            "train/1.mp4 train/2.mp4 val/3.mp4 val/4.mp4",
            {
                "train/metadata.csv": "file_name,label\n1.mp4,a\n2.mp4,b",
                "val/metadata.csv": "file_name,label\n3.mp4,a\n4.mp4,b",
            },
            {},
        ),
        (FLAT, {"metadata.csv": TABLE}, {}),
        (FLAT, {"data.csv": TABLE.replace("split", "phase")}, {}),
        (FLAT, {"train.txt": "1 1\n2 2", "val.txt": "3 1\n4 2", "classes.txt": "a\nb"}, {}),
        (FLAT, {"labels.csv": TABLE}, {}),
        (FLAT, {"train_val.csv": TABLE}, {}),
        (FLAT, {"train.csv": TABLE}, {}),
        (FLAT, {"train.csv": TABLE, "val.csv": TABLE}, {}),
        (
            FLAT,
            {"all.csv": TABLE.replace("label,split", "y,fold")},
            {"column_map": {"label": "y", "split": "fold"}},
        ),
        (FLAT, NUMBERED | {"classInd.txt": "1 a\n2 b"}, {}),
        (FLAT, NUMBERED | {"classes.txt": "action\na\nb"}, {}),
        (FLAT, NUMBERED | {"names.txt": "a\nb"}, {"class_names": "names.txt"}),
        (FLAT, NUMBERED | {"classes.txt": "x\ny"}, {"class_names": ["a", "b"]}),
        (
            "a/1.avi b/2.avi a/3.avi b/4.avi a/5.avi",
            {
                "splits/a_test_split1.txt": "1.avi 1 \n3.avi 2 \n5.avi 0 \n",
                "splits/b_test_split1.txt": "2.avi 1 \n4.avi 2 \n",
                "splits/a_test_split2.txt": "1.avi 2 \n",
            },
            {},
        ),
    ],
)
def test_layouts(tmp_path, videos, texts, options):
    folder = VideoFolder(write_files(tmp_path, videos, texts), **options)
    assert format_split(folder, "train") == "1:a 2:b"
    assert format_split(folder, "val") == "3:a 4:b"


def test_a_class_may_be_named_like_a_split(tmp_path):
    write_files(tmp_path, "training_dog/1.mp4 test_drive/2.mp4")
    assert VideoFolder(tmp_path).classes == ["test_drive", "training_dog"]


@pytest.mark.parametrize(
    ("videos", "texts", "message"),
    [
        (FLAT, NUMBERED | {"classes.txt": "Gesten\na\nb"}, "'Gesten' may be a heading"),
        ("videos/1.mp4 videos/2.mp4", {}, "all its videos are in one directory"),
        (FLAT, {"train_test.txt": "v/1.mp4 0\nv/2.mp4 1"}, "has no `split` column"),
        (format_paths("day1/{}/{}.mp4", "day2/{}/{}.mp4"), {}, "one level below.*class_names"),
    ],
)
def test_ambiguous_layouts_are_refused(tmp_path, videos, texts, message):
    with pytest.raises(DataError, match=message):
        VideoFolder(write_files(tmp_path, videos, texts)).split("train")


@pytest.mark.parametrize(
    "text",
    [
        "v/1.mp4 0 2\nv/2.mp4 1\n",
        'path,labels\nv/1.mp4,"a, c"\nv/2.mp4,b',
        "path,label\nv/1.mp4,a\nv/2.mp4,b\nv/1.mp4,c",
        "id,label\n1,a 1.0 5.5;c 2.0 4.0\n2,b 0.0 1.0",
        'path\tlabel\nv/1.mp4\t["a", "c"]\nv/2.mp4\t["b"]',
    ],
)
def test_multilabel_forms(tmp_path, text):
    folder = VideoFolder(write_files(tmp_path, FLAT, {"val.txt": text}), label_type="multilabel")
    assert folder.split("val").labels.tolist() == [[True, False, True], [False, True, False]]


def test_regression_targets(tmp_path):
    write_files(tmp_path, FLAT, {"val.csv": "path;score\nv/1.mp4;0,5\nv/2.mp4;-1"})
    folder = VideoFolder(tmp_path, label_type="regression", column_map={"label": "score"})
    assert folder.split("val").labels.tolist() == [[0.5], [-1]]
    assert folder.classes == ["score"]


GROUPED_NAMES = [
    ("v_{label}_g{group:02d}_c{clip:02d}.avi", None),
    ("-{label}{group:09d}_{clip:06d}_000100.mp4", None),
    ("{label}{group}_wave_f_nm_np1_fr_goo_{clip}.avi", None),
    ("take{clip}-person{group}-{label}.mp4", r"person(\d+)"),
]


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=6), st.sampled_from(GROUPED_NAMES), st.data()
)
def test_no_group_is_on_both_sides(tmp_path_factory, sizes, naming, data):
    template, pattern = naming
    groups = {
        f"{label}/{template.format(label=label, group=group, clip=clip)}": (
            label * (not pattern),
            group,
        )
        for label in "ab"
        for group, size in enumerate(sizes)
        for clip in range(size)
    }
    root = write_files(tmp_path_factory.mktemp("groups"), " ".join(groups))
    folder = VideoFolder(root, 0.2, data.draw(st.integers(0, 9)), group_pattern=pattern)
    train, val = (list_names(folder, split) for split in ("train", "val"))
    assert sorted([*train, *val]) == sorted(groups)
    assert {name[0] for name in train} == {name[0] for name in val} == {"a", "b"}
    assert {groups[name] for name in train}.isdisjoint(groups[name] for name in val)


@needs_shared
def test_real_clips_share_no_source_and_no_content():
    folder = VideoFolder(SHARED / "ucf19/train")
    sides = [list_names(folder, split) for split in ("train", "val")]
    assert len(sides[1]) / sum(map(len, sides)) == pytest.approx(0.2, abs=0.03)
    for get_key in (lambda name: name[:-8], lambda name: (folder.root / name).read_bytes()):
        assert set(map(get_key, sides[0])).isdisjoint(map(get_key, sides[1]))


@pytest.fixture
def clips(tmp_path):
    names = (f"{c}/v_{c}_g{g:02d}_c0{n}.mp4" for c in "ab" for g in range(10) for n in (1, 2))
    return write_files(tmp_path / "data", " ".join(names))


def test_a_run_keeps_its_split_when_files_are_added_or_renamed(clips, open_run, capsys):
    folder, stored = open_run(clips)
    train, val = (list_names(folder, split) for split in ("train", "val"))
    for index, name in enumerate(sorted(train)):
        (clips / name).rename(clips / name[0] / f"renamed{index}.mp4")
    sibling = min(val).replace("_c01", "_c03")
    write_files(clips, " ".join([sibling, *(f"a/new{index}.mp4" for index in range(50))]))
    folder, _ = open_run(clips, stored)
    assert list_names(folder, "val") == val
    assert len(folder.split("train")) == len(train) + 50
    assert "1 videos are skipped" in capsys.readouterr().err
    with pytest.raises(UserError, match="Start a new run"):
        open_run(clips, stored, split_seed=1)[0].split("val")


def test_a_training_video_under_a_validation_name_never_validates(clips, open_run):
    folder, stored = open_run(clips)
    train, val = (sorted(list_names(folder, split)) for split in ("train", "val"))
    (clips / train[0]).replace(clips / val[0])
    with pytest.raises(DataError, match=f"1 of the run's {len(val)} validation videos"):
        open_run(clips, stored)[0].split("val")
    assert list_names(open_run(clips, stored, allow_changed_split=True)[0], "val") == set(val[1:])


def test_a_removed_validation_split_is_not_replaced_by_training_videos(tmp_path, open_run):
    folder, stored = open_run(write_files(tmp_path, "train/a/1.mp4 train/a/2.mp4 val/a/3.mp4"))
    folder.split("val")
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(DataError, match="Set val_path"):
        open_run(tmp_path, stored)[0].split("val")


def test_a_run_without_a_recorded_split_keeps_the_rule_of_its_version(clips, open_run):
    def hash_name(name):
        return hashlib.sha256(f"0/{name.removesuffix('.mp4')}".encode()).digest()

    names = {c: [f"{c}/{path.name}" for path in (clips / c).iterdir()] for c in "ab"}
    expected = {name for c in "ab" for name in sorted(names[c], key=hash_name)[:4]}
    assert list_names(open_run(clips, {"classes": ["a", "b"]})[0], "val") == expected
    assert list_names(open_run(clips)[0], "val") != expected


def test_shared_files_are_named_and_left_out_of_validation(tmp_path, capsys):
    write_files(tmp_path, "train/a/1.mp4 train/a/2.mp4 train/a/3.mp4 val/a/3.mp4")
    shutil.copy(tmp_path / "train/a/1.mp4", tmp_path / "val/a")
    (tmp_path / "val/a/link.mp4").hardlink_to(tmp_path / "train/a/2.mp4")
    assert list_names(VideoFolder(tmp_path), "val") == {"val/a/3.mp4"}
    assert "left out of validation: val/a/1.mp4, val/a/link.mp4" in capsys.readouterr().err


def test_only_overlapping_segments_are_shared(tmp_path):
    rows = "path,label,start,end,split\n1.mp4,a,0,5,train\n1.mp4,a,4,6,val\n1.mp4,a,0:05,0:09,val"
    folder = VideoFolder(write_files(tmp_path, "1.mp4", {"all.csv": rows}))
    assert folder.split("val").segments.tolist() == [[5, 9]]


def test_inspect_shows_roles_counts_and_missing_files(tmp_path, capsys):
    table = TABLE.replace("label", "y") + "\nv/5.mp4,b,val"
    write_files(tmp_path, FLAT, {"all.csv": table})
    assert main(["inspect", str(tmp_path)]) == 2
    assert "column_map" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path), "--set", "column_map={'label': 'y'}"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "header (path: path, y: label, split: split)" in report
    assert "Missing files: 1 v/5.mp4" in report
    assert "index train val name 0 1 1 'a' 1 1 1 'b'" in report


@needs_shared
def test_inspect_reads_every_real_annotation_file(capsys):
    for path in [*SHARED.glob("annotations/*/*"), *SHARED.glob("captions/*_excerpt.json")]:
        assert main(["inspect", str(path)]) == 0, path
    report = capsys.readouterr().out
    assert "template: label" in report
    assert "Captions: 1630 events in 200 videos" in report


def test_a_validation_split_of_training_files_only(tmp_path, capsys):
    write_files(tmp_path, FLAT, {"train.txt": "v/1.mp4 0", "val.txt": "v/1.mp4 0"})
    assert len(VideoFolder(tmp_path).split("val")) == 0
    assert "1 of 1 validation files are also training files" in capsys.readouterr().err


def test_a_copied_directory_of_frames_is_shared(tmp_path):
    write_files(tmp_path, "train/a/1/1.jpg train/a/2/1.jpg val/a/2/1.jpg")
    shutil.copytree(tmp_path / "train/a/1", tmp_path / "val/a/1")
    assert list_names(VideoFolder(tmp_path), "val") == {"val/a/2"}
