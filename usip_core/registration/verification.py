"""Geometric verification: overlap, free-space violations, degeneracy and competing poses."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from usip_core import ops
from usip_core.arrays import Floats, Mask
from usip_core.geometry import transform_points
from usip_core.registration import result
from usip_core.registration.config import VERIFICATION
from usip_core.registration.correspondences import Correspondences
from usip_core.registration.hypotheses import Hypothesis, score_hypotheses
from usip_core.registration.overlap import (
    INLIER,
    SurfaceModel,
    classify_pair,
    compute_fit_score,
    measure_overlap,
)
from usip_core.registration.periodicity import find_periodic_shifts
from usip_core.registration.rigid_transform import apply_pose_increments

COARSE_POINT_COUNT = 400
_FINE_POINT_COUNT = 1500
_PERTURBATIONS = (-3.0, -1.5, 1.5, 3.0)  # cells


class PoseScore(NamedTuple):
    pose: Floats
    inlier_count: int
    overlap: float
    violation: float


def verify_hypotheses(
    source: SurfaceModel, target: SurfaceModel, matches: Correspondences, guesses: Floats
) -> tuple[Hypothesis, str]:
    """Return the best of (S, 4, 4) target_from_source after ICP, and any reason to reject it."""
    scores = _score_poses(source, target, guesses, COARSE_POINT_COUNT, matches)
    counts, overlaps, violations = np.array([score[1:] for score in scores]).T
    totals = compute_fit_score(overlaps, violations)
    pose = scores[(totals + 0.3 * counts / max(counts.max(), 1)).argmax()].pose
    (best,) = _score_poses(source, target, pose[None], _FINE_POINT_COUNT, matches)
    (hypothesis,) = score_hypotheses(matches, best.pose[None])
    keypoints = matches.source_points[matches.find_inliers(best.pose[None])[0]]
    reason = _check_score(best, hypothesis.support, matches.is_local)
    return hypothesis, reason or _check_ambiguity(source, target, keypoints, best, scores)


def check_self_similarity(surfaces: SurfaceModel) -> str:
    """Return why a scan that also fits a displaced copy of itself has no unique pose, or ""."""
    identity = PoseScore(np.eye(4), 0, overlap=1.0, violation=0.0)
    return _check_ambiguity(surfaces, surfaces, np.zeros((0, 3), np.float32), identity, [identity])


def _score_poses(
    source: SurfaceModel,
    target: SurfaceModel,
    poses: Floats,
    point_count: int,
    matches: Correspondences | None = None,
) -> list[PoseScore]:
    poses = target.refine_poses(ops.sample_evenly(source.points, point_count), poses)
    counts = matches.find_inliers(poses).sum(axis=1) if matches else np.zeros(len(poses), int)
    return list(map(PoseScore, poses, counts, *measure_overlap(source, target, poses)))


def _check_ambiguity(
    source: SurfaceModel,
    target: SurfaceModel,
    keypoints: Floats,
    best: PoseScore,
    scores: list[PoseScore],
) -> str:
    """`keypoints` are the source's (I, 3) inliers of `best`, and `scores` the other hypotheses."""

    def has_competitor(candidates: list[PoseScore], is_periodic: bool) -> bool:
        poses = np.array([score.pose for score in candidates])
        is_competing = [_is_competitor(score, best, is_periodic) for score in candidates]
        return bool((_find_distinct_poses(source, poses, best.pose) & is_competing).any())

    aligned, is_periodic = transform_points(best.pose, source.vertical_points), False
    if len(shifts := find_periodic_shifts(aligned, target.vertical_points, source.cell)):
        shifted = np.tile(best.pose, (len(shifts), 1, 1))
        shifted[:, :3, 3] += shifts
        is_periodic = has_competitor(
            _score_poses(source, target, shifted, COARSE_POINT_COUNT), is_periodic=True
        )
    reason = _check_degeneracy(source, target, keypoints, best.pose)
    # A periodic competitor shows that static structure constrains the pose, up to the period.
    if reason != result.DEGENERATE_GEOMETRY and is_periodic:
        return result.REPETITIVE_STRUCTURE
    is_repetitive = not reason and has_competitor(scores, is_periodic=False)
    return result.REPETITIVE_STRUCTURE if is_repetitive else reason


def _check_score(score: PoseScore, support: int, is_local: bool) -> str:
    lacks_inliers = score.inlier_count < VERIFICATION.min_local_inlier_count
    lacks_inliers |= support < VERIFICATION.min_local_support
    if (is_local and lacks_inliers) or score.overlap < VERIFICATION.min_overlap:
        return result.TOO_FEW_INLIERS
    # Strong support and the street model each raise the limit by one level.
    limit = VERIFICATION.max_violations[(support >= VERIFICATION.strong_support) + (not is_local)]
    if is_local:
        # A nearly symmetric room also fits when rotated, except for its furniture.
        limit = min(limit, VERIFICATION.max_local_change / score.overlap)
    detail = f"free-space violation ratio {score.violation:.3f} exceeds {limit:.3f}"
    return f"{result.VERIFICATION_FAILED}: {detail}" if score.violation > limit else ""


