"""Layout of actors in a composite scan: vehicles in rows, people in groups and beside vehicles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from usip_core.arrays import Floats, choose_random_item
from usip_core.labels import VEHICLE_LABELS
from usip_core.simulation.actors import NO_LABEL, Actor, Cutout
from usip_core.simulation.config import THRESHOLDS
from usip_core.simulation.pasting import CompositeScan, PastedActor

_MAX_ATTEMPTS = 5
# The probability that a label starts a row or a group.
_PROBABILITIES = {"car": 0.26, "truck": 0.03, "bus": 0.015, "pedestrian": 0.2, "cyclist": 0.125}
_PROBABILITIES[NO_LABEL] = 0.37
_EXTRA_LABEL_WEIGHT = 0.3  # of each other class that has cutouts, relative to the sum above
_DISTRACTOR_CUTOUT_FACTOR = 0.6  # mesh distractors have more variety than recorded ones
_MAX_RANGES = {"pedestrian": 50.0, "cyclist": 55.0, NO_LABEL: 55.0}  # m


@dataclass
class ActorPlacer:
    """Pastes random actors into `scan`."""

    scan: CompositeScan
    meshes: Mapping[str, Sequence[Actor]]
    cutouts: Mapping[str, Sequence[Cutout]]
    half_angle: float  # rad; the sector to fill, to either side of the x axis
    car_scale: float  # mean size of this scan's cars, relative to their meshes
    cutout_probability: float
    near_probability: float  # that a person or a distractor is within 4 m

    def __post_init__(self) -> None:
        self._rng = self.scan.rng
        self._road_yaw = self._rng.normal(0, 0.05)

    def add_groups(self, group_count: int, has_vehicles: bool = True) -> None:
        """Paste up to `group_count` actors, each with its row or its companions."""
        rng = self._rng
        weights = dict.fromkeys(self.cutouts, _EXTRA_LABEL_WEIGHT) | _PROBABILITIES
        probabilities = np.divide(list(weights.values()), sum(weights.values()))
        for label in rng.choice(list(weights), group_count, p=probabilities):
            self.add_group(label if has_vehicles or label not in VEHICLE_LABELS else NO_LABEL)

    def add_group(self, label: str) -> None:
        """Paste an actor of class `label` with its row or its companions, if there is room."""
        if not (actor := self._select_actor(label)):
            return
        for _ in range(_MAX_ATTEMPTS):
            if pasted := self._paste_at_random_pose(actor):
                self._add_neighbors(pasted.actor, pasted.box)
                return

    def _select_actor(self, label: str) -> Actor | None:
        rng, meshes = self._rng, self.meshes.get(label)
        probability = self.cutout_probability * (
            _DISTRACTOR_CUTOUT_FACTOR if label == NO_LABEL else 1
        )
        if self.cutouts.get(label) and (not meshes or rng.random() < probability):
            cutout = choose_random_item(rng, self.cutouts[label])
            # Each data set has its own convention for a car's box, and its own sensor.
            ratio = cutout.resolution[1] / self.scan.background.resolution[1]
            if label != "car" or max(ratio, 1 / ratio) < THRESHOLDS.max_resolution_ratio:
                return cutout
        return choose_random_item(rng, meshes) if meshes else None

    def _paste_at_random_pose(self, actor: Actor) -> PastedActor | None:
        rng = self._rng
        max_range = min(_MAX_RANGES.get(actor.label, 74.0), 1.2 * self.scan.background.max_range)
        distance = 1.5 + (max_range - 1.5) * rng.random() ** 1.15
        if actor.label not in VEHICLE_LABELS and rng.random() < self.near_probability:
            distance = 0.9 + 3.1 * rng.random() ** 1.5
        azimuth = rng.uniform(-1, 1) * self.half_angle
        if distance > 25 and rng.random() < 0.5:
            # Distant objects are mostly visible along the road.
            azimuth = rng.normal(0, 6 / distance)
            azimuth += np.pi * (rng.random() < 0.5 < self.half_angle / 4)
        yaw = rng.uniform(0, 2 * np.pi)
        if actor.label != "pedestrian" and rng.random() < 0.55:
            yaw = self._road_yaw + rng.choice([0, np.pi]) + rng.normal(0, 0.06)
        scale = self._sample_scale(actor)
        if isinstance(actor, Cutout):
            x, y, _ = actor.sensor * scale
            # Any nearer, the scan's beams would be denser than the cutout's points.
            ratio = max(actor.resolution[1] / self.scan.background.resolution[1], 0.5)
            distance = max(distance, np.hypot(x, y) * ratio * rng.uniform(0.8, 1.1))
            yaw = azimuth - np.arctan2(-y, -x) + rng.normal(0, 0.06)
        return self.scan.paste_actor(actor, distance * _to_direction(azimuth), yaw, scale)

    def _sample_scale(self, actor: Actor) -> Floats:
        rng = self._rng
        scale = rng.normal(1, 0.03, 3) * (1, choose_random_item(rng, [-1, 1]), 1)
        if actor.label == "car" and not isinstance(actor, Cutout):
            # Small cars are shorter, slightly narrower and no lower.
            scale *= (self.car_scale * rng.normal(1, 0.06)) ** np.array([1, 0.55, -0.05])
        return scale * (rng.uniform(0.8, 1.25) if actor.label == NO_LABEL else 1)

    def _add_neighbors(self, actor: Actor, box: Floats) -> None:
        rng, label = self._rng, actor.label
        if label == "car":
            self._add_row(box, rng.poisson(2) * (rng.random() < 0.45))
        elif label == NO_LABEL and not isinstance(actor, Cutout) and rng.random() < 0.2:
            self._add_row(box, int(rng.integers(1, 4)), actor)
        for _ in range(rng.poisson(0.7) if label == "pedestrian" else 0):
            self._add_person(box[:2] + rng.uniform(0.6, 1.6) * _to_direction(rng.uniform(0, 7)))
        if rng.random() < (0.2 if label in VEHICLE_LABELS else 0.08):
            axis = int(rng.random() < 0.7)
            offset = rng.uniform(-0.5, 0.5, 2) * box[3:5]
            offset[axis] = rng.choice([-1, 1]) * (box[3 + axis] / 2 + rng.uniform(0.3, 0.6))
            rotated = complex(*offset) * np.exp(1j * box[6])
            self._add_person(box[:2] + (rotated.real, rotated.imag))

    def _add_row(self, box: Floats, count: int, repeated_actor: Actor | None = None) -> None:
        """Continue a row from `box` with `repeated_actor`, or else with random cars."""
        rng = self._rng
        axis = int(rng.random() < 0.3)
        direction = rng.choice([-1, 1]) * _to_direction(box[6] + axis * np.pi / 2)
        row_end = box[:2] + direction * box[3 + axis] / 2
        for _ in range(count):
            actor = repeated_actor or choose_random_item(rng, self.meshes["car"])
            scale = self._sample_scale(actor)
            extent = actor.size[axis] * abs(scale[axis])
            row_end = row_end + direction * (extent + rng.uniform(0.3, 1.8))
            yaw = box[6] + np.pi * (rng.random() < 0.2) + rng.normal(0, 0.04)
            position = row_end - direction * extent / 2 + rng.normal(0, 0.1, 2)
            self.scan.paste_actor(actor, position, yaw, scale)

    def _add_person(self, position: Floats) -> None:
        actor = choose_random_item(self._rng, self.meshes["pedestrian"])
        self.scan.paste_actor(actor, position, self._rng.uniform(0, 7), self._sample_scale(actor))


def _to_direction(angle: float) -> Floats:
    return np.array([np.cos(angle), np.sin(angle)])
