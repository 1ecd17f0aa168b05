import csv
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, needs_shared

from ignite_tasks import captioning
from ignite_tasks.captioning import Annotations, Vocabulary
from ignite_tasks.captioning.events import Event, Timeline, find_id
from ignite_tasks.captioning.sources import compute_frame_span
from ignite_tasks.core.errors import DataError
from ignite_tasks.data import BadSample

# Out of time order, and with one event reversed.
TABLE = """\
,idx,video_id,caption,text,start,end,duration,a,b,c,d
0,0,v_a,Stir the soup,"now, stir",30,20,100.5,,,,
1,1,b,add the salt,,0,100.5,100.5,,,,
2,2,v_a,add the oil,the oil,5.5,8,100.5,,,,
3,3,v_a,serve,,90,110,100.5,,,,
"""
TIMELINES = {
    "v_a": Timeline(
        100.5,
        [
            Event(20, 30, "Stir the soup", "now, stir"),
            Event(5.5, 8, "add the oil", "the oil"),
            Event(90, 110, "serve", ""),
        ],
    ),
    "b": Timeline(100.5, [Event(0, 100.5, "add the salt", "")]),
}
STIR, OIL, SERVE, SALT = range(4)


def read_annotations(directory, content, name="events.csv", **options):
    (directory / name).write_bytes(content.encode())
    return Annotations(directory / name, **options).videos


@pytest.fixture
def build_dataset(tmp_path):
    """A factory for datasets of TABLE, in which frame i has the value i + 1."""
    (tmp_path / "events.csv").write_text(TABLE)
    for name, channels in (("video", 3), ("audio", 5)):
        (tmp_path / name).mkdir()
        for file in ("v_a.npy", "b_features.npy"):
            np.save(tmp_path / name / file, np.arange(1.0, 202)[:, None].repeat(channels, 1))

    def build_dataset(
        modality="v", architecture="uni_tricoder", context="seg_frame", context_len=10, **options
    ):
        events = Annotations(tmp_path / "events.csv")
        words = Vocabulary(events)
        sources = captioning.Sources(modality, words, tmp_path / "video", tmp_path / "audio")
        network = captioning.build_network(
            architecture, sources.sizes, len(words), context, context_len, width=8, heads=2
        )
        return captioning.CaptionDataset(events, sources, network.layout, **options), network

    return build_dataset


