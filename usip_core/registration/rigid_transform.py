"""Batched estimation and update of rigid transforms."""

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core.arrays import Floats


def fit_rigid_transforms(source: Floats, target: Floats, weights: Floats) -> Floats:
    """Return (S, 4, 4) target_from_source for (S, N, 3) points and (S, N) weights, by Kabsch."""
    weights = (weights / weights.sum(axis=1, keepdims=True))[..., None]
    source_center, target_center = (weights * source).sum(axis=1), (weights * target).sum(axis=1)
    covariance = (weights * (target - target_center[:, None])).transpose(0, 2, 1) @ source
    left, _, right = np.linalg.svd(covariance)
    left[:, :, 2] *= np.sign(np.linalg.det(left @ right))[:, None]
    poses = np.tile(np.eye(4), (len(source), 1, 1))
    poses[:, :3, :3] = left @ right
    poses[:, :3, 3] = target_center - np.einsum("sij,sj->si", poses[:, :3, :3], source_center)
    return poses


def apply_pose_increments(poses: Floats, increments: Floats) -> Floats:
    """Return (..., 4, 4) poses after (..., 6) increments in the parent frame's axes: a translation
    and a rotation vector about the pose's position."""
    updated = poses.copy()
    rotations = Rotation.from_rotvec(increments[..., 3:]).as_matrix()
    updated[..., :3, :3] = rotations @ poses[..., :3, :3]
    updated[..., :3, 3] += increments[..., :3]
    return updated


def compute_pose_increments(poses: Floats, reference: Floats) -> Floats:
    """Return the (..., 6) increments with which `apply_pose_increments` takes the 4x4 `reference`
    to (..., 4, 4) `poses`."""
    rotations = poses[..., :3, :3] @ reference[:3, :3].T
    vectors = Rotation.from_matrix(rotations).as_rotvec()
    return np.concatenate([poses[..., :3, 3] - reference[:3, 3], vectors], axis=-1)
