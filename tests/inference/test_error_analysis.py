"""What `evaluate` writes for a classifier whose experiment has no `evaluate` function."""

import csv
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from scipy.stats import binomtest
from sklearn import metrics
from support import read_checkpoint, read_csv, read_json, run_command, run_training

from extensions.pictures import draw_contact_sheet, write_figure
from ignite_tasks.inference.classification_scores import (
    compute_classification_scores,
    compute_confidence_interval,
    rank_predictions,
)
from ignite_tasks.inference.error_analysis import PredictionRecorder, select_confident_errors

CLASSES = ["<b>red", "=green", "青"]
EXPERIMENT = """
import PIL
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from extensions import PlotReport
from ignite_tasks import Classifier

batchsize, epoch = 6, 3
validation = DataLoader(ImageFolder("val", ToTensor()), 4, shuffle=True)
dataset = ImageFolder("train", ToTensor()), validation
model = Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)))
optimizer = torch.optim.SGD(model.parameters(), lr=3)
extension = [PlotReport("absent")]
"""


def write_color(path, channel):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 6), tuple(200 * (c == channel) for c in range(3))).save(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("image_folder")
    for split in ("train", "val"):
        for channel, name in enumerate(CLASSES):
            for index in range(2):
                write_color(root / split / name / f"{index}.png", channel)
    write_color(root / "val" / CLASSES[0] / "mislabelled.png", 2)
    (root / "colors.py").write_text(EXPERIMENT)
    run = run_training("colors.py", "-l", 0, cwd=root).run
    run_command("evaluate", run, "-g", -1, "-l", 0, cwd=root)
    return run


def test_each_prediction_is_that_of_its_file_under_a_shuffling_loader(run):
    weights, rows = read_checkpoint(run, "best.pt"), read_csv(run / "predictions.csv")
    assert len({row["sample"] for row in rows}) == 7
    for row in rows:
        pixel = torch.tensor(Image.open(run.parents[1] / row["sample"]).getpixel((0, 0))) / 255
        scores = (weights["network.2.weight"] @ pixel + weights["network.2.bias"]).softmax(0)
        assert row["label"].lstrip("'") == row["sample"].split("/")[1]
        assert row["prediction"].lstrip("'") == CLASSES[scores.argmax()]
        assert float(row["score"]) == pytest.approx(scores.max().item(), abs=1e-5)
    assert [row["sample"] for row in rows if row["correct"] == "0"] == [
        "val/<b>red/mislabelled.png"
    ]


def test_scores_recall_and_images(run):
    scores = read_json(run / "evaluation.json")
    assert scores["top1"] == pytest.approx(6 / 7) == scores["val/main/accuracy"]
    assert scores["mean_class_accuracy"] == pytest.approx(8 / 9)
    interval = binomtest(6, 7).proportion_ci(method="wilson")
    assert (scores["top1_low"], scores["top1_high"]) == pytest.approx(interval)
    with (run / "class_recall.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file))[1:] == [
            ["<b>red", "3", "2", "0.666667", "1.0", "青", "1"],
            ["'=green", "2", "2", "1.0", "1.0", "", ""],
            ["青", "2", "2", "1.0", "0.666667", "", ""],
        ]
    Image.open(run / "confusion.png").verify()
    colors = {color for _, color in Image.open(run / "errors.png").convert("RGB").getcolors(10**6)}
    assert (0, 0, 255) in colors
    assert (0, 255, 0) not in colors


def test_the_page_shows_the_tables_as_text(run):
    run_command("report", run, "--html", "page.html", cwd=run.parents[1])
    page = (run.parents[1] / "page.html").read_text(encoding="utf-8")
    assert "<td>val/&lt;b&gt;red/mislabelled.png</td>" in page
    assert "<td>=green</td>" in page
    assert "<figcaption>errors</figcaption>" in page


def test_the_record_has_the_versions_of_imported_libraries(run):
    assert read_json(run / "run.json")["versions"]["pillow"] == Image.__version__


def test_a_new_class_directory_changes_no_export_and_is_refused_by_evaluate(run):
    root = run.parents[1]
    write_color(root / "val/0 new/0.png", 0)
    try:
        run_command("export", run, "model.safetensors", cwd=root)
        result = run_command("evaluate", run, "-g", -1, "-l", 0, cwd=root, status=2)
    finally:
        shutil.rmtree(root / "val/0 new")
    assert "so their labels differ" in result.stderr
    with safe_open(root / "model.safetensors", "pt") as file:
        assert file.metadata()["classes"] == '["<b>red", "=green", "\\u9752"]'
        assert file.get_tensor("2.bias").equal(read_checkpoint(run, "best.pt")["network.2.bias"])


@given(st.integers(0, 2**31), st.integers(1, 40), st.integers(6, 9))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_equal_those_of_scikit_learn_and_scipy(seed, sample_count, class_count):
    rng = np.random.default_rng(seed)
    values = rng.dirichlet(np.ones(class_count), sample_count)
    labels = rng.integers(class_count, size=sample_count)
    ranked = rank_predictions(torch.from_numpy(values), torch.from_numpy(labels))
    scores = compute_classification_scores(ranked, class_count)
    expected = metrics.balanced_accuracy_score(labels, values.argmax(1))
    assert scores["mean_class_accuracy"] == pytest.approx(expected)
    for k in (1, 5):
        options = {"k": k, "labels": range(class_count), "normalize": False}
        hit_count = int(metrics.top_k_accuracy_score(labels, values, **options))
        interval = binomtest(hit_count, sample_count).proportion_ci(method="wilson")
        actual = [scores[f"top{k}{suffix}"] for suffix in ("", "_low", "_high")]
        assert actual == pytest.approx([hit_count / sample_count, *interval], abs=1e-9)


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 6))
def test_copies_within_a_group_do_not_narrow_the_interval(hits, copy_count):
    groups = np.arange(len(hits)).repeat(copy_count)
    actual = compute_confidence_interval(np.repeat(hits, copy_count), groups)
    assert actual == pytest.approx(compute_confidence_interval(np.array(hits)))


def test_one_logit_is_two_classes_and_ignored_labels_are_left_out():
    recorder = PredictionRecorder()
    recorder.update((torch.tensor([[2.0], [-1], [3]]), torch.tensor([1, -100, 0])))
    predictions, keys = recorder.build_predictions("abc")
    assert keys == ["a", "c"]
    assert predictions.label_scores.tolist() == pytest.approx(torch.tensor([2.0, -3]).sigmoid())


def test_one_confusion_does_not_fill_the_error_sheet():
    values = torch.tensor([[0.01, 0.99, 0]] * 40 + [[0.4, 0, 0.6], [1, 0, 0]])
    rows = select_confident_errors(rank_predictions(values, torch.zeros(42, dtype=torch.int64)))
    assert rows == [*range(23), 40]


def test_names_in_any_script_have_glyphs(tmp_path):
    names = ["猫と犬", "고양이", "बिल्ली", "แมว", "قطة", "кошка", "ድመት"]
    sheet = draw_contact_sheet([torch.zeros(1, 3, 4, 4, dtype=torch.uint8)] * len(names), names)
    with pytest.warns(UserWarning, match="missing from font"):
        sheet.savefig(tmp_path / "default.png")
    with warnings.catch_warnings(action="error"):
        write_figure(tmp_path / "fallback.png", sheet)
