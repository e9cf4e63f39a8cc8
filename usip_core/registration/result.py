"""The result of a registration, and the reasons for rejecting one."""

from dataclasses import dataclass, replace

import numpy as np

from usip_core.arrays import Floats
from usip_core.geometry import compute_pose_error, transform_points
from usip_core.registration.config import VERIFICATION

TOO_FEW_KEYPOINTS = "a scan has too few keypoints"
TOO_FEW_INLIERS = "too few inliers: the scans overlap too little, or show different places"
VERIFICATION_FAILED = "geometric verification failed"  # followed by the measured value
REPETITIVE_STRUCTURE = "repetitive structure: another pose fits nearly as well"
DEGENERATE_GEOMETRY = "degenerate geometry: a direction is unconstrained, as along a corridor"
ONLY_MOVABLE_CONSTRAINTS = "only movable objects constrain the position"
AMBIGUOUS_LOCATION = "ambiguous location: two places in the map fit nearly as well"
_DEGENERACY_REASONS = DEGENERATE_GEOMETRY, ONLY_MOVABLE_CONSTRAINTS
# These are properties of the scene, so a result for another keyframe cannot overrule them.
AMBIGUITY_REASONS = *_DEGENERACY_REASONS, REPETITIVE_STRUCTURE, AMBIGUOUS_LOCATION


@dataclass(frozen=True)
class Registration:
    """Truthy only with `success`. Otherwise `transform` is unverified, or the identity."""

    transform: Floats  # 4x4 target_from_source
    success: bool
    reason: str  # for the rejection, or empty
    inliers: Floats  # (I, 2, 3) matched keypoints, in the source's frame and in the target's
    covariance: Floats  # 6x6 of the source's position and its rotation about the target's axes
    support: int = 0  # inliers that are mutual nearest neighbors in descriptor space

    def __bool__(self) -> bool:
        return self.success

    def change_frames(self, left: Floats, right: Floats, source_change: Floats) -> "Registration":
        """Return the result for `left @ transform @ right`, with 4x4 similarity transforms.

        `source_change` transforms the source's inliers.
        """
        sensor_pose = left @ self.transform
        transform, rotation = sensor_pose @ right, left[:3, :3] / np.linalg.norm(left[0, :3])
        jacobian = np.kron(np.eye(2), rotation)
        jacobian[:3, :3] = left[:3, :3]
        # A rotation about the sensor also moves the new origin, by its lever arm.
        jacobian[:3, 3:] = np.cross(np.eye(3), (transform - sensor_pose)[:3, 3]).T @ rotation
        sides = map(transform_points, (source_change, left), self.inliers.transpose(1, 0, 2))
        inliers, covariance = np.stack(list(sides), 1), jacobian @ self.covariance @ jacobian.T
        return replace(self, transform=transform, inliers=inliers, covariance=covariance)


def make_rejection(reason: str, transform: Floats | None = None, support: int = 0) -> Registration:
    """Return a failed Registration with no inliers and variances of 1e6."""
    transform = np.eye(4) if transform is None else transform
    return Registration(transform, False, reason, np.zeros((0, 2, 3)), 1e6 * np.eye(6), support)


def select_best_registration(
    results: list[Registration], poses: list[Floats], cell: float
) -> tuple[int, Registration]:
    """Return the best result with its index, or a rejection if another pose has similar support.

    `poses` has each result's 4x4 pose in a common frame. `cell` is 0 for the street model.
    """
    if not results:
        return 0, make_rejection(TOO_FEW_KEYPOINTS)
    best = max(range(len(results)), key=lambda i: (results[i].success, results[i].support))
    for other, pose in zip(results, poses, strict=True) if results[best] else ():
        if cell and other.reason.startswith((TOO_FEW_INLIERS, VERIFICATION_FAILED)):
            continue
        limits = VERIFICATION.max_same_translation * (cell or 1), VERIFICATION.max_same_rotation
        is_distinct = np.greater(compute_pose_error(pose, poses[best]), limits).any()
        if is_distinct and VERIFICATION.min_support_lead * other.support > results[best].support:
            return best, make_rejection(AMBIGUOUS_LOCATION)
    return best, results[best]
