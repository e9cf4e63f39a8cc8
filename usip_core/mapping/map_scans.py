"""A map's stored scans in the map's axes, with each point's height above the local ground."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.mapping.grid_config import GRID, GridOptions
from usip_core.mapping.map_file import KeypointMap
from usip_core.mapping.scan_records import StoredScans, decode_record
from usip_core.registration.config import STREET_CELL
from usip_core.registration.overlap import VOXEL_SIZE

_SECTOR_COUNT = 360
_RANGE_STEP = 0.25  # m


class MapScan(NamedTuple):
    position: Floats  # (3,) float64 in the map frame: the sensor, or else the points' center
    points: Floats  # (N, 3) float32 offsets from `position` in the map's axes, in m
    heights: Floats  # (N,) m above the ground
    intensity: Floats  # (N,) NaN if unknown
    sensor_height: float  # m above the ground; NaN if the points have no single viewpoint
    spacing: float  # m between the surface points of a keyframe that has no record; else 0

    @property
    def max_gap(self) -> float:
        """The width in m up to which the cells between its rays or ground points are free."""
        if math.isnan(self.sensor_height):
            return GRID.max_ground_gap
        return GRID.max_ray_gap + 2 * self.spacing


def count_keyframes_without_record(keypoint_map: KeypointMap) -> int:
    """Return how many keyframes come from a map of format 1 or 2."""
    return len(_find_keyframes_without_record(keypoint_map))


def iterate_map_scans(keypoint_map: KeypointMap, options: GridOptions) -> Iterator[MapScan]:
    """Yield the scans between `min_z` and `max_z`. A keyframe with no record gives its surfaces."""
    up_sign = np.copysign(1.0, keypoint_map.poses[:, 2, 2].mean())
    for pose, arrays in keypoint_map.records:
        if options.min_z <= pose[2, 3] <= options.max_z:
            yield from _split_scans(decode_record(arrays), pose, up_sign, 0.0)
    spacing = VOXEL_SIZE * (keypoint_map.cell or STREET_CELL)
    for index in _find_keyframes_without_record(keypoint_map):
        pose, points = keypoint_map.poses[index], keypoint_map.get_surface_points(index)
        if options.min_z <= pose[2, 3] <= options.max_z:
            intensity, starts = np.full(len(points), np.nan, "f4"), np.array([0, len(points)])
            scans = StoredScans(points, intensity, starts, np.zeros((1, 3)))
            yield from _split_scans(scans, pose, up_sign, spacing)


def compute_tilt(keypoint_map: KeypointMap) -> float:
    """Return the angle in degrees between the keyframes' mean up axis and the map's z or -z."""
    up = keypoint_map.poses[:, :3, 2].mean(axis=0)
    return float(np.degrees(np.arctan2(np.hypot(*up[:2]), abs(up[2]))))


def _find_keyframes_without_record(keypoint_map: KeypointMap) -> list[int]:
    positions = np.reshape([pose[:3, 3] for pose, _ in keypoint_map.records], (-1, 3))
    distances, _ = KDTree(positions).query(keypoint_map.poses[:, :3, 3])
    # A record covers the trajectory up to the next one.
    steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    radius = GRID.record_radius * np.median(steps) if len(steps) else keypoint_map.max_range
    return np.flatnonzero(distances > radius).tolist()


def _split_scans(
    scans: StoredScans, pose: Floats, up_sign: float, spacing: float
) -> Iterator[MapScan]:
    if not len(scans.points):
        return
    rotation = as_float32(pose[:3, :3].T)
    points, origins = scans.points @ rotation, scans.origins @ rotation
    upright = np.array([1, 1, up_sign], np.float32)
    heights = _estimate_heights(points * upright, origins * upright, scans.starts)
    for start, end, origin in zip(scans.starts, scans.starts[1:], origins, strict=False):
        if start == end:
            continue
        rows = slice(start, end)
        # `ray_range` then covers a merged cloud's tile, and the near part of a dense record.
        offset = (
            _find_center(points[rows], origins) if np.isnan(origin).any() else as_float32(origin)
        )
        offsets = points[rows] - offset
        nearest = np.square(offsets[:, :2]).sum(axis=1).argmin()
        sensor_height = heights[rows][nearest] - up_sign * (points[rows][nearest, 2] - origin[2])
        position, intensity = pose[:3, 3] + offset, scans.intensity[rows]
        yield MapScan(position, offsets, heights[rows], intensity, float(sensor_height), spacing)


def _find_center(points: Floats, origins: Floats) -> Floats:
    """Return the (3,) mean of the known (S, 3) `origins`, or else the middle of (N, 3) `points`."""
    known = origins[np.isfinite(origins).all(axis=1)]
    return as_float32(known.mean(axis=0) if len(known) else (points.min(0) + points.max(0)) / 2)


def _estimate_heights(points: Floats, origins: Floats, starts: Indices) -> Floats:
    """Return the (N,) heights above the ground of the (N, 3) `points` of scans at (S, 3) `origins`.

    All scans give one ground, because a single one may see little of it. That is their lower
    envelope, so each scan's own ground overrules it by as much as its tilt can be wrong.
    """
    scans = [
        (slice(start, end), points[start:end] - origin)
        for start, end, origin in zip(starts, starts[1:], origins, strict=False)
        if np.isfinite(origin).all()
    ]
    overhang = np.zeros(len(points), np.float32)
    for rows, offsets in scans:
        overhang[rows] = offsets[:, 2] - _compute_ground_bounds(offsets)
    bounds = points.copy()
    bounds[:, 2] -= overhang
    # Relative to this plane, neither a tilted frame nor a steady grade counts as a slope.
    bounds[:, 2] -= bounds[:, :2] @ _fit_ground_gradient(bounds)
    ground_z = ops.estimate_ground_height(bounds)
    for rows, offsets in scans if len(scans) > 1 else ():
        tolerance = np.radians(GRID.max_scan_tilt) * np.hypot(offsets[:, 0], offsets[:, 1])
        difference = ops.estimate_ground_height(bounds[rows]) - ground_z[rows]
        ground_z[rows] += difference.clip(0, tolerance)
    return overhang + bounds[:, 2] - ground_z


def _fit_ground_gradient(points: Floats) -> Floats:
    """Return the (2,) gradient of the least-squares plane of the ground among (N, 3) `points`."""
    heights = points[:, 2] - ops.estimate_ground_height(points)
    ground = points.compress(np.abs(heights) < GRID.max_plane_height, axis=0)
    covariance = np.cov(ground.T) if len(ground) > 2 else np.zeros((3, 3))
    # The regularization (m²) leaves the plane level across a single line of points.
    return as_float32(np.linalg.solve(covariance[:2, :2] + 0.1 * np.eye(2), covariance[:2, 2]))


def _compute_ground_bounds(points: Floats) -> Floats:
    """Return (N,) upper bounds of the ground's z under (N, 3) points around their sensor.

    A ceiling whose floor is out of view would pass for ground, were it not for the rays below it.
    """
    x, y, z = points.T
    ranges = np.hypot(x, y).clip(min=_RANGE_STEP)
    sectors = (np.arctan2(y, x) * (_SECTOR_COUNT / 2 / np.pi) % _SECTOR_COUNT).astype(np.int64)
    rings = (ranges / _RANGE_STEP).astype(np.int64)
    slopes = np.full((_SECTOR_COUNT + 1, rings.max(initial=0) + 2), np.inf, np.float32)
    np.minimum.at(slopes, (sectors, rings), z / ranges)
    slopes = np.minimum.accumulate(slopes[:, ::-1], axis=1)[:, ::-1]
    # Only above the sensor, since the ray of a reflection passes below the true ground.
    return np.where(z > 0, np.minimum(z, slopes[sectors, rings + 1] * ranges), z)
