"""Procedural people, cycles and strollers. All face +x."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from usip_core.arrays import Floats
from usip_core.geometry import compute_leveling_rotation
from usip_core.simulation.meshes import (
    Mesh,
    block,
    make_cylinder,
    make_ellipsoid,
    merge,
    revolve_profile,
)

# Segment lengths in m of a person 1.75 m tall.
_LENGTHS = {"thigh": 0.44, "shin": 0.48, "torso": 0.54, "upper arm": 0.3, "forearm": 0.34}


def _make_tube(start: ArrayLike, end: ArrayLike, radius: float, end_radius: float = 0.0) -> Mesh:
    span = np.subtract(end, start)
    length = float(np.linalg.norm(span))
    tube = revolve_profile([0, radius, end_radius or radius, 0], [0, 0, length, length], sides=6)
    return Mesh(tube.vertices @ compute_leveling_rotation(span / length) + start, tube.faces)


def _rotate_segment(name: str, angle: float, lateral: float = 0.0) -> Floats:
    """Return the (3,) vector of a segment that points down at angle 0 and forward at pi / 2."""
    return _LENGTHS[name] * np.array([np.sin(angle), lateral, -np.cos(angle)])


def _make_upper_body(rng: Generator, girth: float, lean: float) -> Mesh:
    radii, heights = [0, 0.17, 0.16, 0.19, 0.17, 0.05], [-0.1, -0.05, 0.2, 0.42, 0.52, 0.58]
    torso = revolve_profile(radii, heights, sides=10)
    head = make_ellipsoid(rng, rng.uniform((0.19, 0.15, 0.23), (0.25, 0.2, 0.28)), 0)
    meshes = [torso.scaled((0.72 * girth, 0.6 + 0.45 * girth, 1)), head.placed((0.02, 0, 0.58))]
    if rng.random() < 0.25:
        backpack = make_ellipsoid(rng, rng.uniform((0.15, 0.28, 0.35), (0.3, 0.36, 0.5)), 0.03)
        meshes.append(backpack.placed((-0.2, 0, 0.05)))
    if rng.random() < 0.2:
        coat = revolve_profile([0.25 * girth, 0.17], [-rng.uniform(0.2, 0.5), 0.1])
        meshes.append(coat.scaled((0.85, 1, 1)))
    body, cos, sin = merge(meshes), np.cos(lean), np.sin(lean)
    return Mesh(body.vertices @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]]), body.faces)


def _make_body(rng: Generator, thighs: Floats, knees: Floats, lean: float, arms: Floats) -> Mesh:
    """Return a body with its hips at the origin. Joint angles are (2,) rad: right, then left."""
    girth, neck = rng.uniform(0.85, 1.35), -_rotate_segment("torso", -lean)
    meshes = [_make_upper_body(rng, girth, lean)]
    for side, thigh, flexion, arm in zip((-1, 1), thighs, knees, arms, strict=True):
        hip = np.array([0, 0.09 * side, 0])
        knee = hip + _rotate_segment("thigh", thigh, side * rng.uniform(0, 0.15))
        foot = knee + _rotate_segment("shin", thigh - flexion)
        shoulder = neck + (0, side * (0.13 + 0.07 * girth), -0.06)
        elbow = shoulder + _rotate_segment("upper arm", arm, side * rng.uniform(0.05, 0.3))
        hand = elbow + _rotate_segment("forearm", arm + 1.8 * rng.random() ** 2)
        meshes += [
            _make_tube(hip, knee, 0.09 * girth, 0.065 * girth),
            _make_tube(knee, foot, 0.065 * girth, 0.05),
            block(0.26, 0.09, 0.08).placed(foot + (0.05, 0, 0)),
            _make_tube(shoulder, elbow, 0.052 * girth),
            _make_tube(elbow, hand, 0.045 * girth, 0.035),
        ]
        if rng.random() < 0.1:
            meshes.append(make_ellipsoid(rng, (0.35, 0.16, 0.35), 0.03).placed(hand - (0, 0, 0.35)))
    return merge(meshes)


def _move_to_ground(mesh: Mesh) -> Mesh:
    return mesh.placed((0, 0, -mesh.vertices[:, 2].min()))


def walker(rng: Generator) -> Mesh:
    """Return a standing or walking person on z = 0. One in ten is a child."""
    stride = rng.uniform(-0.45, 0.45) * (rng.random() < 0.75)
    thighs = stride * np.array([1, -1]) + rng.normal(0.05, 0.05, 2)
    arms = -0.8 * thighs + rng.normal(0, 0.15, 2)
    knees = rng.uniform(0, 0.15 + 1.2 * abs(stride), 2)
    body = _move_to_ground(_make_body(rng, thighs, knees, rng.normal(0.05, 0.06), arms))
    return body.scaled(rng.uniform(0.6, 0.85) if rng.random() < 0.1 else rng.normal(0.99, 0.055))


def make_umbrella(rng: Generator) -> Mesh:
    """Return an open canopy whose rim is at z = 0."""
    radius, height = rng.uniform((0.4, 0.15), (0.58, 0.3))
    return revolve_profile(radius * np.array([1, 0.6, 0]), height * np.array([0, 0.7, 1]))


def make_seated_person(rng: Generator) -> tuple[Mesh, Mesh]:
    """Return a person, and their bench or stool."""
    thighs = rng.normal(1.5, 0.1, 2)
    knees, arms = thighs - rng.uniform(-0.2, 0.5, 2), rng.uniform(0.1, 0.6, 2)
    person = _move_to_ground(_make_body(rng, thighs, knees, rng.normal(0.1, 0.2), arms))
    return person, block(0.45, rng.uniform(0.4, 2), 0.42).placed((0, rng.normal(0, 0.1), 0))


def _make_tire(x: float, radius: float, width: float) -> Mesh:
    rim, half = max(radius - 1.2 * width, 0), width / 2
    ring = revolve_profile([rim, radius, radius, rim, rim], [-half, -half, half, half, -half], 14)
    return Mesh(ring.vertices[:, [0, 2, 1]], ring.faces).placed((x, 0, radius))


def make_bicycle(rng: Generator) -> Mesh:
    """Return a bicycle. Its tubes are oversized, since a ray lacks a real beam's divergence."""
    radius, axle_x, tube_radius = rng.uniform((0.26, 0.5, 0.02), (0.36, 0.58, 0.035))
    rear, front = (-axle_x, 0, radius), (axle_x, 0, radius)
    crank, saddle, stem = (-0.1, 0, 0.3), (-0.28, 0, 0.92), (0.36, 0, 1.02)
    handlebar = (0.36, -0.29, 1.02), (0.36, 0.29, 1.02)
    frame = [(rear, crank), (rear, saddle), (crank, saddle), (crank, stem), (front, stem)]
    meshes = [_make_tube(*ends, tube_radius) for ends in [*frame, handlebar]]
    meshes += [_make_tire(x, radius, 2.2 * tube_radius) for x in (-axle_x, axle_x)]
    for x in (-axle_x, axle_x):
        if rng.random() < 0.25:
            meshes.append(block(*rng.uniform(0.2, 0.4, 3)).placed((x, 0, rng.uniform(0.45, 0.75))))
    return merge(meshes)


