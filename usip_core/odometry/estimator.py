"""Scan-to-map odometry by an iterated error-state Kalman filter."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.linalg import inv

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import WarningLog
from usip_core.geometry import transform_points
from usip_core.odometry.clock import ScanClock
from usip_core.odometry.config import CONFIG
from usip_core.odometry.covariance import (
    compute_max_deviation,
    make_cross_matrix,
    propagate_covariance,
)
from usip_core.odometry.deskew_selection import DeskewSelector
from usip_core.odometry.hypotheses import Hypothesis, HypothesisSearch
from usip_core.odometry.imu import ImuBuffer
from usip_core.odometry.local_map import SEARCH_RADIUS, LocalMap
from usip_core.odometry.masks import MovingBox, mark_vehicles, mask_boxes
from usip_core.odometry.prediction import Estimate, Predictor, damp_climb
from usip_core.odometry.result import Odometry, RegistrationRequest, State
from usip_core.odometry.state import DRIFT, POSE, POSITION, ROTATION, TWIST, UNKNOWN_TWIST_VARIANCES
from usip_core.odometry.sweep import Sweep, compute_twist
from usip_core.odometry.update import LEVER_ARM, SOURCE_POINT_COUNT
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration.result import Registration
from usip_core.registration.rigid_transform import compute_pose_increments

PLANAR_WARNING = (
    "the scans are planar, as from a 2D laser scanner; odometry and mapping need a 3D LiDAR"
)
_IMU_CONTRADICTION = (
    "its motion contradicts the scans; check its axes (TF), its clock, and that it reports rad/s"
)
_OVERLAP_RANGE = (0.25, 0.4)  # the lower bound and the initial value of the mean overlap
_OVERLAP_GAIN = 0.3  # of its moving average
_MIN_NOVELTY = 0.2  # a large sweep with a smaller one is not worth the time of an insertion
_ORIGIN_NOISE_RATIO = 0.1  # of one interval's process noise, by which the first twist differs
_MAX_SEED_COUNT = 8
_MAP_TOLERANCE = 0.2  # voxels; a larger pose error becomes the local map's error


class OdometryEstimator:
    """The odometry of one stream. `imu` may be shared with the thread that receives samples."""

    def __init__(self, imu: ImuBuffer | None = None, is_restart: bool = False) -> None:
        """is_restart: it replaces another estimator, which its first result then reports."""
        self.imu, self._is_restart = imu or ImuBuffer(), is_restart
        self._predictor, self._clock = Predictor(self.imu), ScanClock()
        self._deskew_selector, self._warnings = DeskewSelector(), WarningLog()
        self._local_map: LocalMap | None = None
        self._last: Estimate | None = None
        self._anchor: Estimate | None = None  # the last scan in the local map
        self._seeds: list[Estimate] = []  # the local map's scans, until a velocity is measured
        self._result: Odometry | None = None
        self._mean_overlap, self._lost_count = _OVERLAP_RANGE[1], 0
        self._reckoning_covariance = np.zeros((3, 3))

    def estimate_odometry(
        self,
        scan: PreprocessedScan,
        stamp: int,
        guess: Floats | None = None,
        moving_boxes: Sequence[MovingBox] = (),
        deskew: str = "auto",
    ) -> Odometry | RegistrationRequest:
        """Return the odometry at `stamp` (ns), or a request for `apply_global_registration`.

        guess: the scan's 4x4 pose by the robot's own odometry, in meters in any fixed frame.
        moving_boxes: objects to ignore. deskew: as in OdometryOptions.
        """
        if deskew != "auto":
            self._deskew_selector = DeskewSelector()
        if deskew == "off" or not self._deskew_selector.is_enabled:
            scan = replace(scan, times=None)
            self._remove_deskew()
        sweep = Sweep.from_scan(scan)
        if moving_boxes and self._last:
            period = self._clock.period / NANOSECONDS_PER_SECOND
            sweep = mask_boxes(sweep, moving_boxes, self._last.state.twist, period)
        sweep = mark_vehicles(sweep, scan)
        self.imu.check_clock(stamp)
        self.imu.check_unit(stamp)
        self._coroutine = self._process_scan(Estimate(scan, stamp, guess, sweep, sweep))
        return cast("Odometry | RegistrationRequest", next(self._coroutine))

    def apply_global_registration(self, registration: Registration) -> Odometry:
        """Return the odometry of the scan whose request `registration` answers, even if failed."""
        return cast(Odometry, self._coroutine.send(registration))

    def _process_scan(self, current: Estimate) -> Generator[Any, Registration]:
        """Predict, update and insert. Yield at most one request, and then the Odometry."""
        priors = self._predict_priors(current)
        estimate, state, first_scan = priors[0], cast(State, "lost"), None
        if current.sweep.is_usable and not self._local_map:
            estimate, state = self._start_map(estimate), "tracked"
        elif current.sweep.is_usable:
            hypothesis = yield from self._make_search().find_update(priors)
            if 0 < len(self._seeds) < _MAX_SEED_COUNT and hypothesis.is_disjoint:
                self._seeds.append(self._insert_sweep(estimate))
            elif hypothesis.is_acceptable:
                if self._seeds:
                    hypothesis, first_scan = self._deskew_seeds(hypothesis)
                else:
                    self._learn_from_update(priors[0], hypothesis)
                estimate, state = self._insert_update(hypothesis), _derive_state(hypothesis)
            else:
                self._lost_count += 1
                # Later scans are no nearer to a local map that the prediction has left.
                is_remote = self._make_search().exceeds_basin(estimate, SEARCH_RADIUS)
                if is_remote or self._lost_count >= CONFIG.max_lost_scan_count:
                    estimate, self._is_restart = self._start_map(estimate), True
        result = self._build_result(estimate, state, self._result)
        is_restart, self._is_restart = self._is_restart, False
        result = replace(result, stamp=current.stamp, is_restart=is_restart, first_scan=first_scan)
        # A scan from before the last one is localized, but the filter does not go back in time.
        if not self._last or self._seeds or first_scan or estimate.stamp > self._last.stamp:
            self._last, self._result = estimate, result
        self._warnings.log_warnings({PLANAR_WARNING} & {*result.warnings})
        yield result

    def _predict_priors(self, current: Estimate) -> list[Estimate]:
        if not self._last:
            self._clock.stamp = current.stamp
            return [current]
        last_stamp, stamps = self._clock.propose_stamps(current.stamp, self._last.stamp)
        last = self._last = replace(self._last, stamp=last_stamp)
        return [self._predictor.predict_estimate(last, replace(current, stamp=s)) for s in stamps]

    def _make_search(self) -> HypothesisSearch:
        assert self._local_map
        assert self._last
        assert self._anchor
        context = self._local_map, self._last, self._anchor, self._mean_overlap, not self._seeds
        was_degenerate = self._result is not None and self._result.state == "unfixed"
        return HypothesisSearch(self._predictor, *context, was_degenerate)

    def _learn_from_update(self, prior: Estimate, hypothesis: Hypothesis) -> None:
        assert self._last
        if prior.is_inertial:
            # Only the rotation counts, since traffic can falsify the measured position.
            before, after = prior.state, hypothesis.update.state
            error = compute_pose_increments(after.pose, before.pose)[ROTATION]
            covariance = (before.covariance + after.covariance)[ROTATION, ROTATION]
            chi_squared = error @ np.linalg.solve(covariance, error)
            self.imu.add_vote(_IMU_CONTRADICTION * bool(chi_squared > CONFIG.innovation_gate))
        self._deskew_selector.add_estimate(hypothesis.posterior)
        if hypothesis.posterior.stamp > self._last.stamp:
            self._predictor.learn_motion(self._last, hypothesis.posterior)

    def _remove_deskew(self) -> None:
        """Replace a local map of deskewed sweeps by the last sweep as it was given."""
        if (anchor := self._anchor) and anchor.scan.times is not None and self._last:
            self._local_map = None
            self._insert_sweep(anchor.remove_point_times())
            self._last = self._last.remove_point_times()

    def _start_map(self, prior: Estimate) -> Estimate:
        """Discard the local map and the twist, and make the scan the first of a new map."""
        state = prior.state.replace_twist(np.zeros(6), UNKNOWN_TWIST_VARIANCES)
        state = state.transfer_to_map(np.full(6, 1e-6), 0)
        self._seeds = [self._make_seed(replace(prior, state=state), prior.transform)]
        self._local_map, self._mean_overlap, self._lost_count = None, _OVERLAP_RANGE[1], 0
        return self._insert_sweep(self._seeds[0])

    def _make_seed(self, estimate: Estimate, transform: Floats) -> Estimate:
        """Return `estimate` deskewed by its twist or the IMU, with `transform` at its stamp."""
        seed = self._predictor.predict_estimate(estimate, estimate)
        state = replace(seed.state, inertial=estimate.state.inertial)
        pose = transform @ inv(seed.transform) @ seed.state.pose
        return replace(seed, state=replace(state, pose=pose))

    def _deskew_seeds(self, hypothesis: Hypothesis) -> tuple[Hypothesis, Odometry]:
        """Rebuild the local map with the first measured twist, and repeat the update on it."""
        first, current = self._seeds[0], hypothesis.posterior
        interval = current.compute_interval(first)
        twist = compute_twist(inv(first.state.pose) @ current.state.pose) / (interval or math.inf)
        first = self._make_seed(
            replace(first, state=replace(first.state, twist=twist)), first.transform
        )
        seeds = [first, *(self._predictor.predict_estimate(first, s) for s in self._seeds[1:])]
        self._local_map, self._last = None, first
        for seed in seeds:
            self._insert_sweep(seed)
        self._seeds = []
        prior = self._predictor.predict_estimate(first, current)
        repeated = replace(self._make_search(), has_history=False).evaluate_prior(prior)
        # The origin is at the first stamp, where the pose is extrapolated with this twist.
        duration = _ORIGIN_NOISE_RATIO * abs(interval) * (not prior.is_inertial)
        variances = self._predictor.noise_densities * duration
        state = repeated.posterior.state.shift_origin(first.sweep.center_time, variances)
        self._mean_overlap = max(repeated.update.overlap, _OVERLAP_RANGE[0])
        repeated = repeated._replace(posterior=replace(prior, state=state), overlap_ratio=1.0)
        return repeated, self._describe_estimate(first, "tracked")

    def _insert_update(self, hypothesis: Hypothesis) -> Estimate:
        mean = self._mean_overlap * (1 + _OVERLAP_GAIN * (hypothesis.overlap_ratio - 1))
        self._mean_overlap, self._lost_count = max(mean, _OVERLAP_RANGE[0]), 0
        posterior, update = hypothesis.posterior, hypothesis.update
        if update.is_degenerate and self._last:
            posterior = damp_climb(posterior, self._last, update.weakest_axis)
        is_large = len(posterior.sweep.points) > 2 * SOURCE_POINT_COUNT
        if is_large and update.novelty < _MIN_NOVELTY and not update.is_degenerate:
            self._anchor = posterior
            return posterior
        return self._insert_sweep(posterior)

    def _insert_sweep(self, estimate: Estimate) -> Estimate:
        state, voxel_size = estimate.state, estimate.sweep.voxel_size
        points = estimate.sweep.apply_deskew(state.twist).points.astype(float)
        points, self._anchor = transform_points(state.pose, points), estimate
        mask = estimate.sweep.movable_mask
        # In traffic at an unknown speed, older sweeps would only add misplaced copies of vehicles.
        deviation = compute_max_deviation(state.covariance[POSITION, POSITION])
        if not self._local_map or (mask is not None and deviation > voxel_size and not self._seeds):
            self._local_map, renewal = LocalMap(points, voxel_size, mask), 0.0
        else:
            renewal = self._local_map.insert_points(points, voxel_size, mask)
        self._local_map.viewpoint = state.pose[:3, 3]
        limits = _MAP_TOLERANCE * np.repeat([voxel_size, 1 / LEVER_ARM], 3)
        return replace(estimate, state=state.transfer_to_map(limits, renewal))

    def _describe_estimate(self, estimate: Estimate, state: State) -> Odometry:
        filter_state, sweep, transform = estimate.state, estimate.sweep, estimate.transform
        # The covariance at the stamp, of the scan's origin.
        jacobian = np.zeros((6, len(filter_state.covariance)))
        jacobian[:, POSE] = jacobian[:, DRIFT] = np.eye(6)
        jacobian[:, TWIST] = -sweep.center_time * filter_state.twist_axes * (not self._seeds)
        covariance = jacobian @ filter_state.covariance @ jacobian.T
        to_scan = np.eye(6)
        to_scan[3:, :3] = make_cross_matrix(sweep.scan_from_sweep[:3, 3])
        return Odometry(
            transform=transform,
            stamp=estimate.stamp,
            corrected_stamp=estimate.stamp,
            state=state,
            twist=to_scan @ filter_state.twist,
            covariance=propagate_covariance(covariance, (transform - filter_state.pose)[:3, 3]),
            step_covariance=np.zeros((6, 6)),
            twist_covariance=to_scan @ filter_state.covariance[TWIST, TWIST] @ to_scan.T,
            is_deskewed=estimate.scan.times is not None,
            has_velocity=bool(self._local_map and not self._seeds),
            warnings=tuple(filter(None, (self.imu.rejection, PLANAR_WARNING * sweep.is_planar))),
            sweep_twist=filter_state.twist,
            sweep=sweep.apply_deskew(filter_state.twist),
            sweep_pose=filter_state.pose,
        )

    def _build_result(self, estimate: Estimate, state: State, last: Odometry | None) -> Odometry:
        result = self._describe_estimate(estimate, state)
        if not last:
            return result
        translation = (result.transform - last.transform)[:3, 3]
        growth = result.covariance - propagate_covariance(last.covariance, translation)
        metric = np.repeat([1, LEVER_ARM * result.sweep.voxel_size], 3)
        variances, axes = np.linalg.eigh(growth * np.outer(metric, metric))
        step = axes * variances.clip(0) @ axes.T / np.outer(metric, metric)
        if result.has_velocity and not last.has_velocity:
            shift = estimate.state.twist_axes @ result.sweep_twist * last.sweep.center_time
            step += np.outer(shift, shift)
        is_reckoning = state in ("unfixed", "lost")
        self._reckoning_covariance = (self._reckoning_covariance + growth[:3, :3]) * is_reckoning
        error = compute_max_deviation(self._reckoning_covariance)
        return replace(result, step_covariance=step, dead_reckoning_error=error)


def _derive_state(hypothesis: Hypothesis) -> State:
    if hypothesis.update.is_degenerate:
        return "unfixed"
    return "recovered" if hypothesis.is_retry else "tracked"
