"""Drives with one injected fault each. docs/measurements/trajectories.md gives their protocol."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.io.recordings.scans import Scan
from usip_core.simulation.imu import Imu, slice_samples
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sites import Site
from usip_core.simulation.streams import Traffic, simulate_stream
from usip_core.simulation.trajectories import Trajectory, sample_drive
from usip_core.simulation.traps import make_traffic
from usip_core.simulation.world import Label, Part, World

_SCAN_COUNT = 50
_CORRIDOR_SCAN_COUNT = 70
_LOSSY_SCAN_COUNT = 12


@dataclass(frozen=True)
class DriveScan:
    scan: Scan
    truth: Floats  # 4x4 world_from_sensor at the true start of the sweep, whatever its stamp
    has_fault: bool = False
    follows_kidnapping: bool = False  # odometry cannot know its pose relative to the first scan


class _DriveSampler:
    """Each `simulate_*` method returns one drive's scans in their order of arrival."""

    def __init__(self, site: Site, seed: int, imu: Imu | None) -> None:
        self._site, self._imu, self._rng = site, imu, np.random.default_rng(seed)
        self._drive_seed = int(self._rng.integers(2**32))
        self._start_fraction = self._rng.random()
        self._times = site.period * np.arange(_SCAN_COUNT)
        self._fault_index = int(self._rng.integers(15, 25))

    def simulate_pause(self) -> list[DriveScan]:
        index, times = self._fault_index, self._times.copy()
        times[index:] += _sample_log_uniform(0.5, 10.0, self._rng)
        scans = self._simulate_scans(times)
        scan = scans[index].scan
        if self._rng.random() < 0.5 and scan.imu:  # The IMU pauses too.
            first_index = int(scan.imu.stamps.searchsorted(scan.stamp))
            scan = replace(scan, imu=slice_samples(scan.imu, first_index))
        scans[index] = replace(scans[index], scan=scan, has_fault=True)
        return scans

    def simulate_late_stamps(self) -> list[DriveScan]:
        scans = self._simulate_scans(self._times)
        for index in (self._fault_index, self._fault_index + 15):
            delay = round(_sample_log_uniform(0.02, 1.0, self._rng) * NANOSECONDS_PER_SECOND)
            scans[index] = _alter_scan(scans[index], stamp=scans[index].scan.stamp + delay)
        return scans

    def simulate_swapped_stamps(self) -> list[DriveScan]:
        """Two consecutive scans exchange their stamps, and two others their order of arrival."""
        scans = self._simulate_scans(self._times)
        stamp_index, order_index = self._rng.permutation([0, 15]) + self._fault_index
        first, second = scans[stamp_index : stamp_index + 2]
        scans[stamp_index] = _alter_scan(first, stamp=second.scan.stamp)
        scans[stamp_index + 1] = _alter_scan(second, stamp=first.scan.stamp)
        first, second = scans[order_index : order_index + 2]
        scans[order_index] = _alter_scan(second, imu=first.scan.imu)
        scans[order_index + 1] = _alter_scan(first, imu=second.scan.imu)
        return scans

    def simulate_duplicate_stamps(self) -> list[DriveScan]:
        """One scan has its predecessor's stamp, and another arrives twice."""
        scans = self._simulate_scans(self._times)
        index, repeated_index = self._rng.permutation([0, 15]) + self._fault_index
        scans[index] = _alter_scan(scans[index], stamp=scans[index - 1].scan.stamp)
        scans.insert(repeated_index + 1, _alter_scan(scans[repeated_index], imu=None))
        return scans

    def simulate_packet_loss(self) -> list[DriveScan]:
        rng, indices = self._rng, self._fault_index + np.arange(_LOSSY_SCAN_COUNT)
        lost_indices = rng.choice(indices[:-1], 2, replace=False)
        scans = self._simulate_scans(np.delete(self._times, lost_indices))
        for index in indices[: -len(lost_indices)]:
            scan, fraction = scans[index].scan, rng.uniform(0.1, 0.7)
            assert scan.times is not None
            keep_mask = (scan.times / self._site.period + rng.random()) % 1 > fraction
            points, times = scan.points[keep_mask], scan.times[keep_mask]
            scans[index] = _alter_scan(scans[index], columns=points, times=times)
        return scans

    def simulate_kidnapping(self) -> list[DriveScan]:
        """The position jumps along the route. The speed, the stamps and the IMU do not show it."""
        index, duration = self._fault_index, self._times[-1]
        before = self._simulate_scans(self._times[:index], self._sample_trajectory(duration))
        self._start_fraction = (self._start_fraction + self._rng.uniform(0.3, 0.7)) % 1
        after = self._simulate_scans(self._times[index - 1 :])[1:]
        after[0] = _alter_scan(after[0])
        return before + [replace(item, follows_kidnapping=True) for item in after]

    def simulate_traffic(self) -> list[DriveScan]:
        """Vehicles surround the sensor, and their speed is within 0.5 m/s of its own."""
        trajectory, drift = self._sample_trajectory(self._times[-1]), self._rng.uniform(-0.5, 0.5)

        def compute_offsets(times: Floats) -> Floats:
            return np.outer(trajectory.compute_poses(times)[:, 0, 3] + drift * times, (1, 0, 0))

        vehicles = Scanner(World([Part(make_traffic(self._rng), Label.VEHICLE)]))
        scans = self._simulate_scans(self._times, trajectory, Traffic(vehicles, compute_offsets))
        return [_alter_scan(item) for item in scans]

    def simulate_corridor(self) -> list[DriveScan]:
        self._start_fraction = 0.0
        scans = self._simulate_scans(self._site.period * np.arange(_CORRIDOR_SCAN_COUNT))
        return [_alter_scan(item) for item in scans]

    def _sample_trajectory(self, duration: float) -> Trajectory:
        site, rng = self._site, np.random.default_rng(self._drive_seed)
        start = self._start_fraction * max(site.length - site.max_speed * duration, 0)
        return sample_drive(site.route, start, site.max_speed, duration, rng)

    def _simulate_scans(
        self, times: Floats, trajectory: Trajectory | None = None, traffic: Traffic | None = None
    ) -> list[DriveScan]:
        # Every call has the same seed, so that the IMU keeps its bias through a kidnapping.
        site, rng = self._site, np.random.default_rng([self._drive_seed, 1])
        trajectory = trajectory or self._sample_trajectory(times[-1])
        inputs = site.scanner, site.sensor, trajectory, times, rng
        stream = simulate_stream(*inputs, period=site.period, imu=self._imu, traffic=traffic)
        return list(itertools.starmap(DriveScan, stream))


