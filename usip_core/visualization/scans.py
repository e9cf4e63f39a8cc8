"""The figure of a scan with its keypoints and objects."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from usip_core.arrays import Floats
from usip_core.visualization import canvas, palette
from usip_core.visualization.scenes import Scene, compute_scan_colors
from usip_core.visualization.vehicles import draw_close_up

_FIGURE_SIZE = (14, 9)
_CLOSE_UP_COUNT = 4
_CLOSE_UP_RANGE = 11.0  # m; nearer vehicles need little completion, farther ones have few points
_CLOSE_UP_HEIGHT = 0.22  # fraction of the figure
_HALF_WIDTH = 0.8  # of the overview, in normalized image coordinates
_RING_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)  # m


def draw_scene(path: Path, scene: Scene) -> None:
    """Save a perspective overview, above close-ups of the completed vehicles."""
    figure, table = canvas.create_figure(*_FIGURE_SIZE), scene.points
    ranges = np.hypot(*scene.corners.mean(axis=1)[:, :2].T)
    completed = np.unique(table[table[:, 4] > 0, 3]).astype(int)
    selected = completed[np.argsort(np.abs(ranges[completed] - _CLOSE_UP_RANGE))[:_CLOSE_UP_COUNT]]
    bottom = _CLOSE_UP_HEIGHT if len(selected) else 0
    overview = canvas.add_blank_axes(figure, (0, bottom, 1, 1 - bottom))
    _draw_overview(overview, scene, _FIGURE_SIZE[1] * (1 - bottom) / _FIGURE_SIZE[0])

    tops = canvas.project_points(scene.corners[selected, 1::2].mean(axis=1), *scene.get_camera())
    for column, (top, object_id) in enumerate(sorted(zip(tops.tolist(), selected, strict=True))):
        bounds = column / _CLOSE_UP_COUNT, 0, 1 / _CLOSE_UP_COUNT, bottom
        axes, rows = canvas.add_blank_axes(figure, bounds), table[table[:, 3] == object_id]
        label, letter = scene.labels[object_id], chr(ord("A") + column)
        measured, generated = rows[rows[:, 4] == 0, :3], rows[rows[:, 4] > 0, :3]
        draw_close_up(axes, measured, generated, palette.get_label_color(label))
        caption = f"{label}, {ranges[object_id] / scene.scale:.0f} m away, score {rows[0, 5]:.2f}"
        canvas.draw_caption(axes, f"{letter}: {caption}")
        overview.annotate(
            letter,
            np.nan_to_num(top, nan=9),  # outside the view, if it is behind the camera
            (0, 22),
            textcoords="offset points",
            ha="center",
            weight="bold",
            bbox={"boxstyle": "circle,pad=0.2", "fc": "w", "lw": 0},
            arrowprops={"arrowstyle": "-", "color": "w"},
        )
    figure.savefig(path)


def _draw_overview(axes: Any, scene: Scene, aspect: float) -> None:
    camera = scene.get_camera()

    def draw_points(points: Floats, colors: Floats, size: float) -> None:
        axes.scatter(*canvas.project_points(points, *camera).T, c=colors, s=size, linewidths=0)

    draw_points(scene.scan, compute_scan_colors(scene.scan), 0.7)
    _draw_sensor_and_range_rings(axes, scene)
    draw_points(scene.points, scene.compute_point_colors(), 1.5)
    lines, line_colors = scene.make_box_lines()
    lines = canvas.project_points(lines, *camera)
    axes.add_collection(LineCollection(list(lines), colors=line_colors, linewidths=0.7))
    draw_points(scene.keypoints, palette.get_sigma_colors(scene.keypoints[:, 3]), 14)

    # The view depends on no box, since one distant box would shrink everything else.
    x, y = canvas.project_points(np.zeros(3), *camera)
    limits = _HALF_WIDTH * np.array([-1, 1])
    axes.set(xlim=x + limits, ylim=y + aspect * limits)

    certain, uncertain = palette.get_sigma_colors(np.array([0.0, np.inf]))
    legend = {"certain keypoint": certain, "less certain": uncertain}
    legend |= dict(sorted(zip(scene.labels, scene.label_colors.tolist(), strict=True)))
    legend |= {"generated": palette.GENERATED} if scene.points[:, 4].any() else {}
    canvas.draw_legend(axes, legend, Line2D([], [], color="w", marker="^", ls="", label="sensor"))


def _draw_sensor_and_range_rings(axes: Any, scene: Scene) -> None:
    eye, target = scene.get_camera()
    ground_z = float(np.percentile(scene.scan[:, 2], 20)) if len(scene.scan) else 0.0
    mast = canvas.project_points(np.array([(0, 0, 0), (0, 0, ground_z)]), eye, target)
    axes.plot(*mast.T, c="w", lw=0.8, marker="^", markevery=[0], zorder=5)
    distance = np.linalg.norm(eye) / scene.scale
    step = _RING_STEPS[min(np.searchsorted(_RING_STEPS, distance / 5), len(_RING_STEPS) - 1)]
    # Each ring starts on the side that faces the camera, where its label is.
    angles = np.linspace(0, 2 * np.pi, 181) + np.arctan2(eye[1], eye[0])
    for radius in step * np.arange(1, 4):
        xy = np.c_[np.cos(angles), np.sin(angles)] * radius * scene.scale
        ring = canvas.project_points(np.c_[xy, np.full(len(xy), ground_z)], eye, target)
        axes.plot(*ring.T, c="w", lw=0.5, alpha=0.45)
        position = np.nan_to_num(ring[0], nan=9)
        axes.annotate(f"{radius:g} m", position, c="w", size=9, ha="center", va="bottom")
