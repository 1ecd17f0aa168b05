"""Certified and attacked accuracy against the radius."""

import torch
from torch import Tensor

from extensions.pictures import save_picture
from ignite_tasks.core.protocols import Run

POINT_COUNT = 400


def plot_accuracy(run: Run, certified: Tensor, distances: dict[str, Tensor]) -> None:
    """Save `robustness.png`. The true accuracy lies between the certified and attacked curves."""
    from matplotlib.figure import Figure

    curves = {"certified": certified} | {
        f"under {name}": values for name, values in distances.items()
    }
    finite = torch.cat([thresholds[thresholds.isfinite()] for thresholds in curves.values()])
    max_radius = (float(finite.quantile(0.995)) if len(finite) else 0) or 1
    radii = torch.linspace(0, max_radius, POINT_COUNT, dtype=torch.float64)
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(
        xlabel="L2 radius, in the units of the inputs",
        ylabel="accuracy",
        xlim=(0, max_radius),
        ylim=(0, 1),
    )
    for name, thresholds in curves.items():
        accuracy = (thresholds > radii.unsqueeze(1)).sum(1) / len(thresholds)
        axes.plot(radii.numpy(), accuracy.numpy(), label=f"{name} ({len(thresholds):,} images)")
    axes.grid(alpha=0.3)
    axes.legend()
    save_picture(run, "robustness", figure)
