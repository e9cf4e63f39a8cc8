"""A stream's IMU samples: their plausibility, and the prediction and deskewing that they give."""

import threading
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.constants import g as STANDARD_GRAVITY
from scipy.spatial.transform import Rotation

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError, logger
from usip_core.imu_samples import ImuSamples
from usip_core.odometry import state as blocks
from usip_core.odometry.config import CONFIG
from usip_core.odometry.covariance import make_cross_matrix
from usip_core.odometry.state import FilterState

_MAX_SAMPLE_COUNT = 100_000
_MAX_SAMPLE_GAP = 0.06  # s; a time span with a longer gap is predicted without the IMU
_GRAVITY_WINDOW = 1.0  # s over which the acceleration is averaged
_ACCELERATION_TILT = np.radians(10)
_STEP = 0.005  # s, of the integration
_BIAS_DENSITIES = np.repeat([1e-4, 3e-3], 3) ** 2  # rad/s/√s, m/s²/√s
_SCALE_ERROR = 0.01  # of the measured rotation, from the scale factor and the mounting
_VOTE_COUNT = 12  # recent scans, of which a third must contradict the IMU to reject it


class ImuBuffer:
    """Any thread may call its methods. Once `rejection` is set, it gives no more samples."""

    def __init__(self) -> None:
        self.position = np.zeros(3)  # m, in the scans' frame
        self.rejection = ""
        self._lock, self._votes = threading.Lock(), deque[bool](maxlen=_VOTE_COUNT)
        self._stamps, self._values = np.zeros(0, np.int64), np.zeros((0, 6))
        self._pending: deque[tuple[np.ndarray, Floats]] = deque(maxlen=_MAX_SAMPLE_COUNT)
        self._latest_stamp, self._has_new_samples = 0, False  # since the last `check_clock`

    def set_position(self, position: ArrayLike) -> None:
        """Set the IMU's (3,) position in the scans' frame, in m."""
        self.position = _as_vector(position, "the IMU's position")

    def add_sample(self, stamp: int, angular_velocity: ArrayLike, acceleration: ArrayLike) -> None:
        """Add one sample: ns, (3,) rad/s and (3,) m/s² with gravity, in the scans' axes."""
        if not isinstance(stamp, int | np.integer):
            raise InputError(f"stamp must be an integer number of nanoseconds, got {stamp!r}")
        rate = _as_vector(angular_velocity, "angular_velocity")
        force = _as_vector(acceleration, "linear_acceleration")
        self.add_samples(ImuSamples(np.array([stamp]), rate[None], force[None], self.position))

    def add_samples(self, samples: ImuSamples) -> None:
        """Add samples in any order. Those that are not finite are ignored."""
        values = np.column_stack([samples.angular_velocity, samples.acceleration])
        is_valid = np.isfinite(values).all(axis=1)
        with self._lock:
            self.position = np.asarray(samples.position, float)
            self._pending.append((samples.stamps[is_valid], values[is_valid]))
            if len(values):
                self._latest_stamp, self._has_new_samples = int(samples.stamps[-1]), True

    def restart_stream(self) -> None:
        """Discard the rejection, and the samples from before a jump back in time."""
        with self._lock:
            self.rejection, self._votes = "", deque(maxlen=_VOTE_COUNT)
            batches = (self._stamps, self._values), *self._pending
            stamps, values = map(np.concatenate, zip(*batches, strict=True))
            start = np.flatnonzero(np.r_[True, stamps[1:] < stamps[:-1]])[-1]
            rows = start + np.flatnonzero(stamps[start:] <= self._latest_stamp)
            self._stamps, self._values = stamps[rows], values[rows]
            self._pending.clear()

    def check_clock(self, stamp: int) -> None:
        """Count a contradiction if new samples arrived, but none is near a scan's `stamp` (ns)."""
        with self._lock:
            has_new_samples, self._has_new_samples = self._has_new_samples, False
        window = _GRAVITY_WINDOW
        if has_new_samples and not len(self._select_samples(stamp, -window, window)[0]):
            offset = (self._latest_stamp - stamp) / NANOSECONDS_PER_SECOND
            self.add_vote(f"its stamps are {offset:+.1f} s from the scans'; use one clock for both")

    def add_vote(self, contradiction: str) -> None:
        """Record why one scan contradicts the IMU, or an empty string if it agrees."""
        with self._lock:
            self._votes.append(bool(contradiction))
            if contradiction and not self.rejection and 3 * sum(self._votes) >= _VOTE_COUNT:
                self.rejection = f"the IMU is ignored: {contradiction}"
                logger.warning(self.rejection)

    def estimate_up(self, stamp: int) -> Floats | None:
        """Return the (3,) unit vector against gravity, in the sensor's axes at `stamp` (ns).

        It is None without recent samples, or if they do not measure gravity.
        """
        times, values = self._select_samples(stamp, -_GRAVITY_WINDOW, _MAX_SAMPLE_GAP)
        if not len(times) or times[-1] < -_MAX_SAMPLE_GAP:
            return None
        times, values = (array[:: -1 - len(times) // 50][::-1] for array in (times, values))
        rotations = _integrate_rotations(values[:, :3], times)
        force = np.einsum("nij,nj->i", rotations, values[:, 3:]) @ rotations[-1] / len(times)
        if not _is_gravity(force):
            return None
        # A small angle to z can also be a vehicle's acceleration.
        up = force / np.linalg.norm(force)
        return np.eye(3)[2] if up[2] > np.cos(_ACCELERATION_TILT) else up

    def get_span(self, stamp: int, start: float, end: float) -> tuple[Floats, Floats] | None:
        """Return (M,) times from `start` to `end` s after `stamp` (ns), with (M, 6) angular
        velocities and accelerations. It is None if the samples do not cover that span."""
        times, values = self._select_samples(stamp, start - _MAX_SAMPLE_GAP, end + _MAX_SAMPLE_GAP)
        gaps = np.diff(np.r_[start, times.clip(start, end), end])
        if not len(times) or gaps.max() > _MAX_SAMPLE_GAP:
            return None
        return times, values

    def check_unit(self, stamp: int) -> None:
        """Count a contradiction if the acceleration before `stamp` (ns) is not about gravity."""
        forces = self._select_samples(stamp, -_GRAVITY_WINDOW, _MAX_SAMPLE_GAP)[1][:, 3:]
        if len(forces) and not _is_gravity(norm := np.linalg.norm(forces, axis=1).mean()):
            self.add_vote(
                f"its acceleration is {norm:.2f}, but must be in m/s² and include gravity, 9.81 "
                "(a Livox reports it in g)"
            )

    def _select_samples(self, stamp: int, start: float, end: float) -> tuple[Floats, Floats]:
        with self._lock:
            if self._pending:
                batches = (self._stamps, self._values), *self._pending
                stamps, values = map(np.concatenate, zip(*batches, strict=True))
                self._pending.clear()
                # Samples far before the scans are no longer needed.
                rows = np.flatnonzero(stamps > stamp - 30 * NANOSECONDS_PER_SECOND)
                rows = rows[-_MAX_SAMPLE_COUNT:]
                rows = rows[stamps[rows].argsort(kind="stable")]
                self._stamps, self._values = stamps[rows], values.take(rows, axis=0)
            stamps, values = self._stamps, self._values
        limits = [stamp + round(offset * NANOSECONDS_PER_SECOND) for offset in (start, end)]
        span = slice(0, 0) if self.rejection else slice(*stamps.searchsorted(limits))
        return (stamps[span] - stamp) / NANOSECONDS_PER_SECOND, values[span]


class ImuPrediction(NamedTuple):
    state: FilterState
    times: Floats  # (K,) s after the state's time
    poses: Floats  # (K, 3, 4) of the sensor at those times, in the state's frame

    def interpolate_poses(self, time_offsets: Floats) -> Floats:
        """Return the (N, 3, 4) poses at (N,) `time_offsets` (s)."""
        position = np.interp(time_offsets, self.times, np.arange(len(self.times)))
        rows = position.astype(int).clip(max=len(self.times) - 2)
        steps = np.diff(self.poses, axis=0).take(rows, axis=0)
        return self.poses.take(rows, axis=0) + (position - rows)[:, None, None] * steps

    def transform_points(self, points: Floats, time_offsets: Floats) -> Floats:
        """Return (N, 3) `points`, measured at (N,) `time_offsets` (s), in the state's frame."""
        poses = self.interpolate_poses(time_offsets)
        return np.einsum("nij,nj->ni", poses[..., :3], points) + poses[..., 3]


def predict_by_imu(
    state: FilterState, samples: tuple[Floats, Floats], times: Floats, lever_arm: Floats
) -> ImuPrediction:
    """Return the state at time 0, with the trajectory around it.

    samples: from `ImuBuffer.get_span`. times: in s, of `state`, and the first and last needed.
    lever_arm: (3,) position of the IMU in the sweep's frame, in m.
    """
    grid = np.union1d(np.arange(times.min(), times.max() + _STEP, _STEP), [times[0], 0, _STEP])
    first, last, interval = *grid.searchsorted([times[0], 0]), -times[0]
    values = np.column_stack([np.interp(grid, samples[0], column) for column in samples[1].T])
    rates, forces = np.hsplit(values - state.inertial[:6], 2)
    rotations = _integrate_rotations(rates, grid)
    rotations = state.pose[:3, :3] @ rotations[first].T @ rotations
    forces, gravity = np.einsum("nij,nj->ni", rotations, forces), state.inertial[6:]
    gravity = gravity if gravity.any() else -forces.mean(axis=0)

    def integrate_values(derivatives: Floats) -> Floats:
        areas = (derivatives[1:] + derivatives[:-1]).T * np.diff(grid) / 2
        sums = np.concatenate([0 * derivatives[:1], areas.T.cumsum(axis=0)])
        return sums - sums[first]

    lever = make_cross_matrix(lever_arm)
    start_velocity = rotations[first] @ (state.twist[3:] - lever @ rates[first])
    velocities = start_velocity + integrate_values(forces + gravity)
    positions = integrate_values(velocities) + (rotations[first] - rotations) @ lever_arm
    pose, rotation = np.eye(4), rotations[last]
    pose[:3, :3], pose[:3, 3] = rotation, state.pose[:3, 3] + positions[last]
    twist = np.r_[rates[last], velocities[last] @ rotation + lever @ rates[last]]

    jacobian, rotation_sums = state.make_transition(pose), integrate_values(rotations)
    jacobian[blocks.TWIST] = 0
    # The linear velocity's rows are in odom's axes at first.
    position_rows, velocity_rows = jacobian[blocks.POSITION], jacobian[blocks.LINEAR]
    force_sum = velocities[last] - start_velocity - gravity * interval
    position_rows[:, blocks.ROTATION] += make_cross_matrix(gravity * interval**2 / 2)
    position_rows[:, blocks.LINEAR] = rotations[first] * interval
    position_rows[:, blocks.ACCEL_BIAS] = -integrate_values(rotation_sums)[last]
    position_rows[:, blocks.GRAVITY] = np.eye(3) * interval**2 / 2
    velocity_rows[:, blocks.ROTATION] = make_cross_matrix(gravity * interval)
    velocity_rows[:, blocks.LINEAR] = rotations[first]
    velocity_rows[:, blocks.ACCEL_BIAS] = -rotation_sums[last]
    velocity_rows[:, blocks.GRAVITY] = np.eye(3) * interval
    bias_lever = make_cross_matrix(force_sum / 2) @ rotation_sums[last]
    position_rows[:, blocks.GYRO_BIAS] = bias_lever * interval / 3
    end_lever = make_cross_matrix(velocities[last]) @ rotation_sums[last]
    velocity_rows[:, blocks.GYRO_BIAS] = bias_lever - end_lever
    velocity_rows[:] = rotation.T @ velocity_rows
    jacobian[blocks.ROTATION, blocks.GYRO_BIAS] = -rotation_sums[last]
    jacobian[blocks.ANGULAR, blocks.GYRO_BIAS] = -np.eye(3)
    covariance = jacobian @ state.covariance @ jacobian.T + _compute_noise(
        twist, rotation, interval
    )

    relative = np.concatenate([rotations, (positions - positions[last])[..., None]], axis=2)
    predicted = replace(state, pose=pose, twist=twist, covariance=covariance)
    predicted = replace(predicted, inertial=np.r_[state.inertial[:6], gravity])
    return ImuPrediction(predicted, grid, rotation.T @ relative)


def _compute_noise(twist: Floats, rotation: Floats, interval: float) -> Floats:
    """Return the process noise of `interval` s that end with the 3x3 `rotation` and `twist`."""
    duration, rate_variance = abs(interval), _SCALE_ERROR**2 * twist[:3] @ twist[:3]
    gains = np.zeros((blocks.STATE_SIZE, 6))
    gains[blocks.ROTATION, :3], gains[blocks.LINEAR, :3] = rotation, make_cross_matrix(twist[3:])
    gains[blocks.POSITION, 3:], gains[blocks.LINEAR, 3:] = rotation * interval / 2, np.eye(3)
    densities = np.repeat([CONFIG.gyroscope_noise, CONFIG.accelerometer_noise], 3) ** 2
    densities[:3] += rate_variance * duration
    variances = np.zeros(blocks.STATE_SIZE)
    variances[blocks.ANGULAR] = CONFIG.gyroscope_noise**2 / _MAX_SAMPLE_GAP + rate_variance
    variances[blocks.INERTIAL][:6] = _BIAS_DENSITIES * duration
    return gains * densities * duration @ gains.T + np.diag(variances)


def _integrate_rotations(rates: Floats, times: Floats) -> Floats:
    """Return the (M, 3, 3) attitudes relative to the first, for (M, 3) body rates in rad/s."""
    vectors = np.r_[np.zeros((1, 3)), (rates[1:] + rates[:-1]) * np.diff(times)[:, None] / 2]
    rotations, stride = Rotation.from_rotvec(vectors).as_matrix(), 1
    while stride < len(rotations):  # A prefix product in logarithmically many steps.
        rotations[stride:], stride = rotations[:-stride] @ rotations[stride:], 2 * stride
    return rotations


def _is_gravity(force: Floats | float) -> bool:
    return bool(0.5 < np.linalg.norm(force) / STANDARD_GRAVITY < 2)


def _as_vector(values: ArrayLike, subject: str) -> Floats:
    vector = np.array(values)
    if vector.shape != (3,) or vector.dtype.kind not in "fiu" or not np.isfinite(vector).all():
        raise InputError(f"{subject} must be three finite numbers, got {values!r}")
    return vector.astype(float)
