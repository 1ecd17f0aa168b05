"""Lists as inputs of `predict`."""

from pathlib import Path

import pytest

from ignite_tasks.core.errors import DataError
from ignite_tasks.inference.input_files import InputFile, expand_input


def list_inputs(directory, text):
    for name in ("a.mp4", "b, c.mp4", "d e.mp4"):
        (directory / name).touch()
    (directory / "list.txt").write_text(text)
    files = expand_input(InputFile(Path("data/list.txt"), directory / "list.txt"), [".mp4"])
    assert [file.path.parent for file in files] == [directory] * len(files)
    return [str(file.display_path).removeprefix("data/") for file in files]


@pytest.mark.parametrize(
    "text",
    [
        "gone.mp4\na.mp4\nb, c.mp4\n\nd e.mp4",
        "gone.mp4 0\na.mp4 1\nb, c.mp4 2\nd e.mp4 high jump\n",
        'label,file\n0,gone.mp4\n1,a.mp4\n2,"b, c.mp4"\n3,d e.mp4\n',
        "gone.mp4\tx\r\na.mp4\ty\r\nb, c.mp4\tz\r\nd e.mp4\tw\r\n",
    ],
)
def test_each_row_gives_its_file_even_if_that_is_missing(tmp_path, text):
    assert list_inputs(tmp_path, text) == ["gone.mp4", "a.mp4", "b, c.mp4", "d e.mp4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb", "None of the first rows"),
        ("a.mp4\nb", "line 2 must name one input file"),
        ("a.mp4,d e.mp4", "line 1 must name one input file"),
    ],
)
def test_a_row_without_exactly_one_file_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        list_inputs(tmp_path, text)
