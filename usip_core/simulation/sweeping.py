"""Scans with motion distortion, from a sensor that moves during its sweep."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from usip_core.arrays import Floats
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Sensor

_SECTOR_COUNT = 24


@dataclass(frozen=True, kw_only=True)
class _Sector(Sensor):
    rays: Floats

    def directions(self) -> Floats:
        return self.rays


def swept_scan(
    scanner: Scanner,
    sensor: Sensor,
    pose_at: Callable[[float], Floats],
    period: float,
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return (N, 3) points, each in the sensor frame of its own time, and those (N,) times in s."""
    columns = sensor.directions().reshape(-1, sensor.columns, 3).swapaxes(0, 1)
    points, times = [], []
    for index, rays in enumerate(np.array_split(columns, _SECTOR_COUNT)):
        time = (index + 0.5) / _SECTOR_COUNT * period
        sector = _Sector((), 0, 0, sensor.noise, sensor.max_range, rays=rays.reshape(-1, 3))
        points.append(scanner.scan(sector, pose_at(time), rng).points)
        times.append(np.full(len(points[-1]), time, np.float32))
    return np.concatenate(points), np.concatenate(times)
