"""Sequences of scans along a street or through an interior."""

from collections.abc import Iterable, Iterator

import numpy as np

from usip_core.simulation.interiors import Interior
from usip_core.simulation.scanner import Scanner, SimulatedScan
from usip_core.simulation.sensors import Sensor, sample_named_lidar
from usip_core.simulation.street import Street

DRIVE_LENGTH = 18.0  # m
_SCAN_COUNT = 6


def simulate_drive(
    world: Street | Interior, sensor: Sensor, positions: Iterable[float], rng: np.random.Generator
) -> Iterator[SimulatedScan]:
    """Yield one scan for each x in `positions`, in m along the lane."""
    scanner = Scanner(world)
    for x in positions:
        yield scanner.scan(sensor, world.sensor_pose(x, sensor.height), rng)


def simulate_random_drive(
    world: Street | Interior, seed: int, length: float = DRIVE_LENGTH
) -> Iterator[SimulatedScan]:
    """Yield six scans by one random sensor, spread over `length` m."""
    rng = np.random.default_rng(seed)
    positions = (np.arange(_SCAN_COUNT) + rng.random(_SCAN_COUNT)) * length / _SCAN_COUNT
    return simulate_drive(world, sample_named_lidar(rng), positions, rng)


def steady_drive(
    seed: int, sensor: Sensor, scans: int, step: float = 0.8
) -> Iterator[SimulatedScan]:
    """Yield `scans` scans, `step` m apart, along the procedural street of `seed`."""
    street = Street(seed, max(scans * step, DRIVE_LENGTH))
    return simulate_drive(street, sensor, np.arange(scans) * step, np.random.default_rng(seed))
