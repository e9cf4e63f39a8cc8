"""Procedural furniture. Each mesh is built around the origin, with its back toward -y."""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from usip_core.arrays import choose_random_item
from usip_core.simulation import meshes, props
from usip_core.simulation.meshes import Mesh, block, make_blocks, make_cylinder, merge

MeshFactory = Callable[[Generator], Mesh]


def _make_legs(length: float, width: float, height: float, thickness: float) -> Mesh:
    spans = ((-side + thickness, side - thickness) for side in (length, width))
    bases = np.array([(x / 2, y / 2, 0) for x, y in itertools.product(*spans)])
    return make_blocks(bases, (thickness, thickness, height))


def make_small_object(rng: Generator, size: float) -> Mesh:
    """Return a box, a pot, a pile or a monitor of about `size` m."""
    variant, sides = rng.random(), size * rng.uniform(0.35, 1.2, 3)
    if variant < 0.45:
        return block(*sides)
    if variant < 0.7:
        radii = sides[0] / 2 * rng.uniform(0.4, 1, 4)
        return meshes.revolve_profile([*radii, 0], sides[2] * np.array([0, 0.3, 0.7, 1, 0.95]), 10)
    if variant < 0.88:
        return meshes.make_ellipsoid(rng, sides, rng.uniform(0, 0.1))
    screen = block(size * 1.3, 0.04, size).placed((0, 0, size / 4))
    return merge([make_cylinder(0.03, size / 2), screen])


def _make_items(rng: Generator, length: float, width: float, z: float, size: float) -> list[Mesh]:
    """Return small objects of about `size` m that stand on a surface at height `z`."""
    count = min(rng.poisson(length * width / size**2 * rng.uniform(0, 0.35)), 8)
    positions = rng.uniform(-0.4, 0.4, (count, 2)) * (length, width)
    poses = np.c_[positions, rng.uniform(0, 7, count) * (rng.random(count) < 0.6)]
    return [make_small_object(rng, size).placed((x, y, z), yaw) for x, y, yaw in poses]


def make_chair(rng: Generator) -> Mesh:
    """Return a chair on four legs or on a column."""
    side, seat_z, back_height = rng.uniform((0.4, 0.4, 0.15), 0.55)
    back_z = seat_z + rng.uniform(0.3, 0.55) - back_height
    back = block(side, 0.05, back_height).placed((0, -side / 2, back_z))
    legs = _make_legs(side, side, seat_z, 0.04)
    base = legs if rng.random() < 0.7 else make_cylinder(0.04, seat_z)
    return merge([base, back, block(side, side, rng.uniform(0.03, 0.1)).placed((0, 0, seat_z))])


def make_table(rng: Generator) -> Mesh:
    """Return a round or rectangular table, with chairs and items."""
    length, width, height = rng.uniform((0.7, 0.5, 0.45), (2.6, 1.2, 1.0))
    if rng.random() < 0.2:
        length, top = width, make_cylinder(0.7 * width, 0.04, 16).placed((0, 0, height))
        pieces = [make_cylinder(0.06, height), top]
    else:
        top = block(length, width, 0.04).placed((0, 0, height))
        pieces = [top, _make_legs(length, width, height, rng.uniform(0.04, 0.09))]
    chair = make_chair(rng)
    for side in rng.choice([-1, 1], rng.integers(0, 5)):
        position = rng.uniform(-0.5, 0.5) * length, side * (width / 2 + rng.uniform(0, 0.4)), 0
        pieces.append(chair.placed(position, np.pi * (side > 0) + rng.normal(0, 0.4)))
    return merge(pieces + _make_items(rng, length, width, height + 0.04, 0.28))


def make_cabinet(rng: Generator) -> Mesh:
    """Return a cabinet or a counter, which may have a wall cabinet above it."""
    length, width, height = rng.uniform((0.4, 0.35, 0.5), (3.0, 0.8, 2.2))
    pieces = [block(length, width, height), *_make_items(rng, length, width, height, 0.28)]
    if height < 1.1 and rng.random() < 0.5:
        upper = block(length * rng.uniform(0.4, 1), 0.33, rng.uniform(0.4, 0.9))
        pieces.append(upper.placed((0, 0.16 - width / 2, height + rng.uniform(0.4, 0.7))))
    return merge(pieces)


def make_sofa(rng: Generator) -> Mesh:
    """Return a sofa, an armchair or a bed."""
    max_width = choose_random_item(rng, [1.0, 2.1])
    length, width, height = rng.uniform((0.8, 0.75, 0.35), (2.3, max_width, 0.55))
    back = block(length, 0.2, height + rng.uniform(0.25, 0.55)).placed((0, 0.1 - width / 2, 0))
    arm_size = 0.18, width, height + 0.2 * (width < 1)
    arms = make_blocks(np.outer((-0.5, 0.5), (length, 0, 0)), arm_size)
    seat = block(length, width, height)
    return merge([seat, back, arms, *_make_items(rng, length, width, height, 0.45)])


def make_shelves(rng: Generator, scale: float = 1.0) -> Mesh:
    """Return a shelf unit with items."""
    length, width, height = scale * rng.uniform((0.7, 0.28, 0.9), (2.2, 0.5, 2.1))
    zs = np.linspace(0.1, height, rng.integers(3, 6))
    boards = make_blocks(np.outer(zs, (0, 0, 1)), (length, width, 0.03 * scale))
    items = [item for z in zs[:-1] for item in _make_items(rng, length, width, z, 0.25 * scale)]
    if scale == 1 and rng.random() < 0.6:
        items.append(block(length, 0.02, height).placed((0, -width / 2, 0)))
    return merge([_make_legs(length, width, height, 0.04 * scale), boards, *items])


def make_rack(rng: Generator) -> Mesh:
    """Return a warehouse rack with items."""
    return make_shelves(rng, rng.uniform(1.6, 2.8))


def make_stairs(rng: Generator) -> Mesh:
    """Return an open or solid flight of stairs that rises along x."""
    steps, width = np.arange(rng.integers(3, 18)), rng.uniform(0.9, 3)
    bases = np.c_[0.28 * (steps - len(steps) / 2), 0 * steps, 0.17 * steps]
    if rng.random() < 0.5:
        return make_blocks(bases, (0.3, width, 0.17))
    return make_blocks(bases * (1, 1, 0), [(0.28, width, 0.17 * (step + 1)) for step in steps])


def make_crates(rng: Generator) -> Mesh:
    """Return a cluster of one to four objects on the floor."""
    size = rng.uniform(0.3, 1.4)
    bases = rng.normal(0, size, (rng.integers(1, 5), 3)) * (1, 0.5, 0)
    return merge(make_small_object(rng, size).placed(base, rng.normal(0, 0.3)) for base in bases)


def make_person(rng: Generator) -> Mesh:
    """Return a standing person."""
    return props.make_person(rng)[0].mesh


# A repeated factory is drawn more often.
HOME_FACTORIES: tuple[MeshFactory, ...] = 2 * (make_table, make_cabinet, make_shelves)
HOME_FACTORIES += (make_chair, make_sofa, make_crates)
HALL_FACTORIES: tuple[MeshFactory, ...] = 2 * (make_rack, make_crates)
HALL_FACTORIES += (make_table, make_cabinet, make_shelves, make_stairs, make_person, make_sofa)
