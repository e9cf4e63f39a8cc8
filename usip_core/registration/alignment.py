"""Global registration of two scans' features: hypotheses, verification and refinement."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from usip_core.keypoints.detector import Detector
from usip_core.keypoints.keypoints import Keypoints
from usip_core.keypoints.models import KeypointModel
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration import config, result
from usip_core.registration.config import MATCHING, STREET_CELL, VERIFICATION
from usip_core.registration.correspondences import Correspondences
from usip_core.registration.hypotheses import Hypothesis, SearchBudget, generate_hypotheses
from usip_core.registration.overlap import SurfaceModel
from usip_core.registration.pose_refinement import refine_on_keypoints
from usip_core.registration.result import Registration, make_rejection
from usip_core.registration.verification import check_self_similarity, verify_hypotheses

_STREET_BUDGET = SearchBudget(match_count=768, round_count=2, seed_count=24, pose_count=3)
_LOCAL_BUDGET = SearchBudget(match_count=2000, round_count=3, seed_count=64, pose_count=8)


class ScanFeatures(NamedTuple):
    keypoints: Keypoints  # with descriptors, in the scan's level frame
    surfaces: SurfaceModel | None  # None in a map of format 1


def extract_features(model: KeypointModel, scan: PreprocessedScan) -> ScanFeatures:
    """Return the scan's keypoints and surfaces, in its level frame and in m."""
    count = config.LOCAL_QUERY_KEYPOINT_COUNT if model.is_local else config.QUERY_KEYPOINT_COUNT
    keypoints = model.detect_keypoints(scan, count)
    return ScanFeatures(keypoints, SurfaceModel.from_scan(scan, model.cell or STREET_CELL))


def extract_pair_features(
    detector: Detector, source: PreprocessedScan, target: PreprocessedScan
) -> tuple[ScanFeatures, ScanFeatures]:
    """Return the features of both scans, by the model and at the scale that suit the target."""
    model = detector.select_model(target)
    return extract_features(model, source), extract_features(model, target)


class RegistrationCandidate:
    """The pose hypotheses for two scans. They are cheap, unlike `verify_pose`."""

    def __init__(self, source: ScanFeatures, target: ScanFeatures) -> None:
        self._source, self._target = source, target
        self._hypotheses: list[Hypothesis] = []
        self.unverified_result = make_rejection(result.TOO_FEW_KEYPOINTS)
        if min(len(source.keypoints), len(target.keypoints)) < MATCHING.min_keypoint_count:
            return
        budget = _LOCAL_BUDGET if source.keypoints.is_local else _STREET_BUDGET
        self._matches = Correspondences(source.keypoints, target.keypoints, budget.match_count)
        hypotheses = generate_hypotheses(self._matches, budget)
        pose, support, _ = hypotheses[0] if hypotheses else (None, 0, 0)
        self.unverified_result = make_rejection(result.TOO_FEW_INLIERS, pose, support)
        if any(map(self._has_enough_inliers, hypotheses)):
            self._hypotheses = hypotheses

    def verify_pose(self, use_surface_pose: bool = True) -> Registration:
        """Return target_from_source between the level frames, fitted to surfaces or keypoints."""
        if not self._hypotheses:
            return self.unverified_result
        source, target, matches = self._source, self._target, self._matches
        if source.surfaces and target.surfaces:
            guesses = np.array([hypothesis.pose for hypothesis in self._hypotheses])
            best, reason = verify_hypotheses(source.surfaces, target.surfaces, matches, guesses)
        else:
            best, reason, use_surface_pose = self._hypotheses[0], self._check_keypoints(), False
        if reason:
            return make_rejection(reason, best.pose, best.support)
        refined = refine_on_keypoints(source.keypoints, target.keypoints, matches.similarity, best)
        return replace(refined, transform=best.pose) if use_surface_pose else refined

    def _has_enough_inliers(self, hypothesis: Hypothesis) -> bool:
        if self._matches.is_local:
            return hypothesis.inlier_count >= MATCHING.min_local_inlier_count
        return hypothesis.support >= MATCHING.min_street_support

    def _check_keypoints(self) -> str:
        corridor_score = max(self._source.keypoints.corridor, self._target.keypoints.corridor)
        if corridor_score > VERIFICATION.max_corridor_score:
            return result.DEGENERATE_GEOMETRY
        best_count, *other_counts = (hypothesis.inlier_count for hypothesis in self._hypotheses)
        if best_count < VERIFICATION.min_inlier_lead * max(other_counts, default=0):
            return result.REPETITIVE_STRUCTURE
        # Descriptors vary with range, so the inlier counts favor one of equal repetitions.
        return check_self_similarity(self._source.surfaces) if self._source.surfaces else ""


def align_features(source: ScanFeatures, target: ScanFeatures) -> Registration:
    """Return the verified target_from_source between the level frames, in m."""
    return RegistrationCandidate(source, target).verify_pose()
