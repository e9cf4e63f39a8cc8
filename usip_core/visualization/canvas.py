"""Drawing primitives for point clouds on a dark background."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from usip_core.arrays import Floats
from usip_core.visualization import palette

LEGEND_STYLE: dict[str, Any] = {"facecolor": palette.BACKGROUND, "labelcolor": "white"}


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure; the size is in hundreds of pixels."""
    return Figure(figsize=(width, height), dpi=100, facecolor=palette.BACKGROUND)


def add_blank_axes(figure: Figure, bounds: tuple[float, float, float, float]) -> Any:
    """Return axes without decorations at (left, bottom, width, height), in figure fractions."""
    axes = figure.add_axes(bounds)
    axes.set_axis_off()
    return axes


def project_points(points: Floats, eye: Floats, target: Floats) -> Floats:
    """Return (..., 2) normalized image coordinates of a z-up pinhole camera; NaN behind it."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(forward, (0, 0, 1))
    right /= np.linalg.norm(right)
    xyz = (points[..., :3] - eye) @ np.array([right, np.cross(right, forward), forward]).T
    return xyz[..., :2] / np.where(xyz[..., 2:] > 0.5, xyz[..., 2:], np.nan)


def draw_object(axes: Any, points: Floats, colors: Floats, eye: Floats, target: Floats) -> None:
    """Draw (N, 3) points with (N, 3) RGB colors from back to front, shaded by depth."""
    depth = np.linalg.norm(points - eye, axis=1)
    order = np.argsort(-depth)
    shaded = colors * np.interp(depth, (depth.min(), depth.max()), (1.0, 0.5))[:, None]
    axes.scatter(*project_points(points[order], eye, target).T, c=shaded[order], s=3, linewidths=0)


def draw_caption(axes: Any, text: str, y: float = 0.03, color: Any = "w") -> None:
    """Draw centered text. Dollar signs, as in a user's file name, do not start math mode."""
    axes.text(0.5, y, text.replace("$", r"\$"), c=color, ha="center", transform=axes.transAxes)


def draw_legend(axes: Any, colors: Mapping[str, Any], last_entry: Line2D, **style: Any) -> None:
    """Draw a legend with a dot for each label in `colors`, followed by `last_entry`."""
    dots = [Line2D([], [], c=color, marker="o", ls="", label=key) for key, color in colors.items()]
    axes.legend(handles=[*dots, last_entry], loc="upper left", **LEGEND_STYLE, **style)