def _is_competitor(score: PoseScore, best: PoseScore, is_periodic: bool) -> bool:
    """Return whether a distinct pose fits nearly as well as `best`."""
    if is_periodic:
        best_overlap = min(best.overlap, VERIFICATION.max_periodic_overlap)
        min_overlap = VERIFICATION.periodic_competitor_overlap * best_overlap
    elif score.inlier_count > VERIFICATION.matched_competitor_inliers * best.inlier_count:
        min_overlap = VERIFICATION.matched_competitor_overlap * best.overlap
    else:
        min_overlap = VERIFICATION.competitor_overlap * best.overlap
    excess = score.violation - VERIFICATION.competitor_violation_factor * best.violation
    return score.overlap > min_overlap and excess < VERIFICATION.competitor_violation_margin


def _find_distinct_poses(source: SurfaceModel, poses: Floats, reference: Floats) -> Mask:
    points = np.c_[source.points[::16], np.ones(len(source.points[::16]))]
    distances = np.sqrt(np.square((poses - reference)[:, :3] @ points.T).sum(axis=1).mean(axis=1))
    return distances > VERIFICATION.min_distinct_distance * source.cell


def _check_degeneracy(
    source: SurfaceModel, target: SurfaceModel, keypoints: Floats, pose: Floats
) -> str:
    """Perturb the pose along the Hessian's weakest eigenvector and count free-space violations."""
    is_static = ~np.r_[source.is_movable, target.is_movable]
    (states,), rotation = classify_pair(source, target, pose[None]), pose[:3, :3]
    lever_arms = np.r_[source.points @ rotation.T, target.points - pose[:3, 3]]
    normals = np.r_[source.normals @ rotation.T, target.normals]
    is_inlier = (states == INLIER) & is_static
    direction = _find_weakest_direction(lever_arms[is_inlier], normals[is_inlier])
    increments = np.outer(_PERTURBATIONS, direction * source.cell)
    perturbed = apply_pose_increments(np.tile(pose, (len(increments), 1, 1)), increments)
    # Where ICP does not return to the pose, it has only corrected the perturbation's direction.
    refined = target.refine_poses(ops.sample_evenly(source.points, COARSE_POINT_COUNT), perturbed)
    is_distinct = _find_distinct_poses(source, refined, pose)
    perturbed[is_distinct] = refined[is_distinct]
    # A point counts 1 if the perturbation moves it from a surface to free space, -1 in reverse.
    evidence = states * (states * classify_pair(source, target, perturbed) < 0)
    static_count, total_count = evidence[:, is_static].sum(axis=1).min(), evidence.sum(axis=1).min()
    # Where vehicles give most of the evidence, a few of their points are classified as static.
    min_count = VERIFICATION.min_static_violation_count
    if static_count >= max(min_count, VERIFICATION.min_static_violation_fraction * total_count):
        return ""
    if total_count >= VERIFICATION.movable_violation_count:
        return result.ONLY_MOVABLE_CONSTRAINTS

    displacements = (direction[:3] + np.cross(direction[3:], lever_arms))[is_inlier]
    is_facing = np.abs((displacements * normals[is_inlier]).sum(axis=1)) > 0.5
    facing_count = (is_facing & np.r_[source.is_dense, target.is_dense][is_inlier]).sum()
    # Coinciding scan lines suggest zero motion, so keypoints count only if the sensor has moved.
    travel = abs(displacements.sum(axis=0) @ pose[:3, 3]) / max(is_inlier.sum(), 1) / source.cell
    is_movable = source.is_movable[ops.find_nearest(keypoints, source.points)]
    static_fraction = (~is_movable).sum() / max(len(keypoints), 1)
    is_constrained = static_fraction >= VERIFICATION.min_static_inlier_fraction
    is_constrained &= travel > VERIFICATION.min_travel
    is_constrained |= facing_count >= VERIFICATION.min_facing_point_count
    return "" if is_constrained and static_count > -min_count else result.DEGENERATE_GEOMETRY


def _find_weakest_direction(lever_arms: Floats, normals: Floats) -> Floats:
    """Return the (6,) increment that the planes constrain least, per unit of RMS displacement."""
    jacobian = np.c_[normals, np.cross(lever_arms, normals)]
    skew, moments = np.cross(np.eye(3), lever_arms.sum(axis=0)), lever_arms.T @ lever_arms
    inertia = np.trace(moments) * np.eye(3) - moments
    metric = np.block([[len(normals) * np.eye(3), -skew], [skew, inertia]]) / max(len(normals), 1)
    return linalg.eigh(jacobian.T @ jacobian, metric + 1e-6 * np.eye(6))[1][:, 0]
