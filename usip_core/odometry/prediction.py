"""The filter's prediction: by the IMU, else by the robot's odometry, else at a constant twist."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.linalg import inv

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, as_float32
from usip_core.odometry.config import CONFIG, MOTION
from usip_core.odometry.imu import ImuBuffer, predict_by_imu
from usip_core.odometry.state import FilterState
from usip_core.odometry.sweep import Sweep, compute_twist, deskew_points, integrate_twist
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan

_MAX_INTERVAL = 30.0  # s; a longer prediction is no less certain, and loses numerical precision
_MAX_LEARNED_RATIO = 16.0  # of a learned density of the linear acceleration to its lower bound
_CLIMB_DURATION = 0.3  # s; the time constant of a vertical speed that is not measured
_LEARNING_RATE = 0.15  # of the moving averages of the twist's changes


@dataclass(frozen=True)
class Estimate:
    """One scan, with a prior or a posterior of the filter."""

    scan: PreprocessedScan
    stamp: int  # ns; a wrong stamp is replaced
    guess: Floats | None  # 4x4 pose by the robot's own odometry
    raw_sweep: Sweep
    sweep: Sweep  # without the part of its skew that a constant twist does not explain
    state: FilterState = field(default_factory=FilterState)
    stamp_offset: Floats = field(default_factory=lambda: np.eye(4))  # that part, at the stamp
    is_inertial: bool = False  # predicted by the IMU

    @property
    def is_dense(self) -> bool:
        """Whether the scan has enough points to fill planar patches."""
        return len(self.scan.points) >= MOTION.min_dense_point_count

    @property
    def transform(self) -> Floats:
        """The 4x4 odom_from_scan at the stamp."""
        motion = self.stamp_offset @ integrate_twist(-self.sweep.center_time * self.state.twist)
        return self.state.pose @ motion @ inv(self.sweep.scan_from_sweep)

    def remove_point_times(self) -> "Estimate":
        """Return the estimate for a sweep that was measured at its stamp, with the same pose."""
        sweep = replace(self.raw_sweep, time_offsets=None, center_time=0.0)
        state = replace(self.state, pose=self.transform @ sweep.scan_from_sweep)
        return Estimate(replace(self.scan, times=None), self.stamp, self.guess, sweep, sweep, state)

    def compute_interval(self, last: "Estimate") -> float:
        """Return the time in s from the center of the sweep of `last` to that of this one."""
        interval = (self.stamp - last.stamp) / NANOSECONDS_PER_SECOND
        return min(interval + self.sweep.center_time - last.sweep.center_time, _MAX_INTERVAL)


class Predictor:
    """Learns the process noise of the constant-twist model from the stream's motion."""

    def __init__(self, imu: ImuBuffer) -> None:
        self._imu, self._learned_densities = imu, np.zeros(6)
        # Per axis: the lag-1 autocovariance of the angular velocity, and its variance.
        self._moments = np.full((2, 3), 1e-4)

    @property
    def noise_densities(self) -> Floats:
        """The (6,) spectral densities of the angular and the linear acceleration."""
        noises = np.repeat([CONFIG.angular_acceleration_noise, CONFIG.acceleration_noise], 3)
        return noises**2 + self._learned_densities

    def learn_motion(self, last: Estimate, current: Estimate) -> None:
        """Update the model with two consecutive posteriors."""
        before, after = last.state.twist, current.state.twist
        interval = (current.stamp - last.stamp) / NANOSECONDS_PER_SECOND
        densities = np.square(after - self._compute_persistence() * before) / interval
        # A wrong match is a jump too. Unbounded, its noise would admit the next wrong match.
        densities[3:] = densities[3:].clip(max=_MAX_LEARNED_RATIO * CONFIG.acceleration_noise**2)
        self._learned_densities += _LEARNING_RATE * (densities - self._learned_densities)
        products = before[:3] * np.array([after[:3], before[:3]]) + 1e-5
        self._moments += _LEARNING_RATE * (products - self._moments)

    def predict_estimate(self, last: Estimate, current: Estimate) -> Estimate:
        """Return `current` with its prior, from the best source that covers the interval."""
        if inertial := self._predict_inertial(last, current):
            return inertial
        interval, stamp_interval = current.compute_interval(last), current.stamp - last.stamp
        if last.guess is None or current.guess is None or not interval * stamp_interval:
            twist = self._compute_persistence() * last.state.twist
            return self.extrapolate_state(replace(last.state, twist=twist), last, current)
        start, end = (item.guess @ item.sweep.scan_from_sweep for item in (last, current))
        twist = compute_twist(inv(start) @ end) * NANOSECONDS_PER_SECOND / stamp_interval
        state = last.state.predict_guided(twist, interval, self.noise_densities)
        return _remove_inertial_terms(current, state)

    def extrapolate_state(self, state: FilterState, last: Estimate, current: Estimate) -> Estimate:
        """Return `current` with the prior that the twist of `state`, at `last`, gives."""
        interval = current.compute_interval(last)
        state = state.predict_constant_twist(interval, self.noise_densities)
        return _remove_inertial_terms(current, state)

    def _compute_persistence(self) -> Floats:
        """The AR(1) coefficients of the twist: rotation persists on a car, and not in rocking."""
        return np.r_[(self._moments[0] / self._moments[1]).clip(0, 1), 1, 1, 1]

    def _predict_inertial(self, last: Estimate, current: Estimate) -> Estimate | None:
        raw = current.raw_sweep
        offsets = np.zeros(1) if raw.time_offsets is None else raw.time_offsets
        limits = offsets.min(initial=0), offsets.max(initial=0)
        times = np.array([-current.compute_interval(last), -raw.center_time, *limits])
        center = current.stamp + round(raw.center_time * NANOSECONDS_PER_SECOND)
        if -times[0] >= _MAX_INTERVAL or not (
            samples := self._imu.get_span(center, times.min(), times.max())
        ):
            return None
        lever_arm = self._imu.position - raw.scan_from_sweep[:3, 3]
        prediction = predict_by_imu(last.state, samples, times, lever_arm)
        twist, sweep, offset = prediction.state.twist, raw, np.eye(4)
        if raw.time_offsets is not None:
            points = prediction.transform_points(raw.points, offsets)
            sweep = replace(raw, points=as_float32(deskew_points(points, -offsets, twist)))
            offset[:3] = prediction.interpolate_poses(times[1:2])[0]
            offset = offset @ integrate_twist(raw.center_time * twist)
        state = prediction.state
        return replace(current, state=state, sweep=sweep, stamp_offset=offset, is_inertial=True)


def damp_climb(estimate: Estimate, last: Estimate, degenerate_axis: Floats) -> Estimate:
    """Return `estimate` with less vertical speed, as far as the (3,) axis in odom is vertical.

    A sensor that sees neither floor nor ceiling rarely climbs for long. The covariance stays.
    """
    state, up = estimate.state, estimate.sweep.up
    decay = -math.expm1(-abs(estimate.compute_interval(last)) / _CLIMB_DURATION)
    gain = decay * (degenerate_axis @ state.pose[:3, :3] @ up) ** 2
    twist = state.twist - np.r_[0, 0, 0, gain * (state.twist[3:] @ up) * up]
    return replace(estimate, state=replace(state, twist=twist))


def _remove_inertial_terms(estimate: Estimate, state: FilterState) -> Estimate:
    raw = estimate.raw_sweep
    return Estimate(estimate.scan, estimate.stamp, estimate.guess, raw, raw, state)
