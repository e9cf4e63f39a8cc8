"""Writes completed shapes as a triangle mesh, through Open3D."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.completion.result import CompletedShape
from usip_core.errors import InputError
from usip_core.geometry import compute_bounding_sphere
from usip_core.io.atomic import open_atomic_output
from usip_core.visualization import palette

_VOXEL_SIZE = 0.025  # radii of the object
_ALPHA_SPACINGS = 4.0  # a wider gap, in point spacings, stays open
_JITTER = 1e-3  # radii; coplanar points have no tetrahedra


def write_mesh(
    path: Path, points: Floats, shapes: Sequence[CompletedShape], overwrite: bool
) -> int:
    """Write the alpha shape of each of `shapes` of (N, 3) `points`; return the triangle count."""
    import open3d

    mesh = open3d.geometry.TriangleMesh()
    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        for shape in shapes:
            mesh += _build_mesh(points[shape.indices], shape.generated)
        if not mesh.has_triangles():
            raise InputError(f"{path}: the points are too few or too sparse for a mesh")
        with open_atomic_output(path, overwrite) as temporary_path:
            if not open3d.io.write_triangle_mesh(temporary_path, mesh.compute_triangle_normals()):
                raise InputError(f"{path}: Open3D could not write the mesh")
    return len(mesh.triangles)


def _build_mesh(measured: Floats, generated: Floats) -> Any:
    """Return a mesh whose vertices are input points, colored by whether they were measured."""
    import open3d

    points = np.concatenate([measured, generated], dtype=np.float64)
    center, radius = compute_bounding_sphere(points)
    points = (points - center) / radius
    rows = ops.sample_voxels(points, _VOXEL_SIZE)
    if len(rows) < 5:
        return open3d.geometry.TriangleMesh()
    points = points[rows] + np.random.default_rng(0).uniform(-_JITTER, _JITTER, (len(rows), 3))
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    colors = np.where((rows < len(measured))[:, None], palette.MEASURED, palette.GENERATED)
    cloud.colors = open3d.utility.Vector3dVector(colors)
    spacing = max(np.percentile(cloud.compute_nearest_neighbor_distance(), 75), _VOXEL_SIZE)
    mesh = open3d.geometry.TriangleMesh.create_from_point_cloud_alpha_shape(
        cloud, _ALPHA_SPACINGS * spacing
    )
    return mesh.scale(radius.item(), np.zeros(3)).translate(center[0])
