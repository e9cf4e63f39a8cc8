"""Roadside objects other than vehicles. Each is built around the origin."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from usip_core.arrays import choose_random_item
from usip_core.simulation import meshes
from usip_core.simulation.meshes import Mesh, block, make_cylinder, make_ellipsoid, merge, sheet
from usip_core.simulation.world import Label, Part

PropFactory = Callable[[Generator], list[Part]]
_FOUNDATION = 0.8  # m below ground, so that no gap opens under a long prop on a slope


def make_foliage(rng: Generator, mesh: Mesh) -> Part:
    """Return `mesh` as vegetation, which rays partly penetrate."""
    return Part(mesh, Label.VEGETATION, rng.uniform(0, 0.6), 0.05, rng.uniform(0.03, 0.25))


def make_tree(rng: Generator) -> list[Part]:
    """Return a trunk and a crown."""
    radius, stem_height, spread = rng.uniform((0.06, 1.4, 1.5), (0.35, 4.5, 6))
    heights, lobes = [-0.3, 0.5, stem_height + spread / 2], []
    trunk = meshes.revolve_profile([1.3 * radius, radius, 0.6 * radius], heights)
    trunk.vertices[:, :2] += trunk.vertices[:, 2:] * rng.normal(0, 0.04, 2)
    for _ in range(rng.integers(1, 5)):
        lobe = make_ellipsoid(rng, spread * rng.uniform(0.5, 1, 3), 0.07)
        x, y = rng.normal(0, spread / 5, 2)
        lobes.append(lobe.placed((x, y, stem_height + rng.uniform(0, spread / 3))))
    return [Part(trunk, Label.TRUNK), make_foliage(rng, merge(lobes))]


def make_bush(rng: Generator) -> list[Part]:
    """Return a bush of one to three lobes."""
    size, lobes = rng.uniform(0.7, 3.0), []
    for _ in range(rng.integers(1, 4)):
        lobe = make_ellipsoid(rng, size * rng.uniform(0.6, 1.2, 3), rng.uniform(0.01, 0.08))
        x, y = rng.normal(0, (size / 2, size / 4))
        lobes.append(lobe.placed((x, y, -size * rng.uniform(0.1, 0.35))))
    return [make_foliage(rng, merge(lobes))]


def make_pole(rng: Generator) -> list[Part]:
    """Return a bollard, a signpost or a street lamp."""
    height = rng.choice(rng.uniform((0.7, 2, 4), (1.3, 3.5, 9)))
    radius = rng.uniform(0.03, 0.06) + 0.008 * height
    pieces = [make_cylinder(radius, height + 0.3).placed((0, 0, -0.3))]
    if height > 4:
        pieces.append(block(1.5, 0.2, 0.12).placed((0.7, 0, height)))
    if height > 2 and rng.random() < 0.6:
        side = rng.uniform(0.4, 0.9)
        sign = block(0.03, side, side * rng.uniform(0.6, 1.4))
        pieces.append(sign.placed((0.06, 0, min(height - side, 2.6))))
    return [Part(merge(pieces), Label.POLE)]


def make_clutter(rng: Generator) -> list[Part]:
    """Return bins, cabinets, dumpsters, benches or sheds, alone or in a row."""
    size = rng.uniform((0.4, 0.4, 0.5), (1.3, 1.1, 1.5) if rng.random() < 0.7 else (4, 2.5, 2.6))
    mesh = block(*size) if rng.random() < 0.8 else make_cylinder(size[1] / 2, size[2])
    xs = np.arange(rng.integers(1, 5) if size[0] < 1.3 else 1) * (size[0] + 0.1)
    return [Part(merge(mesh.placed((x, 0, -0.05), rng.normal(0, 0.1)) for x in xs), Label.OTHER)]


def make_person(rng: Generator) -> list[Part]:
    """Return a coarse standing person."""
    stride = rng.uniform(0, 0.25)
    legs = [make_cylinder(0.08, 0.9).placed((side * stride, side * 0.1, 0)) for side in (-1, 1)]
    torso = make_ellipsoid(rng, (0.32, 0.55, 0.8), 0.03).placed((0, 0, 0.75))
    head = make_ellipsoid(rng, (0.2, 0.18, 0.25), 0.0).placed((0, 0, 1.5))
    return [Part(merge([*legs, torso, head]).scaled(rng.uniform(0.85, 1.1)), Label.PERSON)]


def make_boundary(rng: Generator, length: float) -> list[Part]:
    """Return a hedge, wall, fence or guardrail of `length` m along x."""
    variant, height = rng.random(), rng.uniform(0.6, 2.2)
    if variant < 0.4:
        xs = np.linspace(-length / 2, length / 2, int(length / 0.6) + 2)
        section = np.c_[[-0.5, -0.55, -0.4, 0.4, 0.55, 0.5], [-0.3, 0.5, 1, 1, 0.5, -0.3]]
        grid = np.zeros((len(xs) + 2, len(section), 3))
        grid[..., 0] = np.pad(xs, 1, "edge")[:, None]
        grid[1:-1, :, 1:] = section * (rng.uniform(0.5, 1.6), height)
        return [make_foliage(rng, sheet(grid + rng.normal(0, rng.uniform(0.02, 0.15), grid.shape)))]
    if variant < 0.65:
        wall = block(length, rng.uniform(0.15, 0.5), height + _FOUNDATION)
        return [Part(wall.placed((0, 0, -_FOUNDATION)), Label.FENCE)]
    thickness = rng.uniform(0.05, 0.35)
    post = block(thickness, thickness, height + 0.1 + _FOUNDATION)
    xs = np.linspace(-length / 2, length / 2, int(length / rng.uniform(1.8, 4)) + 2)
    posts = Part(merge(post.placed((x, 0, -_FOUNDATION)) for x in xs), Label.FENCE)
    if variant < 0.9:
        return [posts, Part(block(length, 0.02, height), Label.FENCE, rng.uniform(0.2, 0.9))]
    return [posts, Part(block(length, 0.1, 0.3).placed((0, 0, height - 0.3)), Label.FENCE)]


def make_building(rng: Generator, length: float, depth: float) -> list[Part]:
    """Return a facade of piers and floor bands, and a glass core that forms recessed windows."""
    floor_count, floor_height = rng.integers(1, 5), rng.uniform(2.6, 3.4)
    height, recess, sill = floor_count * floor_height, rng.uniform(0.1, 0.4), rng.uniform(0.7, 1.3)
    band = block(length, depth, floor_height - 1.4)
    facade = [block(length, depth, sill + 2).placed((0, 0, -2))]
    facade += [band.placed((0, 0, sill + 1.4 + z)) for z in np.arange(floor_count) * floor_height]
    for span, thickness, yaw in ((length, depth, 0.0), (depth, length, np.pi / 2)):
        bay_count = max(int(span / rng.uniform(2.2, 6)), 1)
        pier_width = (span - bay_count * rng.uniform(0.8, 2.0)) / (bay_count + 1)
        xs = np.linspace(pier_width - span, span - pier_width, bay_count + 1) / 2
        piers = merge(block(pier_width, thickness, height).placed((x, 0, 0)) for x in xs)
        facade.append(piers.placed((0, 0, 0), yaw))
    for _ in range(rng.integers(0, 4)):
        porch = block(*rng.uniform((0.5, 0.6, 0.3), (4, 3, 3)))
        position = rng.uniform(-0.45, 0.45) * length, rng.choice([-0.5, 0.5]) * depth
        facade.append(porch.placed((*position, choose_random_item(rng, [-0.2, floor_height]))))
    if rng.random() < 0.6:
        roof = meshes.revolve_profile([0.5**0.5, 0.1], [0, rng.uniform(1.5, 4)], sides=4)
        roof = roof.scaled((length + 0.8, depth + 0.8, 1))
        facade.append(roof.placed((0, 0, height + sill - 0.5)))
    core = block(length - 2 * recess, depth - 2 * recess, height)
    return [Part(merge(facade), Label.BUILDING), Part(core, Label.BUILDING, darkness=rng.random())]
