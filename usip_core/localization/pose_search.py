"""Multi-start ICP within a pose prior that is wider than the convergence basin."""

from collections.abc import Callable

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, as_float32
from usip_core.localization.config import TRACKING
from usip_core.odometry.config import CONFIG
from usip_core.registration.config import VERIFICATION
from usip_core.registration.overlap import (
    IN_FREE_SPACE,
    INLIER,
    VOXEL_SIZE,
    SurfaceModel,
    compute_fit_score,
)
from usip_core.registration.rigid_transform import apply_pose_increments, compute_pose_increments

_POINT_COUNT = 300
_COARSE_FACTOR = 3.0  # on the cell, to widen the convergence basin
_LEVER_ARM = 8.0  # cells; converts a rotation in rad to a displacement
_CONVERGENCE_RADIUS = 0.25  # cells; a smaller standard deviation needs no search
_OUTLIER_WEIGHT = 3.0  # about that of a wall in SurfaceModel.weights
# The initial guesses, in standard deviations. The first is the prior's mean.
_OFFSETS = np.r_[np.zeros((1, 6)), np.random.default_rng(0).uniform(-2.5, 2.5, (47, 6))]


def search_pose(
    get_points: Callable[[], Floats],
    pose: Floats,
    covariance: Floats,
    surfaces: SurfaceModel,
    keyframe_pose: Floats,
) -> tuple[Floats, Floats]:
    """Return the (6,) increment from `pose` to the nearest of the poses that fit best, and the 6x6
    projection onto the directions in which those poses differ.

    get_points: returns (N, 3) in m, and is called only for a wide prior.
    pose, covariance: the 4x4 prior map_from_points, and its 6x6.
    surfaces, keyframe_pose: a keyframe, and its 4x4 pose in the map.
    """
    metric = np.repeat([1 / surfaces.cell, _LEVER_ARM], 3)
    variances, axes = np.linalg.eigh(covariance * np.outer(metric, metric))
    if variances[-1] < _CONVERGENCE_RADIUS**2:
        return np.zeros(6), np.zeros((6, 6))
    points = as_float32(ops.sample_evenly(get_points(), _POINT_COUNT))
    offsets = _OFFSETS * np.sqrt(variances.clip(0)) @ axes.T / metric
    poses = apply_pose_increments(np.tile(pose, (len(offsets), 1, 1)), offsets)
    poses = np.linalg.inv(keyframe_pose) @ poses
    # The coarse model merges nearby surfaces, so an accurate prior must not depend on it.
    poses[1:] = _downsample_surfaces(surfaces).refine_poses(points, poses[1:])
    poses = surfaces.refine_poses(points, poses)

    increments = compute_pose_increments(keyframe_pose @ poses, pose) * metric
    chi_squared = np.square(increments @ axes) @ (1 / (variances + _CONVERGENCE_RADIUS**2))
    overlaps, free_counts = _score_poses(points, poses, surfaces)
    is_plausible = chi_squared < CONFIG.innovation_gate
    scores = compute_fit_score(overlaps, free_counts / len(points))
    best = np.where(is_plausible, scores, -np.inf).argmax()
    # Coinciding scan lines inflate an overlap, so violations beyond their Poisson noise decide.
    is_tied = free_counts <= free_counts[best] + 2 * free_counts[best] ** 0.5
    is_tied &= is_plausible & (overlaps > VERIFICATION.periodic_competitor_overlap * overlaps[best])
    is_tied[best] = True
    # Of the tied poses, only those that are distinct from the best are other modes.
    is_other = (
        np.linalg.norm(increments - increments[best], axis=1) > TRACKING.min_distinct_distance
    )
    is_tied &= is_other | (np.arange(len(poses)) == best)
    nearest = increments[np.where(is_tied, chi_squared, np.inf).argmin()]
    differences = increments[is_tied] - nearest
    axes = np.linalg.eigh(differences.T @ differences)[1]
    axes = axes[:, np.abs(differences @ axes).max(axis=0) > TRACKING.min_distinct_distance]
    return nearest / metric, axes @ axes.T * metric / metric[:, None]


def _downsample_surfaces(surfaces: SurfaceModel) -> SurfaceModel:
    cell = _COARSE_FACTOR * surfaces.cell
    points = ops.downsample_voxels(surfaces.points, VOXEL_SIZE * cell)
    return SurfaceModel.from_points(points, cell)


def _score_poses(points: Floats, poses: Floats, surfaces: SurfaceModel) -> Floats:
    states, nearest = surfaces.classify_points(points, np.zeros_like(points), poses)
    weights = (surfaces.weights[nearest] / _OUTLIER_WEIGHT).clip(max=1)
    inlier_weights = (weights * (states == INLIER)).sum(axis=1) + 1e-9
    overlaps = inlier_weights / (inlier_weights + (states != INLIER).sum(axis=1))
    return np.array([overlaps, (states == IN_FREE_SPACE).sum(axis=1)])
