"""Random tables in every supported form are read back, and uncertain ones are refused."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ignite_tasks.captioning.event_table import read_event_table
from ignite_tasks.core.errors import DataError, UserError
from ignite_tasks.data.classes import ClassTable
from ignite_tasks.video import VideoFolder
from ignite_tasks.video.lists import read_list

WORDS = st.text("bdkmpzéü", min_size=2, max_size=5)
NAMES = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)
SAMPLES = st.lists(st.tuples(NAMES, NAMES, st.integers(0, 400)), min_size=1, max_size=6)
STYLES = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t| "),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "prefix": st.sampled_from(["", "\ufeff", "\n", "Export of the second year!\n\n"]),
    }
)
# Each form's header, row and expected (path, label), from a file stem, a class name and an index.
FORMS = {
    "path index": lambda s, c, i: (None, [f"{s}.mp4", i], (f"{s}.mp4", str(i))),
    "path name": lambda s, c, i: (None, [f"x/{s}.AVI", c], (f"x/{s}.AVI", c)),
    "path": lambda s, c, i: (None, [f"{c}/{s}.mp4"], (f"{c}/{s}.mp4", None)),
    "glore": lambda s, c, i: (None, [7, i, f"{s}.mp4"], (f"{s}.mp4", str(i))),
    "id": lambda s, c, i: (None, [f"id{i}", c], (f"id{i}", c)),
    "kinetics": lambda s, c, i: (
        None,
        [c, f"-{i:010d}", i, i + 10, "val"],
        (f"-{i:010d}_{i:06d}_{i + 10:06d}.mp4", c),
    ),
    "header": lambda s, c, i: (
        ["duration", "Target", "File Name", "size"],
        [i, c, f"{s}.mp4", 9],
        (f"{s}.mp4", c),
    ),
    "indexed header": lambda s, c, i: (["", "video_id", "label"], [0, s, i], (s, str(i))),
}


def format_table(rows, prefix="", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return prefix + text.getvalue()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def read_pairs(path, /, **column_map):
    videos = read_list(path, column_map)
    return list(zip(videos.paths, videos.labels or [None] * len(videos.paths)))


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40)
@given(samples=SAMPLES, style=STYLES)
def test_random_lists_are_read_back(directory, form, samples, style):
    headers, rows, expected = zip(*(FORMS[form](*sample) for sample in samples))
    if form == "indexed header" and style["delimiter"] == " ":
        style = style | {"quoting": csv.QUOTE_ALL}  # an empty cell needs quotes
    text = format_table([*filter(None, headers[:1]), *rows], **style)
    (path := directory / "list.csv").write_bytes(text.encode())
    assert read_pairs(path) == list(expected)


@given(samples=SAMPLES, order=st.permutations(range(4)), style=STYLES, has_header=st.booleans())
def test_column_map_selects_any_columns(directory, samples, order, style, has_header):
    rows = [["aa", "bb", "cc", "dd"]] * has_header + [[f"{s}.mp4", c, i, 5] for s, c, i in samples]
    text = format_table([[row[i] for i in order] for row in rows], **style)
    (path := directory / "mapped.csv").write_bytes(text.encode())
    path_column, label_column = ("aa", "bb") if has_header else (order.index(0), order.index(1))
    actual = read_pairs(path, path=path_column, label=label_column)
    assert actual == [(f"{stem}.mp4", name) for stem, name, _ in samples]


@given(samples=SAMPLES, form=st.sampled_from(["list", "wrapped", "lines"]))
def test_random_json_records_are_read_back(directory, samples, form):
    records = [{"vid_name": stem, "label": index, "note": name} for stem, name, index in samples]
    path = directory / ("list.jsonl" if form == "lines" else "list.json")
    documents = {"list": [records], "wrapped": [{"version": 2, "data": records}], "lines": records}
    path.write_text("\n".join(map(json.dumps, documents[form])))
    assert read_pairs(path) == [(stem, str(index)) for stem, _, index in samples]


@given(
    names=st.lists(NAMES, min_size=3, max_size=6, unique=True),
    first=st.integers(0, 1),
    form=st.sampled_from(["index name", "name index", "header"]),
    style=STYLES,
)
def test_random_class_files_are_read_back(directory, names, first, form, style):
    rows = [[n, name][:: -1 if form == "name index" else 1] for n, name in enumerate(names, first)]
    rows = [["id", "name"]] * (form == "header") + rows[::-1]
    (path := directory / "classes.csv").write_bytes(format_table(rows, **style).encode())
    table = ClassTable.read(path)
    assert (table.names, table.first) == (names, first)


@given(st.lists(st.tuples(NAMES, st.integers(0, 50)), min_size=1, max_size=5), STYLES)
def test_random_caption_tables_are_read_back(events, style):
    header = ["start", "end", "caption", "duration", "video_id"]
    rows = [[start, start + 1.5, f'{text}, "{text}"', 60, "v"] for text, start in events]
    style = style | {"lineterminator": "\n", "prefix": style["prefix"].lstrip("\ufeff")}
    timeline = read_event_table(Path("events.csv"), format_table([header, *rows], **style))["v"]
    assert [list(event[:3]) for event in timeline.events] == [row[:3] for row in rows]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4,0,10\nb.mp4,1,13", r"line 1: .*\['a.mp4', '0', '10'\].*column_map"),
        ("a.mp4 0 10\nb.mp4 1 13", "line 1: .*several cells.*column_map"),
        ("a.mp4 hop\nb.mp4 hop blurred", "line 2: .*several cells"),
        ("a,0,10\nb,1,13", "line 1: .*no known form.*column_map"),
        ("file,duration\na.mp4,10", "line 1: no column .* label.*column_map"),
        ("foo,bar\na.mp4,10", "no column .* label"),
        ("path,class,category\na.mp4,hop,sport", "could all be the label"),
        ("path,label,label\na.mp4,hop,wave", "could all be the label"),
        ("path,label\na.mp4,hop\nb.mp4,wave,blurred", "line 3 has 3 cells"),
        ("a.mp4,hop\nb.mp4,wave,blurred", "line 2: .*2 cells, got 3"),
        ("path,label\na.mp4,hop\nb.mp4,#N/A", "line 3: .*missing value"),
        ("path,label\na.mp4,hop\nb.mp4,", "line 3: .*no label"),
        ("path,label\na.mp4,hop\n#REF!,hop", "line 3: '#REF!' does not name a video"),
        ("path,label\na.mp4,1\nTotal,1", "line 3: 'Total' does not name a video"),
        ("video_id,label\na,1\nGrand Total,1", "line 3: .*does not name a video"),
        ("path\nclips/a.mp4\nclips/b.mp4", "no label column"),
        ('"hop\nhigh",AAAAAAAAAAA,0,10,val', "line 1: .*no known form"),
        ("hop,clips/a.mp4\nwave,clips/b.mp4", "line 1: .*no known form"),
        ("a.mp4,train\nb.mp4,val", "would be the splits"),
        ("path,label,is_train\na.mp4,hop,1\nb.mp4,hop,0", "expected train, val or test"),
        ("a.mp4,0.37\nb.mp4,72.5", "label_type='regression'"),
        ("path,label\na.mp4,hop;wave", "'multilabel'"),
        ("path,label,start\na.mp4,hop,3", "known as the end"),
        ("path,label,start,end\na.mp4,hop,3,2", "line 2: expected 0 <= start < end"),
        ("path,label,split\na.mp4,hop,1\nb.mp4,hop,2", "the split is '1'"),
    ],
)
def test_uncertain_lists_are_refused(tmp_path, text, message):
    (tmp_path / "train.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        VideoFolder(tmp_path).split("train")


@pytest.mark.parametrize("row", ["Total,,0,9,9", "v,#N/A,0,9,9", "v,stir,0,9,9,extra"])
def test_a_damaged_caption_row_is_refused(row):
    with pytest.raises(DataError, match="line 3"):
        read_event_table(Path("a.csv"), f"video_id,caption,start,end,duration\nv,add,0,9,9\n{row}")


@pytest.mark.parametrize(
    ("column_map", "message"),
    [({"lable": 1}, "Did you mean 'label'"), ({"label": -1}, ">= 0"), ([0, 1], "must be a dict")],
)
def test_invalid_column_map(column_map, message):
    with pytest.raises(UserError, match=message):
        VideoFolder("data", column_map=column_map)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Action\nwave\nhop", ["wave", "hop"]),
        ("level 1\nlevel 2\nlevel 3", ["level 1", "level 2", "level 3"]),
        ("dunk\n3 pointer\nlayup", ["dunk", "3 pointer", "layup"]),
        ('"hop, then wave",,\nsit, then stand\n', ["hop, then wave", "sit, then stand"]),
        ("0: air drumming\n1: hop", ["air drumming", "hop"]),
        ("name,count,id\nwave,31,1\nhop,12,0", ["hop", "wave"]),
        ("leap\nturn\nleap", ["leap (0)", "turn", "leap (2)"]),
    ],
)
def test_class_file_forms(tmp_path, text, expected):
    (tmp_path / "classes.txt").write_text(text)
    assert ClassTable.read(tmp_path / "classes.txt").names == expected


@pytest.mark.parametrize(
    "text",
    [
        "My classes\nwave\nhop",
        "wave\n#N/A\nhop",
        "wave\nhop\nTotal",
        "wave\nhop,blurred",
        "0,wave\n1,hop,blurred\n2,sit",
        "0,wave\n1,hop\nTotal,2",
        "0 wave\n1 hop\nsit",
        "0 wave\n2 hop",
    ],
)
def test_damaged_class_files_are_refused(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(DataError, match="classes.txt"):
        ClassTable.read(tmp_path / "classes.txt")
