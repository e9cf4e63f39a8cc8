"""Scores the occupancy grids of simulated sites against their geometry."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from usip_core.arrays import Floats
from usip_core.evaluation.tables import Table
from usip_core.geometry import transform_points
from usip_core.grids import FREE, OCCUPIED, OccupancyGrid
from usip_core.mapping.map_builder import MapBuilder
from usip_core.mapping.occupancy_grid import build_occupancy_grid
from usip_core.progress import show_progress
from usip_core.registration.rigid_transform import fit_rigid_transforms
from usip_core.simulation.meshes import merge
from usip_core.simulation.navigation import (
    RESOLUTION,
    NavigationSite,
    make_building_site,
    make_ramp_site,
)
from usip_core.simulation.path_planning import compute_clearance
from usip_core.simulation.scanner import RayCaster
from usip_core.simulation.sensors import Sensor, fan
from usip_core.simulation.world import Label

# Each with its height above the ground in m.
SENSORS = {
    "16 beams": (Sensor(fan(15, -15, 16), 1800), 0.7),
    "64 beams": (Sensor(fan(22.5, -22.5, 64), 1024, noise=0.02), 1.2),
}
_MAX_RANGE = 15.0  # m from the route, of the scored cells
_WALL_HEIGHT = 0.7  # m above the route, at which walls must be visible
_MIN_VIEW_COUNT = 4  # positions, 0.5 m apart, from which a wall cell must be visible
_MIN_CLEARANCE = 0.2  # m from a drivable cell to any obstacle or curb


def score_grids(seeds: Iterable[int], is_slam: bool, keywords: dict[str, Any]) -> Table:
    """Return the percentages of `score_grid` by site type and sensor, pooled over `seeds`."""
    counts: dict[str, Any] = {}
    for seed in show_progress(seeds, "sites"):
        for name, make_site in (("building", make_building_site), ("ramp", make_ramp_site)):
            site = make_site(seed)
            for sensor_name, (sensor, height) in SENSORS.items():
                grid, map_from_world = map_site(site, sensor, height, is_slam, keywords)
                key = f"{name}, {sensor_name}"
                counts[key] = counts.get(key, 0) + count_cells(site, grid, map_from_world)
    names = "wall cells occupied, %", "drivable cells occupied, %", "drivable cells free, %"
    return {
        key: dict(
            zip(names, (100 * matches / np.where(totals, totals, np.nan)).tolist(), strict=True)
        )
        for key, (matches, totals) in counts.items()
    }


def map_site(
    site: NavigationSite, sensor: Sensor, height: float, is_slam: bool, keywords: dict[str, Any]
) -> tuple[OccupancyGrid, Floats]:
    """Return the grid of one drive, by SLAM or with the true poses, and the 4x4 map_from_world."""
    builder, poses = MapBuilder(estimate_poses=is_slam, **keywords), {}
    for scan, pose in site.simulate_drive(sensor, height, has_skew=is_slam):
        builder.add_scan(scan.points, None if is_slam else pose, scan.stamp, scan.times)
        poses[scan.stamp] = pose
    result = builder.finish_map()
    # Points beside the route constrain the rotation about a straight one.
    source, target = (
        np.concatenate([transform_points(pose, 3 * np.eye(3)) for pose in trajectory])[None]
        for trajectory in ([poses[stamp] for stamp in result.stamps], result.poses)
    )
    map_from_world = fit_rigid_transforms(source, target, np.ones(source.shape[:2]))[0]
    return build_occupancy_grid(result.map), map_from_world


def count_cells(site: NavigationSite, grid: OccupancyGrid, map_from_world: Floats) -> np.ndarray:
    """Return (2, 3) matches and totals: occupied wall cells, occupied and free drivable cells."""
    walls, drivable = (
        grid.get_values(transform_points(map_from_world, points))
        for points in (find_wall_points(site), find_drivable_points(site))
    )
    masks = walls == OCCUPIED, drivable == OCCUPIED, drivable == FREE
    return np.array([[mask.sum() for mask in masks], [len(mask) for mask in masks]])


def find_wall_points(site: NavigationSite) -> Floats:
    """Return an (N, 3) surface point in each cell of a building that the route has in view."""
    parts = site.world.parts
    caster = RayCaster(merge(part.mesh for part in parts))
    is_wall = np.concatenate(
        [np.full(len(p.mesh.faces), p.label == Label.BUILDING and p.darkness < 0.1) for p in parts]
    )
    angles = np.linspace(0, 2 * np.pi, 3600, endpoint=False)
    directions, views = np.c_[np.cos(angles), np.sin(angles), 0 * angles], []
    for position in site.route[:: round(0.5 / RESOLUTION)] + (0, 0, _WALL_HEIGHT):
        ranges, faces = caster.cast_rays(np.broadcast_to(position, directions.shape), directions)
        is_hit = is_wall[faces] & (ranges < _MAX_RANGE)
        points = position + directions[is_hit] * ranges[is_hit, None]
        views.append(points[np.unique(_compute_keys(points), return_index=True)[1]])
    points = np.concatenate(views)
    _, rows, counts = np.unique(_compute_keys(points), return_index=True, return_counts=True)
    return points[rows[counts >= _MIN_VIEW_COUNT]]


def find_drivable_points(site: NavigationSite) -> Floats:
    """Return the (N, 3) centers of the cells in range that a small robot can reach."""
    route_indices = site.grid.compute_indices(site.route)
    regions, _ = ndimage.label(compute_clearance(site.grid) > _MIN_CLEARANCE)
    route_z = np.full(regions.shape, np.nan)
    route_z[route_indices] = site.route[:, 2]
    distances, nearest = ndimage.distance_transform_edt(np.isnan(route_z), return_indices=True)
    is_drivable = regions == np.median(regions[route_indices])
    rows, columns = np.nonzero(is_drivable & (distances * RESOLUTION < _MAX_RANGE))
    xy = (np.c_[columns, rows] + 0.5) * RESOLUTION + site.grid.origin
    return np.c_[xy, route_z[*nearest[:, rows, columns]]]


def _compute_keys(points: Floats) -> Floats:
    return np.floor(points[:, :2] / RESOLUTION) @ (1e6, 1)
