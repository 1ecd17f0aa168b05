import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ignite_tasks.core.errors import DataError
from ignite_tasks.data.class_order import match_class_rows

CLASSES = ["air drumming", "hop", "sit", "wave"]


def build_network(class_count):
    """The hidden layer has as many channels as there are stored classes."""
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, class_count))


@given(st.lists(st.integers(0, 3), min_size=2, unique=True), st.booleans())
def test_each_class_keeps_its_logit(order, complete):
    stored, network, inputs = build_network(4), build_network(len(order)), torch.randn(5, 3)
    classes, state = [CLASSES[i].title().replace(" ", "_") for i in order], stored.state_dict()
    network.load_state_dict(
        state | match_class_rows(state, CLASSES, network, classes, complete, "")
    )
    torch.testing.assert_close(network(inputs), stored(inputs)[:, order])


def test_a_new_class_starts_from_its_initial_row_and_cannot_be_evaluated():
    state, network = build_network(4).state_dict(), build_network(4)
    classes = ["wave", "run", "hop", "sit"]
    bias = match_class_rows(state, CLASSES, network, classes, False, "w.pt")["2.bias"]
    assert bias[1] == network[2].bias[1]
    assert bias[[0, 2, 3]].equal(state["2.bias"][[3, 1, 2]])
    with pytest.raises(DataError, match="not trained on the classes run"):
        match_class_rows(state, CLASSES, network, classes, True, "w.pt")


def test_an_uncertain_output_layer_is_refused():
    network = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)})
    with pytest.raises(DataError, match="any of first, second could be the output layer"):
        match_class_rows(network.state_dict(), CLASSES, network, CLASSES[::-1], True, "w.pt")
