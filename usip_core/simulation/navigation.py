"""Sites whose drivable area is known: a building with people, and a street with a ramp."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from usip_core.arrays import Floats
from usip_core.grids import FREE, OCCUPIED, OccupancyGrid
from usip_core.io.recordings.scans import Scan
from usip_core.simulation import props
from usip_core.simulation.cars import procedural_car
from usip_core.simulation.floor_plans import BuildingFloor
from usip_core.simulation.meshes import Mesh, merge
from usip_core.simulation.path_planning import find_longest_path
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Livox, Sensor
from usip_core.simulation.streams import Traffic, simulate_stream
from usip_core.simulation.street import Street
from usip_core.simulation.trajectories import Trajectory
from usip_core.simulation.world import Label, Part, World

RESOLUTION = 0.05  # m, of the true grid
_OBSTACLE_HEIGHTS = (0.05, 2.1)  # m above the ground
_ROBOT_CLEARANCE = 0.45  # m from the route to any obstacle
_STREET_LENGTH = 60.0  # m
_RAMP = (20.0, 40.0)  # m along the street
_RAMP_GRADE = 0.1

type _HeightFunction = Callable[[Floats, Floats], Floats]


@dataclass(frozen=True)
class NavigationSite:
    world: World  # static
    traffic: Traffic
    grid: OccupancyGrid  # the true one, in the world frame; curbs are occupied
    route: Floats  # (P, 3) ground positions, `RESOLUTION` apart
    speed: float  # m/s

    def simulate_drive(
        self, sensor: Sensor | Livox, height: float, has_skew: bool = True
    ) -> Iterator[tuple[Scan, Floats]]:
        """Yield 10 Hz scans from `height` m above the route, with their 4x4 world_from_sensor."""
        times = np.arange(len(self.route)) * RESOLUTION / self.speed
        x, y, z = np.gradient(self.route, axis=0).T
        angles = np.c_[np.arctan2(y, x), -np.arctan2(z, np.hypot(x, y)), np.zeros(len(x))]
        trajectory = Trajectory(times, self.route + (0, 0, height), angles)
        start_times, rng = np.arange(0, times[-1] - 0.1, 0.1), np.random.default_rng(0)
        scanner, period = Scanner(self.world), 0.1 * has_skew
        return simulate_stream(
            scanner, sensor, trajectory, start_times, rng, period=period, traffic=self.traffic
        )


def make_building_site(seed: int) -> NavigationSite:
    """Return a furnished floor, a hall for an odd `seed`, in which people walk back and forth."""
    world, rng = BuildingFloor(seed, bool(seed % 2), True), np.random.default_rng(seed)
    half_size = world.size[:2] / 2
    grid = _rasterize_obstacles(world, -half_size - 0.4, half_size + 0.4, lambda x, _: 0 * x)
    route = _resample_route(find_longest_path(grid, _ROBOT_CLEARANCE))
    positions = rng.uniform(-1, 1, (2 + int(half_size.prod() / 25), 2)) * half_size
    people = merge(props.make_person(rng)[0].mesh.placed((*xy, 0)) for xy in positions)

    def compute_offsets(times: Floats) -> Floats:
        return np.c_[2.5 * np.sin(0.4 * times), 2.5 * np.sin(0.29 * times + 1), 0 * times]

    traffic = Traffic(Scanner(World([Part(people, Label.PERSON)])), compute_offsets)
    return NavigationSite(world, traffic, grid, np.c_[route, np.zeros(len(route))], 1.0)


def make_ramp_site(seed: int) -> NavigationSite:
    """Return a street that climbs by 10 % over 20 m. A car and a person approach every 10 s."""
    street, rng = Street(seed, _STREET_LENGTH), np.random.default_rng(seed)

    def compute_rise(x: Floats) -> Floats:
        return _RAMP_GRADE * (x.clip(*_RAMP) - _RAMP[0])

    def compute_height(x: Floats, y: Floats) -> Floats:
        return street.compute_ground_height(x, y) + compute_rise(x)

    def compute_offsets(times: Floats) -> Floats:
        x = _STREET_LENGTH + 20 - 10 * (times % 10)
        return np.c_[x, 0 * x, compute_height(x, 0 * x)]

    parts = []
    for part in street.parts:
        vertices = part.mesh.vertices + np.outer(compute_rise(part.mesh.vertices[:, 0]), (0, 0, 1))
        parts.append(part.replace_mesh(Mesh(vertices, part.mesh.faces)))
    world = World(parts)
    low, high = np.array([-20.0, -25.0]), np.array([_STREET_LENGTH + 20, 25.0])
    grid = _rasterize_obstacles(world, low, high, compute_height)
    y = low[1] + RESOLUTION * np.arange(len(grid.cells) + 1)
    grid.cells[np.abs(np.diff(street.compute_ground_height(0.0, y))) > _OBSTACLE_HEIGHTS[0]] = (
        OCCUPIED
    )
    x = np.arange(0, _STREET_LENGTH, RESOLUTION)
    route = np.c_[x, 0.4 * np.sin(x / 9), compute_height(x, 0 * x)]
    actors = (
        procedural_car(rng).placed((0, 2.2, 0)),
        props.make_person(rng)[0].mesh.placed((0, -2, 0)),
    )
    traffic = Traffic(Scanner(World([Part(merge(actors), Label.VEHICLE)])), compute_offsets)
    return NavigationSite(world, traffic, grid, route, 2.0)


def _rasterize_obstacles(
    world: World, low: Floats, high: Floats, compute_height: _HeightFunction
) -> OccupancyGrid:
    """Return the grid between two (2,) corners. Surfaces at a robot's height are occupied."""
    cells = np.full(np.ceil((high - low) / RESOLUTION).astype(int)[::-1], FREE, np.int8)
    grid = OccupancyGrid(cells, RESOLUTION, (float(low[0]), float(low[1])))
    mesh = merge(part.mesh for part in world.parts if part.label != Label.GROUND)
    triangles = mesh.vertices[mesh.faces]
    # Each pass samples the small triangles, and bisects the longest edge of the others.
    while len(triangles):
        x, y, z = triangles.T
        heights = z - compute_height(x, y)
        is_relevant = (heights.max(0) > _OBSTACLE_HEIGHTS[0]) & (
            heights.min(0) < _OBSTACLE_HEIGHTS[1]
        )
        is_relevant &= (triangles[..., :2].max(1) > low).all(1) & (
            triangles[..., :2].min(1) < high
        ).all(1)
        triangles = triangles[is_relevant]
        edges = (np.roll(triangles, -1, axis=1) - triangles) * (1, 1, 0.2)
        lengths = np.linalg.norm(edges, axis=2)
        is_small = lengths.max(axis=1) < 1.5 * RESOLUTION
        rows, columns = grid.compute_indices(triangles[is_small].reshape(-1, 3))
        cells[rows.clip(0, cells.shape[0] - 1), columns.clip(0, cells.shape[1] - 1)] = OCCUPIED
        order = (lengths[~is_small].argmax(axis=1)[:, None] + np.arange(3)) % 3
        a, b, c = np.take_along_axis(triangles[~is_small], order[..., None], 1).swapaxes(0, 1)
        triangles = np.concatenate([np.stack([end, (a + b) / 2, c], axis=1) for end in (a, b)])
    return grid


def _resample_route(path: Floats) -> Floats:
    """Return the smoothed (P, 2) `path`, with its points `RESOLUTION` apart."""
    path = ndimage.gaussian_filter1d(path, 0.3 / RESOLUTION, axis=0, mode="nearest")
    distances = np.r_[0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum()]
    samples = np.arange(0, distances[-1], RESOLUTION)
    return np.column_stack([np.interp(samples, distances, values) for values in path.T])
