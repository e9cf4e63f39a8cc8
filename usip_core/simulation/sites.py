"""Worlds with a route and a sparse LiDAR, on which many drives can share one map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from usip_core.arrays import Floats, choose_random_item
from usip_core.io.recordings.scans import Scan
from usip_core.simulation import props
from usip_core.simulation.cars import procedural_car
from usip_core.simulation.imu import Imu
from usip_core.simulation.interiors import Room
from usip_core.simulation.meshes import block, merge
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Sensor, fan
from usip_core.simulation.streams import simulate_stream
from usip_core.simulation.street import Street
from usip_core.simulation.trajectories import (
    Route,
    compute_route_poses,
    sample_drive,
    sample_handheld_walk,
)
from usip_core.simulation.traps import make_barriers
from usip_core.simulation.world import Label, Part, World

SPARSE_SENSORS = (
    Sensor(fan(15, -15, 16), 720),
    Sensor(fan(10.67, -30.67, 32), 400, noise=0.02),
    Sensor(fan(16.6, -16.6, 32), 400, noise=0.025),
)
_ROAD_LENGTH = 200.0  # m
_GROUND = Part(block(800, 400, 0.1).placed((0, 0, -0.1)), Label.GROUND)


@dataclass(frozen=True)
class Site:
    scanner: Scanner
    sensor: Sensor
    route: Route  # of the sensor
    length: float  # m of the route that a map covers
    max_speed: float  # m/s
    map_spacing: float  # m between the scans of a map
    period: float = 0.1  # s between scans

    def simulate_map_scans(self, rng: Generator) -> Iterator[tuple[Floats, Floats]]:
        """Yield (N, 3) points with no skew and their 4x4 world_from_sensor, for `build_map`."""
        distances = np.arange(0, self.length + self.map_spacing / 2, self.map_spacing)
        for pose in compute_route_poses(self.route, distances):
            yield self.scanner.scan(self.sensor, pose, rng).points, pose

    def simulate_drive(
        self, seed: int, scan_count: int, imu: Imu | None = None
    ) -> Iterator[tuple[Scan, Floats]]:
        """Yield the scans of a random drive from the route's start, with 4x4 world_from_sensor."""
        rng, times = np.random.default_rng(seed), self.period * np.arange(scan_count)
        drive = sample_drive(self.route, 0.0, self.max_speed, times[-1], rng)
        return simulate_stream(
            self.scanner, self.sensor, drive, times, rng, period=self.period, imu=imu
        )


def simulate_handheld_walk(
    seed: int, scan_count: int, imu: Imu | None = None, peak_rate: float = np.radians(300)
) -> Iterator[tuple[Scan, Floats]]:
    """Yield 10 Hz scans with 4x4 world_from_sensor: in a yard for an odd `seed`, else in a hall.

    The sensor's angular rate reaches `peak_rate` rad/s.
    """
    site = make_site("yard" if seed % 2 else "hall", seed)
    rng, times = np.random.default_rng(seed), 0.1 * np.arange(scan_count)
    walk = sample_handheld_walk(site.route, peak_rate, times[-1], rng)
    return simulate_stream(site.scanner, site.sensor, walk, times, rng, imu=imu)


def make_site(site_type: str, seed: int) -> Site:
    """Return the site of a key of `SITE_FACTORIES`. `seed` also selects from `SPARSE_SENSORS`."""
    return SITE_FACTORIES[site_type](seed, SPARSE_SENSORS[seed % len(SPARSE_SENSORS)])


def _make_slalom(amplitude: float, wavelength: float, height: float) -> Route:
    return lambda x: np.c_[x, amplitude * np.sin(2 * np.pi * x / wavelength), [height] * len(x)]


def _make_street(seed: int, sensor: Sensor) -> Site:
    street, slalom = Street(seed, _ROAD_LENGTH), _make_slalom(0.6, 60, sensor.height)

    def compute_positions(x: Floats) -> Floats:
        return slalom(x) + np.outer(street.compute_ground_height(x, 0.0), (0, 0, 1))

    return Site(Scanner(street), sensor, compute_positions, _ROAD_LENGTH, 12.0, 4.01)


