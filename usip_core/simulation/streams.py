"""Streams of skewed scans along a trajectory, with point times and IMU samples."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, Indices
from usip_core.io.recordings.scans import Scan
from usip_core.simulation.imu import Imu, distribute_samples
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Livox, Sensor
from usip_core.simulation.trajectories import Trajectory

_LIVOX_FIRING_COUNT = 500  # distinct point times in a sweep


class Traffic(NamedTuple):
    """Vehicles that translate as one rigid body."""

    scanner: Scanner
    compute_offsets: Callable[[Floats], Floats]  # from (N,) times in s to (N, 3) translations in m


def simulate_stream(
    scanner: Scanner,
    sensor: Sensor | Livox,
    trajectory: Trajectory,
    start_times: Floats,
    rng: Generator,
    *,
    period: float = 0.1,
    imu: Imu | None = None,
    traffic: Traffic | None = None,
) -> Iterator[tuple[Scan, Floats]]:
    """Yield a scan and its true 4x4 world_from_sensor for each of the ascending `start_times`.

    A sweep is stamped at its start time in s and lasts `period` s. `imu` does not alter the points.
    """
    rays, firings = _order_rays(sensor)
    offsets = np.arange(firings[-1] + 1) / (firings[-1] + 1) * period
    time_range = start_times[0] - period, start_times[-1] + 2 * period
    samples = imu.simulate_samples(trajectory, *time_range, rng.spawn(1)[0]) if imu else None

    def simulate_sweep(start_time: float) -> Scan:
        poses = trajectory.compute_poses(start_time + offsets)[firings, :3]
        origins, directions = poses[..., 3], np.einsum("nij,nj->ni", poses[..., :3], rays)
        limits = np.full(len(rays), sensor.max_range)
        ranges = scanner.ranges(origins, directions, limits, rng)
        if traffic:
            origins = origins - traffic.compute_offsets(start_time + offsets)[firings]
            ranges = np.minimum(ranges, traffic.scanner.ranges(origins, directions, limits, rng))
        ranges += rng.normal(0, sensor.noise, len(ranges))
        is_return = np.isfinite(ranges)
        points, times = rays[is_return] * ranges[is_return, None], offsets[firings[is_return]]
        return Scan(points, round(start_time * NANOSECONDS_PER_SECOND), "lidar", times.astype("f4"))

    scans = distribute_samples(samples, map(simulate_sweep, start_times))
    return zip(scans, trajectory.compute_poses(start_times), strict=True)


def _order_rays(sensor: Sensor | Livox) -> tuple[Floats, Indices]:
    """Return the (N, 3) directions in firing order, and the (N,) index of each one's firing."""
    rays = sensor.directions()
    if isinstance(sensor, Sensor):
        rays = rays.reshape(-1, sensor.columns, 3).swapaxes(0, 1).reshape(-1, 3)
    elif sensor.field == 360:
        rays = rays[np.argsort(np.arctan2(rays[:, 1], rays[:, 0]))]
    firing_count = sensor.columns if isinstance(sensor, Sensor) else _LIVOX_FIRING_COUNT
    return rays, np.arange(len(rays)) * firing_count // len(rays)
