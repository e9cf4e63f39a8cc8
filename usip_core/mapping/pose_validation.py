"""Validates a map's input poses against the registration of sampled scan pairs.

A pair counts against its poses only if another motion demonstrably fits its scans.
"""

import functools
import itertools
import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask
from usip_core.errors import InputError, logger
from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose
from usip_core.keypoints.models import KeypointModel
from usip_core.mapping.config import VALIDATION
from usip_core.mapping.pose_conventions import POSE_CONVENTIONS
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sampling import sample_returns
from usip_core.registration.alignment import ScanFeatures, align_features, extract_features
from usip_core.registration.config import VERIFICATION
from usip_core.registration.overlap import measure_overlap
from usip_core.registration.verification import COARSE_POINT_COUNT

MAX_PAIR_COUNT = 12
_BASELINE = (3.0, 30.0)  # m or degrees between the poses of a pair
_MAX_INDEX_GAPS = (1, 1, 4, 16, 64)  # in rotation, because wrong poses may never move
_MAX_POINT_COUNT = 300_000
_INDEX_OFFSETS = (1, -1, 2, -2, 3, -3, 5, -5, 10, -10)
_MOUNT_YAWS = np.radians([90, -90, 180])
_ROTATION_WEIGHT = 10.0  # m per rad, in the fit of a mount
_GENERAL_ADVICE = "check the poses' recording, pairing, axes and unit, and --mount"


class SampledScan(NamedTuple):
    pose_index: int
    scan: PreprocessedScan
    features: ScanFeatures | None  # if they are already extracted


class PairSampler:
    """Reservoir sampling over a stream of any length. Pairs whose poses move are preferred."""

    def __init__(self) -> None:
        self.poses: list[Floats] = []
        self._reservoir: list[tuple[float, SampledScan, SampledScan]] = []
        self._random, self._max_gaps = random.Random(0), itertools.cycle(_MAX_INDEX_GAPS)
        self._scans: list[SampledScan] = []  # the start of the open pair, and the latest scan
        self._end_index = 0

    def add_scan(self, scan: PreprocessedScan, pose: Floats, features: ScanFeatures | None) -> None:
        """Add the next scan with its 4x4 pose."""
        # The copy has a bounded size, and none of the original's tensors on a GPU.
        scan = replace(scan, points=ops.sample_evenly(scan.points, _MAX_POINT_COUNT))
        self._scans[1:] = [SampledScan(len(self.poses), scan, features)]
        self.poses.append(pose)
        if len(self.poses) > self._end_index or self._measure_baseline() >= 1:
            self._close_pair()

    def finish_pairs(self) -> list[tuple[SampledScan, SampledScan]]:
        """Return up to MAX_PAIR_COUNT pairs, in stream order."""
        self._close_pair()
        return sorted((entry[1:] for entry in self._reservoir), key=lambda pair: pair[0].pose_index)

    def _measure_baseline(self) -> float:
        error = compute_pose_error(self.poses[self._scans[0].pose_index], self.poses[-1])
        return np.divide(error, _BASELINE).max()

    def _close_pair(self) -> None:
        first, last = self._scans[0], self._scans[-1]
        # A cloud that a stalled driver repeats is no evidence of any motion.
        if first is not last and not np.array_equal(first.scan.points, last.scan.points, True):
            priority = self._random.random() + (self._measure_baseline() >= 0.5)
            entries = sorted([*self._reservoir, (priority, first, last)], key=lambda e: -e[0])
            self._reservoir = entries[:MAX_PAIR_COUNT]
        self._scans, self._end_index = [last], last.pose_index + next(self._max_gaps)


