"""Procedural cars, and the body size and windows of any vehicle mesh."""

import numpy as np

from usip_core.arrays import Floats, choose_random_item
from usip_core.simulation.config import THRESHOLDS
from usip_core.simulation.meshes import Mesh, make_wheel, merge, sheet

# The side profile from rear to front, in fractions of length and of height, and the size in m.
_BODY_STYLES = {
    "sedan": (
        [0, 0.03, 0.14, 0.3, 0.55, 0.73, 0.95, 1],
        [0.5, 0.7, 0.73, 0.98, 1, 0.68, 0.54, 0.4],
        (4.6, 1.8, 1.44),
    ),
    "hatchback": (
        [0, 0.03, 0.13, 0.3, 0.55, 0.76, 0.95, 1],
        [0.45, 0.68, 0.95, 1, 0.99, 0.67, 0.53, 0.38],
        (3.95, 1.72, 1.48),
    ),
    "wagon": (
        [0, 0.02, 0.1, 0.3, 0.57, 0.74, 0.96, 1],
        [0.45, 0.68, 0.96, 1, 0.99, 0.68, 0.56, 0.4],
        (4.55, 1.82, 1.58),
    ),
    "van": (
        [0, 0.01, 0.04, 0.3, 0.7, 0.85, 0.97, 1],
        [0.4, 0.8, 0.99, 1, 0.99, 0.6, 0.48, 0.32],
        (5.0, 1.92, 2.0),
    ),
}
_MEAN_WIDTH = 1.76  # m


def procedural_car(rng: np.random.Generator) -> Mesh:
    """Return a random car that faces +x, is centered in x and y, and stands on z = 0."""
    style = choose_random_item(rng, list(_BODY_STYLES.values()), [0.25, 0.35, 0.3, 0.1])
    profile_x, profile_z, nominal_size = style
    length, width, height = np.array(nominal_size) * rng.uniform(0.94, 1.06, 3)
    stations = np.r_[0, (1 - np.cos(np.linspace(0, np.pi, 26))) / 2, 1]
    top = np.interp(stations, profile_x, profile_z + rng.normal(0, 0.015, len(profile_z))) * height
    beltline = np.minimum(top, min(0.64 * height, 1.15))
    side = width / 2 * (1 - 0.3 * np.abs(2 * stations - 1) ** 8)
    side[[0, -1]] = 0
    roof = side * (0.92 - 0.2 * (top - beltline) / (top - beltline).max())
    floor = np.full_like(top, rng.uniform(0.17, 0.28))
    ys = np.stack([0 * side, 0.93 * side, side, 0.96 * side, roof, 0.7 * roof, 0 * side], axis=1)
    zs = np.stack([floor, floor, 0.7 * beltline, beltline - 0.06, top - 0.05, top, top], axis=1)
    xs = np.broadcast_to((stations[:, None] - 0.5) * length, ys.shape)
    return _assemble_car(sheet(np.stack([xs, ys, zs], axis=-1)), rng)


def fit_car_mesh(cloud: Floats, rng: np.random.Generator) -> Mesh | None:
    """Return a closed hull around an (N, 3) ShapeNet car, whose points include its interior.

    The cloud has no unit and is scaled to a mean width; None if its size is then implausible.
    """
    x, z, y = cloud[:, 0], cloud[:, 1] - cloud[:, 1].min(), np.abs(cloud[:, 2])
    scale = _MEAN_WIDTH / 2 / np.quantile(y, 0.98)
    x, z, y = (x - (x.min() + x.max()) / 2) * scale, z * scale, y * scale
    length, height = np.ptp(x), np.quantile(z, 0.995)
    min_size, max_size = np.transpose([THRESHOLDS.car_length_range, THRESHOLDS.car_height_range])
    if not ((min_size < (length, height)) & (max_size > (length, height))).all():
        return None
    section = np.c_[y.clip(max=_MEAN_WIDTH / 2), z.clip(rng.uniform(0.17, 0.28), height)]
    angles = np.radians([-75, -35, -8, 8, 25, 45, 70, 85])
    extents = section @ np.array([np.cos(angles), np.sin(angles)])
    stations = -np.cos(np.linspace(0.15, np.pi - 0.15, 22)) * length / 2
    grid = np.zeros((len(stations) + 2, len(angles) + 2, 3))
    for row, station in zip(grid[1:-1], stations, strict=True):
        slab = np.argsort(np.abs(x - station))[: len(x) // 24]
        slab = slab[np.abs(x[slab] - station) <= max(0.08, abs(x[slab[8]] - station))]
        row[:, 0], row[1:-1, 1:] = station, section[slab[extents[slab].argmax(axis=0)]]
        row[[0, -1], 2] = row[[1, -2], 2]
    grid[[0, -1]] = grid[[1, -2]] * (1, 0, 1)
    return _assemble_car(sheet(grid), rng)


def _assemble_car(left_body: Mesh, rng: np.random.Generator) -> Mesh:
    length, half_width, _ = left_body.size
    radius = rng.uniform(0.29, 0.35)
    positions = [(x * length, half_width - 0.2, radius) for x in (-0.3, 0.31)]
    left_half = merge([left_body, *map(make_wheel(radius, 0.2).placed, positions)])
    return merge([left_half, left_half.scaled((1, -1, 1))])


def measure_body_size(vehicle: Mesh) -> Floats:
    """Return (3,) length, width and height without the mirrors, as boxes are labeled."""
    length, _, height = vehicle.size
    lower_half = vehicle.vertices[vehicle.vertices[:, 2] < 0.5 * height]
    return np.array([length, np.ptp(lower_half[:, 1]), height])


def find_window_faces(vehicle: Mesh, label: str = "car") -> Floats:
    """Return (F,) 1 for glass, the steep faces between beltline and roof, and 0 for the rest."""
    a, b, c = vehicle.vertices[vehicle.faces].transpose(1, 0, 2)
    normals, height = np.cross(b - a, c - a), vehicle.size[2]
    is_steep = np.abs(normals[:, 2]) < 0.93 * np.linalg.norm(normals, axis=1)
    relative_z = (a + b + c)[:, 2] / 3 / height
    if label == "bus":
        return (is_steep & (relative_z > 0.5) & (relative_z < 0.85)).astype(np.float32)
    return (is_steep & (relative_z > 0.68) & (relative_z < 0.94) & (height < 2.2)).astype("f4")
