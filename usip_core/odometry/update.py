"""The filter's measurement update: iterated point-to-plane registration on the local map."""

import math
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Mask
from usip_core.jit import kernel
from usip_core.odometry.config import CONFIG, MOTION
from usip_core.odometry.covariance import update_gaussian
from usip_core.odometry.local_map import POINT_SPACING, LocalMap, Matches
from usip_core.odometry.state import DRIFT, POSE, STATE_SIZE, TWIST, FilterState
from usip_core.odometry.sweep import Sweep
from usip_core.registration.rigid_transform import compute_pose_increments

SOURCE_POINT_COUNT = 1500
_MAX_ITERATION_COUNT = 12
_TOLERANCE = 0.02  # voxels; a smaller step has converged
_INLIER_DISTANCE = 0.3  # voxels from a plane; also the final scale of the robust loss
_OVERLAP_DISTANCE = 2.0  # voxels from a map point
_NOISE_RANGE = 20.0  # m, at which the spacing of scan lines doubles the floor's variance
_FLOOR_COSINE, _FACING_COSINE = 0.85, 0.4  # of a normal to up, and to a direction
_FLOOR_WEIGHT = 0.1  # in the overlap, since a floor fits under any planar motion
_SPURIOUS_PLANE_FRACTION = 0.0005  # of the weight; two crossing scan lines also span a plane
LEVER_ARM = 20.0  # voxels; converts a rotation in rad to a displacement
_MISSED_VEHICLE_RATIO = MOTION.missed_vehicle_ratio  # a kernel cannot read a dataclass
_MAP_TWIST_NOISE = (0.1, 0.3)  # rad/s; and m/s, plus that fraction of the speed


class Update(NamedTuple):
    state: FilterState  # the posterior
    information: Floats  # 6x6 of the measured pose
    chi_squared: float  # of the innovation
    overlap: float  # the weighted fraction of the sweep that lies on the map's planes
    match_fraction: float  # of the sweep that is within the search radius of the map
    facing_fraction: float  # of the sweep, on static planes that face the weakest direction
    novelty: float  # the fraction of the sweep that an insertion would add to the map
    position_deviation: float  # m, of the measurement in its weakest direction; at most about 30
    is_degenerate: bool  # that deviation exceeds a voxel
    weakest_axis: Floats  # (3,) unit vector of that direction, in odom's axes


def update_state(
    prior: FilterState,
    sweep: Sweep,
    local_map: LocalMap,
    start: Floats | None = None,
    is_strict: bool = True,
) -> Update:
    """Return the posterior for a skewed `sweep`. Iteration begins at the prior plus `start`.

    is_strict: only filled, planar patches constrain the pose, so that scan lines cannot.
    """
    source = sweep.sample_points(SOURCE_POINT_COUNT)
    voxel_size, spread = local_map.voxel_size, prior.covariance[POSE, POSE]
    metric = _compute_metric(voxel_size) / voxel_size
    correction = np.zeros(STATE_SIZE) if start is None else start
    state = prior.apply_correction(correction, prior.covariance)
    for _ in range(_MAX_ITERATION_COUNT):
        points = source.apply_deskew(state.twist).points @ state.pose[:3, :3].T
        matches = local_map.match_points(points + state.pose[:3, 3])
        matches = _penalize_sparse_patches(matches) if is_strict else matches
        noises = matches.normal_variances * (1.0 if is_strict else CONFIG.normal_noise_factor)
        information, offset, gain_mask = _linearize(
            state, source, points, matches, spread, voxel_size, noises
        )
        innovation = correction[: len(offset)] + offset
        previous = correction
        correction, covariance, chi_squared = update_gaussian(
            prior.covariance, innovation, information, gain_mask
        )
        state = prior.apply_correction(correction, covariance)
        has_converged = math.hypot(*(correction - previous)[POSE] * metric) < _TOLERANCE
        if has_converged and spread.diagonal() @ metric**2 < _INLIER_DISTANCE**2:
            break
        # The robust loss narrows from the prior's uncertainty to the inlier distance.
        spread = spread * (0 if has_converged else 0.3)
    return _summarize_update(
        state, information[POSE, POSE], chi_squared, source, matches, voxel_size
    )


def discard_weakest_axis(update: Update, prior: FilterState) -> Update:
    """Return `update` of `prior` as if it had not measured the position along its weakest axis."""
    column = update.information[:, :3] @ update.weakest_axis
    information = update.information - np.outer(column, column) / (column[:3] @ update.weakest_axis)
    innovation = compute_pose_increments(update.state.pose, prior.pose)
    correction, covariance, chi_squared = update_gaussian(prior.covariance, innovation, information)
    state = prior.apply_correction(correction, covariance)
    return update._replace(
        state=state, information=information, chi_squared=chi_squared, is_degenerate=True
    )


