"""Procedural trucks, buses and pickups. All face +x and are centered in x and y."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from usip_core.simulation.meshes import Mesh, block, make_wheel, merge, sheet


def _make_body(stations: ArrayLike, tops: ArrayLike, width: float, floor: float) -> Mesh:
    """Return a closed body with rounded edges under the side profile (`stations`, `tops`)."""
    xs, tops = (np.pad(values, 1, "edge") for values in (stations, tops))
    half_widths = np.r_[0, 0.92, np.ones(len(xs) - 4), 0.92, 0] * width / 2
    ys = np.outer(half_widths, [0, 1, 1, 0.97, 0.85, 0])
    zs = floor + np.outer(tops - floor, [0, 0, 0.5, 0.92, 1, 1])
    left_half = sheet(np.stack([np.broadcast_to(xs[:, None], ys.shape), ys, zs], axis=-1))
    return merge([left_half, left_half.scaled((1, -1, 1))])


def _make_wheels(axles: list[float], width: float, radius: float) -> list[Mesh]:
    wheel = make_wheel(radius, 0.3)
    return [wheel.placed((x, y, radius)) for x in axles for y in (width / 2 - 0.3, -width / 2)]


def make_truck(rng: Generator) -> Mesh:
    """Return a box, dump or flatbed truck."""
    size = rng.random() ** 1.5
    length, width = 5.5 + 7 * size, min(2.05 + size + rng.uniform(0, 0.15), 2.55)
    cab_height, front, radius = 2.2 + size * rng.uniform(0.6, 1.4), length / 2, 0.38 + 0.14 * size
    hood = rng.uniform(0.5, 1.0) if rng.random() < 0.35 else 0.15
    cab_rear = front - hood - rng.uniform(1.4, 2.0)
    stations = [cab_rear, cab_rear + 0.1, front - hood - 0.3, front - hood, front - 0.05, front]
    deck, cargo_length = 2 * radius + 0.1, cab_rear - rng.uniform(0.1, 0.4) + front
    is_box = rng.random() < 0.65
    top = min(cab_height + rng.uniform(0.2, 1.1), 4.0) if is_box else deck + rng.uniform(0.3, 1.4)
    axles = [front - 1.2, 0.28 * cargo_length - front]
    wheels = _make_wheels(axles + [axles[1] + 1.2] * (length > 8), width, radius)
    tops = cab_height * np.array([0.97, 1, 1, 0.6, 0.52, 0.42])
    cab = _make_body(stations, tops, width * rng.uniform(0.9, 1), 0.35)
    cargo = block(cargo_length, width, top - deck).placed((cargo_length / 2 - front, 0, deck))
    chassis = block(length - 0.3, rng.uniform(0.45, 0.95) * width, deck - 0.45).placed((0, 0, 0.45))
    return merge([cab, cargo, chassis, *wheels])


def make_bus(rng: Generator) -> Mesh:
    """Return a bus with an air conditioner on its roof."""
    length, width, height = rng.uniform((7, 2.3, 2.8), (13, 2.55, 3.6))
    front, rake = length / 2, rng.uniform(0.15, 0.6)
    stations = [-front, 0.15 - front, front - rake - 0.1, front - 0.1, front]
    body = _make_body(stations, height * np.array([0.9, 1, 1, 0.6, 0.4]), width, 0.3)
    roof_unit = block(rng.uniform(1.5, 3), 1.6, 0.2).placed((rng.normal(0, 1), 0, height))
    return merge([body, roof_unit, *_make_wheels([0.6 * front, -0.5 * front], width + 0.02, 0.5)])


def make_pickup(rng: Generator) -> Mesh:
    """Return a pickup or, where the roof covers the bed, an SUV."""
    length, width, height = np.array([4.5, 1.78, 1.65]) + rng.random() * np.array([1.2, 0.22, 0.28])
    bed = rng.uniform(0.3, 0.42) if rng.random() < 0.5 else 0.03
    stations = (np.array([0, 0.02, bed, bed + 0.04, 0.64, 0.75, 0.97, 1]) - 0.5) * length
    tops = height * np.array([0.62, 0.68, 0.68, 1, 1, 0.68, 0.6, 0.45])
    wheels = _make_wheels([0.32 * length, -0.28 * length], width + 0.02, 0.38)
    return merge([_make_body(stations, tops, width, 0.32), *wheels])
