import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extensions import UserError
from ignite_tasks.config.assignments import replace_assignments
from ignite_tasks.config.values import parse_value


@pytest.mark.parametrize(
    ("example", "text", "value"),
    [
        (True, "false", False),
        (False, "Yes", True),
        (0.1, "1e-3", 0.001),
        (0.1, "2", 2.0),
        (5, "1e3", 1000),
        ("a", "007", "007"),
        ("a", "true", "true"),
        ("a", "None", None),
        (None, "data/x", "data/x"),
        (None, "false", False),
        ([1], "3,4", [3, 4]),
        ((1, 2), "[3]", (3,)),
        (["a"], "lmt,lmt-fc", ["lmt", "lmt-fc"]),
    ],
)
def test_a_value_is_read_as_the_settings_type(example, text, value):
    parsed = parse_value("x", text, example)
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.parametrize(
    ("example", "text"), [(1, "0.5"), (0.1, "fast"), ([1], "a,b"), (True, "2")]
)
def test_another_type_is_refused(example, text):
    with pytest.raises(UserError, match="--set x"):
        parse_value("x", text, example)


@given(st.one_of(st.integers(), st.floats(allow_nan=False), st.text(), st.lists(st.integers())))
def test_a_replaced_value_reaches_every_form_of_assignment(value):
    tree = ast.parse("a = 1 / 0\nb: int = 1\nc, d = 1, 2\ne = f = 1\nif d:\n  g = 1\ne = [e]")
    replace_assignments(tree, dict.fromkeys("abceg", value))
    names = {}
    exec(compile(tree, "test", "exec"), names)
    assert [names[name] for name in "abcdefg"] == [value, value, value, 2, [value], 1, value]
