import json

import pytest
import torch
import torchmetrics
from ignite import metrics
from sklearn.metrics import f1_score, recall_score
from support import read_checkpoint, read_log, run_on_ranks
from torch import nn
from torch.utils.data import TensorDataset

from extensions import EMA, Evaluator, PreciseBN, Profiler, UserError
from ignite_tasks import Classifier

X = torch.arange(148.0).square().sin().view(37, 4)
Y = X[:, :3].argmax(1)


def test_metrics_of_both_libraries_equal_scikit_learns(train_objects):
    torch.manual_seed(0)
    model, recall = Classifier(nn.Linear(4, 3)), metrics.Recall()
    evaluator = Evaluator(
        metrics={
            "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
            "recall": recall,
            "mean_recall": recall.mean(),
            "error": metrics.Accuracy(
                lambda output: (output[0].argmax(1) != output[1], output[1] >= 0)
            ),
        }
    )
    result = train_objects(
        model=model,
        dataset=(TensorDataset(X, Y),) * 2,
        extension=[evaluator],
        best=("val/f1", "max"),
    )
    predicted, entry = model.network(X).argmax(1), result.log[-1]
    assert entry["val/f1"] == pytest.approx(f1_score(Y, predicted, average="macro"))
    assert [entry[f"val/recall/{index}"] for index in range(3)] == pytest.approx(
        recall_score(Y, predicted, average=None)
    )
    assert entry["val/mean_recall"] == pytest.approx(recall_score(Y, predicted, average="macro"))
    assert entry["val/error"] == pytest.approx(1 - entry["val/main/accuracy"])
    assert result.best_score == max(entry["val/f1"] for entry in result.log)


COUNTING = """
import torch, torchmetrics
from ignite.metrics import ConfusionMatrix, Precision
from extensions import Evaluator
from ignite_tasks import Classifier

batchsize, epoch = 12, 1
data = torch.utils.data.TensorDataset(torch.eye(2).repeat(3, 1)[:5], torch.tensor([0, 1, 0, 1, 0]))
dataset, model = (data, data), Classifier(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
metrics = {"count": ConfusionMatrix(2).sum(), "precision": Precision(average=True)}
metrics["support"] = torchmetrics.StatScores("multiclass", num_classes=2, average="micro")
extension = [Evaluator(metrics=metrics, output_fn=lambda model, x, y: (x, y))]
"""


def test_metrics_count_each_sample_once_with_an_empty_rank(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    entry = read_log(run_on_ranks(3, "train", "counting.py", "-l", 0, cwd=tmp_path).run)[0]
    assert (entry["val/count"], entry["val/support/4"], entry["val/precision"]) == (5, 5, 1)


def test_metrics_need_no_loss_and_no_forward(train_objects):
    model = nn.ModuleDict({"head": nn.Linear(4, 3)})
    settings = {
        "model": model,
        "dataset": (TensorDataset(X, Y),) * 2,
        "update_model": lambda context, x, y: {},
    }
    with pytest.raises(UserError, match="no forward"):
        train_objects(**settings)
    evaluator = Evaluator(
        metrics={"accuracy": metrics.Accuracy()}, output_fn=lambda model, x, y: (model.head(x), y)
    )
    log = train_objects(**settings, extension=[evaluator]).log
    assert log[0]["val/accuracy"] == pytest.approx(
        (model.head(X).argmax(1) == Y).float().mean().item()
    )


def test_precise_bn_measures_the_averaged_weights_and_training_is_unaffected(train_objects):
    def train_model(*extension):
        torch.manual_seed(0)
        model = Classifier(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)))
        result = train_objects(
            model=model,
            dataset=(TensorDataset(X, Y),) * 2,
            batchsize=37,
            best=("epoch", "max"),
            extension=extension,
        )
        return model, result.run_directory

    (model, run), (plain_model, _) = train_model(EMA(0.7), PreciseBN(1)), train_model()
    torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), rtol=0, atol=0)
    average = read_checkpoint(run)
    torch.testing.assert_close(read_checkpoint(run, "best.pt"), average, rtol=0, atol=0)
    assert not average["network.0.weight"].equal(model.network[0].weight)
    inputs = nn.functional.linear(X, average["network.0.weight"], average["network.0.bias"])
    torch.testing.assert_close(average["network.1.running_mean"], inputs.mean(0))
    torch.testing.assert_close(average["network.1.running_var"], inputs.var(0, correction=0))


@pytest.mark.parametrize("gpu", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_the_profiler_traces_its_window_and_prints_a_table(train_objects, capsys, gpu):
    run = train_objects(extension=[Profiler(4, 3)], gpu=gpu).run_directory
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::addmm" for event in events) == 3
    table = capsys.readouterr().out.partition("Profile of updates 5 to 7")[2]
    assert ("aten::" if gpu < 0 else "GPU kernels") in table


def test_ema_keeps_a_mask_with_infinities(train_objects):
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    for epoch in (1, 2):
        model = Classifier(nn.Linear(4, 2))
        model.register_buffer("mask", mask.clone())
        result = train_objects(model=model, extension=[EMA(0.9)], epoch=epoch, run_name="run")
    assert read_checkpoint(result.run_directory)["mask"].equal(mask)
