import textwrap
from pathlib import Path

import pytest

BASE_EXPERIMENT = Path(__file__).with_name("points.py").read_text()


@pytest.fixture
def write_experiment(tmp_path):
    """Writes the base experiment with each of `additions` appended, and returns its path."""

    def write_file(*additions, name="small"):
        path = tmp_path / f"{name}.py"
        path.write_text("\n".join([BASE_EXPERIMENT, *map(textwrap.dedent, additions)]))
        return path

    return write_file
