"""Hard negatives: objects with the size of a vehicle or a person that are neither."""

import itertools

import numpy as np
from numpy.random import Generator

from usip_core.arrays import choose_random_item
from usip_core.simulation import figures, furniture, meshes, props
from usip_core.simulation.meshes import Mesh, block, make_cylinder, merge
from usip_core.simulation.world import Label, Part


def _make_crate_stack(rng: Generator) -> Mesh:
    """Like a car, a stack may be lower at its ends and have ground clearance, from pallets."""
    size, counts = rng.uniform((0.5, 0.5, 0.35), (1.7, 1.3, 1.1)), rng.integers(1, (5, 3))
    x, y = np.indices(tuple(counts)).reshape(2, -1) * (size[:2, None] + rng.uniform(0, 0.2))
    bases = np.c_[x, y, np.full(len(x), rng.uniform(0, 0.2))]
    return meshes.make_blocks(bases, size * np.c_[np.ones((len(x), 2)), rng.integers(1, 4, len(x))])


def _make_large_box(rng: Generator) -> Mesh:
    """Return a crate, a machine, a kiosk or a dumpster, whose walls may taper."""
    size = rng.uniform((1.0, 0.8, 0.8), (5.5, 2.5, 2.7))
    box, taper = block(*size), rng.uniform(0, 0.35) * (rng.random() < 0.2)
    box.vertices[:, 0] *= 1 - taper * (box.vertices[:, 2] == 0)
    item = furniture.make_small_object(rng, rng.uniform(0.3, 1.5))
    item = item.placed((rng.normal(0, 0.4), 0, size[2]))
    return merge([box, item]) if rng.random() < 0.3 else box


def _make_container(rng: Generator) -> Mesh:
    length = choose_random_item(rng, [3.0, 6.06, 12.19])
    return block(length, 2.44, choose_random_item(rng, [2.59, 2.9]))


def _make_shelter(rng: Generator) -> Mesh:
    length, width, height = rng.uniform((2, 1, 2.1), (7, 3, 3))
    walls = [block(0.06, width, height).placed((x, 0, 0)) for x in (-length / 2, length / 2)]
    roof = block(length, width, 0.1).placed((0, 0, height))
    return merge([roof, block(length, 0.06, height).placed((0, width / 2, 0)), *walls])


def _make_post(rng: Generator) -> Mesh:
    """Return a bollard, a cone, a hydrant, a barrel, a pillar or a sign."""
    height, radius, variant = rng.uniform(0.6, 2.2), rng.uniform(0.06, 0.33), rng.random()
    if variant < 0.35:
        radii = [*(radius * rng.uniform(0.4, 1, 3)), 0]
        return meshes.revolve_profile(radii, height * np.array([0, 0.5, 0.97, 1]))
    if variant < 0.7:
        return block(2 * radius, rng.uniform(0.05, 0.7), height)
    sign = block(*rng.uniform((0.04, 0.25, 0.3), (0.35, 0.8, 1.0)))
    return merge([make_cylinder(0.04, height), sign.placed((0, 0, max(height - sign.size[2], 0)))])


def _make_street_furniture(rng: Generator) -> Mesh:
    """Return a stack of primitives as large as a person: a delineator, meter, mailbox or bin."""
    levels = rng.uniform(0.9, 2.1) * np.r_[0, np.sort(rng.random(rng.integers(0, 3))), 1]
    stack = []
    for bottom, top in itertools.pairwise(levels):
        width, variant = rng.uniform(0.06, 0.65), rng.random()
        size = width * rng.uniform(0.1, 1), width, top - bottom
        if variant < 0.5:
            mesh = block(*size)
        elif variant < 0.8:
            mesh = make_cylinder(0.35 * width, size[2])
        else:
            mesh = meshes.make_ellipsoid(rng, size, 0.0)
        stack.append(mesh.placed((0, rng.normal(0, 0.02), bottom)))
    return merge(stack)


def _make_framed_sign(rng: Generator) -> Mesh:
    """Return a board between two posts, which resemble legs."""
    width, height, board_height, radius = rng.uniform((0.25, 0.9, 0.2, 0.02), (0.8, 2, 0.9, 0.06))
    posts = [make_cylinder(radius, height).placed((0, y, 0)) for y in (-width / 2, width / 2)]
    board = block(rng.uniform(0.03, 0.3), width, board_height)
    return merge([*posts, board.placed((0, 0, height - board_height))])


def _make_parked_cycles(rng: Generator) -> Mesh:
    make_cycle = choose_random_item(rng, [figures.make_bicycle, figures.make_scooter])
    ys = rng.uniform(0.5, 0.9) * np.arange(rng.choice([1, 1, int(rng.integers(2, 7))]))
    return merge(make_cycle(rng).placed((0, y, 0), rng.normal(0, 0.15)) for y in ys)


def _make_shrub(rng: Generator) -> list[Part]:
    size = rng.uniform((0.4, 0.4, 0.8), (1.1, 1.1, 2.2))
    stem_height = rng.uniform(0, 0.9) * (rng.random() < 0.4)
    crown = meshes.make_ellipsoid(rng, size, 0.06).placed((0, 0, stem_height - 0.1))
    stem = Part(make_cylinder(0.05, stem_height + 0.1), Label.TRUNK)
    return [props.make_foliage(rng, crown), stem]


def _make_boundary_segment(rng: Generator) -> list[Part]:
    """Return a hedge, wall or fence, which may be L-shaped like the visible outline of a car."""
    length, side, seed = rng.uniform(1.5, 10), rng.uniform(1, 3), rng.integers(1 << 30)
    parts = props.make_boundary(np.random.default_rng(seed), length)
    for part in props.make_boundary(np.random.default_rng(seed), side) * (rng.random() < 0.4):
        parts.append(part.replace_mesh(part.mesh.placed((length / 2, side / 2, 0), np.pi / 2)))
    return parts


# A repeated factory is drawn more often.
_MESH_FACTORIES = (
    *3 * (_make_large_box,),
    *2 * (_make_crate_stack, _make_large_box, _make_post, _make_parked_cycles),
    *7 * (_make_street_furniture,),
    *2 * (_make_framed_sign,),
    *(_make_container, _make_shelter, figures.make_stroller, furniture.make_rack),
    *(furniture.make_table, furniture.make_sofa, furniture.make_cabinet, furniture.make_chair),
    *(furniture.make_crates, furniture.make_stairs),
)
_PROP_FACTORIES: list[props.PropFactory] = [_make_boundary_segment, _make_shrub, props.make_bush]
_PROP_FACTORIES = 2 * _PROP_FACTORIES + [props.make_pole, props.make_tree, props.make_clutter]


def make_distractor(rng: Generator) -> list[Part]:
    """Return the parts of a random distractor near the origin. The first part defines its box."""
    if rng.random() < 0.35:
        return choose_random_item(rng, _PROP_FACTORIES)(rng)
    mesh = choose_random_item(rng, _MESH_FACTORIES)(rng)
    return [Part(mesh, Label.OTHER, darkness=0.4 * rng.random() ** 4)]
