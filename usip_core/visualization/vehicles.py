"""Close-ups of vehicles, before and after completion."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from usip_core.arrays import Floats
from usip_core.visualization import canvas, palette


def draw_close_up(
    axes: Any, measured: Floats, generated: Floats, color: Sequence[float], completed: bool = True
) -> None:
    """Draw a vehicle's (N, 3) level-frame points from the side that the sensor cannot see."""
    points = np.r_[measured, generated]
    lower, upper = points.min(axis=0), points.max(axis=0)
    center = (lower + upper) / 2
    _, principal_axes = np.linalg.eigh(np.cov(generated[:, :2].T))
    lateral, longitudinal = (axis * np.copysign(1, axis @ center[:2]) for axis in principal_axes.T)
    eye = center + np.r_[2.2 * lateral - 0.7 * longitudinal, 0.6] * np.linalg.norm(upper - lower)
    points = points if completed else measured
    colors = np.where(np.arange(len(points))[:, None] < len(measured), color, palette.GENERATED)
    canvas.draw_object(axes, points, colors, eye, center)
    axes.set(xlim=(-0.23, 0.23), ylim=(-0.15, 0.11))


def draw_before_and_after(path: Path, examples: Mapping[str, tuple[Floats, Floats]]) -> None:
    """Save a column for each example's (N, 3) measured and generated points."""
    count = max(len(examples), 1)
    figure = canvas.create_figure(3.2 * count, 3.8)
    for column, (title, clouds) in enumerate(examples.items()):
        for bottom, completed in ((0.52, False), (0.04, True)):
            axes = canvas.add_blank_axes(figure, (column / count, bottom, 1 / count, 0.48))
            draw_close_up(axes, *clouds, palette.MEASURED, completed)
        canvas.draw_caption(axes, title, 0.0)
    figure.savefig(path)
