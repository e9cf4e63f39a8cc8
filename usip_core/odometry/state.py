"""The state of the error-state filter, and its prediction without an IMU."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from usip_core.arrays import Floats
from usip_core.odometry.config import CONFIG, MOTION
from usip_core.odometry.covariance import (
    UNKNOWN_SPEED_DEVIATION,
    compute_max_deviation,
    make_cross_matrix,
)
from usip_core.odometry.sweep import integrate_twist

# The error state. POSE is relative to the local map, and DRIFT is that map's error in odom.
POSITION, ROTATION, ANGULAR, LINEAR, GYRO_BIAS, ACCEL_BIAS, GRAVITY = (
    slice(start, start + 3) for start in range(0, 21, 3)
)
POSE, TWIST, INERTIAL, DRIFT = slice(0, 6), slice(6, 12), slice(12, 21), slice(21, 27)
STATE_SIZE = 27
UNKNOWN_TWIST_VARIANCES = np.repeat([1.0, UNKNOWN_SPEED_DEVIATION], 3) ** 2  # rad/s, m/s
_INERTIAL_VARIANCES = np.repeat([0.02, 0.2, 3.0], 3) ** 2  # rad/s, m/s², m/s²; at the start


_INITIAL_COVARIANCE = np.diag(
    np.r_[np.zeros(6), UNKNOWN_TWIST_VARIANCES, _INERTIAL_VARIANCES, np.zeros(6)]
)


@dataclass(frozen=True)
class FilterState:
    """The sensor at the mean time of a sweep's points, in meters, radians and seconds."""

    pose: Floats = field(default_factory=lambda: np.eye(4))  # odom_from_sweep
    twist: Floats = field(default_factory=lambda: np.zeros(6))  # angular, linear; sweep's axes
    # The gyroscope's and the accelerometer's bias, and gravity in odom, which is 0 until measured.
    inertial: Floats = field(default_factory=lambda: np.zeros(9))
    covariance: Floats = field(default_factory=_INITIAL_COVARIANCE.copy)

    @property
    def speed_deviation(self) -> float:
        """The linear velocity's largest standard deviation, in m/s."""
        return compute_max_deviation(self.covariance[LINEAR, LINEAR])

    @property
    def may_be_slow(self) -> bool:
        """Whether scan lines or traffic, which move with the sensor, could explain its speed."""
        speed, limit = float(np.linalg.norm(self.twist[3:])), MOTION.min_speed
        return speed < limit or self.speed_deviation > limit / 2

    @property
    def twist_axes(self) -> Floats:
        """The 6x6 matrix that maps a twist to the rate of the pose's error state."""
        matrix = np.zeros((6, 6))
        matrix[:3, 3:] = matrix[3:, :3] = self.pose[:3, :3]
        return matrix

    def apply_correction(self, correction: Floats, covariance: Floats) -> Self:
        """Return the state plus a (STATE_SIZE,) `correction`, with the new `covariance`."""
        pose = integrate_twist(np.concatenate([correction[ROTATION], np.zeros(3)])) @ self.pose
        pose[:3, 3] = self.pose[:3, 3] + correction[POSITION]
        twist, inertial = self.twist + correction[TWIST], self.inertial + correction[INERTIAL]
        return type(self)(pose, twist, inertial, covariance)

    def add_noise(self, block: slice, noise: Floats) -> Self:
        """Return the state with the covariance `noise` added to that of `block`."""
        covariance = self.covariance.copy()
        covariance[block, block] += noise
        return replace(self, covariance=covariance)

    def replace_twist(self, twist: Floats, variances: Floats) -> Self:
        """Return the state with an independent (6,) `twist` that has (6,) `variances`."""
        return replace(self, twist=twist, covariance=self._reset_covariance(TWIST, variances))

    def replace_pose(self, pose: Floats, variances: Floats) -> Self:
        """Return the state with an independent 4x4 `pose` that has (6,) `variances`."""
        return replace(self, pose=pose, covariance=self._reset_covariance(POSE, variances))

    def _reset_covariance(self, block: slice, variances: Floats) -> Floats:
        covariance = self.covariance.copy()
        covariance[block] = covariance[:, block] = 0
        covariance[block, block] = np.diag(variances)
        return covariance

    def make_transition(self, pose: Floats) -> Floats:
        """Return the Jacobian of a step to the 4x4 `pose`, in which rotation errors are levered."""
        jacobian = np.eye(STATE_SIZE)
        lever = -make_cross_matrix(pose[:3, 3] - self.pose[:3, 3])
        jacobian[POSITION, ROTATION] = jacobian[DRIFT, DRIFT][:3, 3:] = lever
        return jacobian

    def predict_constant_twist(self, interval: float, noise_densities: Floats) -> Self:
        """Return the state `interval` s later, for (6,) spectral densities of the acceleration."""
        pose, axes = self.pose @ integrate_twist(self.twist * interval), self.twist_axes
        jacobian = self.make_transition(pose)
        axes[POSITION, :3] = jacobian[POSITION, ROTATION] @ self.pose[:3, :3] / 2
        jacobian[POSE, TWIST] = axes * interval
        covariance = jacobian @ self.covariance @ jacobian.T
        gains = np.concatenate([axes * interval / 2, np.eye(6)])
        noise = noise_densities * abs(interval)
        covariance[:12, :12] += gains * noise @ gains.T
        covariance[POSE, POSE] += gains[POSE] * noise @ gains[POSE].T
        return replace(self, pose=pose, covariance=covariance)

    def predict_guided(self, twist: Floats, interval: float, noise_densities: Floats) -> Self:
        """Return the state after `interval` s at the `twist` that the robot's odometry measured.

        Wheels measure no rocking, so the rotation keeps the noise of the constant-twist model.
        """
        distance = (np.linalg.norm(twist[3:]) + CONFIG.wheel_noise) * abs(interval)
        variances = noise_densities * abs(interval)
        variances[3:] = CONFIG.wheel_noise**2 * distance / interval**2
        state = self.replace_twist(twist, variances)
        return state.predict_constant_twist(interval, np.zeros(6))

    def shift_origin(self, interval: float, variances: Floats) -> Self:
        """Return the state with the drift of an origin that was extrapolated by `interval` s, with
        a twist that differs from this one by (6,) `variances`."""
        jacobian, gains = np.eye(STATE_SIZE), interval * self.twist_axes
        jacobian[DRIFT, TWIST] = gains
        state = replace(self, covariance=jacobian @ self.covariance @ jacobian.T)
        return state.add_noise(DRIFT, gains * variances @ gains.T)

    def transfer_to_map(self, limits: Floats, renewal: float) -> Self:
        """Return the state after the sweep was inserted, which passes pose errors to the map.

        limits: (6,) standard deviations; the map inherits all of the pose's error beyond them.
        renewal: the fraction of the sweep that was new to the map.
        """
        scales = np.outer(limits, limits)
        variances, axes = np.linalg.eigh(self.covariance[POSE, POSE] / scales)
        retained = limits[:, None] * (axes * variances.clip(1) ** -0.5 @ axes.T) / limits
        jacobian = np.eye(STATE_SIZE)
        jacobian[POSE, POSE], jacobian[DRIFT, POSE] = retained, np.eye(6) - retained
        covariance = jacobian @ self.covariance @ jacobian.T
        factors = np.repeat(CONFIG.drift_factors, 3) ** 0.5
        covariance[DRIFT, DRIFT] += renewal * np.outer(factors, factors) * covariance[POSE, POSE]
        return replace(self, covariance=covariance)
