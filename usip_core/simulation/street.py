"""Procedural streets. The road runs along x, and its lane at y = 0 is free for the sensor."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from usip_core.arrays import Floats, choose_random_item
from usip_core.geometry import make_yaw_pose
from usip_core.simulation import props
from usip_core.simulation.cars import find_window_faces, measure_body_size, procedural_car
from usip_core.simulation.meshes import Mesh, merge, sheet
from usip_core.simulation.world import Label, Part, World, WorldVehicle

_VEHICLE_CLASSES = {"car": 0.88, "van": 0.05, "truck": 0.045, "bus": 0.025}  # probabilities
_SIDEWALK_CLASSES = {"bicycle": Label.CYCLE, "motorcycle": Label.CYCLE, "person": Label.PERSON}
_MARGIN = 60.0  # m of scenery before and after the drive


class Street(World):
    """The street of `seed`, with scenery around a drive from x = 0 to `length` m.

    `models` adds meshes by class: car, van, truck, bus, bicycle, motorcycle, person.
    """

    def __init__(
        self, seed: int, length: float = 30.0, models: Mapping[str, Sequence[Mesh]] | None = None
    ) -> None:
        super().__init__()
        self._rng = rng = np.random.default_rng(seed)
        self._models, self._start, self._end = models or {}, -_MARGIN, length + _MARGIN
        self._grade, self._undulation = rng.normal(0, 0.025), 0.9 * rng.random() ** 3
        self._curbs = {1: rng.uniform(4.2, 10), -1: rng.uniform(4.2, 6.5)}  # |y| by side
        self._cross_slopes = {side: rng.normal(0, 0.04) for side in self._curbs}
        self._footprints = np.zeros((0, 3))
        self._add_ground()
        self._add_traffic()
        for side, curb in self._curbs.items():
            frontage = curb + rng.uniform(1.2, 3.5)
            # Some rows are parked off the road, close to the hedges and walls.
            offset = curb - 1.1 if rng.random() < 0.7 else frontage - rng.uniform(1.3, 1.9)
            self._add_parked_row(side, offset)
            self._add_lots(side, frontage)
            self._add_sidewalk_props(side)

    def compute_ground_height(self, x: Floats | float, y: Floats | float) -> Floats:
        """Return the ground's z in the world frame, with the broadcast shape of `x` and `y`."""
        z = np.asarray(self._grade * x + self._undulation * np.sin(x / 17))
        for side, curb in self._curbs.items():
            offset = side * y - curb
            z = z + 0.12 * (offset > 0) + self._cross_slopes[side] * np.clip(offset - 2, 0, 25)
        return z

    def sensor_pose(self, x: float, height: float) -> Floats:
        """Return (4, 4) world_from_sensor at `x` m on a weaving path, `height` m above ground."""
        y = 0.4 * np.sin(x / 9)
        z = float(self.compute_ground_height(x, y)) + height
        return make_yaw_pose(0.4 / 9 * np.cos(x / 9), (x, y, z))

    def _sample_positions(self, min_spacing: float, max_spacing: float) -> Iterator[float]:
        x = self._start + self._rng.uniform(0, max_spacing)
        while x < self._end:
            yield x
            x += self._rng.uniform(min_spacing, max_spacing)

    def _add_parts(self, parts: list[Part], x: float, y: float, yaw: float = 0.0) -> None:
        position = (x, y, float(self.compute_ground_height(x, y)))
        self.parts += [part.replace_mesh(part.mesh.placed(position, yaw)) for part in parts]

    def _is_free(self, circles: Floats) -> bool:
        """Return whether (N, 3) circles (x, y, radius) overlap neither the lane nor a vehicle."""
        distances = np.linalg.norm(circles[:, None, :2] - self._footprints[:, :2], axis=-1)
        in_lane = np.abs(circles[:, 1]) - circles[:, 2] < 1.5
        in_lane &= circles[:, 0] < self._end - _MARGIN + 5
        return not (in_lane.any() or (distances <= circles[:, 2:] + self._footprints[:, 2]).any())

    def _add_prop(self, make_prop: props.PropFactory, x: float, y: float) -> None:
        rng = self._rng
        if self._is_free(np.array([[x, y, 0.5]])):
            self._add_parts(make_prop(rng), x, y, choose_random_item(rng, [0, rng.uniform(0, 7)]))

    def _add_ground(self) -> None:
        edges = [side * (curb + dy) for side, curb in self._curbs.items() for dy in (-0.01, 0.01)]
        ys = np.sort(np.r_[np.arange(-90, 91, 2.0), edges])
        x, y = np.meshgrid(np.arange(self._start - 30, self._end + 30, 2.0), ys)
        roughness = self._rng.normal(0, 0.04, x.shape) * (np.abs(y) > 12)
        grid = np.stack([x, y, self.compute_ground_height(x, y) + roughness], axis=-1)
        self.parts.append(Part(sheet(grid), Label.GROUND, darkness=0.01))

    def _add_vehicle(self, x: float, y: float, yaw: float) -> None:
        rng = self._rng
        name = choose_random_item(rng, list(_VEHICLE_CLASSES), list(_VEHICLE_CLASSES.values()))
        if self._models.get(name) and rng.random() < 0.75:
            model, label = choose_random_item(rng, self._models[name]), name.replace("van", "car")
            # Mesh libraries favor long, wide sedans; streets also have short, tall cars.
            scale = rng.uniform((0.8, 0.88, 0.95), (1.03, 1.0, 1.08))
        else:
            model, label, scale = procedural_car(rng), "car", rng.uniform((0.9, 0.9, 1), 1)
        length, width, height = measure_body_size(model) * scale
        cos, sin, offsets = np.cos(yaw), np.sin(yaw), np.linspace(-1, 1, 5) * (length - width) / 2
        circles = np.c_[x + offsets * cos, y + offsets * sin, [width / 2 + 0.1] * 5]
        if not self._is_free(circles):
            return
        self._footprints = np.r_[self._footprints, circles]
        z = self.compute_ground_height(x, y) + height / 2
        contacts = np.r_[np.outer((1.3, -1.3), (cos, sin)), np.outer((0.7, -0.7), (-sin, cos))]
        front, rear, left, right = self.compute_ground_height(*(contacts + (x, y)).T)
        slopes = np.array([(front - rear) / 2.6, (left - right) / 1.4])
        box, mesh = np.array([x, y, z, length, width, height, yaw]), model.scaled(scale)
        self.vehicles.append(WorldVehicle(box, model, slopes, label))
        glass = find_window_faces(mesh) * rng.uniform(0.5, 0.97)
        mesh.vertices[:, 2] += mesh.vertices[:, :2] @ slopes
        part = Part(mesh, Label.VEHICLE, glass, 0.75 * rng.random() ** 3, 0.0, len(self.vehicles))
        self._add_parts([part], x, y, yaw)

    def _add_traffic(self) -> None:
        for x in self._sample_positions(8, 60):
            self._add_vehicle(x, self._rng.uniform(2.8, 3.6), np.pi + self._rng.normal(0, 0.05))
        if self._rng.random() < 0.5:
            # A lead vehicle in the sensor's lane, of which only the rear is visible.
            x = self._end - _MARGIN + self._rng.uniform(9, 30)
            self._add_vehicle(x, self._rng.normal(0, 0.4), self._rng.normal(0, 0.08))

    def _add_parked_row(self, side: int, offset: float, lot: Sequence[float] = ()) -> None:
        """Park in parallel along the street, or at an angle within the x range of `lot`."""
        rng = self._rng
        occupancy, angle = rng.uniform(0.1, 0.9), rng.choice([np.pi / 2, rng.uniform(0.6, 2.5)])
        start, end = lot or (self._start, self._end)
        for x in self._sample_positions(*((2.2, 3.2) if lot else (4.3, 6.5))):
            if start < x < end and rng.random() < occupancy:
                yaw = (angle if lot else 0) + rng.choice([0, np.pi]) + rng.normal(0, 0.05)
                self._add_vehicle(x, side * (offset + rng.normal(0, 0.15)), yaw)

    def _add_lots(self, side: int, frontage: float) -> None:
        rng = self._rng
        x, building_probability = self._start, rng.uniform(0.1, 0.95)
        while x < self._end:
            width = rng.uniform(9, 26)
            setback = choose_random_item(rng, [0, 4, 8, 18]) + rng.uniform(0.5, 3)
            center, depth = x + width / 2, rng.uniform(7, 14)
            if rng.random() >= building_probability:
                setback = 35.0
            else:
                building = props.make_building(rng, width * rng.uniform(0.6, 1), depth)
                yaw = rng.normal(0, 0.02 * min(setback, 12))
                self._add_parts(building, center, side * (frontage + setback + depth / 2), yaw)
            if setback > 6.5 and rng.random() < 0.4:
                self._add_parked_row(side, frontage + 3, lot=(x, x + width))
            elif rng.random() < 0.7:
                boundary = props.make_boundary(rng, width * rng.uniform(0.15, 0.95))
                self._add_parts(boundary, center, side * frontage)
            if setback > 6.5 and rng.random() < 0.3:
                y = side * (frontage + rng.uniform(3, setback - 3))
                self._add_vehicle(center + rng.normal(0, 2), y, rng.uniform(0, 2 * np.pi))
            if setback > 3 and rng.random() < 0.5:
                boundary = props.make_boundary(rng, length := min(setback, 12))
                self._add_parts(boundary, x, side * (frontage + length / 2), np.pi / 2)
            factories = props.make_tree, props.make_bush, props.make_clutter
            for _ in range(rng.poisson(width * setback * rng.uniform(0, 0.035) + 1)):
                make_prop = choose_random_item(rng, factories, [0.42, 0.42, 0.16])
                position = rng.uniform(x, x + width), side * (frontage + rng.uniform(0, setback))
                self._add_prop(make_prop, *position)
            x += width

    def _add_sidewalk_props(self, side: int) -> None:
        rng = self._rng
        max_spacings = {
            props.make_pole: 30,
            props.make_tree: choose_random_item(rng, [14, 40, 200]),
        }
        max_spacings |= {props.make_clutter: 60, self._make_people_or_cycles: 50}
        for make_prop, max_spacing in max_spacings.items():
            for x in self._sample_positions(2, max_spacing):
                self._add_prop(make_prop, x, side * (self._curbs[side] + rng.uniform(0.3, 1.6)))

    def _make_people_or_cycles(self, rng: np.random.Generator) -> list[Part]:
        name = choose_random_item(rng, list(_SIDEWALK_CLASSES))
        if not (meshes := self._models.get(name)):
            return props.make_person(rng)
        # A rack of bicycles or a group of people is as large as a car.
        ys = 0.65 * np.arange(rng.choice([1, int(rng.integers(2, 7))]))
        row = merge(choose_random_item(rng, meshes).placed((0, y, 0)) for y in ys)
        return [Part(row, _SIDEWALK_CLASSES[name])]
