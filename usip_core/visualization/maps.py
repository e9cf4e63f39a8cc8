"""Top views of a map, with its trajectory and loop closures, and of an occupancy grid."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.errors import InputError, logger
from usip_core.grids import OccupancyGrid
from usip_core.mapping.grid_config import GridOptions
from usip_core.mapping.map_file import KeypointMap
from usip_core.mapping.occupancy_grid import build_occupancy_grid, fit_resolution
from usip_core.visualization import palette
from usip_core.visualization.canvas import LEGEND_STYLE, create_figure

_MAX_POINT_COUNT = 600_000
_MAX_CELL_COUNT = 8_000_000  # a finer grid takes longer to build and shows no more
_GRID_COLORS = {"unknown": (0.45, 0.48, 0.5), "free": (1.0, 1.0, 1.0), "occupied": (0.0, 0.0, 0.0)}


def draw_map(path: Path, keypoint_map: KeypointMap, positions: Floats | None = None) -> None:
    """Save the map's points beside its grid. `positions` are (N, 3) poses in the map frame."""
    grid = None
    if keypoint_map.records:
        try:
            resolution = fit_resolution(keypoint_map, GridOptions(), _MAX_CELL_COUNT)
            grid = build_occupancy_grid(keypoint_map, GridOptions(resolution))
        except InputError as error:
            logger.warning("the occupancy grid is not drawn: %s", error)
    is_wide = grid is None or grid.cells.shape[1] > 1.5 * grid.cells.shape[0]
    figure = create_figure(*((12, 9) if grid is None else (14, 12) if is_wide else (20, 10)))
    figure.set_layout_engine("constrained")
    count = 1 + (grid is not None)
    panels = figure.subplots(*((count, 1) if is_wide else (1, count)), squeeze=False).ravel()
    _draw_points(panels[0], keypoint_map)
    _draw_trajectory(panels[0], keypoint_map, positions)
    _style_axes(panels[0])
    if grid is not None:
        _draw_cells(panels[1], grid)
        panels[1].plot(*keypoint_map.poses[:, :2, 3].T, ".", c=palette.MEASURED, ms=3)
    figure.savefig(path)


def draw_grid(path: Path, grid: OccupancyGrid) -> None:
    """Save the grid with axes in meters."""
    figure = create_figure(14, 11)
    _draw_cells(figure.add_axes((0.06, 0.06, 0.92, 0.92)), grid)
    figure.savefig(path)


def _draw_points(axes: Any, keypoint_map: KeypointMap) -> None:
    cloud, keyframes = keypoint_map.build_surface_cloud(), keypoint_map.poses[:, :3, 3]
    cloud = cloud[:: len(cloud) // _MAX_POINT_COUNT + 1]
    # Points at the sensor's height are drawn last and brightest, as in a floor plan.
    nearest = ops.find_nearest(cloud - keyframes[0], keyframes - keyframes[0])
    height_offsets = np.abs(cloud[:, 2] - keyframes[nearest, 2])
    order = np.argsort(-height_offsets)
    gray = np.interp(height_offsets[order], (0, 0.8, 1.6), (0.95, 0.75, 0.3))
    colors, size = gray[:, None].repeat(3, 1), np.clip(40_000 / len(cloud), 0.5, 8)
    axes.scatter(cloud[order, 0], cloud[order, 1], c=colors, s=size, lw=0)


def _draw_trajectory(axes: Any, keypoint_map: KeypointMap, positions: Floats | None) -> None:
    trajectory, style, label, loops = keypoint_map.path, "-", "path", keypoint_map.loops
    if not len(trajectory):
        trajectory, style, label = keypoint_map.poses[:, :3, 3], ".", "keyframes"
    broken = np.insert(trajectory[:, :2], keypoint_map.path_starts, np.nan, axis=0)
    axes.plot(*broken.T, style, c=palette.MEASURED, label=label)
    axes.plot(*trajectory[0, :2], "^", c=palette.MEASURED, ms=9, label="start")
    if len(loops):
        axes.add_collection(LineCollection(list(loops[..., :2]), colors=[palette.LOOP]))
        axes.plot(*loops[:, 1, :2].T, "o", c=palette.LOOP, ms=4, label=f"{len(loops)} loops")
    if positions is not None:
        axes.plot(*positions[:, :2].T, "x", c=palette.MATCH, ms=5, label="located")


def _draw_cells(axes: Any, grid: OccupancyGrid) -> None:
    # Max pooling keeps a thin wall visible, which resampling to the figure's pixels would not.
    cells, step = grid.cells, max(grid.cells.shape) // 1000 + 1
    for axis in (0, 1):
        cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], step), axis)
    (x, y), (height, width) = grid.origin, np.multiply(cells.shape, step * grid.resolution)
    axes.imshow(
        np.sign(cells),
        ListedColormap(list(_GRID_COLORS.values())),
        vmin=-1,
        vmax=1,
        origin="lower",
        extent=(x, x + width, y, y + height),
        interpolation_stage="rgba",
    )
    _style_axes(axes, [Patch(fc=rgb, ec="w", label=name) for name, rgb in _GRID_COLORS.items()])
    axes.set_facecolor(_GRID_COLORS["unknown"])


def _style_axes(axes: Any, handles: list[Patch] | None = None) -> None:
    axes.set_facecolor(palette.BACKGROUND)
    axes.set_aspect("equal", "datalim")
    axes.use_sticky_edges = False
    axes.autoscale()
    axes.tick_params(colors="w")
    axes.set_xlabel("x, m", c="w")
    axes.set_ylabel("y, m", c="w")
    axes.legend(handles=handles, loc="upper left", **LEGEND_STYLE)