def get_frame_numbers(dataset, index):
    """The frame numbers of the event and its neighbours. Masked is None, and a zero frame -1."""
    event, neighbours, _, _ = dataset.collate([dataset[index]])
    return [
        [int(value) - 1 if is_real else None for value, is_real in zip(values[0, :, 0], mask[0])]
        for values, mask in (streams["video"] for streams in (event, *neighbours))
    ]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "Events, 2024\n\n" + TABLE.replace("\n1,", "\n,,,,\n\n1,").replace("caption", " Caption "),
        TABLE.replace(",", ";").replace("now;", "now,").replace(".5", ",5"),
        TABLE.replace(",", "\t").replace("now\t", "now,"),
        TABLE + TABLE.splitlines()[0],
        TABLE.replace("video_id", "clip").replace("start,end", "from,to"),
        "".join("|".join(row[7:1:-1]) + "\n" for row in csv.reader(TABLE.splitlines())),
    ],
)
def test_table_dialects(tmp_path, content):
    assert read_annotations(tmp_path, content) == TIMELINES


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("5.5", "0:05", "line 4: '0:05' is not a number"),
        ("start,end", "until,start", "the header lacks end"),
        (",b,add", ",#NAME?,add", "line 3: .*spreadsheet"),
        ("110,100.5", "110,50", "line 5: v_a lasts 50 s here"),
        ('stir"', "stir", "quotes"),
        ("caption", "sentence", "no header row"),
    ],
)
def test_table_errors_are_reported(tmp_path, old, new, message):
    with pytest.raises(DataError, match=message):
        read_annotations(tmp_path, TABLE.replace(old, new))


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"v": {"duration": 5, "timestamps": [[0, 1]], "sentences": []}}', "as long as the 1"),
        ('{"v": {"timestamps": [[0, 1]], "sentences": ["a"]}}', "video v has no field 'duration'"),
        ('{"v": {"duration": 0, "timestamps": [[0, 1]]}}', "duration must be > 0"),
        ('{"database": {"v": {"subset": "testing"}}}', "no subset 'training', only testing"),
        ('{"v": 3}', "does not have the structure"),
        ('{"v": ', "not valid JSON"),
    ],
)
def test_json_errors_are_reported(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_annotations(tmp_path, content, "events.json", subset="training")


def test_a_timed_word_belongs_to_the_event_that_holds_its_start(tmp_path):
    spoken = {"words": ["early", "oil", "late"], "timestamps": [[5, 6], [7.9, 9], [8.1, 21]]}
    (tmp_path / "words.json").write_text(json.dumps({"a": spoken}))
    videos = read_annotations(tmp_path, TABLE, words=tmp_path / "words.json")
    assert [event.transcript for event in videos["v_a"].events] == ["", "oil", ""]


def test_an_id_that_begins_with_the_prefix_keeps_it():
    known = {"v_a", "a", "b", "v_c"}
    resolved_ids = [find_id(video, known) for video in ("v_a", "v_v_a", "v_b", "c", "d")]
    assert resolved_ids == ["v_a", "v_a", "b", "v_c", None]


@needs_shared
def test_official_files():
    youcook = SHARED / "captions/youcook2_trainval_excerpt.json"
    assert len(Annotations(youcook, "validation").videos) == 50
    assert len(Vocabulary(Annotations(youcook, "training"))) == 908
    assert set(Vocabulary(Annotations(youcook, "training")).words[4:7]) == {"the", "and", "add"}
    assert len(Annotations(SHARED / "captions/activitynet_val_1_excerpt.json").videos) == 200


def test_vocabulary(build_dataset):
    events = build_dataset()[0].annotations
    words = Vocabulary(events)
    assert words.words[:7] == ["<unk>", "<s>", "</s>", "<pad>", "the", "add", "oil"]
    assert words.encode_text("Add  THE <pad> rice") == [1, 5, 4, 0, 0, 2]
    assert words.encode_text("oil " * 99) == [1, *[6] * 78, 2]
    assert words.decode_ids([5, 4, 6]) == "Add the oil"
    assert Vocabulary(events, min_freq=2).words[4:] == ["the", "add"]


@given(st.floats(-5, 200), st.floats(0, 200), st.floats(0.1, 100), st.integers(1, 500))
def test_every_event_has_frames_within_the_video(start, length, duration, count):
    first, stop = compute_frame_span(Event(start, start + length), duration, count)
    assert 0 <= first < stop <= count


@pytest.mark.parametrize("in_memory", [False, True])
def test_frames_prefix_and_neighbours_in_time(build_dataset, in_memory):
    dataset, _ = build_dataset(in_memory=in_memory)
    assert get_frame_numbers(dataset, STIR) == [
        [*range(30, 60)],
        [*range(11, 16), *[None] * 16],
        [*range(180, 201)],
    ]
    assert get_frame_numbers(dataset, SALT) == [[*[None] * 10, *range(80)], [-1], [-1]]


def test_frame_context_honours_its_length(build_dataset):
    dataset, _ = build_dataset(context="frame", context_len=13)
    assert get_frame_numbers(dataset, OIL) == [
        [*range(11), None, None, *range(11, 16)],
        [*range(11), None, None],
        [*range(16, 29)],
    ]


def test_features_in_memory_outlive_their_files(build_dataset, tmp_path):
    dataset, _ = build_dataset(in_memory=True)
    before = get_frame_numbers(dataset, STIR)
    (tmp_path / "video/v_a.npy").unlink()
    assert get_frame_numbers(dataset, STIR) == before


@pytest.mark.parametrize("context", ["seg_frame", "frame", None])
@pytest.mark.parametrize("modality", ["vt", "v", "va", "a", "t"])
@pytest.mark.parametrize("architecture", ["uni_tricoder", "base"])
def test_every_variant_trains_all_its_parameters(build_dataset, architecture, modality, context):
    dataset, network = build_dataset(modality, architecture, context, warm_up=0)
    order = dataset.order(0, 4, np.random.default_rng(0))
    has_context = architecture != "base" and context and modality != "t"
    assert [batch[0][1] for batch in order] == ([0, 1, 2, 3] if has_context else [0])
    for keys in order:
        batch = dataset.collate([dataset[key] for key in keys])
        captioning.Captioner(network)(*batch)["loss"][0].backward()
    assert all(torch.isfinite(parameter.grad).all() for parameter in network.parameters())
    event, neighbours, _, mode = dataset.collate([dataset[OIL]])
    lengths = {"v": 5, "a": 5, "t": 4}
    assert network.encode_event(event, neighbours, mode)[1].sum() == sum(map(lengths.get, modality))


def test_warm_up_repeats_each_batch_in_four_modes(build_dataset):
    dataset, _ = build_dataset(warm_up=1, mode=2)
    order = dataset.order(1, 2, np.random.default_rng(0))
    assert [{mode for _, mode in batch} for batch in order] == [{0}, {1}, {2}, {3}] * 2
    indices = [[index for index, _ in batch] for batch in order]
    assert indices == [indices[0]] * 4 + [indices[4]] * 4
    assert sorted(indices[0] + indices[4]) == [0, 1, 2, 3]
    assert [batch[0][1] for batch in dataset.order(2, 2, np.random.default_rng(0))] == [2, 2]
    assert dataset[0][2] == 2


def test_missing_features_are_an_error_unless_unused_or_skipped(build_dataset, tmp_path):
    (tmp_path / "audio/b_features.npy").unlink()
    assert len(build_dataset("v")[0]) == 4
    assert len(build_dataset("va", skip_missing=True)[0]) == 3
    with pytest.raises(DataError, match="no features for 1 of the 2 videos .*: b"):
        len(build_dataset("va")[0])


@pytest.mark.parametrize(
    "array, error, message",
    [
        (np.zeros((9, 4)), DataError, "4 channels, but the model reads 3"),
        (np.zeros(9), BadSample, "not frames x channels"),
        (np.full((9, 3), np.nan), BadSample, "NaN"),
    ],
)
def test_invalid_features_are_reported(build_dataset, tmp_path, array, error, message):
    np.save(tmp_path / "video/v_a.npy", array)
    with pytest.raises(error, match=message):
        build_dataset()[0][STIR]
