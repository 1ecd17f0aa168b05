from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

from extensions import PlotReport, plot_report


@pytest.fixture
def saved_figures(monkeypatch):
    figures, save_figure = [], Figure.savefig

    def record_figure(figure, *arguments, **options):
        figures.append(figure)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures


def write_plots(extension, output_directory, **values):
    log = [{"iteration": index, **{k: v * index for k, v in values.items()}} for index in (1, 2)]
    extension.initialize(SimpleNamespace(log=log, rank=0, out=output_directory))
    extension.finalize()


def get_legend_labels(figure):
    return [[text.get_text() for text in axes.get_legend().get_texts()] for axes in figure.axes]


def test_every_validation_score_gets_its_own_axes(tmp_path, saved_figures):
    values = {"main/loss": 2, "val/main/loss": 3, "main/accuracy": 0.4, "val/main/accuracy": 0.3}
    values |= {"val/psnr": 30, "val/$x^$": 900, "main/norm": 5, "val/elapsed_time": 1, "lr": 0.1}
    write_plots(PlotReport(), tmp_path, **values)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["accuracy.png", "loss.png"]
    assert list(map(get_legend_labels, saved_figures)) == [
        [["main/loss", "val/main/loss"]],
        [["main/accuracy", "val/main/accuracy"], ["val/psnr"], [r"val/\$x^\$"]],
    ]
    assert list(saved_figures[1].axes[1].lines[0].get_ydata()) == [30, 60]


def test_listed_keys_share_axes_only_at_a_similar_scale(tmp_path, saved_figures):
    write_plots(PlotReport(["a", "b", "c", "absent"]), tmp_path, a=1, b=500, c=3)
    assert (tmp_path / "plot.png").exists()
    assert get_legend_labels(saved_figures[0]) == [["a", "c"], ["b"]]


@pytest.mark.parametrize("draw_seconds", [0.1, 5, 200])
def test_redrawing_takes_a_bounded_fraction_of_the_run(monkeypatch, draw_seconds):
    clock = SimpleNamespace(seconds=0.0, draw_count=0)

    def advance_clock(trainer):
        clock.seconds += draw_seconds
        clock.draw_count += 1

    monkeypatch.setattr(plot_report, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    extension, trainer = PlotReport(), SimpleNamespace(log=[], rank=0)
    monkeypatch.setattr(extension, "_write_plots", advance_clock)
    extension.initialize(trainer)
    for iteration in range(5000):
        clock.seconds += 10
        trainer.log.append({"iteration": iteration})
        extension(trainer)
    assert clock.draw_count > 1
    assert (clock.draw_count - 1) * draw_seconds <= 0.02 * clock.seconds
