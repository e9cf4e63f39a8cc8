"""Scenes with perceptual aliasing: periodic structures, and traffic at the sensor's speed."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.random import Generator

from usip_core.arrays import choose_random_item
from usip_core.geometry import make_yaw_pose
from usip_core.simulation import props
from usip_core.simulation.cars import procedural_car
from usip_core.simulation.meshes import Mesh, block, make_cylinder, merge, revolve_profile
from usip_core.simulation.scanner import Scanner, SimulatedScan
from usip_core.simulation.sensors import Sensor
from usip_core.simulation.world import Label, Part, World

_RADIUS = 130.0  # m of scenery around the origin


def _tile_parts(parts: list[Part], period: float, ys: Iterable[float]) -> list[Part]:
    positions = [(x, y, 0) for y in ys for x in np.arange(-_RADIUS, _RADIUS + 60, period)]
    return [part.replace_mesh(merge(map(part.mesh.placed, positions))) for part in parts]


def _make_sheds(rng: Generator, period: float) -> list[Part]:
    size = rng.uniform((0.4 * period, 3, 2.4), (0.7 * period, 6, 4))
    roof = revolve_profile([0.5**0.5, 0.05], [0, 1.2], 4).scaled((*size[:2], 1))
    annex = block(1, 1, 1.2).placed((size[0] / 2, -2, 0))
    shed = Part(merge([block(*size), roof.placed((0, 0, size[2])), annex]), Label.BUILDING)
    return _tile_parts([shed], period, rng.uniform(6, 10) * np.array([-1, 1, 3]))


def _make_orchard(rng: Generator, period: float) -> list[Part]:
    return _tile_parts(props.make_tree(rng), period, (np.arange(-5, 5) + 0.5) * rng.uniform(6, 9))


def _make_terrace(rng: Generator, period: float) -> list[Part]:
    house = props.make_building(rng, period, 9)
    return _tile_parts(house, period, rng.uniform(10, 16, 2) * (-1, 1))


def _make_solar_farm(rng: Generator, period: float) -> list[Part]:
    panel = block(period - 1.5, 3, 0.05)
    panel.vertices[:, 2] += 0.45 * panel.vertices[:, 1] + 1.6
    legs = [make_cylinder(0.08, 1.6).placed((side * period / 3, 0, 0)) for side in (-1, 1)]
    ys = (np.arange(-5, 5) + 0.5) * rng.uniform(7, 9)
    return _tile_parts([Part(merge([panel, *legs]), Label.OTHER)], period, ys)


def make_barriers(rng: Generator, _: float) -> list[Part]:
    """Return two straight walls along x, about 9 m to either side of y = 0."""
    wall = block(4 * _RADIUS, 0.4, choose_random_item(rng, [0.9, 1.2, 3.0]))
    return [Part(wall.placed((0, side * rng.uniform(8.7, 10), 0)), Label.FENCE) for side in (-1, 1)]


def make_traffic(rng: Generator) -> Mesh:
    """Return five lanes of vehicles within 50 m along x, with a gap at the origin."""
    vehicles = []
    for lane_y in (-7, -3.5, 0, 3.5, 7):
        x = rng.uniform(-50, -35)
        while x < 50:
            is_truck = rng.random() < 0.15
            truck = block(rng.uniform(7, 16), 2.5, 3.2).placed((0, 0, 0.5))
            mesh = truck if is_truck else procedural_car(rng)
            x += mesh.size[0] / 2
            if lane_y or abs(x) > mesh.size[0] / 2 + 4:
                vehicles.append(mesh.placed((x, lane_y + rng.normal(0, 0.2), 0)))
            x += mesh.size[0] / 2 + rng.uniform(3, 16)
    return merge(vehicles)


TRAP_FACTORIES: dict[str, Callable[[Generator, float], list[Part]]] = {
    "sheds": _make_sheds,
    "orchard": _make_orchard,
    "terrace": _make_terrace,
    "solar farm": _make_solar_farm,
    "traffic": make_barriers,
}


def trap_scans(name: str, seed: int, sensor: Sensor, steps: Sequence[float]) -> list[SimulatedScan]:
    """Return scans of scene `name` in `TRAP_FACTORIES`, at `steps` periods (6 to 10 m) along x."""
    rng = np.random.default_rng(seed)
    period, start = rng.uniform(6, 10), rng.uniform(0, 10)
    ground = Part(block(6 * _RADIUS, 3 * _RADIUS, 0.1).placed((0, 0, -0.1)), Label.GROUND)
    parts = [ground, *TRAP_FACTORIES[name](rng, period)]
    traffic = make_traffic(rng) if name == "traffic" else None
    scans, scanner = [], Scanner(World(parts))
    for x in start + period * np.asarray(steps):
        if traffic:
            scanner = Scanner(World([*parts, Part(traffic.placed((x, 0, 0)), Label.VEHICLE)]))
        pose = make_yaw_pose(rng.normal(0, 0.03), (x, rng.normal(0, 0.15), sensor.height))
        scans.append(scanner.scan(sensor, pose, rng))
    return scans
