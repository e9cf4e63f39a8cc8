"""Figures of tracks over their scan, and GIF animations of them."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.geometry import BOX_EDGES, make_arrow_lines, make_heading_lines
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.tracking.track import Track
from usip_core.visualization import palette
from usip_core.visualization.canvas import (
    add_blank_axes,
    create_figure,
    draw_legend,
    project_points,
)

MAX_GIF_FRAMES = 600
# The eye and target are fixed in the level frame, so that the view is steady between frames.
_CAMERA = np.array([-20.0, -4.0, 15.0]), np.array([7.0, 0.0, -2.0])
_MAX_RANGE = 75.0  # m


def draw_tracks(frame: SensorFrame, points: Floats, tracks: Sequence[Track]) -> Figure:
    """Return the figure of (N, 3+) `points` and their `tracks`, both in the input frame."""
    figure = create_figure(8.0, 4.8)
    axes = add_blank_axes(figure, (0, 0, 1, 1))

    def draw_points(cloud: Floats, color: object, size: float) -> None:
        axes.scatter(*project_points(cloud, *_CAMERA).T, color=color, s=size, linewidths=0)

    scan, _ = ops.crop_by_range(frame.to_level_frame(points), 0.0, _MAX_RANGE)
    scan = ops.sample_evenly(scan, 70_000)
    is_above_ground = scan[:, 2] - ops.estimate_ground_height(scan) > 0.25
    draw_points(scan[~is_above_ground], "0.28", 0.5)
    draw_points(scan[is_above_ground], "0.5", 0.5)
    for track in tracks:
        color, box = palette.get_track_color(track.id), frame.to_level_frame(track.corners)[None]
        draw_points(frame.to_level_frame(track.generated), palette.GENERATED, 0.6)
        draw_points(frame.to_level_frame(track.remembered), palette.REMEMBERED, 0.6)
        draw_points(frame.to_level_frame(points[track.indices]), color, 0.8)
        arrows = make_arrow_lines(box, track.velocity[None] @ frame.pose[:3, :3])
        lines = np.concatenate([box[:, BOX_EDGES], make_heading_lines(box), arrows], axis=1)
        segments, style = list(project_points(lines[0], *_CAMERA)), ":" if track.coasting else "-"
        axes.add_collection(LineCollection(segments, colors=[color], lw=0.8, ls=style))
        top = project_points(box[0, 1::2].mean(axis=0) + (0, 0, 0.7), *_CAMERA)
        axes.annotate(str(track.id), np.nan_to_num(top, nan=9), color=color, size=8, ha="center")
    axes.plot(*project_points(np.zeros(3), *_CAMERA), "w^")
    axes.set(xlim=(-0.62, 0.62), ylim=(-0.37, 0.37))
    legend = {"remembered": palette.REMEMBERED, "generated": palette.GENERATED}
    draw_legend(axes, legend, Line2D([], [], color="w", ls=":", label="coasting"), fontsize=8)
    return figure


def save_gif(path: Path, figures: Iterable[Figure], period: float) -> int:
    """Save a frame per `period` seconds, and return the frame count. Zero frames write no file."""
    frames = []
    for figure in figures:
        figure.savefig(buffer := io.BytesIO(), format="png")
        frames.append(Image.open(buffer).convert("RGB").quantize(48, Image.Quantize.FASTOCTREE))
    if frames:
        timing = {"duration": round(1000 * period), "loop": 0}
        frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], **timing)
    return len(frames)
