"""Figures of shape completions, with and without ground truth."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.geometry import compute_bounding_sphere
from usip_core.visualization import canvas, palette

_PANEL_SIZE = 2.2
_EXAMPLES_PER_ROW = 2
_AZIMUTHS = (0.6, 2.7, 4.8)  # rad
_MAX_DRAWN_POINT_COUNT = 18_000
_INPUT_COLOR = (0.6, 0.65, 0.7)


def draw_shapes(path: Path, examples: Mapping[str, Sequence[Floats]]) -> None:
    """Save three panels for each example's (N, 3) input, predicted and true points, with y up."""
    row_count, column_count = math.ceil(len(examples) / _EXAMPLES_PER_ROW), 3 * _EXAMPLES_PER_ROW
    figure = canvas.create_figure(_PANEL_SIZE * column_count, _PANEL_SIZE * row_count)
    width, height = 1 / column_count, 1 / max(row_count, 1)
    for index, (name, clouds) in enumerate(examples.items()):
        partial, predicted, truth = (cloud[:, [0, 2, 1]] * (1, -1, 1) for cloud in clouds)
        # The camera views the hole obliquely.
        azimuth = np.arctan2(*truth.mean(axis=0)[1::-1]) + 0.7
        eye = 4.8 * np.array([np.cos(azimuth), np.sin(azimuth), 0.55])
        panels = (
            (name, partial[:0], _INPUT_COLOR),
            ("predicted", predicted, palette.GENERATED),
            ("truth", truth, palette.MEASURED),
        )
        for panel_index, (title, part, color) in enumerate(panels, 3 * index):
            row, column = divmod(panel_index, column_count)
            bounds = column * width, 1 - (row + 1) * height, width, height
            axes = canvas.add_blank_axes(figure, bounds)
            colors = np.repeat([_INPUT_COLOR, color], [len(partial), len(part)], axis=0)
            canvas.draw_object(axes, np.r_[partial, part], colors, eye, np.zeros(3))
            axes.set(xlim=(-0.2, 0.2), ylim=(-0.21, 0.19))
            canvas.draw_caption(axes, title)
    figure.savefig(path)


def draw_completions(path: Path, examples: Mapping[str, tuple[Floats, Floats]]) -> None:
    """Save three views of each example's (N, 3) measured and generated points, with y up."""
    row_count = math.ceil(len(examples) / _EXAMPLES_PER_ROW)
    column_count = len(_AZIMUTHS) * min(len(examples), _EXAMPLES_PER_ROW)
    panel_size = _PANEL_SIZE * len(_AZIMUTHS) * _EXAMPLES_PER_ROW / column_count
    figure = canvas.create_figure(panel_size * column_count, panel_size * row_count)
    width, height = 1 / column_count, 1 / row_count
    for index, (name, (measured, generated)) in enumerate(examples.items()):
        measured = ops.sample_evenly(measured, _MAX_DRAWN_POINT_COUNT // len(examples))
        points = np.r_[measured, generated][:, [0, 2, 1]] * (1, -1, 1)
        center, radius = compute_bounding_sphere(points)
        counts = len(measured), len(generated)
        colors = np.repeat([palette.MEASURED, palette.GENERATED], counts, axis=0)
        captions = name, "measured", f"{len(generated):,} generated"
        for offset, azimuth in enumerate(_AZIMUTHS):
            row, column = divmod(len(_AZIMUTHS) * index + offset, column_count)
            bounds = column * width, 1 - (row + 1) * height, width, height
            axes = canvas.add_blank_axes(figure, bounds)
            eye = 4.8 * np.array([np.cos(azimuth), np.sin(azimuth), 0.45])
            canvas.draw_object(axes, (points - center) / radius, colors, eye, np.zeros(3))
            axes.set(xlim=(-0.2, 0.2), ylim=(-0.21, 0.19))
            color = ("w", palette.MEASURED, palette.GENERATED)[offset]
            canvas.draw_caption(axes, captions[offset], color=color)
    figure.savefig(path)