def validate_poses(sampler: PairSampler, mount: Floats, model: KeypointModel) -> None:
    """Raise InputError if the scans contradict their poses, or warn if only a few pairs do."""
    if not (pairs := sampler.finish_pairs()):
        return
    poses = np.array(sampler.poses)
    indices = np.array([(first.pose_index, second.pose_index) for first, second in pairs])
    frames = np.array([(first.scan.frame.pose, second.scan.frame.pose) for first, second in pairs])
    # Motions are first_from_second between the level frames, whose origins are the sensors.
    reported = _compute_motions(poses[indices] @ mount @ frames)
    is_in_world = np.array([_is_in_world_frame(pair, poses) for pair in pairs])
    may_be_applied = is_in_world.any() or frames[..., :3, 3].any()
    corrections = _list_corrections(poses, indices, mount, bool(may_be_applied))
    predictions = {advice: _compute_motions(ends @ frames) for advice, ends in corrections}
    guesses = np.stack([reported, *predictions.values()], axis=1)
    measured = np.array(list(map(functools.partial(_measure_motion, model), pairs, guesses)))
    errors = _compute_errors(measured, reported)
    # The poses of a stationary robot drift, so there only larger errors count.
    is_moving = _compute_errors(measured, np.tile(np.eye(4), (len(pairs), 1, 1))) > 1
    is_moving |= is_in_world
    if not (is_wrong := errors > np.where(is_moving, 1, VALIDATION.outlier_error)).any():
        return
    between_clouds = frames[:, 0] @ measured @ np.linalg.inv(frames[:, 1])
    fitted_mount = mount @ _fit_rotation(_compute_motions(poses[indices] @ mount), between_clouds)
    if compute_pose_error(fitted_mount, mount)[1] > VALIDATION.min_mount_rotation:
        motions = _compute_motions(poses[indices] @ fitted_mount @ frames)
        predictions[_format_mount_advice(fitted_mount)] = motions
    is_outlier = errors > np.where(is_moving, 1, 2) * VALIDATION.outlier_error
    if not (advice := _select_correction(predictions, measured, errors, is_moving | is_outlier)):
        baselines = np.linalg.norm(reported[:, :3, 3], axis=1)
        is_wrong = is_outlier & (baselines < VALIDATION.max_baseline)
    if not (wrong_count := is_wrong.sum()):
        return
    worst = np.where(is_wrong, errors, 0).argmax()
    distance, angle = compute_pose_error(measured[worst], reported[worst])
    summary = (
        f"the scans contradict their poses in {wrong_count} of {np.isfinite(errors).sum()} "
        f"pairs checked, by up to {distance:.1f} m and {angle:.0f} degrees"
    )
    # A GPS jump affects few pairs. So does an index offset, which shows only under acceleration.
    min_count = VALIDATION.min_outlier_fraction * (is_moving | (errors > 1)).sum()
    if wrong_count >= min_count or (advice and wrong_count > 1):
        advice = f"they fit if {advice}" if advice else _GENERAL_ADVICE
        raise InputError(f"{summary}; {advice}. --no-check-poses maps them as they are")
    x, y = poses[indices[worst, 0], :2, 3]
    logger.warning("%s; the map may be inconsistent near x %.0f, y %.0f", summary, x, y)


def _measure_motion(model: KeypointModel, pair: tuple[SampledScan, ...], guesses: Floats) -> Floats:
    """Return first_from_second, or NaN without evidence. `guesses` starts with the reported one."""
    features = [sample.features or extract_features(model, sample.scan) for sample in pair]
    (_, target), (_, source) = features
    if not (source and target and len(source.points) and len(target.points)):
        return np.full((4, 4), np.nan)
    if result := align_features(*reversed(features)):
        overlaps, _ = measure_overlap(source, target, np.array([guesses[0], result.transform]))
        is_better = overlaps[1] >= VALIDATION.min_registered_lead * overlaps[0]
        return result.transform if is_better else guesses[0]
    points = ops.sample_evenly(source.points, COARSE_POINT_COUNT)
    poses = target.refine_poses(points, np.r_[guesses, [result.transform]])
    overlaps, violations = measure_overlap(source, target, poses)
    max_violation = VERIFICATION.max_violations[0]
    # A degenerate scene overlaps most at zero motion, so overlap alone contradicts no pose.
    if overlaps[0] < VALIDATION.min_overlap or violations[0] > max_violation:
        is_better = overlaps > max(
            VALIDATION.min_overlap_lead * overlaps[0], VALIDATION.min_overlap
        )
        is_better &= violations < max(violations[0] / VALIDATION.min_violation_lead, max_violation)
        if is_better.any():
            return poses[np.where(is_better, violations.clip(min=max_violation), np.inf).argmin()]
    return poses[0] if overlaps[0] >= VERIFICATION.min_overlap else np.full((4, 4), np.nan)


def _is_in_world_frame(pair: tuple[SampledScan, ...], poses: Floats) -> bool:
    """Whether the clouds' medians move with the poses."""
    if not all(map(len, clouds := [sample_returns(sample.scan.points) for sample in pair])):
        return False
    first, second = (np.median(cloud, axis=0) for cloud in clouds)
    translation = (poses[pair[1].pose_index] - poses[pair[0].pose_index])[:3, 3]
    return bool(np.linalg.norm(second - first - translation) < np.linalg.norm(translation) / 2)


