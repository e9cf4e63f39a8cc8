"""Tracks a pose in a map with a Kalman filter, and verifies it by global localization."""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import inv

from usip_core import ops
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.geometry import compute_leveling_rotation, compute_pose_error
from usip_core.localization.config import TRACKING
from usip_core.localization.global_localizer import Localizer
from usip_core.localization.map_aligner import MapAligner, MapUpdate, PoseState
from usip_core.localization.verification_schedule import VerificationSchedule, is_violation_higher
from usip_core.mapping.scan_accumulator import ScanAccumulator
from usip_core.odometry.config import CONFIG
from usip_core.odometry.covariance import UNKNOWN_SPEED_DEVIATION, propagate_covariance
from usip_core.odometry.result import Odometry
from usip_core.odometry.state import FilterState
from usip_core.odometry.sweep import Sweep
from usip_core.odometry.update import LEVER_ARM
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sampling import compute_ranges
from usip_core.registration.config import MOVABLE
from usip_core.registration.result import AMBIGUOUS_LOCATION, Registration, make_rejection

# Of a hint's position (m) and rotation (rad), and of a prediction that the map contradicts.
_HYPOTHESIS_COVARIANCE = np.diag(np.square([0.5, 0.5, 0.15, 0.03, 0.03, 0.17]))
_LOW_OVERLAP = "the earlier scans fit the map, but the newest one does not"
_RECKONING_STATES = "unfixed", "lost"
_MEAN_GAIN = 0.1  # of the running means of the overlap and of a violation
_VIEW_DECAY = 0.99  # for each scan, of the largest field of view
_VIEW_RESOLUTION = 10  # bins for each radian
_SWEEP_DURATION = 0.1  # s, nominal


@dataclass(frozen=True)
class PoseEstimate(Registration):
    """A stream's pose in the map, with the odometry of the same scan."""

    odometry: Odometry | None = None


