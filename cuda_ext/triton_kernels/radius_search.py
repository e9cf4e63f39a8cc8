"""Nearest points within a radius, from the 27 cells around each center of a sorted grid."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import INF, get_block_rows, load_points

_KEYS = 512
_CENTERS = 2
_CANDIDATES = 1024  # per center; a surface sampled at a quarter of the radius has about 200


def patches(centers: Tensor, points: Tensor, radius: float, count: int) -> Tensor:
    (batch, size, width), center_count = points.shape, centers.shape[1]
    keys = points.new_empty(batch * size, dtype=torch.long)
    grid = (triton.cdiv(len(keys), _KEYS),)
    _encode_points[grid](points, keys, len(keys), size, width, radius, _KEYS)
    out = points.new_zeros(batch * center_count, width + 1, count)
    sizes = len(out), center_count, len(keys), len(keys).bit_length(), width, count
    grid = (triton.cdiv(len(out), _CENTERS),)
    _gather_patches[grid](centers, points, *keys.sort(), out, *sizes, radius, _CANDIDATES, _CENTERS)
    return out


@triton.jit
def _encode_axis(values, radius):
    cells = tl.floor(tl.where(values == values, values / radius, INF))
    return tl.minimum(tl.maximum(cells, -32766.0), 32766.0).to(tl.int64)


@triton.jit
def _encode_cell(clouds, x, y, z, radius):
    key = (clouds.to(tl.int64) << 48) + (_encode_axis(x, radius) << 32)
    return key + (_encode_axis(y, radius) << 16) + _encode_axis(z, radius)


@triton.jit
def _encode_points(points, keys, count, size, width, radius, BLOCK: tl.constexpr):
    rows = get_block_rows(BLOCK)
    x, y, z = load_points(points, rows, count, width)
    tl.store(keys + rows, _encode_cell(rows // size, x, y, z, radius), rows < count)


@triton.jit
def _count_smaller(keys, count, bit_count, bounds):
    """Return how many of the sorted `keys` are below each of `bounds`, by bisection."""
    ranks = tl.zeros(bounds.shape, tl.int32)
    for bit in range(bit_count):
        probes = ranks + (1 << (bit_count - 1 - bit))
        is_smaller = (probes <= count) & (tl.load(keys + probes - 1, probes <= count, 0) < bounds)
        ranks = tl.where(is_smaller, probes, ranks)
    return ranks


@triton.jit
def _gather_patches(
    centers, points, keys, order, out, center_count, cloud_center_count, point_count, bit_count,
    width, count, radius, CANDIDATES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    indices = get_block_rows(BLOCK)[:, None]
    x, y, z = load_points(centers, indices, center_count)
    # The 3x3 columns around a cell, its own first. The cells of a column have consecutive keys.
    columns = tl.arange(0, 16).to(tl.int64)[None, :]
    shifts = (((columns // 3 + 1) % 3 - 1) << 32) + (((columns + 1) % 3 - 1) << 16)
    cells = _encode_cell(indices // cloud_center_count, x, y, z, radius) + shifts
    starts = _count_smaller(keys, point_count, bit_count, cells - 1)
    stops = _count_smaller(keys, point_count, bit_count, cells + 2)

    slots = tl.arange(0, CANDIDATES)[None, :]
    ranks, total = tl.full([BLOCK, CANDIDATES], -1, tl.int32), tl.zeros([BLOCK, 1], tl.int32)
    for column in tl.static_range(9):
        start = tl.sum(tl.where(columns == column, starts, 0), axis=1)[:, None]
        size = tl.sum(tl.where(columns == column, stops, 0), axis=1)[:, None] - start
        ranks = tl.where((slots >= total) & (slots < total + size), start + slots - total, ranks)
        total += size
    rows = tl.load(order + ranks, ranks >= 0, point_count)
    xs, ys, zs = load_points(points, rows, point_count, width)
    xs, ys, zs = (xs - x) / radius, (ys - y) / radius, (zs - z) / radius
    squared = xs * xs + ys * ys + zs * zs

    low, high = tl.zeros([BLOCK, 1], tl.float32), tl.full([BLOCK, 1], 1.0, tl.float32)
    for _ in range(20):
        middle = (low + high) / 2
        is_enough = tl.sum((squared < middle).to(tl.int32), axis=1)[:, None] >= count
        low, high = tl.where(is_enough, low, middle), tl.where(is_enough, middle, high)
    positions = tl.cumsum((squared < high).to(tl.int32), axis=1) - 1
    mask = (squared < high) & (positions < count)
    targets = out + indices * (width + 1) * count + positions
    tl.store(targets, xs, mask)
    tl.store(targets + count, ys, mask)
    tl.store(targets + 2 * count, zs, mask)
    for attribute in range(3, width):
        tl.store(
            targets + attribute * count, tl.load(points + rows * width + attribute, mask), mask
        )
    tl.store(targets + width * count, 1.0, mask)