def _list_corrections(
    poses: Floats, indices: Indices, mount: Floats, may_be_applied: bool
) -> Iterator[tuple[str, Floats]]:
    """Yield each possible mistake with the (P, 2, 4, 4) cloud poses that correcting it gives."""
    # These would also explain the drifting poses of a stationary robot.
    excluded = [] if may_be_applied else ["applied"]
    if np.abs(np.diff(poses[indices], axis=1)).max() < VALIDATION.min_unit_distance:
        excluded += ["mm", "cm"]
    for name, (description, convert_poses) in POSE_CONVENTIONS.items():
        if name not in excluded:
            corrected = convert_poses(poses[indices.ravel()]).reshape(-1, 2, 4, 4)
            advice = f"{description}: pass --poses-are {name}"
            yield advice, corrected if name == "applied" else corrected @ mount
    for yaw in _MOUNT_YAWS:
        rotated = mount @ make_yaw_pose(yaw)
        yield _format_mount_advice(rotated), poses[indices] @ rotated
    padded = np.r_[poses, np.full((max(_INDEX_OFFSETS), 4, 4), np.nan)]  # also for indices below 0
    for offset in _INDEX_OFFSETS:
        advice = (
            f"each takes the pose that comes {abs(offset)} {'later' if offset > 0 else 'earlier'}: "
            "the pairing is shifted, so look for a missing scan or pose, or a clock offset"
        )
        yield advice, padded[indices + offset] @ mount


def _select_correction(
    predictions: dict[str, Floats], measured: Floats, errors: Floats, is_evidence: Mask
) -> str:
    """Return the first of the best corrections that resolve most of the wrong pairs, if any."""
    scores = {}
    for advice, motions in predictions.items():
        residuals = _compute_errors(measured, motions)
        is_wrong = (errors > 1) & np.isfinite(residuals)
        limits = np.minimum(VALIDATION.max_residual_ratio * errors, VALIDATION.outlier_error / 2)
        is_reduced = is_evidence & (errors > VALIDATION.min_evidence_error) & (residuals < limits)
        net_count = (is_reduced & is_wrong).sum() - (residuals > np.maximum(errors, 1)).sum()
        # Among many corrections, one reduces a single small error by chance.
        is_significant = is_reduced.sum() > 1 or any(errors[is_reduced] > VALIDATION.outlier_error)
        if is_significant and 2 * net_count > is_wrong.sum():
            scores[advice] = np.nanmean(residuals.clip(max=VALIDATION.outlier_error))
    max_score = min(scores.values(), default=0) + VALIDATION.tie_margin
    return next((advice for advice, score in scores.items() if score < max_score), "")


def _fit_rotation(reported: Floats, measured: Floats) -> Floats:
    """Return the 4x4 rotation that best maps the measured motions to the reported ones."""
    vectors, is_measured = [], np.isfinite(measured[:, 0, 0])
    for motions in (reported[is_measured], measured[is_measured]):
        rotations = _ROTATION_WEIGHT * Rotation.from_matrix(motions[:, :3, :3]).as_rotvec()
        # On a straight road any roll fits, so the weakly weighted axes select the least rotation.
        vectors.append(np.r_[motions[:, :3, 3], rotations, np.eye(3) / 10])
    with warnings.catch_warnings(action="ignore"):  # Any of several optimal rotations will do.
        return make_poses((0, 0, 0), Rotation.align_vectors(*vectors)[0].as_quat())


def _format_mount_advice(mount: Floats) -> str:
    with warnings.catch_warnings(action="ignore"):  # In gimbal lock, any solution will do.
        angles = Rotation.from_matrix(mount[:3, :3]).as_euler("xyz")
    values = " ".join(f"{round(value, 2) + 0:g}" for value in (*mount[:3, 3], *angles))
    return f"the LiDAR is rotated on the body that the poses follow: pass about --mount {values}"


def _compute_motions(pose_pairs: Floats) -> Floats:
    return np.linalg.inv(pose_pairs[:, 0]) @ pose_pairs[:, 1]


def _compute_errors(measured: Floats, predicted: Floats) -> Floats:
    """Return the (P,) normalized errors, with NaN where either motion is unknown."""
    lengths, angles = np.transpose([compute_pose_error(motion, np.eye(4)) for motion in measured])
    max_distances = VALIDATION.translation + VALIDATION.translation_per_meter * lengths
    max_angles = VALIDATION.rotation + VALIDATION.rotation_per_degree * angles
    tolerances = np.c_[max_distances, max_angles + VALIDATION.rotation_per_meter * lengths]
    return (list(map(compute_pose_error, measured, predicted)) / tolerances).max(axis=1)
