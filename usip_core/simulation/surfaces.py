"""Point samples of a vehicle's outer surface."""

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.simulation.cars import measure_body_size
from usip_core.simulation.meshes import Mesh
from usip_core.simulation.scanner import RayCaster

_RAYS_PER_POINT = 8


def sample_outer_surface(mesh: Mesh, count: int, left_only: bool = False) -> Floats:
    """Return (count, 3) evenly spread points in the unit box, without interior and underside."""
    rng = np.random.default_rng(0)
    low, size = mesh.vertices.min(axis=0), mesh.size
    directions = rng.normal(size=(_RAYS_PER_POINT * count, 3))
    directions[:, 2] = -0.6 * np.abs(directions[:, 2])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    origins = low + size * rng.random(directions.shape) - directions * np.linalg.norm(size)
    ranges, _ = RayCaster(mesh).cast_rays(origins, directions)
    is_hit = np.isfinite(ranges)
    points = origins[is_hit] + directions[is_hit] * ranges[is_hit, None]
    if left_only:
        points[:, 1] = np.abs(points[:, 1])
    indices = np.resize(ops.sample_farthest_points(points, count), count)
    return (points[indices] / measure_body_size(mesh) - (0, 0, 0.5)).astype(np.float32)
