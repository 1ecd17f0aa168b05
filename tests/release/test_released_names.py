"""Every name that the manual and the bundled experiments of 0.1.0 use still resolves.

A line of released_names.txt is `module:attribute`, followed by the parameter names of a callable.
"""

import inspect
import pkgutil
from pathlib import Path

import pytest

RELEASED_NAMES = Path(__file__).with_name("released_names.txt").read_text().splitlines()


@pytest.mark.parametrize("line", RELEASED_NAMES, ids=lambda line: line.partition("(")[0])
def test_released_name_resolves_with_its_parameters_in_order(line):
    name, _, parameter_list = line.removesuffix(")").partition("(")
    value = pkgutil.resolve_name(name)
    if parameter_list:
        expected = parameter_list.split(", ")
        actual = [
            parameter.name
            for parameter in inspect.signature(value).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        assert actual[: len(expected)] == expected