_SIMULATORS: dict[str, Callable[[_DriveSampler], list[DriveScan]]] = {
    "pause": _DriveSampler.simulate_pause,
    "late stamp": _DriveSampler.simulate_late_stamps,
    "swapped stamps": _DriveSampler.simulate_swapped_stamps,
    "duplicate stamp": _DriveSampler.simulate_duplicate_stamps,
    "packet loss": _DriveSampler.simulate_packet_loss,
    "kidnapping": _DriveSampler.simulate_kidnapping,
    "traffic": _DriveSampler.simulate_traffic,
    "corridor": _DriveSampler.simulate_corridor,
}
FAULTS = tuple(_SIMULATORS)


def simulate_faulty_drive(site: Site, fault: str, seed: int, imu: Imu | None) -> list[DriveScan]:
    """Return the scans of a drive on `site` with one of `FAULTS`, in their order of arrival."""
    return _SIMULATORS[fault](_DriveSampler(site, seed, imu))


def _alter_scan(item: DriveScan, **fields: Any) -> DriveScan:
    """Return `item` marked as faulty, with `fields` of its scan replaced."""
    return replace(item, scan=replace(item.scan, **fields), has_fault=True)


def _sample_log_uniform(low: float, high: float, rng: Generator) -> float:
    return float(low * (high / low) ** rng.random())
