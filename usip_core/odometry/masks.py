"""Removal of a sweep's points on objects that move, or that may move."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Mask, as_float32
from usip_core.geometry import compute_leveling_rotation, transform_points
from usip_core.jit import kernel
from usip_core.odometry.config import MOTION
from usip_core.odometry.sweep import Sweep, integrate_twist
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration.config import MOVABLE
from usip_core.registration.dynamic_objects import MOVABLE_RANGE, find_movable_points

_SECTOR_COUNT = 72
_MIN_UPWARD_SLOPE = 0.12


class MovingBox(NamedTuple):
    """A tracked object, in meters in the frame of an earlier scan."""

    corners: Floats  # (8, 3), as `compute_box_corners` orders them
    velocity: Floats  # (3,) m/s, relative to the ground
    age: int  # scans since then


def mark_vehicles(sweep: Sweep, scan: PreprocessedScan) -> Sweep:
    """Return `sweep` with its free-standing clusters of a vehicle's size marked as movable.

    Only a dense scan outdoors is marked. In a sparse one or a room, too many have that size.
    """
    is_small = 0 < scan.frame.cell < MOVABLE.min_cell
    is_sparse = len(scan.points) < MOTION.min_dense_point_count
    if is_small or is_sparse or not sweep.is_usable or sweep.movable_mask is not None:
        return sweep
    level = sweep.points @ as_float32(compute_leveling_rotation(sweep.up).T)
    sector_count, upward_count = _count_sectors(level)
    is_indoors = upward_count > 0.9 * sector_count
    # A narrow field of view cuts walls to a vehicle's size.
    if is_indoors or (scan.frame.cell and 2 * sector_count < _SECTOR_COUNT):
        return sweep
    level, rows = ops.crop_by_range(level, 0.0, MOVABLE_RANGE)
    # Cells of twice the size suffice, and the time grows with their number.
    level[:, 2] -= 2 * ops.estimate_ground_height(level / 2)
    movable_mask = np.zeros(len(sweep.points), bool)
    movable_mask[rows] = find_movable_points(level, level)
    return replace(sweep, movable_mask=movable_mask)


def _count_sectors(level: Floats) -> tuple[int, int]:
    """Return the numbers of azimuth sectors with any of (N, 3) level points, and with one above."""
    x, y, z = level.T
    sectors = ((np.arctan2(y, x) / (2 * np.pi) + 0.5) * _SECTOR_COUNT).astype(int) % _SECTOR_COUNT
    upward_sectors = sectors[z > _MIN_UPWARD_SLOPE * np.sqrt(x * x + y * y)]
    return len(np.bincount(sectors).nonzero()[0]), len(np.bincount(upward_sectors).nonzero()[0])


def mask_boxes(sweep: Sweep, boxes: Sequence[MovingBox], twist: Floats, period: float) -> Sweep:
    """Return `sweep` without the points within a voxel of one or more predicted `boxes`.

    twist: (6,) of the sensor. period: s between scans.
    """
    corners, velocities, ages = map(np.array, zip(*boxes, strict=True))
    corners = corners + ((velocities * period).T * ages).T[:, None] - sweep.scan_from_sweep[:3, 3]
    for age in set(ages):
        motion = integrate_twist(-twist * age * period)
        corners[ages == age] = transform_points(motion, corners[ages == age])
    edges = corners[:, [4, 2, 1]] - corners[:, :1]
    sizes = np.linalg.norm(edges, axis=2, keepdims=True)
    # In these coordinates, a box with its margin is the cube from -1 to 1.
    axes = edges / sizes / (sizes / 2 + sweep.voxel_size)
    transforms = np.concatenate([axes, -axes @ corners.mean(axis=1)[:, :, None]], axis=2)
    keep_mask = np.ones(len(sweep.points), bool)
    _clear_inside(as_float32(sweep.points.T), as_float32(transforms), keep_mask)
    return sweep.select_points(np.flatnonzero(keep_mask))


@kernel
def _clear_inside(xyz: Floats, transforms: Floats, keep_mask: Mask) -> None:
    for b in range(len(transforms)):
        for i in range(len(keep_mask)):
            is_outside = False
            for axis in range(3):
                offset = transforms[b, axis, 3] + transforms[b, axis, 0] * xyz[0, i]
                offset += transforms[b, axis, 1] * xyz[1, i] + transforms[b, axis, 2] * xyz[2, i]
                is_outside |= abs(offset) > 1
            keep_mask[i] &= is_outside
