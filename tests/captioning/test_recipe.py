from types import SimpleNamespace

import pytest

from ignite_tasks.captioning import Recipe
from ignite_tasks.core.protocols import Progress


def list_triggered_epochs(trigger, epochs):
    """Simulate a run with two updates per epoch."""
    states = (
        SimpleNamespace(
            previous=Progress(n, n / 2),
            progress=Progress(n + 1, (n + 1) / 2),
            done=n + 1 == 2 * epochs,
        )
        for n in range(2 * epochs)
    )
    return [state.progress.epoch - 1 for state in states if trigger(state)]


@pytest.mark.parametrize(
    "epochs, warm_up, evaluated, kept",
    [
        (30, 10, range(10, 30), [10, 15, 20, 25]),
        (13, -1, range(6, 13), [10]),
        (3, 10, [2], []),
    ],
)
def test_evaluated_and_kept_epochs(epochs, warm_up, evaluated, kept):
    recipe = Recipe(epochs, warm_up)
    assert list_triggered_epochs(recipe.evaluates, epochs) == list(evaluated)
    assert list_triggered_epochs(recipe.keeps, epochs) == kept


def test_keep_every_sets_the_interval_of_kept_snapshots():
    assert list_triggered_epochs(Recipe(10, 2, keep_every=3).keeps, 10) == [3, 6, 9]
