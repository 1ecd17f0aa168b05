import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extensions.confusion_matrix import compute_confusion_matrix, plot_confusion_matrix
from ignite_tasks.core.errors import DataError
from ignite_tasks.video import evaluate_views
from ignite_tasks.video.confusion import (
    count_predictions,
    plot_class_group,
    plot_prediction_pages,
    read_groups,
    save_confusion,
)

CLASSES = ["Pushing something", "Holding something, then $ dropping it $", "Lifting"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_rows_are_fractions_of_the_true_class(pairs):
    matrix = compute_confusion_matrix(*np.array(pairs).T, 4)
    for (true, predicted), fraction in np.ndenumerate(matrix):
        videos = sum(label == true for label, _ in pairs)
        assert fraction * max(videos, 1) == pytest.approx(pairs.count((true, predicted)))


def test_plots_show_the_right_classes():
    matrix = compute_confusion_matrix(np.array([0, 0, 0, 0, 2]), np.array([2, 2, 2, 1, 2]), 3)
    axes = plot_confusion_matrix(matrix, CLASSES, [2, 0], "pair").axes[0]
    assert axes.images[0].get_array().tolist() == [[1, 0], [0.75, 0]]
    assert [tick.get_text() for tick in axes.get_yticklabels()] == [CLASSES[2], CLASSES[0]]
    rows = count_predictions(np.array([0, 0, 0, 0, 2]), np.array([2, 2, 2, 1, 2]))
    sparse_axes = plot_class_group(rows, CLASSES, [2, 0], "pair").axes[0]
    assert sparse_axes.images[0].get_array().tolist() == [[1, 0], [0.75, 0]]
    (page,) = plot_prediction_pages(rows, CLASSES)
    assert [text.get_text() for text in page.axes[0].texts] == [
        *("0: Pushing something", "75%  Lifting", f"25%  {CLASSES[1]}"),
        *("2: Lifting", "100%  Lifting"),
    ]


def test_pages_hold_ten_predictions_of_every_class():
    rows = count_predictions(*np.indices((25, 25)).reshape(2, -1))
    pages = plot_prediction_pages(rows, list(map(str, range(25))))
    assert [len(page.axes[0].texts) for page in pages] == [24 * 11, 11]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\ufefflifting\r\n\r\nPushing_[something]\r\n", {"subset": [2, 0]}),
        ("a.csv", f'"{CLASSES[1]}",,\n,,\n', {"subset": [1]}),
        ("a.JSON", '["Lifting", "Lifting"]', {"subset": [2]}),
        ("a.json", '{"up": ["Lifting"], "on": ["Pushing something"]}', {"up": [2], "on": [0]}),
    ],
)
def test_group_files(name, text, expected, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_groups(tmp_path / name, CLASSES) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [('["Liftin"]', "Did you mean 'Lifting'"), ('{"up": 2}', "a list"), ("[", "not valid JSON")],
)
def test_bad_group_files(text, message, tmp_path):
    (tmp_path / "groups.json").write_text(text)
    with pytest.raises(DataError, match=message):
        read_groups(tmp_path / "groups.json", CLASSES)


class TwoVideos:
    views, classes = 2, CLASSES
    records = SimpleNamespace(labels=np.array([1, 2]), name=str)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.zeros(2), 0


@pytest.mark.parametrize(
    ("pool", "first", "top1"), [("sum", [-10, -5, -12], 1), ("max", [-1, -2, -5], 0.5)]
)
def test_views_are_pooled_saved_and_drawn(pool, first, top1, tmp_path):
    logits = torch.tensor([[-1.0, -2, -5], [-9, -3, -7], [0, 0, 1], [0, 0, 1]])
    run = SimpleNamespace(rank=0, out=tmp_path, output=tmp_path.joinpath)
    run.map, run.device = lambda dataset, fn: (logits, []), torch.device("cpu")
    (tmp_path / "groups.json").write_text('{"up/down": ["Lifting"]}')
    assert evaluate_views(run, TwoVideos(), pool, tmp_path / "groups.json")["top1"] == top1
    assert torch.load(tmp_path / "scores.pt")["scores"][0].tolist() == first
    image_names = {path.stem for path in tmp_path.glob("*.png")}
    assert image_names == {"confusion", "confusion_1_up_down", "class_predictions_1"}


def test_memory_is_not_quadratic_in_the_number_of_classes(tmp_path):
    run = SimpleNamespace(rank=0, out=tmp_path, output=tmp_path.joinpath)
    classes, labels = list(map(str, range(50_000))), np.array([0, 20_000, 49_999])
    tracemalloc.start()
    save_confusion(run, labels, labels[::-1], classes, {})
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100 * 2**20
    assert {path.stem for path in tmp_path.glob("*.png")} == {"confusion", "class_predictions_1"}
