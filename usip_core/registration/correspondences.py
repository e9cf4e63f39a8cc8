"""Descriptor correspondences between two sets of keypoints."""

import numpy as np
import torch

from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel
from usip_core.keypoints.keypoints import Keypoints
from usip_core.registration.config import MATCHING
from usip_core.runtime.device import enter_inference_mode


class Correspondences:
    """Mutual nearest neighbors in descriptor space, followed by the one-way and second nearest.

    In a repetitive scene the true correspondence is often only the second nearest.
    """

    def __init__(self, source: Keypoints, target: Keypoints, max_count: int) -> None:
        self.length_unit, self.is_local = source.length_unit, source.is_local
        # NumPy's BLAS threads would keep spinning and compete with the network's.
        with enter_inference_mode():
            rows, columns = (torch.as_tensor(side.descriptors) for side in (source, target))
            self.similarity = (rows @ columns.T).numpy()
        source_indices, target_indices, is_mutual = _match_descriptors(self.similarity)
        scores = self.similarity[source_indices, target_indices] + 2 * is_mutual
        order = np.argsort(-scores, kind="stable")[:max_count]
        self.source_points = as_float32(source.xyz[source_indices[order]])
        self.target_points = as_float32(target.xyz[target_indices[order]])
        self.is_mutual = is_mutual[order]

    def find_inliers(self, poses: Floats, radius_factor: float = 1.0) -> Mask:
        """Return the (S, N) inlier masks of (S, 4, 4) target_from_source poses."""
        radius = radius_factor * MATCHING.max_inlier_distance * self.length_unit
        return _find_inliers(self.source_points, self.target_points, poses, radius)


def _match_descriptors(similarity: Floats) -> tuple[Indices, Indices, Mask]:
    """Pair each row with its two best columns and each column with its best row, once each."""
    rows, columns = (np.arange(size) for size in similarity.shape)
    first, second, best_rows = _find_best_matches(similarity)
    is_new = (first[best_rows] != columns) & (second[best_rows] != columns)
    is_mutual = np.r_[best_rows[first] == rows, np.zeros(len(rows) + is_new.sum(), bool)]
    return np.r_[rows, rows, best_rows[is_new]], np.r_[first, second, columns[is_new]], is_mutual


@kernel
def _find_best_matches(similarity: Floats) -> tuple[Indices, Indices, Indices]:
    first, second = np.zeros(len(similarity), np.int64), np.zeros(len(similarity), np.int64)
    best_rows, column_max = np.zeros(similarity.shape[1], np.int32), similarity[0].copy()
    for i in range(len(similarity)):
        row, first_score, second_score = similarity[i], -np.inf, -np.inf
        for j in range(len(row)):
            best_rows[j] = i if row[j] > column_max[j] else best_rows[j]
            column_max[j] = max(column_max[j], row[j])
        for j in range(len(row)):
            if row[j] > first_score:
                first[i], second[i], first_score, second_score = j, first[i], row[j], first_score
            elif row[j] > second_score:
                second[i], second_score = j, row[j]
    return first, second, best_rows.astype(np.int64)


@kernel
def _find_inliers(source: Floats, target: Floats, poses: Floats, radius: float) -> Mask:
    is_inlier = np.empty((len(poses), len(source)), np.bool_)
    for s in range(len(poses)):
        pose = poses[s]
        for i in range(len(source)):
            x, y, z, squared_distance = source[i, 0], source[i, 1], source[i, 2], 0.0
            for axis in range(3):
                rotated = pose[axis, 0] * x + pose[axis, 1] * y + pose[axis, 2] * z
                squared_distance += (rotated + pose[axis, 3] - target[i, axis]) ** 2
            is_inlier[s, i] = squared_distance < radius * radius
    return is_inlier
