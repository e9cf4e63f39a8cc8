"""Procedural single objects for the training of completion. Each faces +x, with z up."""

import numpy as np
from numpy.random import Generator

from usip_core.arrays import Floats, choose_random_item
from usip_core.simulation import cars, figures, furniture, meshes
from usip_core.simulation.meshes import Mesh, merge

_SIDE_COUNT = 32
_FACING_X = -np.pi / 2  # the yaw that rotates furniture, whose back is toward -y


def _sweep_profile(radii: Floats, heights: Floats, size: Floats, squareness: float) -> Mesh:
    """Sweep a superellipse along z: a circle at `squareness` 2, and a rounded square at 20."""
    mesh = meshes.revolve_profile(radii, heights, _SIDE_COUNT)
    xy = mesh.vertices[:, :2]
    norms = (np.abs(xy) ** squareness).sum(axis=1) ** (1 / squareness)
    gains = np.hypot(*xy.T) / np.maximum(norms, 1e-9)
    return Mesh(np.c_[xy * gains[:, None], mesh.vertices[:, 2]], mesh.faces).scaled(size)


def _make_solid(rng: Generator, size: Floats) -> Mesh:
    """Return a cuboid, or a solid of (3,) `size` whose edges are rounded."""
    if rng.random() < 0.35:
        return meshes.block(*size)
    latitudes, exponent = np.linspace(0, np.pi, 12), 2 / rng.uniform(2, 10)
    radii, heights = np.abs(np.sin(latitudes)) ** exponent, -np.cos(latitudes)
    heights = np.sign(heights) * np.abs(heights) ** exponent
    return _sweep_profile(radii / 2, (1 + heights) / 2, size, choose_random_item(rng, [2, 4, 12]))


def _make_wheel_pair(radius: float, width: float, x: float, track: float) -> Mesh:
    wheel = meshes.make_wheel(radius, width)
    return merge(wheel.placed((x, side * track / 2 - width / 2, radius)) for side in (-1, 1))


def make_box(rng: Generator) -> Mesh:
    """Return a carton, a cabinet or a cushion."""
    return _make_solid(rng, np.exp(rng.uniform(-1.5, 0, 3)))


def make_bin(rng: Generator) -> Mesh:
    """Return a round or rectangular bin, bucket or crate, which may have a lid and wheels."""
    squareness = choose_random_item(rng, [2, 2, 4, 8, 20])
    aspect = rng.uniform(0.6, 1.5) if squareness > 2 else 1.0
    size = np.array([aspect, 1, np.exp(rng.uniform(-0.7, 0.9))])
    base, rim, rim_z = rng.uniform((0.34, 0.5, 0.88), (0.5, 0.56, 0.99))
    radii, heights = [0, base, 0.5, rim, rim], [0, 0, rim_z, rim_z, 1]
    if rng.random() < 0.5:
        dome = rng.uniform(0, 0.2) * (rng.random() < 0.5)
        radii, heights = radii + [0.35, 0], heights + [1 + 0.7 * dome, 1 + dome]
    pieces = [_sweep_profile(np.array(radii), np.array(heights), size, squareness)]
    if squareness > 2 and rng.random() < 0.2:
        pieces.append(_make_wheel_pair(rng.uniform(0.1, 0.2), 0.08, -base * aspect, 2 * base + 0.1))
    return merge(pieces)


