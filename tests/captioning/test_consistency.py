"""Event times and feature lengths that contradict a video's duration, and long events."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ignite_tasks import captioning
from ignite_tasks.captioning.vocabulary import END
from ignite_tasks.core.errors import DataError, UserError

HALVES = [[0, 10], [10, 20]]


def build_dataset(directory, videos, description=None, sentence="add the oil", **options):
    """`videos` maps an id to (duration, frame count, spans). Frame i has the value i."""
    annotations = {}
    for video, (duration, frame_count, spans) in videos.items():
        np.save(directory / video, np.arange(frame_count, dtype="f")[:, None])
        sentences = [sentence] * len(spans)
        annotations[video] = {"duration": duration, "timestamps": spans, "sentences": sentences}
    (directory / "events.json").write_text(json.dumps(annotations))
    if description:
        (directory / "features.json").write_text(json.dumps(description))
    events = captioning.Annotations(directory / "events.json")
    sources = captioning.Sources("v", captioning.Vocabulary(events), directory, **options)
    network = captioning.build_network("uni_tricoder", sources.sizes, 7, width=4, heads=1)
    return captioning.CaptionDataset(events, sources, network.layout)


def predict_frames(dataset, path, events=None):
    """Return the prediction, and the frames of the first event that reached the network."""
    batches = []

    def record_batch(network, event, neighbours, mode):
        batches.append(event["video"][0])
        return [[END]] * len(batches[-1])

    run = SimpleNamespace(model=SimpleNamespace(network=None), batchsize=8, device="cpu")
    result = captioning.EventCaptions(dataset, record_batch, events)(run, path)
    return result["events"], batches[0][0, dataset.layout.prefix :, 0]


@pytest.mark.parametrize("span", [[20, 25], [500, 9000], [0, 9000], [18, 40], [-9, -1], [-30, 2]])
def test_an_event_outside_its_video_is_named_and_left_out(tmp_path, capsys, span):
    dataset = build_dataset(tmp_path, {"good": (20, 20, HALVES), "bad": (20, 20, [span, [5, 8]])})
    assert dataset.events == [("good", 0), ("good", 1), ("bad", 0)]
    assert f"bad ({span[0]} to {span[1]} s of 20 s)" in capsys.readouterr().err
    sample = dataset[2][0]
    assert sample.event["video"][:, 0].tolist() == [5, 6, 7]
    assert [streams["video"].tolist() for streams in sample.neighbours] == [[[0]], [[0]]]
    (references,) = captioning.CaptionEvaluator(dataset).references
    assert [event[:2] for event in references["bad"]] == [(5, 8)]


def test_an_event_that_slightly_overruns_is_kept(tmp_path, capsys):
    assert len(build_dataset(tmp_path, {"a": (20, 20, [[19.9, 20.4], [5, 23], [-0.5, 3]])})) == 3
    assert not capsys.readouterr().err


def test_times_in_milliseconds_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"2 of the 2 events .*a \(0 to 9000 s of 20 s.*seconds"):
        len(build_dataset(tmp_path, {"a": (20, 20, [[0, 9000], [9000, 20000]])}))


def test_times_in_minutes_are_reported(tmp_path, capsys):
    len(build_dataset(tmp_path, {"a": (120, 120, [[0, 1], [1, 2]])}))
    assert "both in seconds" in capsys.readouterr().err


@pytest.mark.parametrize("description", [{"rate": 2}, None])
@pytest.mark.parametrize("frame_count", [40, 400])
def test_features_of_another_length_are_left_out(tmp_path, capsys, description, frame_count):
    videos = {"a": (21.4, 43, HALVES), "b": (30, 59, HALVES), "c": (25, 50, HALVES)}
    dataset = build_dataset(tmp_path, videos | {"bad": (60, frame_count, HALVES)}, description)
    assert list(dataset.timelines) == ["a", "b", "c"]
    assert "annotated as 60 s). They are left out" in capsys.readouterr().err
    assert list(captioning.CaptionEvaluator(dataset).references[0]) == ["a", "b", "c"]


def test_a_rate_that_most_videos_contradict_is_refused(tmp_path):
    videos = {"a": (20, 40, HALVES), "b": (30, 60, HALVES), "c": (20, 20, HALVES)}
    with pytest.raises(DataError, match="2 of 3 videos .*a .40.0 s of features, annotated as 20"):
        len(build_dataset(tmp_path, videos, {"rate": 1}))


@pytest.mark.parametrize(
    ("frame_counts", "description", "note"),
    [
        ([100, 100, 100, 100], None, ""),
        ([20, 40, 60, 5], {"rate": None}, ""),
        ([20, 20, 120, 80], None, "They are kept"),
    ],
    ids=["fixed length", "no rate", "varying rate"],
)
def test_features_without_one_rate_are_kept(tmp_path, capsys, frame_counts, description, note):
    videos = {f"v{i}": (20 * (i + 1), count, HALVES) for i, count in enumerate(frame_counts)}
    assert len(build_dataset(tmp_path, videos, description)) == 8
    output = capsys.readouterr().err
    assert note in output
    assert bool(output) == bool(note)


@pytest.mark.parametrize(
    ("long_events", "expected"), [("subsample", [1, 3, 5, 7, 9]), ("truncate", [0, 1, 2, 3, 4])]
)
def test_seq_len_bounds_frames_and_tokens(tmp_path, capsys, long_events, expected):
    options = {"sentence": "a b c a", "seq_len": 5, "long_events": long_events}
    sample, caption, _ = build_dataset(tmp_path, {"a": (20, 20, HALVES)}, **options)[0]
    assert sample.event["video"][:, 0].tolist() == expected
    assert (sample.neighbours[1]["video"][:, 0] - 10).tolist() == expected
    assert caption.tolist() == [1, 4, 5, 6, 2]
    output = capsys.readouterr().err
    assert "seq_len=5 truncates the caption of 2 events" in output
    assert ("truncates the video features" in output) == (long_events == "truncate")


def test_predict_covers_a_long_event(tmp_path):
    dataset = build_dataset(tmp_path, {"hour": (3600, 3600, HALVES)}, {"rate": 1})
    events, frames = predict_frames(dataset, tmp_path / "hour.npy")
    assert [event["timestamp"] for event in events] == [[0, 3600]]
    torch.testing.assert_close(frames, torch.arange(22.0, 3600, 45))


def test_predict_refuses_inconsistent_times(tmp_path):
    dataset = build_dataset(tmp_path, {"a": (60, 20, HALVES)}, {"rate": 1})
    with pytest.raises(DataError, match="20 s of video features, but its duration is given as 60"):
        predict_frames(dataset, tmp_path / "a.npy", tmp_path / "events.json")
    with pytest.raises(UserError, match="from 0 to 9000 s lies outside the video"):
        predict_frames(dataset, tmp_path / "a.npy", [[0, 9000]])


@pytest.mark.parametrize("tious", [[], [1.0], 0.5, [30, 50], "0.5"])
def test_invalid_thresholds_are_refused(tious):
    with pytest.raises(UserError, match="got tious="):
        captioning.CaptionEvaluator(None, tious=tious)