def _summarize_update(
    state: FilterState,
    information: Floats,
    chi_squared: float,
    source: Sweep,
    matches: Matches,
    voxel_size: float,
) -> Update:
    count, normals = len(source.points), matches.normals
    is_static = np.ones(count, bool) if source.movable_mask is None else ~source.movable_mask
    static_count, is_static = max(is_static.sum(), 1), is_static[matches.rows]
    residuals = np.einsum("nc,nc->n", matches.offsets, normals) / voxel_size
    distances = np.einsum("nc,nc->n", matches.offsets, matches.offsets) ** 0.5 / voxel_size
    scores = np.exp(-((residuals / _INLIER_DISTANCE) ** 2) - (distances / _OVERLAP_DISTANCE) ** 4)
    is_floor = np.abs(normals @ (state.pose[:3, :3] @ source.up)) > _FLOOR_COSINE
    weights = np.where(is_floor, _FLOOR_WEIGHT, 1) * is_static
    # A point far from the map may lie on a new surface, so it counts less than an outlier.
    matched_weight = weights.sum() + 1e-9
    total_weight = matched_weight + static_count - is_static.sum()
    overlap = weights @ scores / (matched_weight * total_weight) ** 0.5
    variances, axes = np.linalg.eigh(np.linalg.inv(information + 1e-3 * np.eye(6))[:3, :3])
    is_facing = is_static & (np.abs(normals @ axes[:, -1]) > _FACING_COSINE)
    return Update(
        state,
        information,
        chi_squared,
        overlap=float(overlap),
        match_fraction=len(normals) / count,
        facing_fraction=np.count_nonzero(is_facing) / count,
        novelty=1 - np.count_nonzero(distances < POINT_SPACING) / count,
        position_deviation=float(variances[-1] ** 0.5),
        is_degenerate=bool(variances[-1] > voxel_size**2),
        weakest_axis=axes[:, -1],
    )


def _penalize_sparse_patches(matches: Matches) -> Matches:
    """Two crossing scan lines also span a plane, but a larger one than the median patch."""
    areas, median_index = matches.areas, len(matches.areas) // 2
    ratios = areas / np.partition(areas, median_index)[median_index] if len(areas) else areas
    return matches._replace(normal_variances=matches.normal_variances + (ratios - 1).clip(0, 1))


def _linearize(
    state: FilterState,
    source: Sweep,
    points: Floats,
    matches: Matches,
    spread: Floats,
    voxel_size: float,
    noises: Floats,
) -> tuple[Floats, Floats, Floats]:
    """Return the information and the Gauss-Newton step of the pose, and with point times also of
    the twist; and the projection onto the states that they can correct.

    points: the deskewed `source` in odom's axes, relative to the sensor.
    noises: (M,) rad²; a normal constrains a motion only by what exceeds them.
    """
    points, twist_axes = points.take(matches.rows, axis=0), state.twist_axes
    rows, weights = np.empty((len(points), 7)), np.empty((2, len(points)))
    metric, up = _compute_metric(voxel_size), state.pose[:3, :3] @ source.up
    is_movable = np.zeros(len(points), bool)
    if source.movable_mask is not None:
        is_movable = source.movable_mask[matches.rows] | matches.movable_mask
    _build_rows(points, *matches[1:5], 9 * spread, voxel_size, rows, weights[0])
    _adjust_weights(points, rows, up, is_movable, *weights)
    evidence_weights, weights = weights
    jacobian, residuals = rows[:, :6], rows[:, 6]
    hessian = jacobian.T * weights @ jacobian
    eigenvectors = np.linalg.eigh(hessian / (metric[:, None] * metric))[1]
    axes, inverse_axes = eigenvectors / metric[:, None], eigenvectors.T * metric
    sums = np.zeros((3, 6))
    _sum_constraints(points, rows, evidence_weights, noises, axes, sums)
    signal = np.maximum(sums[0] - _SPURIOUS_PLANE_FRACTION * sums[2], 0) / (sums[1] + 1e-12)
    scaling = axes * np.sqrt(signal) @ inverse_axes
    gain_mask = np.eye(STATE_SIZE)
    gain_mask[POSE, POSE], gain_mask[DRIFT, DRIFT] = axes * (signal > 0) @ inverse_axes, 0
    gain_mask[TWIST, TWIST] = twist_axes.T @ gain_mask[POSE, POSE] @ twist_axes
    if source.time_offsets is not None:
        twist_rows = source.time_offsets[matches.rows, None] * (jacobian @ twist_axes)
        jacobian = np.concatenate([jacobian, twist_rows], axis=1)
        pose_scaling, scaling = scaling, np.zeros((12, 12))
        scaling[POSE, POSE] = pose_scaling
        scaling[TWIST, TWIST] = twist_axes.T @ pose_scaling @ twist_axes
        hessian = jacobian.T * weights @ jacobian
    identity = np.eye(len(hessian))
    damping = 1e-9 * identity * (hessian + 1)
    step = np.linalg.solve(hessian + damping, -(weights * residuals) @ jacobian)
    information = CONFIG.information_factor * scaling.T @ hessian @ scaling
    if source.time_offsets is None:
        return information, step, gain_mask
    # The map was deskewed by earlier twists, whose errors the measured twist repeats.
    angular, linear = _MAP_TWIST_NOISE
    variances = (
        np.array([0, 0, angular, linear * (1 + math.hypot(*state.twist[3:]))]).repeat(3) ** 2
    )
    return np.linalg.solve(identity + information * variances, information), step, gain_mask


