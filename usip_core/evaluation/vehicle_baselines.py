"""Vehicle completion baselines that use no network. All work in the frame of `points`."""

import dataclasses
import functools

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices
from usip_core.evaluation.baselines import cluster_non_ground
from usip_core.evaluation.config import THRESHOLDS
from usip_core.geometry import compute_box_corners, make_yaw_pose, rotate_z, transform_points
from usip_core.objects.detector import Vehicle
from usip_core.simulation.cars import procedural_car
from usip_core.simulation.surfaces import sample_outer_surface

_MEAN_CAR_SIZE = np.array([4.0, 1.7, 1.5])  # m
_YAWS = np.linspace(0, np.pi / 2, 90, endpoint=False)
_MIN_EDGE_DISTANCE = 0.08  # m; the clamp stops a few points from dominating the closeness score
_GROUND_CLEARANCE = 0.22  # m


def keep_measured_points(points: Floats, vehicle: Vehicle) -> Vehicle:
    """Return `vehicle` with a fitted box and no generated points."""
    box = fit_box(points[vehicle.indices])
    return dataclasses.replace(vehicle, generated=np.zeros((0, 3), np.float32), box=box)


def complete_by_mirroring(points: Floats, vehicle: Vehicle) -> Vehicle:
    """Return `vehicle` with a fitted box, and its points mirrored in that box as generated."""
    box = fit_box(points[vehicle.indices])
    pose = make_yaw_pose(box[6], box[:3])
    reflection = pose @ np.diag([1, -1, 1, 1]) @ np.linalg.inv(pose)
    generated = transform_points(reflection, points[vehicle.indices])
    return dataclasses.replace(vehicle, generated=generated, box=box)


def complete_with_mean_car(points: Floats, vehicle: Vehicle) -> Vehicle:
    """Return `vehicle` with a fitted box, and the mean car scaled to that box as generated."""
    return _fit_mean_car(points, vehicle.indices, vehicle.score)


def detect_by_clustering(points: Floats) -> list[Vehicle]:
    """Return mean cars fitted to the DBSCAN clusters off the ground that pass a size gate."""
    voxels, labels = cluster_non_ground(points)
    nearest = ops.find_nearest(points, voxels)
    is_clustered = np.abs(points - voxels[nearest]).max(axis=1) <= THRESHOLDS.max_voxel_offset
    labels, vehicles = np.where(is_clustered, labels[nearest], -1), []
    min_size, max_size = np.transpose([THRESHOLDS.cluster_diagonals, THRESHOLDS.cluster_heights])
    for label in np.flatnonzero(np.bincount(labels + 1)[1:] >= THRESHOLDS.min_cluster_point_count):
        indices = np.flatnonzero(labels == label)
        x, y, height = np.ptp(points[indices], axis=0)
        size = np.hypot(x, y), height
        if ((min_size < size) & (size < max_size)).all():
            vehicles.append(_fit_mean_car(points, indices, 1.0))
    return vehicles


def fit_box(measured: Floats) -> Floats:
    """Return a (7,) L-shape fit (Zhang et al., 2017), extended from the sensor to a car's size."""
    voxels = ops.downsample_voxels(measured, 0.1)
    rotated = rotate_z(np.repeat(voxels[None], len(_YAWS), 0), -_YAWS[:, None])[..., :2]
    lows, highs = rotated.min(axis=1, keepdims=True), rotated.max(axis=1, keepdims=True)
    edge_distances = np.minimum(rotated - lows, highs - rotated).min(axis=2)
    best = (1 / edge_distances.clip(_MIN_EDGE_DISTANCE)).sum(axis=1).argmax()
    low, high, yaw = lows[best, 0], highs[best, 0], _YAWS[best]
    extent = high - low
    axis = int(extent.argmax() if extent.max() > THRESHOLDS.min_flank_length else extent.argmin())
    size = np.maximum(extent, _MEAN_CAR_SIZE[[axis, 1 - axis]])
    xy = np.select([low > 0, high < 0], [low + size / 2, high - size / 2], (low + high) / 2)
    bottom_z = measured[:, 2].min() - _GROUND_CLEARANCE
    height = max(measured[:, 2].max() - bottom_z, _MEAN_CAR_SIZE[2] - 0.1)
    center = rotate_z(np.r_[xy, bottom_z + height / 2], yaw)
    return np.r_[center, size[[axis, 1 - axis]], height, yaw + axis * np.pi / 2]


def _fit_mean_car(points: Floats, indices: Indices, score: float) -> Vehicle:
    """Of the two opposite headings, it takes the one that fits the measured points better."""
    box, measured = fit_box(points[indices]), points[indices[:: len(indices) // 300 + 1]]
    poses = [make_yaw_pose(box[6] + flip, box[:3]) for flip in (0, np.pi)]
    surfaces = [transform_points(pose, _select_medoid_car() * box[3:6]) for pose in poses]
    best = min(surfaces, key=lambda cloud: ops.compute_nearest_distances(measured, cloud).mean())
    return Vehicle(indices, best, box, score, compute_box_corners(box))


@functools.cache
def _select_medoid_car() -> Floats:
    rng = np.random.default_rng(0)
    cars = [sample_outer_surface(procedural_car(rng), 2048) for _ in range(12)]
    return min(cars, key=lambda a: sum(ops.compute_nearest_distances(b, a).mean() for b in cars))
