"""Principal components of neighborhoods, in closed form."""

import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import get_block_rows, load_points, store_points

_BLOCK = 128


def local_pca(points: Tensor, neighbors: Tensor) -> tuple[Tensor, Tensor]:
    points, grid = points.float().contiguous(), (triton.cdiv(len(points), _BLOCK),)
    outputs = points.new_empty(len(points), 3), points.new_empty(len(points), 3)
    _solve_pca[grid](
        points, neighbors.contiguous(), *outputs, *points.shape, neighbors.shape[1], _BLOCK
    )
    return outputs


@triton.jit
def _compute_third_cosine(cosine):
    """Return cos(acos(cosine) / 3). It is 1/2 + t, where t²(6 + 4t) = 1 + cosine."""
    offset = cosine * 0 + 0.25
    for _ in range(14):  # each step gains at least three bits
        offset = tl.sqrt((1 + cosine) / (6 + 4 * offset))
    return tl.minimum(offset + 0.5, 1.0)


@triton.jit
def _select_longer(ax, ay, az, bx, by, bz):
    is_longer = bx * bx + by * by + bz * bz > ax * ax + ay * ay + az * az
    return tl.where(is_longer, bx, ax), tl.where(is_longer, by, ay), tl.where(is_longer, bz, az)


@triton.jit
def _solve_pca(points, neighbors, normals, variances, count, width, k, BLOCK: tl.constexpr):
    rows, zero = get_block_rows(BLOCK), tl.zeros([BLOCK], tl.float64)
    px, py, pz = load_points(points, rows, count, width)
    sx, sy, sz, xx, yy, zz, xy, xz, yz = zero, zero, zero, zero, zero, zero, zero, zero, zero
    for slot in range(k):
        neighbor = tl.load(neighbors + rows * k + slot, rows < count, 0)
        qx, qy, qz = load_points(points, neighbor, count, width)
        x, y, z = (qx - px).to(tl.float64), (qy - py).to(tl.float64), (qz - pz).to(tl.float64)
        sx, sy, sz, xx, yy, zz = sx + x, sy + y, sz + z, xx + x * x, yy + y * y, zz + z * z
        xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
    xx, yy, zz = xx - sx * sx / k, yy - sy * sy / k, zz - sz * sz / k
    xy, xz, yz = xy - sx * sy / k, xz - sx * sz / k, yz - sy * sz / k
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    scale = tl.sqrt((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6 + 1e-30)
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    cosine = tl.minimum(tl.maximum(determinant / (2 * scale * scale * scale), -1.0), 1.0)
    cosine = _compute_third_cosine(cosine)
    low, high = -scale * (cosine + tl.sqrt(3 - 3 * cosine * cosine)), 2 * scale * cosine
    minor, median, major = (mean + low) / k, (mean - low - high) / k, (mean + high) / k
    minor, median = tl.where(minor < 0, 0.0, minor), tl.where(median < 0, 0.0, median)
    store_points(variances, rows, minor, median, major, rows < count)

    # The normal is the longest cross product of two rows of the covariance minus its eigenvalue.
    xx, yy, zz = xx - low, yy - low, zz - low
    a, b, c = xy * yz - xz * yy, xz * xy - xx * yz, yz * xz - xy * zz
    nx, ny, nz = _select_longer(a, b, xx * yy - xy * xy, yy * zz - yz * yz, c, a)
    nx, ny, nz = _select_longer(nx, ny, nz, c, zz * xx - xz * xz, b)
    length = tl.sqrt(nx * nx + ny * ny + nz * nz)
    factor = tl.where(
        length > 0, tl.where(nx * px + ny * py + nz * pz > 0, -1.0, 1.0) / length, 0.0
    )
    store_points(normals, rows, nx * factor, ny * factor, nz * factor, rows < count)
