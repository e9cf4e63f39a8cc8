"""The local model's steps on each node's K nearest points, which are its members."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_checked_indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops.dispatch import is_cpu_float32, operation
from usip_core.ops.edges import run_differentiably
from usip_core.ops.lazy_torch import Tensor, torch

MEMBER_FEATURE_COUNT = 10


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Return (..., 1) dot products. On a CPU, reducing so short an axis is far slower."""
    (ax, ay, az), (bx, by, bz) = a.split(1, dim=-1), b.split(1, dim=-1)
    return (ax * bx).addcmul_(ay, by).addcmul_(az, bz)


@cuda_ext.define_kernel
def _member_features(points: Tensor, nodes: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    positions, normals, pca = points[members].split(3, dim=2)
    offsets, mean_normal = positions - nodes[:, None], normals.mean(dim=1, keepdim=True)
    weight = 1 / members.shape[1]
    offset_moments, normal_moments = offsets.mT @ offsets * weight, normals.mT @ normals * weight
    columns = [
        (2 * _dot(offsets, offsets).sqrt() - 1.5).clamp(max=6),
        3 * _dot(normals, offsets).clamp(-2, 2),
        4 * _dot(offsets, mean_normal).clamp(-2, 2),
        2 * _dot(normals, mean_normal) - 1,
        (6 * _dot(offsets, offsets.mean(dim=1, keepdim=True))).tanh(),
        (_dot(offsets @ offset_moments, offsets) + 0.02).log() / 2 + 1,
        3 * _dot(normals @ normal_moments, normals) - 0.5,
    ]
    return torch.cat([offsets, normals], dim=2), torch.cat([*columns, pca], dim=2)


@operation(_member_features)
def describe_members(points: Floats, nodes: Floats, members: Indices) -> tuple[Floats, Floats]:
    """Return the (M, K, 6) offsets and normals of `members`, and (M, K, 10) rotation invariants.

    (N, 9) `points` holds positions, normals and three invariants, which are passed on.
    """
    members = as_checked_indices(members, len(nodes), len(points))
    geometry = np.empty((*members.shape, 6), np.float32)
    features = np.empty((*members.shape, MEMBER_FEATURE_COUNT), np.float32)
    _describe_members(as_float32(points), as_float32(nodes), members, geometry, features)
    # NumPy vectorizes these two functions, and numba does not.
    features[..., 4], features[..., 5] = np.tanh(features[..., 4]), np.log(features[..., 5]) / 2 + 1
    return geometry, features


@cuda_ext.define_kernel
def _corners(geometry: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    offsets, normals = geometry.split(3, dim=2)
    plane_weights, point_weights = weights.split(1, dim=2)
    weighted_normals = 20 * plane_weights * normals
    hessian = weighted_normals.mT @ normals
    right_side = (weighted_normals * _dot(normals, offsets) + point_weights * offsets).sum(dim=1)
    a, b, c = (hessian + torch.eye(3, device=hessian.device)).unbind(dim=1)
    # Unlike a linear solver, the adjugate never synchronizes with the host.
    adjugate = torch.stack([b.cross(c, dim=1), c.cross(a, dim=1), a.cross(b, dim=1)], dim=1)
    determinant = _dot(a, adjugate[:, 0])
    shift = _dot(adjugate, right_side[:, None])[..., 0] / determinant
    traces = [matrix.diagonal(0, 1, 2).sum(dim=1, keepdim=True) for matrix in (hessian, adjugate)]
    residual = (plane_weights * _dot(normals, offsets - shift[:, None]).square()).sum(dim=1)
    conditioning = [determinant, traces[0] + 1, traces[1], residual + 1e-4]
    return shift, torch.cat(conditioning, dim=1).log().detach() / 3


def solve_corners(geometry: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return (M, 3) Förstner corners as offsets, and (M, 4) conditioning features. Differentiable.

    A corner minimizes the distances to the members' tangent planes and, weakly, to the members.
    (M, K, 2) `weights` are of those two terms, and `geometry` is from `describe_members`.
    """
    if not all(map(is_cpu_float32, (geometry, weights))):
        return run_differentiably(_corners, geometry, weights)
    shifts, conditioning = (np.empty((geometry.shape[0], n), np.float32) for n in (3, 4))
    _solve_corners(as_float32(geometry.numpy()), as_float32(weights.numpy()), shifts, conditioning)
    return torch.from_numpy(shifts), torch.from_numpy(np.log(conditioning) / 3)


@subroutine
def _load_vector(rows: Floats, row: int, column: int) -> tuple[float, float, float]:
    return rows[row, column], rows[row, column + 1], rows[row, column + 2]


@subroutine
def _write_moments(rows: Floats, column: int, moments: Floats) -> tuple[float, float, float]:
    """Write each vector's mean squared dot product with all K, and return their mean."""
    sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
    for k in range(len(rows)):
        x, y, z = _load_vector(rows, k, column)
        sx, sy, sz, xx, yy, zz = sx + x, sy + y, sz + z, xx + x * x, yy + y * y, zz + z * z
        xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
    weight = 1 / len(rows)
    for k in range(len(rows)):
        x, y, z = _load_vector(rows, k, column)
        products = 2 * (x * y * xy + x * z * xz + y * z * yz)
        moments[k] = (x * x * xx + y * y * yy + z * z * zz + products) * weight
    return sx * weight, sy * weight, sz * weight


@kernel
def _describe_members(
    points: Floats, nodes: Floats, members: Indices, geometry: Floats, features: Floats
) -> None:
    for i in range(len(nodes)):
        rows, outputs = geometry[i], features[i]
        for k, j in enumerate(members[i]):
            for axis in range(3):
                rows[k, axis] = points[j, axis] - nodes[i, axis]
                rows[k, 3 + axis], outputs[k, 7 + axis] = points[j, 3 + axis], points[j, 6 + axis]
        mx, my, mz = _write_moments(rows, 0, outputs[:, 5])
        ma, mb, mc = _write_moments(rows, 3, outputs[:, 6])
        for k in range(len(rows)):
            (x, y, z), (a, b, c) = _load_vector(rows, k, 0), _load_vector(rows, k, 3)
            outputs[k, 0] = min(2 * math.sqrt(x * x + y * y + z * z) - 1.5, 6.0)
            outputs[k, 1] = 3 * min(max(a * x + b * y + c * z, -2.0), 2.0)
            outputs[k, 2] = 4 * min(max(ma * x + mb * y + mc * z, -2.0), 2.0)
            outputs[k, 3] = 2 * (ma * a + mb * b + mc * c) - 1
            outputs[k, 4] = 6 * (mx * x + my * y + mz * z)
            outputs[k, 5], outputs[k, 6] = outputs[k, 5] + 0.02, 3 * outputs[k, 6] - 0.5


@kernel
def _solve_corners(geometry: Floats, weights: Floats, shifts: Floats, conditioning: Floats) -> None:
    for i in range(len(geometry)):
        rows, xx, yy, zz = geometry[i], 1.0, 1.0, 1.0
        xy = xz = yz = rx = ry = rz = residual = 0.0
        for k in range(len(rows)):
            (x, y, z), (a, b, c) = _load_vector(rows, k, 0), _load_vector(rows, k, 3)
            plane, point = 20.0 * weights[i, k, 0], weights[i, k, 1]
            u, v, w, distance = plane * a, plane * b, plane * c, a * x + b * y + c * z
            xx, yy, zz = xx + u * a, yy + v * b, zz + w * c
            xy, xz, yz = xy + u * b, xz + u * c, yz + v * c
            rx, ry = rx + u * distance + point * x, ry + v * distance + point * y
            rz += w * distance + point * z
        # The adjugate of the symmetric matrix.
        ax, ay, az = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
        axy, axz, ayz = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
        determinant = xx * ax + xy * axy + xz * axz
        shifts[i, 0] = sx = (ax * rx + axy * ry + axz * rz) / determinant
        shifts[i, 1] = sy = (axy * rx + ay * ry + ayz * rz) / determinant
        shifts[i, 2] = sz = (axz * rx + ayz * ry + az * rz) / determinant
        for k in range(len(rows)):
            (x, y, z), (a, b, c) = _load_vector(rows, k, 0), _load_vector(rows, k, 3)
            residual += weights[i, k, 0] * (a * (x - sx) + b * (y - sy) + c * (z - sz)) ** 2
        conditioning[i, 0], conditioning[i, 1] = determinant, xx + yy + zz - 2
        conditioning[i, 2], conditioning[i, 3] = ax + ay + az, residual + 1e-4
