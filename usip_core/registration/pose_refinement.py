"""Weighted least-squares refinement of a pose on the keypoints, with its covariance."""

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.geometry import transform_points
from usip_core.keypoints.keypoints import Keypoints
from usip_core.registration.config import MATCHING
from usip_core.registration.hypotheses import Hypothesis
from usip_core.registration.result import TOO_FEW_INLIERS, Registration, make_rejection
from usip_core.registration.rigid_transform import apply_pose_increments

_SEARCH_RADII = (1.0, 0.7, 0.7)  # cells, for each iteration
_CAUCHY_SCALE = 0.25  # cells
_COVARIANCE_INFLATION = 7.0  # The errors of neighboring keypoints are correlated.
# The least sigmas, in cells and rad. Street keypoints take their height from the ground estimate,
# so roll and pitch are the least certain.
_STREET_SIGMAS = (0.005, 0.005, 0.01, 0.0018, 0.0018, 0.0002)
_LOCAL_SIGMAS = (0.03, 0.03, 0.03, 0.003, 0.003, 0.003)
# The last term holds the height bias at 0 when the baseline is too short to observe it.
_DAMPING = np.diag([1e-6] * 6 + [50.0])


def refine_on_keypoints(
    source: Keypoints, target: Keypoints, similarity: Floats, hypothesis: Hypothesis
) -> Registration:
    """Return target_from_source between the level frames, fitted to nearest similar keypoints."""
    points, pose, unit = source.xyz.astype(float), hypothesis.pose, source.length_unit
    for radius in _SEARCH_RADII:
        transformed = transform_points(pose, points)
        nearest = ops.find_nearest(transformed, target.xyz)
        residuals = target.xyz[nearest] - transformed
        squared_distances = np.square(residuals / unit).sum(axis=1)
        is_similar = (
            similarity[np.arange(len(nearest)), nearest] > MATCHING.min_refinement_similarity
        )
        rows = np.flatnonzero((squared_distances < radius**2) & is_similar)
        if len(rows) < MATCHING.min_refinement_inlier_count:
            return make_rejection(TOO_FEW_INLIERS, pose, hypothesis.support)
        inliers = np.stack([points[rows], target.xyz[nearest[rows]]], axis=1)
        sigmas = np.hypot(source.sigma[rows], target.sigma[nearest[rows]])
        weights = 1 / sigmas / (1 + squared_distances[rows] / _CAUCHY_SCALE**2)
        range_changes = np.subtract(*np.linalg.norm(inliers, axis=2).T) * (not source.is_local)
        jacobian = _compute_jacobian(transformed[rows] - pose[:3, 3], range_changes)
        increment, covariance = _solve_increment(jacobian, residuals[rows], weights)
        pose = apply_pose_increments(pose, increment[:6])
    min_sigmas = np.repeat([unit, 1], 3) * (_LOCAL_SIGMAS if source.is_local else _STREET_SIGMAS)
    covariance = _COVARIANCE_INFLATION * covariance[:6, :6] + np.diag(np.square(min_sigmas))
    return Registration(pose, True, "", inliers, covariance, hypothesis.support)


def _compute_jacobian(lever_arms: Floats, range_changes: Floats) -> Floats:
    """Return (N, 3, 7) for a translation, a rotation and a height bias proportional to range.

    A street keypoint's height grows with its range at a sensor-specific rate, which would
    otherwise be estimated as pitch.
    """
    jacobian = np.zeros((len(lever_arms), 3, 7))
    jacobian[:, :, :3] = np.eye(3)
    jacobian[:, :, 3:6] = np.cross(np.eye(3), lever_arms[:, None]).transpose(0, 2, 1)
    jacobian[:, 2, 6] = range_changes
    return jacobian


def _solve_increment(jacobian: Floats, residuals: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the Gauss-Newton increment and its sandwich covariance."""
    weighted = jacobian * weights[:, None, None]
    gains = weighted @ np.linalg.inv(np.einsum("nai,naj->ij", weighted, jacobian) + _DAMPING)
    increment = np.einsum("nai,na->i", gains, residuals)
    influences = np.einsum("nai,na->ni", gains, residuals - jacobian @ increment)
    return increment, influences.T @ influences
