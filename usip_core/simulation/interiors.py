"""Procedural rooms and tunnels, each with a free lane along x."""

import numpy as np

from usip_core.arrays import Floats, choose_random_item
from usip_core.geometry import make_yaw_pose
from usip_core.simulation.meshes import Mesh, block, make_cylinder, merge, sheet
from usip_core.simulation.world import Label, Part, World


class Interior(World):
    def sensor_pose(self, x: float, height: float) -> Floats:
        """Return (4, 4) world_from_sensor at `x` m along the lane, `height` m above the floor."""
        return make_yaw_pose(0.1 * np.cos(x), (x, 0.3 * np.sin(x), height))


class Room(Interior):
    """Four walls around a drive from x = 0 to `length` m, with pillars, cabinets and tables."""

    def __init__(self, seed: int, length: float = 6.0) -> None:
        rng = np.random.default_rng(seed)
        size = length + rng.uniform(4, 16), rng.uniform(6, 18), rng.uniform(2.6, 6)
        super().__init__([Part(block(*size).placed((length / 2, 0, 0)), Label.BUILDING)])
        for _ in range(int(size[0] * size[1] / rng.uniform(8, 20)) + 2):
            x = length / 2 + rng.uniform(-0.45, 0.45) * size[0]
            y = rng.choice([-1, 1]) * rng.uniform(1.8, size[1] / 2 - 0.3)
            mesh, yaw = _make_furniture(rng, size[2]), choose_random_item(rng, [0, np.pi / 2])
            self.parts.append(Part(mesh.placed((x, y, 0), yaw), Label.OTHER))


def _make_furniture(rng: np.random.Generator, ceiling_height: float) -> Mesh:
    variant = rng.random()
    if variant < 0.25:
        radius = rng.uniform(0.1, 0.35)
        return make_cylinder(radius, ceiling_height, sides=choose_random_item(rng, [4, 12]))
    if variant < 0.75:
        return block(*rng.uniform((0.4, 0.4, 0.5), (2.0, 0.9, 2.2)))
    legs = [block(0.06, 0.06, 0.7).placed((x, y, 0)) for x in (-0.7, 0.7) for y in (-0.3, 0.3)]
    return merge([*legs, block(1.6, 0.8, 0.05).placed((0, 0, 0.7))])


class Tunnel(Interior):
    """An arched tunnel around a drive from x = 0 to `length` m, with lamps and wall cabinets."""

    def __init__(self, seed: int, length: float = 6.0) -> None:
        rng = np.random.default_rng(seed)
        radius, height, ends = rng.uniform(3, 6), rng.uniform(4, 7), (-90.0, length + 90)
        angles = np.linspace(0, np.pi, 21)
        section = np.c_[radius * np.cos(angles), height * np.sin(angles) ** 0.7][[*range(21), 0]]
        tube = sheet(np.stack([np.c_[np.full(len(section), x), section] for x in ends]))
        xs = np.arange(*ends, rng.uniform(6, 15))
        lamps = merge(block(1, 0.3, 0.4).placed((x, 0, height - 0.4)) for x in xs)
        super().__init__([Part(tube, Label.BUILDING), Part(lamps, Label.OTHER)])
        for x in rng.uniform(*ends, rng.integers(10, 40)):
            cabinet = block(*rng.uniform((0.3, 0.5, 0.8), (1.2, 1.0, 2.0)))
            y = rng.choice([-1, 1]) * (radius - 0.4)
            self.parts.append(Part(cabinet.placed((x, y, 0)), Label.OTHER))
