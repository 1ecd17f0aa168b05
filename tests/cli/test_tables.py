"""The tables of `report`, on run directories with known contents."""

import csv
import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from run_files import SOURCE, build_log, write_run

from ignite_tasks.cli import main
from ignite_tasks.reports.aggregation import Statistic
from ignite_tasks.reports.formats import format_cell, format_csv, format_markdown

PRINTABLE_TEXT = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1)


@pytest.fixture
def run_report(tmp_path, capsys):
    def run_report(*options, status=0):
        assert main(["report", "-o", str(tmp_path), *options]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run_report


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("best", "expected_score", "expected_epoch"),
    [
        (None, "0.9", "2"),
        (["epoch", "max"], "0.7", "4"),
        (["val/main/accuracy", "min"], "0.5", "1"),
    ],
)
def test_best_is_the_runs_own(tmp_path, run_report, best, expected_score, expected_epoch):
    write_run(tmp_path / "a", build_log([0.5, 0.9, 0.9, 0.7]), record={"best": best})
    (row,) = parse_csv(run_report("--csv"))
    assert (row["last"], row["best"], row["best_epoch"]) == ("0.7", expected_score, expected_epoch)


def test_a_last_score_that_is_not_finite_is_shown(tmp_path, run_report):
    write_run(tmp_path / "a", build_log([0.5, None]))
    (row,) = parse_csv(run_report("--csv"))
    assert (row["last"], row["best"]) == ("nan", "0.5")


def test_the_run_table_has_differing_settings_and_evaluations(tmp_path, run_report):
    write_run(tmp_path / "a", build_log([0.5]), {"top1": 0.25}, lr=0.3)
    write_run(tmp_path / "b", build_log([0.5]), accumulate=2)
    header, first_row, _ = (line.split() for line in run_report().splitlines())
    assert header[4:6] == ["lr", "accumulate"]
    assert "seed" not in header
    assert (header[-1], first_row[-1], first_row[4]) == ("evaluation/top1", "0.25", "0.3")


def test_the_text_table_states_how_many_columns_it_omits(tmp_path, run_report):
    write_run(tmp_path / "a", evaluation={f"class_{index}": 0.5 for index in range(10)})
    assert "4 more columns" in run_report()
    assert "class_9" in run_report("--markdown")


@pytest.mark.parametrize("filename", ["log", "evaluation.json", "progress.json", "run.json"])
@pytest.mark.parametrize("content", ["{", "[1]"])
def test_a_damaged_run_does_not_hide_the_others(tmp_path, run_report, filename, content):
    write_run(tmp_path / "a", build_log([0.5]))
    (write_run(tmp_path / "b") / filename).write_text(content)
    assert [row["status"] for row in parse_csv(run_report("--csv"))] == ["finished", "unreadable"]
    assert "1 unreadable" in run_report("--aggregate-over", "seed")


def test_statistics_match_numpy(tmp_path, run_report):
    scores = np.random.default_rng(0).random((2, 4, 3))
    for index, lr in enumerate([10, 2]):
        for seed, values in enumerate(scores[index].tolist()):
            evaluation = {"top1": values[0]} if seed else None
            write_run(tmp_path / f"{index}-{seed}", build_log(values), evaluation, lr=lr, seed=seed)
    write_run(tmp_path / "failed", build_log([99.0]), record={"status": "failed"}, lr=2, seed=4)
    write_run(tmp_path / "older", build_log([99.0]), record={"created": -1}, lr=2, seed=0)
    rows = parse_csv(run_report("--aggregate-over", "seed", "--csv"))
    assert [(row["setting/lr"], row["runs"], row["excluded"]) for row in rows] == [
        ("2", "4", "1 failed, 1 duplicate"),
        ("10", "4", ""),
    ]
    for row, group in zip(rows, scores[::-1]):
        columns = {"last": group[:, -1], "best": group.max(1), "evaluation/top1": group[1:, 0]}
        for name, values in columns.items():
            actual = [float(row[f"{name}/{suffix}"]) for suffix in ("mean", "std", "count")]
            assert actual == pytest.approx([values.mean(), values.std(ddof=1), len(values)])
    assert run_report("--aggregate-over", "seed").count("(n=3)") == 2
    both = parse_csv(run_report("--aggregate-over", "seed", "--aggregate-over", "lr", "--csv"))
    assert [row["runs"] for row in both] == ["8"]