class PoseTracker:
    """Predicts one stream's pose by odometry, and updates it by ICP on the map.

    A hint, or a prediction that fails the innovation gate, is a hypothesis. Global localization
    replaces it. If that finds no pose, the hypothesis must pass a free-space test instead.
    """

    def __init__(self, localizer: Localizer) -> None:
        self.localizer, self._map = localizer, localizer.map
        self._aligner = MapAligner(localizer.map)
        self.reset_pose()

    def reset_pose(self, hint: Floats | None = None) -> None:
        """Discard the pose and the accumulated scans. `hint` is an approximate map_from_body."""
        self._accumulator, self._hint = ScanAccumulator(), hint
        self._state: PoseState | None = None
        self._odom_from_sweep, self._max_view_size = np.eye(4), 0.0
        self._rejection = 0, ""  # the stamp and the reason of the last one
        self._mean_overlap, self._mean_removed, self._schedule = 0.0, 0.0, VerificationSchedule()
        self._is_hypothesis, self._failure_count = True, 0

    def track_pose(self, scan: PreprocessedScan, odometry: Odometry) -> PoseEstimate:
        """Return map_from_body at the scan's stamp, in meters, or a rejection with its reason."""
        self._accumulator.add_scan(scan, odometry)
        self._state, self._odom_from_sweep = self._predict_state(odometry), odometry.sweep_pose
        if not odometry.sweep.is_usable:
            return _make_rejection("the scan has too few points for ICP", odometry)
        view_size = _count_view_directions(odometry.sweep)
        self._max_view_size = max(view_size, _VIEW_DECAY * self._max_view_size)
        if view_size < TRACKING.min_view_ratio * self._max_view_size:
            return _make_rejection("most of the sensor's field of view is blocked", odometry)
        if self._hint is not None:
            self._state, self._hint = self._complete_hint(self._hint, odometry.sweep), None
        if self._failure_count >= TRACKING.max_failure_count:
            # A search takes longer than a scan period, so endless ones would drop scans.
            interval = abs(odometry.stamp - self._rejection[0]) / NANOSECONDS_PER_SECOND
            if 0 < interval < TRACKING.search_period:
                return _make_rejection(self._rejection[1], odometry)
        update, match = self._align_prediction(odometry.sweep, scan), None
        if update and odometry.state not in _RECKONING_STATES:
            update = self._allow_for_traffic(update)
        if update and self._schedule.is_sudden_rise(update.violation):
            # The accumulated scans may show another floor, and would outvote this one.
            self._accumulator.clear_history()
        if not update or self._is_hypothesis or self._schedule.count_scan(update.violation):
            update, match = self._verify_update(update, odometry.sweep, scan)
            if not update:
                return self._record_failure(match.reason or _LOW_OVERLAP, odometry)
            self._schedule.record_search(update.violation, match.success, self._is_hypothesis)
        gain = 1.0 if self._is_hypothesis else _MEAN_GAIN
        self._mean_overlap += gain * (update.overlap - self._mean_overlap)
        self._mean_removed += gain * (update.violations.removed - self._mean_removed)
        self._state, self._is_hypothesis, self._failure_count = update.state, False, 0
        return self._make_estimate(update, odometry, match)

    def _record_failure(self, reason: str, odometry: Odometry) -> PoseEstimate:
        self._is_hypothesis, self._failure_count = True, self._failure_count + 1
        self._rejection = odometry.stamp, reason
        if not self._failure_count % TRACKING.max_failure_count:
            self._accumulator.clear_history()
        return _make_rejection(reason, odometry)

    def _allow_for_traffic(self, update: MapUpdate) -> MapUpdate:
        """Widen the covariance where only the odometry, which may follow traffic, gives the pose.

        That error is a speed, so it persists and the variance doubles with each scan.
        """
        if (
            update.violations.dynamic < TRACKING.min_traffic_fraction
            or self._aligner.cell < MOVABLE.min_cell
        ):
            return update
        step = np.diag([(UNKNOWN_SPEED_DEVIATION * _SWEEP_DURATION) ** 2] * 3 + [0] * 3)
        pose, covariance = update.state
        noise = update.unobserved @ (covariance + step) @ update.unobserved.T
        state = PoseState(pose, covariance + noise)
        return update._replace(state=state, covariance=update.covariance + noise)

    def _predict_state(self, odometry: Odometry) -> PoseState | None:
        """Return the state after the odometry's step, or None if tracking is lost."""
        state = self._state
        if not state or odometry.is_restart or self._failure_count >= TRACKING.max_failure_count:
            return None
        map_from_odom = state.pose @ inv(self._odom_from_sweep)
        pose, axes = map_from_odom @ odometry.sweep_pose, np.kron(np.eye(2), map_from_odom[:3, :3])
        covariance = propagate_covariance(state.covariance, (pose - state.pose)[:3, 3])
        step_covariance = axes @ odometry.step_covariance @ axes.T
        bound = covariance + step_covariance
        variances = np.linalg.eigvalsh([bound[:3, :3], bound[3:, 3:]])[:, -1]
        limits = TRACKING.max_position_deviation, TRACKING.max_rotation_deviation
        if (variances > np.square(limits)).any():
            return None
        # The odometry expects ordinary accelerations, but an unobserved one can be hard braking.
        is_reckoning = odometry.state in _RECKONING_STATES
        covariance += step_covariance * (TRACKING.dead_reckoning_factor if is_reckoning else 1)
        # The map drifts against the odometry, and consecutive sweeps share their errors on it.
        jitter = TRACKING.jitter * np.repeat([odometry.sweep.voxel_size, 1 / LEVER_ARM], 3)
        return PoseState(pose, covariance + np.diag(jitter**2))

    def _complete_hint(self, hint: Floats, sweep: Sweep) -> PoseState:
        """Return the state with the nearest keyframe's height and the scan's tilt."""
        body_from_sweep = self._map.mount @ sweep.scan_from_sweep
        pose = hint @ body_from_sweep
        offsets = self._map.poses[:, :3, 3] - pose[:3, 3]
        costs = np.hypot(offsets[:, 0], offsets[:, 1]) + np.abs(offsets[:, 2])
        keyframe_pose = self._map.poses[costs.argmin()]
        ups = keyframe_pose[:3, 2] @ hint[:3, :3], body_from_sweep[:3, :3] @ sweep.up
        hinted, measured = map(compute_leveling_rotation, ups)
        pose[:3, :3] = hint[:3, :3] @ hinted.T @ measured @ body_from_sweep[:3, :3]
        pose[2, 3] = keyframe_pose[2, 3]
        return PoseState(pose, np.zeros((6, 6)))

    def _align_prediction(self, sweep: Sweep, scan: PreprocessedScan) -> MapUpdate | None:
        """Return the update, from a wider prior for a hypothesis, or None if it is an outlier."""
        if not self._state:
            return None
        if not self._is_hypothesis:
            update = self._aligner.update_pose(self._state, sweep, scan)
            # An occlusion also lowers the overlap, but its rays pass through no mapped surface.
            is_suspect = is_violation_higher(update.violations.removed, self._mean_removed)
            ratio = CONFIG.retry_overlap_ratio if is_suspect else CONFIG.min_overlap_ratio
            if self._is_inlier(update, ratio * self._mean_overlap):
                return update
            # The odometry may have jumped, which would misplace the accumulated scans.
            self._is_hypothesis = True
            self._accumulator.clear_history()
        prior = PoseState(self._state.pose, self._state.covariance + _HYPOTHESIS_COVARIANCE)
        update = self._aligner.update_pose(prior, sweep, scan)
        return update if self._is_inlier(update, TRACKING.min_overlap) else None

    def _is_inlier(self, update: MapUpdate, min_overlap: float) -> bool:
        distance = self.localizer.compute_keyframe_distances(update.state.pose).min()
        is_overlapping = distance <= self._map.max_range and update.overlap >= min_overlap
        return is_overlapping and update.chi_squared <= CONFIG.innovation_gate

    def _verify_update(
        self, update: MapUpdate | None, sweep: Sweep, scan: PreprocessedScan
    ) -> tuple[MapUpdate | None, Registration]:
        """Return `update`, its replacement or None, and the result of global localization."""
        match, sweep_pose = self._search_map(has_fit=update is not None)
        if match or (update and match.support):
            covariance = match.covariance if match else _HYPOTHESIS_COVARIANCE
            rival = self._aligner.update_pose(PoseState(sweep_pose, covariance), sweep, scan)
            if match and _can_replace(rival, update):
                return rival, match
            # An unverified pose cannot be published, but it refutes one that fits worse.
            if update and self._is_refuted(update, rival):
                return None, match
        if update and self._is_hypothesis and update.violation > TRACKING.max_violation:
            return None, match
        return update, match

    def _search_map(self, has_fit: bool) -> tuple[Registration, Floats]:
        """Return the result of global localization, and its 4x4 map_from_sweep."""
        submap, sweep_from_submap = self._accumulator.build_submap()
        body_from_sweep = self._map.mount @ inv(sweep_from_submap)
        prior_pose = self._state.pose @ inv(body_from_sweep) if self._state else None
        match = self.localizer.localize_scan(submap, prior_pose)
        # A hint that is too coarse for ICP still selects one of several identical places.
        if match.reason == AMBIGUOUS_LOCATION and prior_pose is not None and not has_fit:
            match = self.localizer.localize_near(submap, prior_pose)
        return match, match.transform @ body_from_sweep

    def _is_refuted(self, update: MapUpdate, rival: MapUpdate) -> bool:
        distance, _ = compute_pose_error(rival.state.pose, update.state.pose)
        is_distinct = distance > TRACKING.min_distinct_distance * self._aligner.cell
        # The overlap alone favors the repetition at which the scan lines coincide.
        has_fewer_violations = is_violation_higher(update.violation, rival.violation)
        return is_distinct and has_fewer_violations and rival.score > update.score

    def _make_estimate(
        self, update: MapUpdate, odometry: Odometry, match: Registration | None
    ) -> PoseEstimate:
        pose, covariance = update.state.pose, update.covariance.copy()
        if not odometry.is_deskewed:
            # The scan may be skewed, and then the pose is for some instant within its sweep.
            speeds = np.linalg.norm(odometry.sweep_twist.reshape(2, 3), axis=1)[::-1]
            covariance += np.diag(np.repeat(speeds * _SWEEP_DURATION / 4, 3) ** 2)
        # The pose is measured in the middle of the sweep, and extrapolated to its stamp.
        jacobian = odometry.sweep.center_time * FilterState(pose).twist_axes
        is_measured = odometry.has_velocity and odometry.state == "tracked"
        factor = TRACKING.twist_factor if is_measured else 1
        covariance += factor * jacobian @ odometry.twist_covariance @ jacobian.T
        sweep_from_body = inv(odometry.sweep_pose) @ odometry.transform @ inv(self._map.mount)
        sensor = Registration(pose, True, "", np.zeros((0, 2, 3)), covariance)
        body = sensor.change_frames(np.eye(4), sweep_from_body, np.eye(4))
        inliers, support = (match.inliers, match.support) if match else (body.inliers, 0)
        return PoseEstimate(body.transform, True, "", inliers, body.covariance, support, odometry)


def _count_view_directions(sweep: Sweep) -> int:
    """Return the number of angular bins that hold a point. A sliver fits many poses by chance."""
    directions = sweep.points / (compute_ranges(sweep.points)[:, None] + 1e-9)
    return len(ops.downsample_voxels(directions, 1 / _VIEW_RESOLUTION))


def _can_replace(verified: MapUpdate, update: MapUpdate | None) -> bool:
    if update:
        return verified.score > update.score - TRACKING.min_score_lead
    return verified.overlap >= TRACKING.min_overlap / 2


def _make_rejection(reason: str, odometry: Odometry) -> PoseEstimate:
    return PoseEstimate(**vars(make_rejection(reason)), odometry=odometry)
