"""Pose hypotheses from the pairwise length consistency of correspondences.

This replaces RANSAC's random samples: the correspondences that share the most compatible
neighbors seed the hypotheses, so the result is deterministic.
"""

from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel
from usip_core.registration.config import MATCHING
from usip_core.registration.correspondences import Correspondences
from usip_core.registration.rigid_transform import fit_rigid_transforms

_SEED_SIZE = 12
_MIN_SPAN = MATCHING.min_span
_MAX_LENGTH_DIFFERENCE = MATCHING.max_length_difference


class SearchBudget(NamedTuple):
    match_count: int
    round_count: int  # each round searches the outliers of the earlier ones
    seed_count: int  # per round
    pose_count: int  # per round


class Hypothesis(NamedTuple):
    pose: Floats  # 4x4 target_from_source
    support: int  # inliers that are mutual nearest neighbors
    inlier_count: int


def score_hypotheses(matches: Correspondences, poses: Floats) -> list[Hypothesis]:
    """Return each of (S, 4, 4) target_from_source poses with its inlier counts."""
    return [
        Hypothesis(pose, int((is_inlier & matches.is_mutual).sum()), int(is_inlier.sum()))
        for pose, is_inlier in zip(poses, matches.find_inliers(poses), strict=True)
    ]


def generate_hypotheses(matches: Correspondences, budget: SearchBudget) -> list[Hypothesis]:
    """Return distinct hypotheses, in descending order of `inlier_count`."""
    poses: list[Floats] = []
    source, target = matches.source_points[None], matches.target_points[None]
    is_unexplained = np.ones(len(matches.is_mutual), bool)
    for _ in range(budget.round_count):
        if len(indices := np.flatnonzero(is_unexplained)) < _SEED_SIZE:
            break
        is_inlier = matches.find_inliers(_fit_seed_poses(matches, indices, budget.seed_count))
        for _ in range(budget.pose_count):
            counts = (is_inlier & is_unexplained).sum(axis=1)
            if counts[best := counts.argmax()] < MATCHING.min_inlier_count:
                break
            pose = fit_rigid_transforms(source, target, is_inlier[best, None].astype(float))
            is_unexplained &= ~matches.find_inliers(pose, 2)[0] & ~is_inlier[best]
            poses.append(pose[0])
    hypotheses = score_hypotheses(matches, np.reshape(poses, (-1, 4, 4)))
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.inlier_count)


def _fit_seed_poses(matches: Correspondences, indices: Indices, seed_count: int) -> Floats:
    source, target = matches.source_points[indices], matches.target_points[indices]
    in_cells = (as_float32(points.T / matches.length_unit) for points in (source, target))
    adjacency = np.packbits(_compute_compatibility(*in_cells), axis=1, bitorder="little")
    members, weights = _select_seed_groups(adjacency.view(np.uint64), seed_count)
    poses = fit_rigid_transforms(source[members], target[members], weights + 1e-3)
    if not matches.is_local:
        poses[poses[:, 2, 2] < MATCHING.min_street_up_cosine] = np.nan
    return poses


@kernel
def _compute_compatibility(source: Floats, target: Floats) -> Mask:
    """Return the adjacency matrix of (3, N) correspondences, its rows padded to 64-bit words."""
    count = source.shape[1]
    is_compatible = np.zeros((count, (count + 63) // 64 * 64), np.bool_)
    xs, ys, zs, us, vs, ws = source[0], source[1], source[2], target[0], target[1], target[2]
    for i in range(count):
        row, x, y, z, u, v, w = is_compatible[i], xs[i], ys[i], zs[i], us[i], vs[i], ws[i]
        for j in range(count):
            dx, dy, dz = xs[j] - x, ys[j] - y, zs[j] - z
            du, dv, dw = us[j] - u, vs[j] - v, ws[j] - w
            span = np.sqrt(dx * dx + dy * dy + dz * dz)
            error = abs(span - np.sqrt(du * du + dv * dv + dw * dw))
            row[j] = (span > np.float32(_MIN_SPAN)) & (error < np.float32(_MAX_LENGTH_DIFFERENCE))
    return is_compatible


@kernel
def _count_bits(word: np.uint64) -> int:
    """LLVM compiles this loop to one popcount instruction."""
    count = 0
    while word:
        word &= word - np.uint64(1)
        count += 1
    return count


@kernel
def _count_common_neighbors(adjacency: np.ndarray, i: int, counts: Floats) -> None:
    """Fill `counts` for the neighbors of node `i`, and with 0 for all other nodes."""
    counts[:] = 0
    for word_index in range(adjacency.shape[1]):
        word = adjacency[i, word_index]
        while word:
            j, count = 64 * word_index + _count_bits(~word & (word - np.uint64(1))), 0
            for k in range(adjacency.shape[1]):
                count += _count_bits(adjacency[i, k] & adjacency[j, k])
            counts[j] = count
            word &= word - np.uint64(1)


@kernel
def _select_seed_groups(adjacency: np.ndarray, seed_count: int) -> tuple[Indices, Floats]:
    counts, scores = np.empty(len(adjacency)), np.empty(len(adjacency))
    for i in range(len(adjacency)):
        _count_common_neighbors(adjacency, i, counts)
        scores[i] = counts.sum()
    shape = min(seed_count, len(adjacency)), _SEED_SIZE
    members, weights = np.empty(shape, np.int64), np.empty(shape)
    for group in range(len(members)):
        seed = int(scores.argmax())
        _count_common_neighbors(adjacency, seed, counts)
        counts[seed], scores[seed] = counts.max() + 1, -1
        for slot in range(_SEED_SIZE):
            members[group, slot] = member = counts.argmax()
            weights[group, slot], counts[member] = max(counts[member], 0), -1
            scores[member] *= 0.8  # As a seed, a member would usually give the same pose.
    return members, weights