def _make_yard(seed: int, sensor: Sensor) -> Site:
    """A circuit with four right-angle turns among buildings, trees and cars."""
    rng = np.random.default_rng(seed)
    corners = np.array([1 - 1j, 1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
    corners = corners.real * rng.uniform(16, 22) + 1j * corners.imag * rng.uniform(10, 14)
    outline = np.interp(np.arange(0, 4, 0.01), range(5), corners)
    xy = gaussian_filter1d(np.c_[outline.real, outline.imag], 12, axis=0, mode="wrap")
    positions = np.c_[xy, np.full(len(xy), sensor.height)][[*range(len(xy)), 0]]
    distances = np.r_[0, np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum()]
    parts = [_GROUND, *_scatter_props(rng, rng.uniform(-45, 45, (260, 2)), xy, 2.0)]
    route = CubicSpline(distances, positions, bc_type="periodic")
    return Site(Scanner(World(parts)), sensor, route, distances[-1], 5.0, 3.0)


def _make_highway(seed: int, sensor: Sensor) -> Site:
    """Five empty lanes between barriers, with little beyond them."""
    rng, route = np.random.default_rng(seed), _make_slalom(0.3, 90, sensor.height)
    positions = rng.uniform((-60, -35), (_ROAD_LENGTH + 60, 35), (200, 2))
    centerline = route(np.arange(-80, _ROAD_LENGTH + 80))[:, :2]
    parts = [_GROUND, *make_barriers(rng, 0), *_scatter_props(rng, positions, centerline, 10.5)]
    return Site(Scanner(World(parts)), sensor, route, _ROAD_LENGTH, 20.0, 4.01)


def _make_hall(seed: int, sensor: Sensor) -> Site:
    return Site(Scanner(Room(seed, 25.0)), sensor, _make_slalom(0.4, 8, 1.2), 25.0, 1.5, 1.0)


def _make_corridor(seed: int, sensor: Sensor) -> Site:
    """Cabinets stand up to x = 3 m. From x = 13 m, none is within the sensor's range."""
    rng = np.random.default_rng(seed)
    width = rng.uniform(2.4, 3.4)
    meshes = [block(70, width, rng.uniform(2.4, 3.2)).placed((28, 0, 0))]
    for x in rng.uniform(-6, 3, 9):
        cabinet = block(*rng.uniform((0.4, 0.3, 0.6), (1.2, 0.5, 1.9)))
        meshes.append(cabinet.placed((x, rng.choice([-1, 1]) * (width / 2 - 0.25), 0)))
    scanner = Scanner(World([Part(merge(meshes), Label.BUILDING)]))
    sensor, route = replace(sensor, max_range=10.0), _make_slalom(0.1, 12, 0.8)
    return Site(scanner, sensor, route, 44.0, 3.0, 2.0, period=0.2)


def _scatter_props(
    rng: Generator, positions: Floats, centerline: Floats, clearance: float
) -> Iterator[Part]:
    """Yield a random prop for each of (N, 2) `positions`, if `clearance` m from `centerline`."""
    factories: list[props.PropFactory] = [
        lambda rng: props.make_building(rng, rng.uniform(6, 16), rng.uniform(5, 10)),
        lambda rng: [Part(procedural_car(rng), Label.VEHICLE)],
        *(props.make_tree, props.make_pole, props.make_bush, props.make_clutter),
    ]
    for position in positions:
        parts = choose_random_item(rng, factories, [0.1, 0.15, 0.25, 0.2, 0.1, 0.2])(rng)
        radius = max(np.linalg.norm(part.mesh.vertices[:, :2], axis=1).max() for part in parts)
        if np.linalg.norm(centerline - position, axis=1).min() > radius + clearance:
            yaw = rng.uniform(0, 2 * np.pi)
            yield from (part.replace_mesh(part.mesh.placed((*position, 0), yaw)) for part in parts)


SITE_FACTORIES: dict[str, Callable[[int, Sensor], Site]] = {
    "street": _make_street,
    "yard": _make_yard,
    "hall": _make_hall,
    "highway": _make_highway,
    "corridor": _make_corridor,
}
