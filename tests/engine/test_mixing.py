"""Classifier's mixup, cutmix and class_weights."""

from functools import partial

import pytest
import torch
from graph_tape import Tape
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ignite_tasks import Classifier
from ignite_tasks.core.errors import UserError

OPTIONS = [{"mixup": 0.8}, {"cutmix": 1.0}, {"mixup": 0.4, "cutmix": 1}]
# Sample i is 1 in channel i only, so the mean of a mixed sample is its soft label.
IMAGES, LABELS = torch.eye(4)[:, :, None, None].repeat(1, 1, 6, 9), torch.arange(4)


def build_classifier(**options):
    return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4 * 54, 4)), **options)


@given(st.integers(0, 2**31), st.sampled_from(OPTIONS))
def test_the_loss_is_cross_entropy_with_the_mixed_pixels_shares(seed, options):
    torch.manual_seed(seed)
    model, seen = build_classifier(**options), []
    model.network.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
    loss = model(IMAGES, LABELS)["loss"]
    torch.testing.assert_close(loss, functional.cross_entropy(seen[1], seen[0].mean((2, 3))))
    if "mixup" not in options:
        assert set(seen[0].unique().tolist()) <= {0, 1}


@pytest.mark.parametrize("options", OPTIONS)
def test_a_replayed_graph_draws_again_and_reads_no_value_on_the_host(options):
    model = build_classifier(**options, class_weights=[1, 2, 3, 4])
    with Tape() as tape:
        loss = model(IMAGES, LABELS)["loss"]
    operators = {operator.overloadpacket.__name__ for operator, *_ in tape.calls}
    assert not operators & {"_local_scalar_dense", "nonzero", "lift_fresh", "_is_all_true"}
    losses = set()
    for seed in range(5):
        torch.manual_seed(seed)
        tape.replay()
        torch.manual_seed(seed)
        assert loss.item() == pytest.approx(model(IMAGES, LABELS)["loss"].item())
        losses.add(loss.item())
    assert len(losses) > 2


def test_validation_is_neither_mixed_nor_weighted():
    model = build_classifier(mixup=1, cutmix=1, class_weights=[1, 2, 3, 4]).eval()
    expected = functional.cross_entropy(model.network(IMAGES), LABELS)
    assert model(IMAGES, LABELS)["loss"] == expected


def test_balanced_weights_train_as_those_of_scikit_learn(train_objects):
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    labels = (inputs[:, 0] > 0.3).long() + (inputs[:, 0] > 1)
    whole = TensorDataset(inputs, labels)
    train_set = ConcatDataset([Subset(whole, range(10, 40)), Subset(whole, [0, 1])])
    counted = torch.cat([labels[10:], labels[:2]]).numpy()
    weights = compute_class_weight("balanced", classes=labels.unique().numpy(), y=counted)
    smoothed = partial(nn.CrossEntropyLoss, label_smoothing=0.1)
    states = []
    for options in (
        {"loss": smoothed(), "class_weights": "balanced"},
        {"loss": smoothed(torch.tensor(weights).float())},
    ):
        torch.manual_seed(0)
        model = Classifier(nn.Linear(4, len(weights)), **options)
        train_objects(model=model, dataset=(train_set, None), accumulate=2)
        states.append(model.network.state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixup": -1}, "mixup must be a number >= 0"),
        ({"class_weights": "balance"}, 'must be "balanced" or a number'),
        ({"class_weights": [1, 2]}, "2 values for 4 logits"),
        ({"class_weights": "balanced"}, "prepare_training"),
        ({"class_weights": [1] * 4, "loss": functional.mse_loss}, "needs torch's cross entropy"),
        ({"cutmix": 1}, "cutmix needs images or clips"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        build_classifier(**options)(IMAGES.flatten(1), LABELS)
