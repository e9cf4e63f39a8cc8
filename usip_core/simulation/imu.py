"""An IMU with white noise, a bias, a bias random walk and a lever arm."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.constants import g as STANDARD_GRAVITY
from scipy.spatial.transform import Rotation

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.imu_samples import ImuSamples
from usip_core.io.recordings.scans import Scan
from usip_core.simulation.trajectories import Trajectory

_DIFFERENCE_STEP = 1e-3  # s, of the central differences


@dataclass(frozen=True)
class Imu:
    """A consumer MEMS IMU in the LiDAR's axes. Each pair is (gyroscope, accelerometer)."""

    rate: float = 200.0  # Hz
    position: tuple[float, float, float] = (0.05, -0.03, -0.08)  # m, in the LiDAR's frame
    noise_density: tuple[float, float] = (3e-4, 3e-3)  # rad/s/√Hz, m/s²/√Hz
    bias_sigma: tuple[float, float] = (5e-3, 5e-2)  # rad/s, m/s², of the initial bias
    bias_walk: tuple[float, float] = (5e-5, 1e-3)  # rad/s/√s, m/s²/√s

    def simulate_samples(
        self, trajectory: Trajectory, start: float, end: float, rng: Generator
    ) -> ImuSamples:
        """Return the samples from `start` to `end` s. Gravity is along the world's -z."""
        times = np.arange(start, end, 1 / self.rate)
        poses = trajectory.compute_poses(times + _DIFFERENCE_STEP * np.array([[-1], [0], [1]]))
        before, rotations, after = poses[..., :3, :3]
        increments = Rotation.from_matrix(before.transpose(0, 2, 1) @ after).as_rotvec()
        positions = poses[..., :3, :] @ (*self.position, 1.0)
        acceleration = np.diff(positions, 2, axis=0)[0] / _DIFFERENCE_STEP**2
        specific_force = np.einsum("nji,nj->ni", rotations, acceleration + (0, 0, STANDARD_GRAVITY))
        values = np.c_[increments / (2 * _DIFFERENCE_STEP), specific_force]
        noise, bias, walk = np.repeat([self.noise_density, self.bias_sigma, self.bias_walk], 3, 1)
        values += rng.normal(0, bias) + rng.normal(0, noise * self.rate**0.5, values.shape)
        values += rng.normal(0, walk / self.rate**0.5, values.shape).cumsum(axis=0)
        stamps = np.round(times * NANOSECONDS_PER_SECOND).astype(np.int64)
        return ImuSamples(stamps, values[:, :3], values[:, 3:], np.array(self.position))


def slice_samples(samples: ImuSamples, start: int, stop: int | None = None) -> ImuSamples:
    """Return the samples with indices from `start` up to `stop`."""
    stamps, rates, forces, position = samples
    return ImuSamples(stamps[start:stop], rates[start:stop], forces[start:stop], position)


def distribute_samples(samples: ImuSamples | None, scans: Iterable[Scan]) -> Iterator[Scan]:
    """Yield `scans`, each with the remaining `samples` through the first at its sweep's end."""
    start = 0
    for scan in scans:
        stop = max(start, int(samples.stamps.searchsorted(scan.end_stamp)) + 1) if samples else 0
        yield replace(scan, imu=slice_samples(samples, start, stop) if samples else None)
        start = stop