def make_scooter(rng: Generator) -> Mesh:
    """Return a scooter or a motorcycle."""
    radius, axle_x, width = rng.uniform((0.2, 0.55, 0.3), (0.32, 0.75, 0.5))
    rear = make_ellipsoid(rng, (1.15, width, 0.55), 0.02).placed((0.3 - axle_x, 0, 0.27))
    front = make_ellipsoid(rng, (0.45, width, rng.uniform(0.6, 0.85)), 0.02)
    deck = block(0.7, 0.8 * width, rng.uniform(0.1, 0.55)).placed((0.1, 0, 0.2))
    handlebar = _make_tube((axle_x - 0.25, -0.33, 1.05), (axle_x - 0.25, 0.33, 1.05), 0.03)
    meshes = [_make_tire(x, radius, 0.13) for x in (-axle_x, axle_x)]
    meshes += [rear, front.placed((axle_x - 0.15, 0, 0.3)), deck, handlebar]
    if rng.random() < 0.4:
        meshes.append(block(*rng.uniform(0.3, 0.5, 3)).placed((-axle_x - 0.1, 0, 0.78)))
    return merge(meshes)


def make_rider(rng: Generator, has_pedals: bool) -> Mesh:
    """Return a person posed on the seat of a bicycle (`has_pedals`) or of a scooter."""
    pedal_phases = rng.uniform(-1, 1) * np.array([1, -1]) * has_pedals
    thighs = (0.85 if has_pedals else 1.25) + 0.35 * pedal_phases + rng.normal(0, 0.06, 2)
    knees = thighs + rng.normal(0.2 * has_pedals, 0.2, 2)
    lean = rng.uniform(0.1, 0.8) if has_pedals else rng.uniform(0, 0.35)
    body = _make_body(rng, thighs, knees, lean, rng.normal(0.65, 0.1, 2))
    body = body.scaled(rng.normal(0.98, 0.04))
    return body.placed((-0.26, 0, rng.uniform(0.9, 1.02) if has_pedals else rng.uniform(0.8, 0.9)))


def make_stroller(rng: Generator) -> Mesh:
    """Return a stroller or a cart."""
    size, wheel = rng.uniform((0.6, 0.4, 0.3), (0.95, 0.6, 0.6)), make_cylinder(0.08, 0.25)
    basket = make_ellipsoid(rng, size, 0.03) if rng.random() < 0.6 else block(*size)
    handles = [_make_tube((0, y, 0.2), (-0.55, y, 1.0), 0.02) for y in (-0.22, 0.22)]
    wheels = [wheel.placed((x, y, 0)) for x in (-0.3, 0.3) for y in (-0.22, 0.22)]
    return merge([basket.placed((0, 0, 0.35)), *handles, *wheels])
