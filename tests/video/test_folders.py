import csv
import json
import re
import shutil

import pytest
from support import SHARED, needs_shared

from ignite_tasks.core.errors import DataError
from ignite_tasks.video import VideoFolder

FILES = ["air drumming/-a b_000001_000011.mp4", "zumba/c,d.mp4", "zumba/e.AVI"]


def write_dataset(root, files=(), **texts):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name, text in texts.items():
        (root / name.replace("_", ".")).write_bytes(text.encode())
    return VideoFolder(root)


def list_samples(folder, split):
    records = folder.split(split)
    return [(records.name(i), folder.classes[n]) for i, n in enumerate(records.labels)]


@pytest.mark.parametrize(
    "text",
    [
        "{0} 0\n{1} 1\n{2} 1\n",
        "\ufeffMy clips, 2024\r\n\r\n{0}\t0\r\n{1}\t1\r\n\t\r\n{2}\t1.0e+00",
        '"{0}","air_drumming",,\n"{1}",ZUMBA,,\n,,,\n{2},zumba,,',
        "Clips\nLabel;File Name\nair drumming;{0}\nzumba;{1}\nzumba;{2}",
        "0 0 {0}\n1\t1\t{1}\n2 1 {2}\n3 -1 other.mp4",
        "{0}\n{1}\n{2}",
        "{0} 0\n{1} 1\nzumba\\e.mp4 1",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    text = text.format(*FILES)
    folder = write_dataset(tmp_path, FILES, val_txt=text, classes_txt="air drumming\nzumba")
    assert list_samples(folder, "val") == list(zip(FILES, ["air drumming", "zumba", "zumba"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,AAAAAAAAAAA,n/a,10,val\na,BBBBBBBBBBB,0,10,val\na,CCCCCCCCCCC,0,10,val", "line 1"),
        ("a/1.mp4,0\na/2.mp4,#DIV/0!", "line 2: a/2.mp4 has the label '#DIV/0!'"),
        ("a/1.mp4,0\na/2.mp4,1\nTotal,1", "line 3"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        write_dataset(tmp_path, train_csv=text).split("train")


def test_one_table_serves_a_split_that_lacks_a_class(tmp_path):
    folder = write_dataset(
        tmp_path, ["train/a/1.mp4", "train/b_c/1.mp4", "val/b c/2.mp4", "val/b c/._2.mp4"]
    )
    assert folder.split("val").labels.tolist() == [1]
    with pytest.raises(DataError, match="the class 'd' is not in"):
        write_dataset(tmp_path, ["val/d/3.mp4"]).split("val")


def test_missing_files_are_named_and_never_swapped_for_a_namesake(tmp_path, capsys):
    files = ["train/a/1.mp4", "train/b/2.mp4", "val/b/1.mp4"]
    folder = write_dataset(tmp_path, files, train_txt="a/1.mp4 0\nb/1.mp4 1\nb/2.mp4 1")
    assert list_samples(folder, "train") == [("train/a/1.mp4", "a"), ("train/b/2.mp4", "b")]
    assert "1 of 3 train videos are missing: b/1.mp4" in capsys.readouterr().err


def test_labels_that_are_off_by_one_are_refused(tmp_path):
    folder = write_dataset(tmp_path, ["a/1.mp4"], train_txt="a/1.mp4 1", classes_txt="a\nb")
    with pytest.raises(DataError, match="counts from 0"):
        folder.split("train")


def test_a_directory_without_a_split_gets_a_repeatable_holdout(tmp_path):
    files = [f"{name}/{number}.mp4" for name in "ab" for number in range(10)]
    train, val = (
        dict(list_samples(write_dataset(tmp_path, files), split)) for split in ("train", "val")
    )
    assert sorted(val.values()) == list("aabb")
    assert sorted([*train, *val]) == files
    assert dict(list_samples(VideoFolder(tmp_path, split_seed=1), "val")) != val


def test_classes_that_tell_left_from_right_are_never_mirrored(tmp_path):
    assert not write_dataset(tmp_path, ["push left/1.mp4", "wave/1.mp4"]).has_mirrored_classes
    assert write_dataset(tmp_path, ["push right/1.mp4"]).has_mirrored_classes


def parse_kinetics_row(row):
    return f"{row[0].replace(' ', '_')}/{row[1]}_{int(row[2]):06}_{int(row[3]):06}.mp4", row[0]


K400, UCF = "kinetics400/label_map_k400.txt", "ucf101/classInd.txt"
# Each list, its class file, its separator, and how a row gives the file and the class or its line.
REAL_LISTS = [
    ("kinetics400/kinetics-400_val.csv", K400, ",", parse_kinetics_row),
    ("kinetics400/val_no_header.csv", K400, ",", parse_kinetics_row),
    ("lists/k400_val_comma.csv", K400, ",", lambda row: (row[0], int(row[1]))),
    (
        "lists/kinetics400_val_list_videos_25fps.txt",
        K400,
        "\t",
        lambda r: (r[0], r[1].replace("_", " ")),
    ),
    ("lists/kinetics400_train_list_videos.txt", None, " ", lambda r: (r[0], r[0].split("/")[0])),
    ("lists/kinetics400_val_list_rawframes.txt", None, " ", lambda r: (r[0], r[0].split("/")[0])),
    ("ucf101/trainlist01.txt", UCF, " ", lambda row: (row[0], row[0].split("/")[0])),
    ("ucf101/testlist01.txt", UCF, " ", lambda row: (row[0], row[0].split("/")[0])),
]


@needs_shared
@pytest.mark.parametrize(("name", "classes", "separator", "meaning"), REAL_LISTS)
def test_real_lists(tmp_path, name, classes, separator, meaning):
    source = SHARED / "annotations" / name
    rows = csv.reader(source.read_text().splitlines(), delimiter=separator)
    expected = [meaning(row) for row in rows if row[0] != "label"]
    if classes:
        names = (SHARED / "annotations" / classes).read_text().splitlines()
        expected = [(path, names[c] if isinstance(c, int) else c) for path, c in expected]
        shutil.copy(SHARED / "annotations" / classes, tmp_path)
    shutil.copy(source, tmp_path / f"val{source.suffix}")
    assert list_samples(write_dataset(tmp_path, [path for path, _ in expected]), "val") == expected


@needs_shared
def test_something_something(tmp_path):
    source = SHARED / "annotations/ssv2/something-something-v2-validation.json"
    shutil.copy(source, tmp_path)
    shutil.copy(source.with_name("something-something-v2-labels.json"), tmp_path)
    expected = [
        (f"videos/{record['id']}.webm", re.sub(r"[][]", "", record["template"]))
        for record in json.loads(source.read_text())
    ]
    folder = write_dataset(tmp_path, [path for path, _ in expected])
    assert list_samples(folder, "val") == expected
    assert len(folder.classes) == 174
    assert folder.has_mirrored_classes
