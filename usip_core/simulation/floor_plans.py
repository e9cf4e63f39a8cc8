"""A furnished building floor: rooms with doors and windows, or halls with pillars and racks."""

import numpy as np

from usip_core.arrays import Floats, choose_random_item
from usip_core.simulation import furniture
from usip_core.simulation.cars import procedural_car
from usip_core.simulation.meshes import Mesh, block, make_blocks, make_cylinder, merge
from usip_core.simulation.world import Label, Part, World

# Each wall's outward normal in x and y, and the yaw that puts an object's back against it.
_WALLS = ((0, -1, 0.0), (1, 0, np.pi / 2), (0, 1, np.pi), (-1, 0, -np.pi / 2))


class BuildingFloor(World):
    """A floor of (3,) `size` on z = 0, around the origin. `is_unoccupied` omits cars and people."""

    def __init__(self, seed: int, is_hall: bool, is_unoccupied: bool = False) -> None:
        super().__init__()
        self._rng = np.random.default_rng(seed)
        self._is_hall, self._is_unoccupied = is_hall, is_unoccupied
        limits = ((12, 8, 2.6), (50, 32, 8)) if is_hall else ((3.5, 3, 2.3), (13, 10, 3.6))
        self.size = np.asarray(self._rng.uniform(*limits))
        half_size, height = self.size[:2] / 2, self.size[2]
        slabs = make_blocks(np.array([(0, 0, -0.1), (0, 0, height)]), (*(2 * half_size + 1), 0.1))
        self._meshes: list[Mesh] = [slabs]
        for x, y, yaw in _WALLS:
            self._add_wall(half_size * (x, y), 2 * half_size[abs(x)], yaw, is_exterior=True)
        self._split_area(-half_size, half_size)
        self.parts.append(Part(merge(self._meshes), Label.BUILDING, darkness=0.01))

    def _split_area(self, low: Floats, high: Floats) -> None:
        rng, size, center = self._rng, high - low, (low + high) / 2
        if size.max() < rng.uniform(*((14, 70) if self._is_hall else (4.5, 12))):
            self._add_furniture(center, size)
            self._add_wall_fixtures(center, size)
            self._add_structure(center, size)
            return
        axis = int(size.argmax() if size.min() < 6 or rng.random() < 0.7 else size.argmin())
        split = low[axis] + rng.uniform(1.6, size[axis] - 1.6)
        first_high, second_low = high.copy(), low.copy()
        center[axis] = first_high[axis] = second_low[axis] = split
        skew = rng.normal(0, 0.2) * (rng.random() < 0.15)
        self._add_wall(center, size[1 - axis], np.pi / 2 * (axis == 0) + skew, is_exterior=False)
        self._split_area(low, first_high)
        self._split_area(second_low, high)

    def _add_wall(self, center: Floats, length: float, yaw: float, is_exterior: bool) -> None:
        """Add solid segments that alternate with openings: doorways, windows and niches."""
        rng, height = self._rng, self.size[2]
        thickness, x = rng.uniform(0.1, 0.5), -length / 2
        meshes, panes = [], [block(0, 0, 0)]
        while x < length / 2:
            solid = min(rng.uniform(0.3, length / 2 + 1) % 9, length / 2 - x)
            meshes.append(block(solid, thickness, height).placed((x + solid / 2, 0, 0)))
            x, span = x + solid, min(rng.uniform(0.7, 1.2 + height / 3), length / 2 - x - solid)
            sill = rng.uniform(0.5, 1.2) * (rng.random() < (0.65 if is_exterior else 0.15))
            top = min(rng.uniform(2, 1.6 + height / 3), height - 0.05)
            sizes = [(span, thickness, sill), (span, thickness, height - top)]
            meshes.append(make_blocks(np.array([(x + span / 2, 0, z) for z in (0, top)]), sizes))
            panel = block(span, 0.04, top).placed((span / 2, 0, 0))
            if is_exterior:
                panes.append(panel.placed((x, -thickness / 2, 0)))
            elif not sill and span < 1.3 and rng.random() < 0.6:
                door_angle = choose_random_item(rng, [0, rng.uniform(-2, 2)])
                meshes.append(panel.placed((x, 0, 0), door_angle))
            x += span + 1e-6
        self._meshes.append(merge(meshes).placed((*center, 0), yaw))
        glass = merge(panes).placed((*center, 0), yaw)
        darkness = choose_random_item(rng, [0, 0, 0.9])
        self.parts.append(Part(glass, Label.BUILDING, darkness=darkness))

    def _add_furniture(self, center: Floats, size: Floats) -> None:
        rng, factories = self._rng, furniture.HOME_FACTORIES
        if self._is_hall:
            factories = furniture.HALL_FACTORIES
        if self._is_unoccupied:
            factories = tuple(make for make in factories if make is not furniture.make_person)
        count = int(size.prod() / rng.uniform(*((12, 70) if self._is_hall else (1.5, 5)))) + 1
        models = [choose_random_item(rng, factories)(rng) for _ in range(min(count, 14))]
        if self._is_hall and not self._is_unoccupied and rng.random() < 0.25:
            models += [procedural_car(rng) for _ in models[:6]]
        for index in range(count):
            mesh, offset = models[index % len(models)], rng.uniform(-0.45, 0.45, 2) * size
            x, y, yaw = choose_random_item(rng, _WALLS)
            if rng.random() < (0.4 if self._is_hall else 0.65):
                offset[abs(y)] = (x + y) * (size[abs(y)] / 2 - 0.1 + mesh.vertices[:, 1].min())
            elif rng.random() < 0.4:
                yaw = rng.uniform(0, 7)
            self._meshes.append(mesh.placed((*(center + offset), 0), yaw))

    def _add_wall_fixtures(self, center: Floats, size: Floats) -> None:
        rng = self._rng
        for x, y, yaw in _WALLS:
            for _ in range(rng.poisson(size[abs(x)] / 4)):
                offset = rng.uniform(-0.5, 0.5, 2) * size
                offset[abs(y)] = (x + y) * size[abs(y)] / 2
                mesh, z = block(*rng.uniform(0.2, (1.6, 0.9, 1.1))), rng.uniform(0, self.size[2])
                mesh = mesh.scaled((0.5, 1, 30)) if rng.random() < 0.25 else mesh
                self._meshes.append(mesh.placed((*(center + offset), min(z, 2 * z - 1)), yaw))

    def _add_structure(self, center: Floats, size: Floats) -> None:
        """Add pillars, beams, ducts and lamps on a grid."""
        rng, height = self._rng, self.size[2]
        xs, ys = (
            origin + np.arange(rng.uniform(0, step) - side / 2, side / 2, step)
            for origin, side, step in zip(center, size, rng.uniform(3.5, 10, 2), strict=True)
        )
        if self._is_hall and rng.random() < 0.65:
            radius, side_count = rng.uniform(0.15, 0.55), choose_random_item(rng, [4, 4, 12])
            pillar = make_cylinder(radius, height, side_count)
            self._meshes += [pillar.placed((x, y, 0)) for x in xs for y in ys]
        depth = rng.uniform(0.1, 0.15 * height)
        if rng.random() < 0.5:
            beam = block(rng.uniform(0.2, 0.7), size[1], depth)
            self._meshes += [beam.placed((x, center[1], height - depth)) for x in xs]
        if rng.random() < 0.3:
            duct = block(size[0], rng.uniform(0.1, 0.7), depth)
            self._meshes += [duct.placed((center[0], y, height - 1.5 * depth)) for y in ys]
        lamp = block(*rng.uniform((0.2, 0.1, 0.05), (1.5, 0.6, 0.3)))
        self._meshes += [lamp.placed((x + 1.5, y + 1, height - depth)) for x in xs for y in ys]
