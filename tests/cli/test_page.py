"""The HTML page, in Chromium."""

import json
import shutil

import numpy as np
import pytest
from run_files import build_log, write_run, write_sweep

from ignite_tasks.cli import main

KEY = "val/main/loss"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
GET_CHART = "Chart.getChart([...document.querySelectorAll('canvas')].find(c => c.ariaLabel == key))"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser, tmp_path):
    """A function that opens the page of the runs in `tmp_path`. A script error fails the test."""
    page = browser.new_page(viewport={"width": 1400, "height": 1200}, offline=True)
    errors, urls, path = [], [], tmp_path / "page.html"
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))

    def open_page(*options):
        assert main(["report", "-o", str(tmp_path), "--html", str(path), *options]) == 0
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []
    assert urls == [path.as_uri()]


def evaluate_chart(page, expression, key=KEY):
    page.get_by_role("img", name=key, exact=True).scroll_into_view_if_needed()
    page.wait_for_function(f"key => !!{GET_CHART}", arg=key)
    return page.evaluate(f"key => {{ const chart = {GET_CHART}; return {expression}; }}", key)


def list_curves(page, key=KEY):
    """Each dataset's label, which a band's edge lacks, and its points."""
    expression = "chart.data.datasets.map(d => [d.label, d.data.map(p => [p.x, p.y])])"
    return json.loads(evaluate_chart(page, f"JSON.stringify({expression})", key))


def read_tooltip(page, dataset_index, point_index):
    point = f"chart.getDatasetMeta({dataset_index}).data[{point_index}].getCenterPoint()"
    position = evaluate_chart(page, point)
    page.get_by_role("img", name=KEY, exact=True).hover(position=position)
    page.wait_for_function(f"key => {GET_CHART}.tooltip.opacity > 0", arg=KEY)
    return evaluate_chart(
        page, "[...chart.tooltip.title, ...chart.tooltip.body.map(b => b.lines[0])]"
    )


def read_losses(run):
    return [entry[KEY] for entry in json.loads((run / "log").read_text())]


@pytest.mark.parametrize("run_count", [1, 10, 200])
def test_sorting_toggles_axes_and_hover(tmp_path, open_page, run_count):
    write_sweep(tmp_path, run_count)
    page = open_page()
    assert len(list_curves(page)) == run_count

    scores = {
        path.parent.name: json.loads(path.read_text())["top1"]
        for path in tmp_path.glob("*/evaluation.json")
    }
    table = page.locator("#runs")
    for is_descending in (False, True):
        table.get_by_role("button", name="evaluation/top1").click()
        names = table.locator("tbody label").all_text_contents()
        assert names == sorted(scores, key=scores.get, reverse=is_descending)
    table.get_by_role("button", name="run", exact=True).click()
    expected_names = [f"run-{index}" for index in range(run_count)]
    assert table.locator("tbody label").all_text_contents() == expected_names

    page.locator("#all-runs").click()
    assert list_curves(page) == []
    name = expected_names[-1]
    table.get_by_text(name, exact=True).click()
    losses = read_losses(tmp_path / name)
    for x_key, step in [("elapsed_time", 7), ("iteration", 100), ("epoch", 1)]:
        page.locator("#x-key").select_option(x_key)
        ((label, points),) = list_curves(page)
        assert label == name
        np.testing.assert_allclose(points, np.c_[step * np.arange(1, 31), losses], rtol=1e-6)

    page.get_by_text("Logarithmic y axis").click()
    pixels = evaluate_chart(page, "[0.25, 0.5, 1].map(v => chart.scales.y.getPixelForValue(v))")
    assert pixels[0] - pixels[1] == pytest.approx(pixels[1] - pixels[2])
    assert read_tooltip(page, 0, 9) == ["epoch 10", f"{name}: {losses[9]:.5g}"]


@pytest.mark.parametrize("run_count", [10, 200])
def test_mean_curves_have_a_band_of_one_deviation(tmp_path, open_page, run_count):
    write_sweep(tmp_path, run_count)
    page = open_page()
    page.locator("#controls").get_by_text("Mean over seed").click()
    page.locator("#runs").get_by_text("run-0", exact=True).click()
    curves = list_curves(page)
    assert len(curves) == 3 * run_count // 5
    assert curves[0][0] == "lr=0.01"
    losses = np.array([read_losses(tmp_path / f"run-{index}") for index in range(1, 5)])
    mean, std = losses.mean(0), losses.std(0, ddof=1)
    actual = [np.array(points)[:, 1] for _, points in curves[:3]]
    np.testing.assert_allclose(actual, [mean, mean - std, mean + std], rtol=1e-5)
    assert f"lr=0.01: {mean[9]:.5g} ± {std[9]:.5g} (n=4)" in read_tooltip(page, 0, 9)


def test_names_stay_text(tmp_path, open_page):
    name, key, remark = "<img src=x>", "</script><b>", '<!--<script>"&amp;'
    write_run(tmp_path / name, build_log([1.0], key), {key: 1}, remark=remark)
    write_run(tmp_path / "plain", build_log([None, 2.0], "constructor"))
    page = open_page("--aggregate-over", "seed")
    assert list_curves(page, key) == [[f"remark={remark}", [[100, 1]]]]
    assert [points for _, points in list_curves(page, "constructor")] == [[[100, None], [200, 2]]]
    cells = set(page.locator("#runs td, #runs button").all_text_contents())
    assert cells >= {name, remark, f"evaluation/{key}"}
    assert page.locator("img, b").count() == 0


def test_long_logs_of_unequal_length_share_their_sampled_iterations(tmp_path, open_page):
    for seed, length in enumerate([5000, 2503]):
        write_run(tmp_path / str(seed), build_log([float(seed)] * length, KEY), seed=seed)
    (_, points), *_ = list_curves(open_page("--aggregate-over", "seed"))
    assert len(points) <= 1002
    assert points[-1] == [500_000, 0]
    assert {y for x, y in points if x <= 250_300} == {0.5}
