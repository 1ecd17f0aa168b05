from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ignite_tasks.core.errors import UserError
from ignite_tasks.launcher.sweep_grid import expand_grid, parse_sweep_options

LITERALS = st.recursive(st.integers() | st.text(), lambda items: st.lists(items, max_size=3))


@given(st.lists(LITERALS.map(repr), min_size=1, max_size=8, unique=True))
def test_literals_survive_splitting_and_get_distinct_directory_names(values):
    grid = parse_sweep_options([f"x={', '.join(values)}"], ())
    assert grid == {"x": values}
    names = list(expand_grid(grid))
    assert len(names) == len(values)
    assert all(Path(name).name == name for name in names)
    assert max(len(name.encode()) for name in names) < 255


def test_names_do_not_depend_on_the_order_of_the_options():
    runs = expand_grid(parse_sweep_options(["seed=0,1", "lr=0.1,1e-3"], ()))
    assert list(runs) == ["lr=0.1,seed=0", "lr=1e-3,seed=0", "lr=0.1,seed=1", "lr=1e-3,seed=1"]
    assert runs["lr=1e-3,seed=0"] == {"lr": "1e-3", "seed": "0"}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["lr"], "NAME=A,B,C"),
        (["lr=1,,2"], "empty value"),
        (["lr=[1,2"], "unbalanced"),
        (["lr=1],[2"], "unbalanced"),
        (["lr=1", "lr=2"], "also gives"),
        (["epoch=1,2"], "also gives"),
        ([f"x{index}=0,1" for index in range(40)], "the limit is 256"),
    ],
)
def test_bad_options_are_refused(texts, message):
    with pytest.raises(UserError, match=message):
        parse_sweep_options(texts, ["epoch"])
