"""Nearest neighbors within a radius, by a grid whose cells are as wide as that radius."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops.dispatch import as_contiguous_float32, operation
from usip_core.ops.lazy_torch import Tensor, torch

_AXIS_BITS = 16
_AXIS_LIMIT = (1 << (_AXIS_BITS - 1)) - 2
# The 27 cells around any cell get distinct buckets in a table of 2,048 or more.
_HASH_STRIDES = (7919, 149, 1)
_BISECTION_STEPS = 24
_MAX_GPU_CANDIDATES = 640  # per query; a surface at a quarter of the radius has about 200


def _encode_cells(points: Tensor, radius: float) -> Tensor:
    cells = (
        (points / radius).nan_to_num(_AXIS_LIMIT).clamp(-_AXIS_LIMIT, _AXIS_LIMIT).floor().long()
    )
    x, y, z = cells.unbind(dim=-1)
    clouds = torch.arange(len(points), device=points.device)[:, None]
    return (clouds << 3 * _AXIS_BITS) + (x << 2 * _AXIS_BITS) + (y << _AXIS_BITS) + z


@cuda_ext.define_kernel
def _patches(centers: Tensor, points: Tensor, radius: float, count: int) -> Tensor:
    keys, order = _encode_cells(points[..., :3], radius).flatten().sort()
    # The 3x3 columns around a cell, its own first. The cells of a column have consecutive keys.
    steps = (torch.arange(3, device=keys.device) + 1) % 3 - 1
    shifts = (steps[:, None] << 2 * _AXIS_BITS) + (steps << _AXIS_BITS)
    columns = _encode_cells(centers, radius).view(-1, 1) + shifts.flatten()
    points, centers = points.flatten(0, 1), centers.reshape(-1, 1, 3)
    stops = torch.searchsorted(keys, columns + 2)
    ends = (stops - torch.searchsorted(keys, columns - 1)).cumsum(dim=1)
    slots = torch.arange(_MAX_GPU_CANDIDATES, device=keys.device).repeat(len(ends), 1)
    column = torch.searchsorted(ends, slots, right=True).clamp(max=8)
    rows = order[((stops - ends).gather(1, column) + slots).clamp(max=len(keys) - 1)]
    distances = (points[rows, :3] - centers).norm(dim=2)
    distances = distances.where((slots < ends[:, -1:]) & (distances < radius), radius)
    distances, nearest = distances.topk(count, largest=False, sorted=False)
    patches = torch.nn.functional.pad(points[rows.gather(1, nearest)], (0, 1), value=1.0)
    patches[..., :3].sub_(centers).div_(radius)
    return patches.where(distances[..., None] < radius, 0).mT


def _gather_patches_gpu(centers: Tensor, points: Tensor, radius: float, count: int) -> Tensor:
    centers, points = map(as_contiguous_float32, (centers, points))
    return _patches(centers, points, float(radius), count)


@operation(_gather_patches_gpu)
def gather_patches(centers: Floats, points: Floats, radius: float, count: int) -> Floats:
    """Return (B * M, 4 + A, count): the (B, N, 3 + A) `points` nearest to (B, M, 3) `centers`.

    A point is its offset from the center in units of `radius`, its attributes and a 1. The order
    is arbitrary. Where fewer than `count` points lie within `radius`, the rest are zeros.
    """
    (centers, points), size = map(as_float32, (centers, points)), points.shape[1]
    patches = np.zeros((*centers.shape[:2], points.shape[2] + 1, count), np.float32)
    for b, cloud in enumerate(points):
        starts = np.zeros((1 << max(size // 4, 1 << 10).bit_length()) + 1, np.int32)
        grid = starts, np.empty_like(cloud)
        _sort_into_buckets(cloud, 1 / radius, np.empty(size, np.int32), grid)
        scratch = np.empty(size + 1, np.float32), np.empty(size + 1, np.uint32)
        _search_buckets(centers[b], radius, grid, scratch, patches[b])
    return patches.reshape(-1, *patches.shape[2:])


@subroutine
def _hash_cell(points: Floats, row: int, scale: float) -> int:
    key = 0
    for axis, stride in enumerate(_HASH_STRIDES):
        value = points[row, axis] * scale
        key += stride * math.floor(value if abs(value) < _AXIS_LIMIT else 0.0)
    return key


@kernel
def _sort_into_buckets(points: Floats, scale: float, buckets: Indices, grid: tuple) -> None:
    """Fill `grid` by a counting sort. A bucket holds cells that the distance test tells apart."""
    starts, ordered = grid
    for i in range(len(points)):
        buckets[i] = _hash_cell(points, i, scale) & (len(starts) - 2)
        starts[buckets[i]] += 1
    for bucket in range(1, len(starts)):
        starts[bucket] += starts[bucket - 1]
    for i in range(len(points)):
        starts[buckets[i]] -= 1
        slot = np.uint32(starts[buckets[i]])
        for axis in range(points.shape[1]):
            ordered[slot, axis] = points[i, axis]


@kernel
def _search_buckets(
    centers: Floats, radius: float, grid: tuple, scratch: tuple, patches: Floats
) -> None:
    (starts, ordered), (squared, rows), size = grid, scratch, patches.shape[2]
    x_stride, y_stride, _ = _HASH_STRIDES
    for i in range(len(centers)):
        key, count, limit = _hash_cell(centers, i, 1 / radius), 0, np.float32(radius * radius)
        x, y, z = centers[i, 0], centers[i, 1], centers[i, 2]
        for cell in range(27):
            shift = (cell // 9 - 1) * x_stride + (cell // 3 % 3 - 1) * y_stride + cell % 3 - 1
            bucket = np.uint32((key + shift) & (len(starts) - 2))
            for j in range(np.uint32(starts[bucket]), np.uint32(starts[bucket + 1])):
                dx, dy, dz = ordered[j, 0] - x, ordered[j, 1] - y, ordered[j, 2] - z
                squared[count], rows[count] = dx * dx + dy * dy + dz * dz, j
                count += squared[count] < limit
        limit, slot = _find_threshold(squared[:count], limit, size), 0
        for j in range(count):
            if squared[j] < limit and slot < size:
                for axis in range(ordered.shape[1]):
                    value = ordered[rows[j], axis]
                    patches[i, axis, slot] = (
                        (value - centers[i, axis]) / radius if axis < 3 else value
                    )
                patches[i, -1, slot], slot = 1, slot + 1


@subroutine
def _find_threshold(values: Floats, high: np.float32, count: int) -> np.float32:
    """Return a bound up to `high` with `count` values below it, by bisection; more if they tie."""
    low, high_count = np.float32(0), len(values)
    for _ in range(_BISECTION_STEPS):
        if high_count <= count:
            break
        midpoint, midpoint_count = np.float32((low + high) / 2), 0
        for j in range(len(values)):
            midpoint_count += values[j] < midpoint
        if midpoint_count >= count:
            high, high_count = midpoint, midpoint_count
        else:
            low = midpoint
    return high
