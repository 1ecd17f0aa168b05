from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from ignite_tasks import Classifier

CLASS_WEIGHTS = torch.tensor([1.0, 0.5, 20.0])
LOSSES = [
    functional.cross_entropy,
    nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1),
    partial(functional.cross_entropy, weight=CLASS_WEIGHTS),
    nn.CrossEntropyLoss(reduction="sum"),
    lambda logits, labels: 2 * functional.nll_loss(logits.log_softmax(1), labels, CLASS_WEIGHTS),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_no_result_depends_on_how_a_batch_is_split(train_objects, loss):
    torch.manual_seed(0)
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    y[torch.rand(32) < 0.5] = -100
    models = [Classifier(nn.Linear(4, 3), loss) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    log = train_objects(
        model=models[0], dataset=(TensorDataset(x, y),) * 2, batchsize=32, accumulate=16
    ).log
    optimizer = torch.optim.SGD(models[1].parameters(), lr=0.1)
    for entry in log:
        optimizer.zero_grad()
        (value := loss(models[1].network(x), y)).backward()
        optimizer.step()
        assert entry["main/loss"] == pytest.approx(value.item(), rel=1e-4)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert log[-1]["val/main/loss"] == pytest.approx(loss(models[1].network(x), y).item(), rel=1e-4)
    hits = models[1].network(x).argmax(1) == y
    assert log[-1]["val/main/accuracy"] == pytest.approx(hits[y >= 0].float().mean().item())


@given(
    st.lists(st.sampled_from([0, 1, 2, 255]), min_size=8, max_size=8).filter(
        lambda labels: min(labels) < 3
    )
)
def test_ignored_pixels_do_not_count_with_any_loss(labels):
    logits, labels = torch.arange(24.0).sin().view(2, 3, 2, 2), torch.tensor(labels).view(2, 2, 2)
    expected = (logits.argmax(1) == labels)[labels != 255].float().mean()
    for loss in (
        nn.CrossEntropyLoss(ignore_index=255),
        lambda x, y: functional.cross_entropy(x, y, ignore_index=255),
    ):
        torch.testing.assert_close(
            Classifier(nn.Identity(), loss)(logits, labels)["accuracy"], expected
        )


def test_the_default_loss_of_one_logit_is_binary():
    logits, labels = torch.tensor([[2.0], [-1.0]]), torch.tensor([1, 1])
    values = Classifier(nn.Identity())(logits, labels)
    assert values["loss"].item() == pytest.approx(-logits.sigmoid().log().mean().item())
    assert values["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (functional.mse_loss, 50 + torch.arange(32.0)[:, None]),
        (nn.L1Loss(), torch.rand(32, 3)),
        (lambda x, y: (x - y).abs().mean(), 2 + torch.rand(32, 1)),
        (nn.BCEWithLogitsLoss(), torch.arange(96.0).view(32, 3) % 2),
    ],
)
def test_targets_that_are_no_single_class_select_the_best_by_loss(train_objects, loss, targets):
    data = TensorDataset(torch.randn(32, 4), targets)
    result = train_objects(
        model=Classifier(nn.Linear(4, targets.shape[1]), loss), dataset=(data, data)
    )
    assert not [key for key in result.log[0] if "accuracy" in key]
    assert result.best_score == min(entry["val/main/loss"] for entry in result.log)


def test_an_extension_observes_the_loss_as_one_number(train_objects):
    losses = []
    log = train_objects(
        extension=[lambda trainer: losses.append(float(trainer.observation["main/loss"]))], epoch=1
    ).log
    assert log[0]["main/loss"] == pytest.approx(sum(losses) / 4)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_classifier_compiles_into_one_graph(loss):
    model, batch = (
        Classifier(nn.Linear(4, 3), loss, topk=2),
        (torch.randn(3, 4), torch.tensor([2, -100, 0])),
    )
    torch._dynamo.reset()
    torch.testing.assert_close(
        torch.compile(model, backend="eager", fullgraph=True)(*batch), model(*batch)
    )


def test_a_loss_that_flattens_tokens_is_a_mean_over_all_counted_tokens(train_objects):
    def compute_loss(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    torch.manual_seed(0)
    tokens, labels = torch.randint(5, (2, 8, 5))
    labels[:4, 1:] = -100
    model = Classifier(nn.Embedding(5, 5), compute_loss)
    logits = model.network(tokens).detach()
    entry = train_objects(
        model=model, dataset=(TensorDataset(tokens, labels), None), batchsize=8, accumulate=4
    ).log[0]
    assert entry["main/loss"] == pytest.approx(compute_loss(logits, labels).item())
    assert entry["main/accuracy"] == pytest.approx((logits.argmax(2) == labels).sum().item() / 24)