def test_groups_follow_the_code_and_not_its_comments_or_computed_settings(tmp_path, run_report):
    source = SOURCE + "offset = seed + 1\nlabel = f'run {offset}'\nmodel = Small()\n"
    sources = [source, "# note\n" + source.replace("seed = 0", "seed = 1"), source + "train()\n"]
    for seed, text in enumerate(sources):
        settings = {"lr": 0.1, "seed": seed, "offset": seed + 1, "label": f"run {seed + 1}"}
        write_run(tmp_path / str(seed), source=text, record={"settings": settings})
    rows = parse_csv(run_report("--aggregate-over", "seed", "--csv"))
    assert [row["runs"] for row in rows] == ["2", "1"]
    assert rows[0]["code"] != rows[1]["code"]


def test_a_run_that_has_not_started_joins_its_group_and_adds_no_column(tmp_path, run_report):
    write_run(tmp_path / "a", record={"settings": {"lr": 0.1, "seed": 0, "epoch": 5, "steps": 50}})
    for name, lr in [("b", 0.1), ("c", 0.2)]:
        write_run(tmp_path / name, record={"status": "stopped", "starts": []}, lr=lr, seed=1)
    assert [line.split() for line in run_report("--aggregate-over", "seed").splitlines()] == [
        ["lr", "runs", "excluded"],
        ["0.1", "1", "1", "stopped"],
        ["0.2", "0", "1", "stopped"],
    ]


def test_an_unknown_setting_is_refused(tmp_path, run_report):
    write_run(tmp_path / "a")
    assert "Did you mean 'seed'?" in run_report("--aggregate-over", "sede", status=2)


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        (0.91234, 0.00412, "0.9123 ± 0.0041"),
        (123.456, 1e-5, "123.5 ± 1e-05"),
        (2.5e-7, 1.25e-8, "2.5e-07 ± 1.25e-08"),
        (0.0, 0.0, "0 ± 0"),
        (0.5, None, "0.5000"),
        (float("nan"), float("nan"), "nan"),
    ],
)
def test_statistic_formatting(mean, std, expected):
    assert format_cell(Statistic(mean, std, 3, 3)) == expected


@given(PRINTABLE_TEXT | st.sampled_from(["_a_", "a__b__c", "![x](y)", "&amp;", "a\\|b", "~~a~~"]))
def test_markdown_cells_render_as_their_text(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    cells = [t for t in parser.parse(format_markdown([[text], [text]])) if t.type == "inline"]
    assert [[(c.type, c.content) for c in cell.children] for cell in cells] == [
        [("text", text)]
    ] * 2


@given(st.sampled_from(["=", "+", "-", "@", "\t", "\r", " ="]), PRINTABLE_TEXT)
def test_csv_text_is_never_a_formula(prefix, text):
    output = io.StringIO(format_csv([[prefix + text, "number"], [prefix + text, -1.5]]), newline="")
    expected = f"'{prefix}{text}"
    assert list(csv.reader(output)) == [[expected, "number"], [expected, "-1.5"]]


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_latex_prints_names_as_text(tmp_path, run_report, compile_latex):
    names = ["*a", "[1pt]b", r"\relax{c}", '#$%&d"', "e<f>|g", "h--i^~", "j_k!`"]
    for name in names:
        write_run(tmp_path / name, build_log([0.5]))
    pdf_path = compile_latex(run_report("--latex"))
    text = subprocess.check_output(["pdftotext", "-layout", pdf_path, "-"], text=True)
    # The default font draws the underscore as a rule, and has the grave only as an accent.
    for name in [*names[:-1], "jk!"]:
        assert name in re.sub(r"[\s_]", "", text)
