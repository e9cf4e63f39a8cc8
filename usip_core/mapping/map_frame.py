"""The frame of a new map: on the ground under the first pose, or that of the robot's odometry."""

import math

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, as_float32
from usip_core.errors import logger
from usip_core.geometry import compute_pose_error, make_yaw_pose, transform_points
from usip_core.mapping.config import ORIGIN
from usip_core.registration.rigid_transform import fit_rigid_transforms

_REFIT_SCALES = (0.2, 0.1, 0.05, 0.03, 0.03)  # m, of the robust loss
_PLANAR_TOLERANCE = 1e-5  # m and rad
_NO_GROUND_WARNING = "the first scans show no ground, so z is 0 at their lowest points"


def compute_ground_frame(first_pose: Floats, position: Floats, points: Floats) -> Floats:
    """Return the 4x4 map_from_world, for a world frame whose z is against gravity.

    first_pose: 4x4 of the first keyframe, whose heading becomes x.
    position: (3,) of the sensor at the first scan. points: (N, 3) in the world, around it.
    """
    ground = position + (0, 0, estimate_ground_offset(points - position))
    return np.linalg.inv(make_yaw_pose(math.atan2(first_pose[1, 0], first_pose[0, 0]), ground))


def fit_guess_frame(poses: Floats, guesses: Floats) -> Floats:
    """Return the 4x4 transform that best takes (S, 4, 4) level `poses` to the `guesses`.

    Planar guesses, as from wheels, would flatten a slope, so they give only the heading, the
    horizontal position and the first pose's height.
    """
    # The robot's odometry may restart or jump, so only its longest consistent stretch counts.
    steps = (np.linalg.inv(side[:-1]) @ side[1:] for side in (poses, guesses))
    errors = np.reshape(list(map(compute_pose_error, *steps)), (-1, 2))
    limits = ORIGIN.max_guess_translation, ORIGIN.max_guess_rotation
    stretches = np.r_[0, (errors > limits).any(axis=1).cumsum()]
    poses, guesses = (
        side[stretches == np.bincount(stretches).argmax()] for side in (poses, guesses)
    )
    # Points beside the path constrain the rotation about a straight one.
    offsets = np.r_[np.zeros((1, 3)), np.eye(3)]
    source, target = (
        np.concatenate([transform_points(pose, offsets) for pose in side])
        for side in (poses, guesses)
    )
    spans = np.ptp(guesses, axis=0)
    is_planar = spans[2].max() < _PLANAR_TOLERANCE < spans[:2, 3].max()
    if not is_planar or poses[0, 2, :3] @ guesses[0, 2, :3] < 0:
        return fit_rigid_transforms(source[None], target[None], np.ones((1, len(source))))[0]
    source, target = (points[:, 0] + 1j * points[:, 1] for points in (source, target))
    yaw = float(np.angle(np.vdot(source - source.mean(), target - target.mean())))
    shift = target.mean() - np.exp(1j * yaw) * source.mean()
    return make_yaw_pose(yaw, (shift.real, shift.imag, guesses[0, 2, 3] - poses[0, 2, 3]))


def estimate_ground_offset(points: Floats) -> float:
    """Return the ground's z under the origin, for (N, 3) z-up points in m around a sensor."""
    points, _ = ops.crop_by_range(as_float32(points), 0.0, ORIGIN.max_range)
    heights = points[:, 2] - ops.estimate_ground_height(points)
    is_ground = (heights < ORIGIN.max_ground_height) & (points[:, 2] < 0)
    # Where no ray reaches the ground, the lowest points of walls and furniture pass for it.
    columns, count = ops.index_voxels(points * np.array([1, 1, 0], "f4"), ORIGIN.column_width)
    is_obstacle = (heights >= ORIGIN.max_ground_height) & (heights < ORIGIN.max_obstacle_height)
    ground = points[is_ground & (np.bincount(columns, is_obstacle, count) == 0)[columns]]
    if len(ground) < ORIGIN.min_point_count:
        logger.warning(_NO_GROUND_WARNING)
        return float(points[:, 2].min(initial=0))
    ground = ground[np.hypot(*ground.T[:2]).argsort()[: ORIGIN.point_count]].astype(float)
    terms, coefficients = (
        np.c_[ground[:, :2], np.ones(len(ground))],
        np.r_[0, 0, np.median(ground[:, 2])],
    )
    # A sensor with a narrow field of view may see only a distant strip, whose slope is uncertain.
    prior = np.diag([ORIGIN.slope_damping, ORIGIN.slope_damping, 0])
    for scale in _REFIT_SCALES:
        weighted = terms.T / (1 + ((ground[:, 2] - terms @ coefficients) / scale) ** 2) ** 2
        coefficients = np.linalg.solve(weighted @ terms + prior, weighted @ ground[:, 2])
    return float(coefficients[2])
