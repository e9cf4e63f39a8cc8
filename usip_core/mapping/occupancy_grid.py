"""The occupancy grid of a map."""

import math

import numpy as np

from usip_core.arrays import Indices, Mask
from usip_core.errors import InputError, logger
from usip_core.grids import FREE, OCCUPIED, UNKNOWN, OccupancyGrid
from usip_core.mapping.grid_config import GRID, GridOptions
from usip_core.mapping.map_file import KeypointMap
from usip_core.mapping.map_scans import (
    MapScan,
    compute_tilt,
    count_keyframes_without_record,
    iterate_map_scans,
)
from usip_core.mapping.robot_body import find_body_cells
from usip_core.mapping.scan_records import RECORDS
from usip_core.mapping.visibility import ScanWindow, vote_on_columns

_MARGIN = 4.0  # m; exceeds a window's border, apart from its two extra cells


def build_occupancy_grid(
    keypoint_map: KeypointMap, options: GridOptions | None = None
) -> OccupancyGrid:
    """Return the grid in the map's x-y plane, or raise InputError if the map cannot give one.

    A cell is occupied if it holds a static point between `min_height` and `max_height` above the
    local ground, and else free if a ray crossed it at such a height or ended on its ground.
    """
    options = options or GridOptions()
    _check_map(keypoint_map, options)
    if not (scans := list(iterate_map_scans(keypoint_map, options))):
        z = keypoint_map.poses[:, 2, 3]
        raise InputError(
            f"no keyframe lies between min_z and max_z; the map's are at z = {z.min():.1f} to "
            f"{z.max():.1f} m"
        )
    corner, shape = _compute_bounds(np.array([scan.position for scan in scans]), options)
    # Zeros take no memory until they are written.
    is_known = np.zeros(shape[::-1], bool)

    def mark_free_cells(scan: MapScan, window: ScanWindow, passes: np.ndarray) -> None:
        is_free = passes.astype(bool)
        ground_rows = window.select_rows(-options.min_height, options.min_height)
        is_free[*window.get_indices(ground_rows).T] = True
        radius = erosion_radius = round(scan.max_gap / 2 / options.resolution)
        if math.isnan(scan.sensor_height):
            # A ground point stands for its voxel, which closes the seams between tiles.
            erosion_radius -= math.ceil(RECORDS.coarse_voxel_size / 2 / options.resolution)
        is_free = ~_dilate(~_dilate(is_free, radius), erosion_radius)
        (u, v), (width, height) = window.corner - corner, window.shape
        is_known[v : v + height, u : u + width] |= is_free.T

    columns = vote_on_columns(scans, options, mark_free_cells)
    cells = [c.cells[c.compute_static_mask(options.resolution)] for c in columns]
    counts, path = list(map(len, cells)), keypoint_map.path
    path = path[(options.min_z <= path[:, 2]) & (path[:, 2] <= options.max_z), :2]
    centers = (np.concatenate(cells) + 0.5) * options.resolution
    sensors = np.repeat([scan.position[:2] for scan in scans], counts, axis=0)
    is_body = find_body_cells(centers, np.hypot(*(centers - sensors).T), path)
    occupied_cells = []
    for scan, indices, mask in zip(
        scans, cells, np.split(~is_body, np.cumsum(counts)), strict=False
    ):
        # A surface point of an older map stands for its whole voxel.
        radius = round(scan.spacing / 2 / options.resolution)
        offsets = np.indices((2 * radius + 1,) * 2).reshape(2, -1).T - radius
        occupied_cells.append((indices[mask] - corner, offsets))
    return _assemble_grid(is_known, occupied_cells, corner, options.resolution)


def fit_resolution(keypoint_map: KeypointMap, options: GridOptions, max_cell_count: int) -> float:
    """Return the least multiple of `resolution` (m) that gives up to `max_cell_count` cells."""
    cell_count = math.prod(_compute_bounds(keypoint_map.poses[:, :3, 3], options)[1])
    return round(options.resolution * math.ceil((cell_count / max_cell_count) ** 0.5), 6)


def _check_map(keypoint_map: KeypointMap, options: GridOptions) -> None:
    if not (keypoint_map.records or len(keypoint_map.surfaces)):
        raise InputError(
            "a map of format 1 holds only keypoints, which show neither walls nor free space; "
            "rebuild it with `usip map` to get an occupancy grid"
        )
    if (tilt := compute_tilt(keypoint_map)) > GRID.max_tilt:
        raise InputError(
            f"the map's z axis is {tilt:.0f} degrees from vertical, so its x-y plane is no floor "
            "plan; rebuild the map with `usip map --use-poses none`, or with poses whose z is up"
        )
    resolution = fit_resolution(keypoint_map, options, GRID.max_cell_count)
    if resolution > round(options.resolution, 6):
        raise InputError(
            f"at a resolution of {options.resolution} m, the grid would exceed the limit of "
            f"{GRID.max_cell_count:,} cells; set it to {resolution} or more"
        )
    if count := count_keyframes_without_record(keypoint_map):
        logger.warning(
            "%d of %d keyframes come from a map of format 1 or 2, which stores no scans, so the "
            "grid is coarse or unknown around them, and their frame may not be level; rebuild the "
            "map with `usip map` before navigating",
            *(count, len(keypoint_map)),
        )


def _compute_bounds(positions: np.ndarray, options: GridOptions) -> tuple[Indices, list[int]]:
    """Return the (2,) first cell and the cell counts along x and y, around (N, 3) `positions`."""
    margin = options.ray_range + _MARGIN + 4 * options.resolution
    low, high = positions.min(axis=0)[:2] - margin, positions.max(axis=0)[:2] + margin
    corner = np.floor(low / options.resolution).astype(np.int64)
    return corner, (np.ceil(high / options.resolution).astype(np.int64) - corner).tolist()


def _dilate(mask: Mask, radius: int) -> Mask:
    """Return the dilation by a square. SciPy's filters take 20 times as long."""
    mask = mask.copy()
    for view in (mask, mask.T):
        for _ in range(radius):
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return mask


def _assemble_grid(
    is_known: Mask, occupied_cells: list[tuple[Indices, Indices]], corner: Indices, size: float
) -> OccupancyGrid:
    """Return the grid in the memory of `is_known`, cropped to the known cells."""
    cells = is_known.view(np.int8)
    for indices, offsets in occupied_cells:
        for offset in offsets:
            cells[*(indices + offset).T[::-1]] = OCCUPIED + FREE - UNKNOWN
    columns, rows = (np.flatnonzero(cells.any(axis=axis)) for axis in (0, 1))
    if not len(rows):
        raise InputError("no stored point lies within ray_range and below max_height")
    cells = cells[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] + np.int8(UNKNOWN)
    x, y = ((corner + (columns[0], rows[0])) * size).round(6).tolist()
    return OccupancyGrid(cells, size, (x, y))
