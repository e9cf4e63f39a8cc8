"""Smooth 6-DoF trajectories, which are defined at any time and so are exact ground truth."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from usip_core.arrays import Floats
from usip_core.geometry import make_poses

# From (N,) distances along a route to its (N, 3) positions in the world frame, all in m.
type Route = Callable[[Floats], Floats]

_KNOT_INTERVAL = 0.02  # s
_TIME_MARGIN = 1.0  # s of knots before time 0 and after the duration
_STOP_PROBABILITY = 0.25  # of each target speed being zero


class Trajectory:
    """A quintic spline through (K, 3) `positions` and (K, 3) yaw, pitch and roll in rad."""

    def __init__(self, times: Floats, positions: Floats, angles: Floats) -> None:
        self._spline = make_interp_spline(times, np.c_[positions, np.unwrap(angles, axis=0)], k=5)

    def compute_poses(self, times: ArrayLike) -> Floats:
        """Return (..., 4, 4) world_from_sensor at (...) `times` in s."""
        values = self._spline(np.ravel(times))
        return _make_poses(values[:, :3], values[:, 3:]).reshape(*np.shape(times), 4, 4)


def sample_drive(
    route: Route, start: float, max_speed: float, duration: float, rng: Generator
) -> Trajectory:
    """Return a drive beside `route` from `start` m, with acceleration, stops and suspension sway.

    It lasts from time 0 to `duration` s, and is at most `max_speed` m/s fast.
    """
    times = _make_knot_times(duration)
    speeds = _sample_speeds(len(times), max_speed, rng)
    distances = np.cumsum(speeds) * _KNOT_INTERVAL
    positions, angles = _follow_route(route, start + distances - np.interp(0, times, distances))
    positions[:, :2] += rng.uniform(-0.3, 0.3) * np.c_[-np.sin(angles[:, 0]), np.cos(angles[:, 0])]
    sway = _sample_oscillations(times, (0.5, 2.0), rng) * (speeds / max_speed)[:, None]
    positions[:, 2] += 0.01 * sway[:, 0]
    angles[:, 1:] += np.radians(0.7) * sway[:, 1:]
    return Trajectory(times, positions, angles)


def sample_handheld_walk(
    route: Route, peak_rate: float, duration: float, rng: Generator
) -> Trajectory:
    """Return a walk at 1 m/s along `route`, with the sensor swung at up to `peak_rate` rad/s.

    The sensor is at rest until time 0.5 s, and moves until `duration` s.
    """
    times = _make_knot_times(duration)
    phase = np.clip(times - 0.5, 0, 1)
    ramp = phase**3 * (10 - 15 * phase + 6 * phase**2)  # minimum jerk, from 0 to 1
    positions, angles = _follow_route(route, np.cumsum(ramp) * _KNOT_INTERVAL)
    positions += ramp[:, None] * _sample_oscillations(times, (0.8, 2.0), rng) * (0.04, 0.06, 0.04)
    swing = ramp[:, None] * _sample_oscillations(times, (0.4, 1.4), rng) * (1.0, 0.35, 0.35)
    scale, is_inside = 1.0, (times[1:] > 0) & (times[1:] < duration)
    for _ in range(5):  # The angular rate is nearly linear in `scale`.
        rotations = Rotation.from_euler("ZYX", angles + scale * swing)
        rates = (rotations[:-1].inv() * rotations[1:]).magnitude() / _KNOT_INTERVAL
        scale *= peak_rate / rates[is_inside].max()
    return Trajectory(times, positions, angles + scale * swing)


def compute_route_poses(route: Route, distances: Floats) -> Floats:
    """Return (N, 4, 4) world_from_sensor at (N,) `distances` in m, with x along `route`."""
    return _make_poses(*_follow_route(route, distances))


def _make_poses(positions: Floats, angles: Floats) -> Floats:
    return make_poses(positions, Rotation.from_euler("ZYX", angles).as_quat())


def _make_knot_times(duration: float) -> Floats:
    return np.arange(-_TIME_MARGIN, duration + _TIME_MARGIN, _KNOT_INTERVAL)


def _follow_route(route: Route, distances: Floats) -> tuple[Floats, Floats]:
    """Return the (N, 3) positions, and the (N, 3) yaw, pitch and roll of the route's tangent."""
    x, y, z = (route(distances + 0.5) - route(distances - 0.5)).T
    angles = np.c_[np.arctan2(y, x), -np.arctan2(z, np.hypot(x, y)), np.zeros(len(x))]
    return route(distances), angles


def _sample_speeds(knot_count: int, max_speed: float, rng: Generator) -> Floats:
    """Return (knot_count,) speeds that approach a new random target every 1.5 to 4 s."""
    speeds = [max_speed * rng.uniform(0.4, 1) * (rng.random() > _STOP_PROBABILITY)]
    while len(speeds) < knot_count:
        target = max_speed * rng.uniform(0.4, 1) * (rng.random() > _STOP_PROBABILITY)
        acceleration = rng.uniform(0.5, 1) * min(max_speed, 4.0)  # m/s²
        limits = acceleration * np.arange(_KNOT_INTERVAL, rng.uniform(1.5, 4), _KNOT_INTERVAL)
        speeds += list(speeds[-1] + np.clip(target - speeds[-1], -limits, limits))
    return gaussian_filter1d(speeds[:knot_count], 0.15 / _KNOT_INTERVAL, mode="nearest")


def _sample_oscillations(times: Floats, band: tuple[float, float], rng: Generator) -> Floats:
    """Return (N, 3) signals within ±1, each the mean of 3 sinusoids in `band`, in Hz."""
    frequencies, phases = rng.uniform(*band, (3, 3)), rng.random((3, 3))
    return np.sin(2 * np.pi * (times[:, None, None] * frequencies + phases)).mean(axis=2)
