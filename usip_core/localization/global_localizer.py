"""Global localization: a scan's pose in a map, with no initial guess."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import Floats, Indices
from usip_core.config import ModelOptions
from usip_core.errors import WarningLog
from usip_core.geometry import compute_pose_error
from usip_core.keypoints.detector import Detector
from usip_core.localization.config import SEARCH, LocalizerKeywords, LocalizerOptions
from usip_core.mapping.map_file import KeypointMap, read_map
from usip_core.mapping.place_index import PlaceIndex
from usip_core.preprocessing import preprocessed_scan
from usip_core.preprocessing.config import ScanOptions
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan, preprocess_cloud
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.preprocessing.tiling import select_densest_tile
from usip_core.registration import result as reasons
from usip_core.registration.alignment import RegistrationCandidate, ScanFeatures, extract_features
from usip_core.registration.config import STREET_CELL
from usip_core.registration.result import Registration, make_rejection, select_best_registration

# The drift of a map's poses, in m and rad, as calibrated in docs/measurements/registration.md.
_KEYFRAME_SIGMAS = np.array([0.02, 0.02, 0.015, 0.0, 0.0, 0.0005])
_SIGMAS_PER_METER = np.array([0.028, 0.028, 0.02, 0.0, 0.0, 0.0004])


class Localizer:
    """Finds scans in a map. `options` are the fields of LocalizerOptions."""

    def __init__(
        self,
        keypoint_map: str | Path | KeypointMap,
        *,
        device: str = ModelOptions.device,
        **options: Unpack[LocalizerKeywords],
    ) -> None:
        self.options, self._warnings = LocalizerOptions().replace_fields(options), WarningLog()
        self.map = keypoint_map if isinstance(keypoint_map, KeypointMap) else read_map(keypoint_map)
        self._index = PlaceIndex(self.map)
        self.detector = Detector(
            weights=self.map.weights["detector"],
            descriptor_weights=self.map.weights["descriptor"],
            local_weights=self.map.weights.get("local", "auto"),
            model="local" if self.map.cell else "street",
            device=device,
            descriptors=True,
            **self.options.select_fields(ScanOptions).to_dict(),
        )
        self.device_choice = self.detector.device_choice

    def __call__(
        self, points: ArrayLike, up: ArrayLike | None = None, origin: ArrayLike | None = None
    ) -> Registration:
        """Return map_from_body in m for an (N, 3) cloud, for the body whose poses built the map."""
        scan = preprocess_cloud(points, self.options, self._warnings, up, origin)
        return self.localize_scan(scan)

    def localize_scan(
        self, scan: PreprocessedScan, prior_pose: Floats | None = None
    ) -> Registration:
        """Return map_from_body in m, from a search of the whole map.

        The keyframes near a 4x4 `prior_pose` are also candidates, with no preference.
        """
        scan = select_densest_tile(scan)
        query = self._extract_features(scan)
        descriptors = query.keypoints.descriptors
        assert descriptors is not None
        keyframes = self._index.search_by_descriptors(descriptors, self.options.candidates)
        if prior_pose is not None:
            nearest = self._find_nearest_keyframes(scan, prior_pose)
            keyframes = np.r_[keyframes, np.setdiff1d(nearest, keyframes)]
        return self._register_on_keyframes(query, scan.frame, keyframes)

    def localize_near(self, scan: PreprocessedScan, prior_pose: Floats) -> Registration:
        """Return map_from_body in m, from only the keyframes near the 4x4 `prior_pose`."""
        scan = select_densest_tile(scan)
        keyframes = self._find_nearest_keyframes(scan, prior_pose)
        return self._register_on_keyframes(self._extract_features(scan), scan.frame, keyframes)

    def with_options(self, options: LocalizerOptions) -> Self:
        """Return a copy that shares the map. The read-only options must be unchanged."""
        localizer, overrides = copy.copy(self), options.select_fields(ScanOptions).to_dict()
        detector = self.detector.with_options(self.detector.options.replace_fields(overrides))
        localizer.options, localizer.detector = options, detector
        return localizer

    def warm_up(self) -> None:
        """Load or compile every kernel, so that the first scan is as fast as the rest."""
        self.detector.warm_up()
        # The keyframes of format 1 have no surfaces, so they do not reach those kernels.
        example = self._extract_features(preprocessed_scan.preprocess_example_scan())
        for features in (example, self.map.get_features(0)):
            RegistrationCandidate(features, features).verify_pose()

    def compute_keyframe_distances(self, sensor_pose: Floats) -> Floats:
        """Return the (F,) distances in m from a 4x4 pose in the map to each keyframe."""
        return np.linalg.norm(self.map.poses[:, :3, 3] - sensor_pose[:3, 3], axis=1)

    def _find_nearest_keyframes(self, scan: PreprocessedScan, body_pose: Floats) -> Indices:
        sensor_pose = body_pose @ self.map.mount @ scan.frame.pose
        return self.compute_keyframe_distances(sensor_pose).argsort()[: SEARCH.prior_count]

    def _extract_features(self, scan: PreprocessedScan) -> ScanFeatures:
        model = self.detector.get_model(self.detector.options.model, self.map.cell)
        return extract_features(model, scan)

    def _register_on_keyframes(
        self, query: ScanFeatures, frame: SensorFrame, keyframes: Indices
    ) -> Registration:
        candidates = [RegistrationCandidate(query, self.map.get_features(i)) for i in keyframes]
        results = [candidate.unverified_result for candidate in candidates]
        for i in _sort_by_support(results)[: SEARCH.verified_count]:
            results[i] = candidates[i].verify_pose()
            if results[i] or results[i].reason in reasons.AMBIGUITY_REASONS:
                break
        keyframe_poses = self.map.poses[keyframes]
        poses = list(keyframe_poses @ np.array([result.transform for result in results]))
        best, result = select_best_registration(results, poses, self.map.cell)
        level_from_body = np.linalg.inv(self.map.mount @ frame.pose)
        if not result:
            prefix = "" if result.reason in reasons.AMBIGUITY_REASONS else "no keyframe fits: "
            unverified_pose = poses[best] @ level_from_body
            return make_rejection(prefix + result.reason, unverified_pose, results[best].support)
        # A map with drift contains a revisited place twice, and each pass gives another pose.
        for i in _sort_by_support(results)[: SEARCH.compared_count]:
            is_other_pass = abs(keyframes[i] - keyframes[best]) > SEARCH.max_same_pass_gap
            if is_other_pass and self._is_distinct(poses[i], poses[best]):
                other = candidates[i].verify_pose()
                if other and self._is_distinct(keyframe_poses[i] @ other.transform, poses[best]):
                    return make_rejection(reasons.AMBIGUOUS_LOCATION)
        if (distance := self.compute_keyframe_distances(poses[best]).min()) > self.map.max_range:
            return make_rejection(f"the scan is outside the map, {distance:.0f} m from a keyframe")
        sigmas = _KEYFRAME_SIGMAS + _SIGMAS_PER_METER * np.linalg.norm(result.transform[:3, 3])
        result = replace(result, covariance=result.covariance + np.diag(np.square(sigmas)))
        return result.change_frames(keyframe_poses[best], level_from_body, frame.input_from_level)

    def _is_distinct(self, pose: Floats, other: Floats) -> bool:
        max_distance = SEARCH.max_pass_disagreement * (self.map.cell or STREET_CELL)
        return compute_pose_error(pose, other)[0] > max_distance


def _sort_by_support(results: list[Registration]) -> Indices:
    return np.argsort([-result.support for result in results], kind="stable")