def make_vessel(rng: Generator) -> Mesh:
    """Return a bottle, vase, bowl, can or mug."""
    heights = np.linspace(0, 1, 16)
    if rng.random() < 0.4:
        shoulder, neck_length, neck = rng.uniform((0.4, 0.05, 0.12), (0.8, 0.3, 0.4))
        radii = np.interp(heights, [shoulder, shoulder + neck_length], [0.5, neck])
        height = rng.uniform(1.3, 4)
    else:
        coefficients = np.r_[1, rng.normal(0, 0.16, 3) * rng.random()]
        radii = 0.5 * np.polynomial.chebyshev.chebval(2 * heights - 1, coefficients).clip(0.2)
        height = np.exp(rng.uniform(-1.1, 1))
    if rng.random() < 0.5:
        radii, heights = np.r_[radii, 0], np.r_[heights, 1]
    size = np.array([rng.uniform(0.5, 1) if rng.random() < 0.2 else 1, 1, height])
    pieces = [_sweep_profile(np.r_[0, radii], np.r_[0, heights], size, 2)]
    if rng.random() < 0.2:
        angles, radius = np.linspace(0, 2 * np.pi, 7), rng.uniform(0.15, 0.3) * min(height, 1.3)
        ring = meshes.revolve_profile(radius + 0.04 * np.cos(angles), 0.06 * np.sin(angles), 16)
        center = -radii[8] * size[0] - 0.7 * radius, 0, height / 2
        pieces.append(Mesh(ring.vertices[:, [0, 2, 1]], ring.faces).placed(center))
    return merge(pieces)


def make_sofa(rng: Generator) -> Mesh:
    """Return a sofa or an armchair with rounded cushions."""
    width = rng.uniform(0.6, 1.0) if rng.random() < 0.5 else rng.uniform(1.2, 2.4)
    depth, seat_z, back_z, thickness = rng.uniform((0.6, 0.35, 0.65, 0.1), (1.0, 0.5, 1.1, 0.3))
    lift = rng.uniform(0, 0.25) * (rng.random() < 0.6)
    back = _make_solid(rng, np.array([thickness, width, back_z - lift]))
    lean = np.outer(back.vertices[:, 2], (-rng.uniform(0, 0.25), 0, 0))
    seat = _make_solid(rng, np.array([depth, width, seat_z - lift]))
    pieces = [seat, Mesh(back.vertices + lean, back.faces).placed((-0.4 * depth, 0, 0))]
    if rng.random() < 0.8:
        arm = _make_solid(rng, np.array([depth, thickness, seat_z + rng.uniform(0.1, 0.3) - lift]))
        pieces += [arm.placed((0, side * width / 2, 0)) for side in (-1, 1)]
    corners = np.array([(1, 1, 0), (1, -1, 0), (-1, 1, 0), (-1, -1, 0)]) * (depth, width, 0)
    legs = meshes.make_blocks(0.42 * corners, (0.05, 0.05, lift + 0.02))
    return merge([merge(pieces).placed((0, 0, lift)), legs])


def make_assembly(rng: Generator) -> Mesh:
    """Return random connected solids with left-right symmetry, like an appliance or a toy."""
    size = np.exp(rng.uniform(-1.2, 0, 3))
    pieces = [_make_solid(rng, size)]
    for _ in range(rng.integers(1, 7)):
        anchor = rng.choice(choose_random_item(rng, pieces).vertices)
        piece = _make_solid(rng, np.exp(rng.uniform(-2.8, -0.3, 3)))
        pitch = rng.normal(0, 0.6) * (rng.random() < 0.4)
        cos, sin = np.cos(pitch), np.sin(pitch)
        vertices = piece.vertices - (0, 0, piece.size[2] * rng.random())
        piece = Mesh(vertices @ [[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]], piece.faces)
        piece = piece.placed(anchor * (1, rng.random() < 0.5, 1))
        pieces += [piece, piece.scaled((1, -1, 1))]
    return merge(pieces)


_FACTORIES: tuple[furniture.MeshFactory, ...] = (
    *3 * (make_box, make_bin, make_vessel, make_sofa),
    *6 * (make_assembly,),
    lambda rng: furniture.make_cabinet(rng).placed((0, 0, 0), _FACING_X),
    lambda rng: furniture.make_shelves(rng).placed((0, 0, 0), _FACING_X),
    lambda rng: meshes.make_ellipsoid(rng, rng.uniform(0.4, 1, 3), rng.uniform(0, 0.12)),
    lambda rng: choose_random_item(
        rng, [figures.make_bicycle, figures.make_scooter, figures.make_stroller]
    )(rng),
    lambda rng: choose_random_item(rng, [figures.walker, cars.procedural_car])(rng),
)


def make_object(rng: Generator) -> Mesh:
    """Return an object of a random category, in an arbitrary unit."""
    return choose_random_item(rng, _FACTORIES)(rng)
