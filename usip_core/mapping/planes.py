"""The planar surfaces of a cloud, by region growing."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from usip_core import ops
from usip_core.arrays import Floats, Indices
from usip_core.mapping.config import PLANES

_NEIGHBOR_COUNT = 10
_REFIT_COUNT = 3


class Planes(NamedTuple):
    normals: Floats  # (P, 3) unit vectors that face the origin
    covariances: Floats  # (P, 3, 3) of the normals, in rad²
    point_counts: Floats  # (P,) of the inliers


def extract_planes(points: Floats, voxel_size: float) -> Planes:
    """Return the planes of (N, 3) points in m, which are downsampled to `voxel_size` m."""
    points, labels = _segment_points(points, voxel_size)
    count, weights = labels.max(initial=-1) + 1, np.ones(len(points))
    membership = sparse.csr_array((weights, (labels, np.arange(len(points)))), (count, len(points)))
    for _ in range(_REFIT_COUNT):
        totals = membership @ weights
        centers = membership @ (weights[:, None] * points) / totals[:, None]
        offsets = points - centers[labels]
        products = (weights[:, None] * offsets)[:, :, None] * offsets[:, None]
        moments = (membership @ products.reshape(-1, 9) / totals[:, None]).reshape(-1, 3, 3)
        variances, axes = np.linalg.eigh(moments)
        residuals = (offsets * axes[labels, :, 0]).sum(axis=1)
        weights = 1 / (1 + (residuals / (PLANES.residual_scale * voxel_size)) ** 2) ** 2
    normals = axes[..., 0] * np.where((axes[..., 0] * centers).sum(axis=1) > 0, -1, 1)[:, None]
    # More points do not average out a surface's own unevenness.
    offset_variances = variances[:, :1] * (1 / totals[:, None] + PLANES.correlated_fraction)
    offset_variances += PLANES.unevenness**2
    slope_variances = offset_variances / variances[:, 1:].clip(1e-9)
    covariances = axes[..., 1:] * slope_variances[:, None] @ axes[..., 1:].transpose(0, 2, 1)
    return Planes(normals, covariances, totals)


def _segment_points(points: Floats, voxel_size: float) -> tuple[Floats, Indices]:
    """Return the (M, 3) points that lie in large planar regions, and their (M,) region indices."""
    if len(points) < PLANES.min_point_count:
        return np.zeros((0, 3)), np.zeros(0, int)
    neighbors = ops.find_k_nearest(points, points, _NEIGHBOR_COUNT)
    normals, variances = ops.compute_local_pca(points, neighbors)
    thickness, width, _ = np.sqrt(variances.T) / voxel_size
    is_planar = (thickness < PLANES.max_thickness) & (width > PLANES.min_width)
    rows = np.flatnonzero(is_planar)
    neighbors, row_normals = neighbors[rows], normals[rows, :, None]
    distances = ((points[neighbors] - points[rows, None]) @ row_normals)[..., 0]
    is_linked = is_planar[neighbors] & (np.abs(distances) < PLANES.max_distance * voxel_size)
    is_linked &= np.abs((normals[neighbors] @ row_normals)[..., 0]) > PLANES.min_normal_cosine
    ends = rows[is_linked.nonzero()[0]], neighbors[is_linked]
    links = sparse.csr_array((np.ones(len(ends[0])), ends), (len(points), len(points)))
    labels = csgraph.connected_components(links, directed=False)[1]
    is_member = np.bincount(labels)[labels] >= PLANES.min_point_count
    return points[is_member].astype(float), np.unique(labels[is_member], return_inverse=True)[1]