def _compute_metric(voxel_size: float) -> Floats:
    """Return the (6,) displacements in m for each unit of position and of rotation."""
    return np.array([1, LEVER_ARM * voxel_size]).repeat(3)


@kernel
def _build_rows(
    points: Floats,
    offsets: Floats,
    normals: Floats,
    plane_variances: Floats,
    normal_variances: Floats,
    spread: Floats,
    voxel_size: float,
    rows: Floats,
    weights: Floats,
) -> None:
    """Write each match's pose Jacobian and residual, and its Geman-McClure weight. The 6x6 pose
    covariance `spread` widens the loss."""
    for i in range(len(points)):
        residual = squared_distance = 0.0
        for a in range(3):
            b, c = (a + 1) % 3, (a + 2) % 3
            rows[i, a] = normals[i, a]
            rows[i, 3 + a] = points[i, b] * normals[i, c] - points[i, c] * normals[i, b]
            residual += offsets[i, a] * normals[i, a]
            squared_distance += offsets[i, a] ** 2
        scale = (_INLIER_DISTANCE * voxel_size) ** 2
        for a in range(6):
            for b in range(6):
                scale += rows[i, a] * spread[a, b] * rows[i, b]
        tangential = squared_distance - residual**2 + (_INLIER_DISTANCE * voxel_size) ** 2
        variance = plane_variances[i] + normal_variances[i] * tangential
        rows[i, 6], weights[i] = residual, (scale / (scale + residual**2)) ** 2 / variance


@kernel
def _adjust_weights(
    points: Floats, rows: Floats, up: Floats, is_movable: Mask, evidence: Floats, weights: Floats
) -> None:
    """Derive `weights` from `evidence`, in which the movable points then count negatively."""
    for i in range(len(points)):
        # Far away, the floor is a few scan lines, whose planes bias the pitch.
        cosine = rows[i, 0] * up[0] + rows[i, 1] * up[1] + rows[i, 2] * up[2]
        squared_range = points[i, 0] ** 2 + points[i, 1] ** 2 + points[i, 2] ** 2
        weights[i] = evidence[i] / (1 + squared_range * (cosine / _NOISE_RANGE) ** 2)
        if is_movable[i]:
            weights[i], evidence[i] = 0, -_MISSED_VEHICLE_RATIO * evidence[i]


@kernel
def _sum_constraints(
    points: Floats, rows: Floats, weights: Floats, noises: Floats, axes: Floats, sums: Floats
) -> None:
    """For the motion in each column of `axes`, sum the weighted squares of the displacements:
    along the normals and beyond their noise; along the normals; and in full."""
    for i in range(len(points)):
        for axis in range(6):
            normal_part = squared_length = 0.0
            for a in range(3):
                b, c = (a + 1) % 3, (a + 2) % 3
                rotated = axes[3 + b, axis] * points[i, c] - axes[3 + c, axis] * points[i, b]
                displacement = axes[a, axis] + rotated
                normal_part += displacement * rows[i, a]
                squared_length += displacement**2
            sums[0, axis] += weights[i] * max(normal_part**2 - noises[i] * squared_length, 0.0)
            sums[1, axis] += max(weights[i], 0.0) * normal_part**2
            sums[2, axis] += max(weights[i], 0.0) * squared_length
