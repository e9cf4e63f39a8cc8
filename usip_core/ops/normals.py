"""Surface normals by principal component analysis (PCA) of local neighborhoods."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_checked_indices, as_float32
from usip_core.jit import kernel
from usip_core.ops.dispatch import operation
from usip_core.ops.lazy_torch import Tensor, torch
from usip_core.ops.neighbors import find_k_nearest

_EPSILON = 1e-30


@cuda_ext.define_kernel
def _local_pca(points: Tensor, neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """Use the closed form, since torch's eigh synchronizes with the host."""
    patches = points[neighbors].double() - points[:, None]
    patches -= patches.mean(dim=1, keepdim=True)
    covariance = patches.mT @ patches / neighbors.shape[1]
    identity = torch.eye(3, device=points.device)
    mean = covariance.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None]
    traceless = covariance - mean * identity
    scale = (traceless.square().sum(dim=(1, 2), keepdim=True) / 6 + _EPSILON).sqrt()
    a, b, c = (traceless / scale).unbind(dim=1)
    angle = ((a * b.cross(c, dim=1)).sum(dim=1, keepdim=True) / 2).clamp(-1, 1).acos() / 3
    phases = torch.arange(1, 4, device=points.device, dtype=torch.double) * (2 * math.pi / 3)
    variances = mean[:, 0] + 2 * scale[:, 0] * (angle + phases).cos()
    rows = (covariance - variances[:, :1, None] * identity) / scale
    crosses = rows.cross(rows.roll(-1, dims=1), dim=2)
    lengths, longest = crosses.norm(dim=2, keepdim=True).nan_to_num().max(dim=1, keepdim=True)
    normals = (crosses.take_along_dim(longest, dim=1) / (lengths + _EPSILON))[:, 0].float()
    normals = normals.where((normals * points).sum(dim=1, keepdim=True) <= 0, -normals)
    return normals, variances.clamp(min=0).float()


@operation(_local_pca)
def compute_local_pca(points: Floats, neighbors: Indices) -> tuple[Floats, Floats]:
    """Return (N, 3) unit normals facing the origin and (N, 3) ascending principal variances.

    `neighbors` is (N, K). The normal of a degenerate neighborhood may be zero.
    """
    neighbors = as_checked_indices(neighbors, len(points), len(points))
    return compute_patch_pca(points, points, neighbors)


def compute_patch_pca(points: Floats, centers: Floats, neighbors: Indices) -> tuple[Floats, Floats]:
    """Return `compute_local_pca` on a CPU, for (M, 3) `centers` with valid (M, K) `neighbors`."""
    normals, variances = np.zeros((2, len(centers), 3), np.float32)
    points, centers = as_float32(points), as_float32(centers)
    _solve_pca(points, centers, neighbors, np.empty((3, 3)), normals, variances)
    return normals, variances


def estimate_normals_and_curvature(points: Tensor, k: int = 10) -> tuple[Tensor, Tensor]:
    """Return (N, 3) normals and (N,) curvatures in [0, 1/3], from `k` nearest neighbors."""
    normals, variances = compute_local_pca(points, find_k_nearest(points, points, k))
    return normals, variances[:, 0] / (variances.sum(dim=1) + 1e-13)


@kernel
def _solve_pca(
    points: Floats,
    centers: Floats,
    neighbors: Indices,
    rows: Floats,
    normals: Floats,
    variances: Floats,
) -> None:
    """`rows` is scratch space for one 3x3 matrix."""
    weight = 1 / neighbors.shape[1]
    for i in range(len(centers)):
        sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
        for j in neighbors[i]:
            x = np.float64(points[j, 0] - centers[i, 0])
            y = np.float64(points[j, 1] - centers[i, 1])
            z = np.float64(points[j, 2] - centers[i, 2])
            sx, sy, sz, xx, yy, zz = sx + x, sy + y, sz + z, xx + x * x, yy + y * y, zz + z * z
            xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
        xx, yy, zz = xx - sx * sx * weight, yy - sy * sy * weight, zz - sz * sz * weight
        xy, xz, yz = xy - sx * sy * weight, xz - sx * sz * weight, yz - sy * sz * weight
        mean = (xx + yy + zz) / 3
        xx, yy, zz = xx - mean, yy - mean, zz - mean
        scale = math.sqrt((xx**2 + yy**2 + zz**2 + 2 * (xy**2 + xz**2 + yz**2)) / 6 + _EPSILON)
        determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        angle = math.acos(min(max(determinant / scale**3 / 2, -1.0), 1.0)) / 3
        low, high = 2 * scale * math.cos(angle + 2 * math.pi / 3), 2 * scale * math.cos(angle)
        for axis, eigenvalue in enumerate((low, -low - high, high)):
            variances[i, axis] = max(mean + eigenvalue, 0.0) * weight
        rows[0, 0], rows[1, 1], rows[2, 2] = xx - low, yy - low, zz - low
        rows[0, 1] = rows[1, 0] = xy
        rows[0, 2] = rows[2, 0] = xz
        rows[1, 2] = rows[2, 1] = yz
        max_length = 0.0
        for a in range(3):
            b = (a + 1) % 3
            x = rows[a, 1] * rows[b, 2] - rows[a, 2] * rows[b, 1]
            y = rows[a, 2] * rows[b, 0] - rows[a, 0] * rows[b, 2]
            z = rows[a, 0] * rows[b, 1] - rows[a, 1] * rows[b, 0]
            length = np.sqrt(x * x + y * y + z * z)
            if length > max_length:
                is_outward = x * centers[i, 0] + y * centers[i, 1] + z * centers[i, 2] > 0
                max_length, factor = length, (-1 if is_outward else 1) / length
                normals[i, 0], normals[i, 1], normals[i, 2] = x * factor, y * factor, z * factor
