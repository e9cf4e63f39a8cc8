"""Downsampling on a hashed voxel grid, whose memory depends on the point count, not the extent."""

import math

import numpy as np
from numpy.typing import ArrayLike

import cuda_ext
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops.dispatch import as_contiguous_float32, operation, remove_padding_rows
from usip_core.ops.lazy_torch import Tensor, torch

_AXIS_BITS = 21
_AXIS_BIAS = 1 << (_AXIS_BITS - 1)
_EMPTY = -1


@cuda_ext.define_kernel
def _voxel_means(points: Tensor, size: float) -> Tensor:
    """Return each voxel's mean in the row of its first point, and NaN in the other rows."""
    is_valid, values = ~points[:, 0].isnan(), points.double().nan_to_num()
    cells = (values[:, :3] * (1 / size)).clamp(2 - _AXIS_BIAS, _AXIS_BIAS - 2).floor().long()
    x, y, z = (cells + _AXIS_BIAS).unbind(dim=1)
    keys = ((x << 2 * _AXIS_BITS) + (y << _AXIS_BITS) + z).where(is_valid, _EMPTY)
    rows = torch.arange(len(points), device=points.device)
    # Each voxel sums into its first point's row. float64 makes the summation order negligible.
    sorted_keys, order = keys.sort(stable=True)
    first_rows = order[torch.searchsorted(sorted_keys, keys)].where(is_valid, rows)
    with_counts = torch.nn.functional.pad(values, (0, 1), value=1.0)
    sums = torch.zeros_like(with_counts).index_add_(0, first_rows, with_counts)
    is_first = is_valid & (first_rows == rows)
    return (sums[:, :-1] / sums[:, -1:]).float().where(is_first[:, None], math.nan)


def _downsample_voxels_gpu(points: Tensor, size: float) -> Tensor:
    return remove_padding_rows(_voxel_means(as_contiguous_float32(points), float(size)))


@operation(_downsample_voxels_gpu)
def downsample_voxels(points: Floats, size: float) -> Floats:
    """Return the (M, 3 + C) voxel means of (N, 3 + C) `points`, in order of first occurrence."""
    voxel_indices, count = index_voxels(points := as_float32(points), size)
    means = np.empty((count, points.shape[1]), np.float32)
    _average_voxels(points, voxel_indices, np.zeros((count, 1 + points.shape[1])), means)
    return means


def index_voxels(points: Floats, size: float) -> tuple[Indices, int]:
    """Return the (N,) voxel indices of (N, 3 + C) `points`, by first occurrence, and the count."""
    table = np.zeros(1 << max(2 * len(points) - 1, 15).bit_length(), np.uint32)
    keys, voxel_indices = np.empty(len(points) + 1, np.int64), np.empty(len(points), np.int64)
    _encode_points(as_float32(points), 1 / size, voxel_indices)
    return voxel_indices, _assign_voxels(table, keys, voxel_indices)


def sample_voxels(points: Floats, size: ArrayLike, mask: Mask | None = None) -> Indices:
    """Return the ascending (M,) indices of each voxel's first row in (N, 3 + C) `points`.

    `size` is one side or (3,) sides. With the (N,) `mask`, only the rows that it selects count.
    """
    rows = np.arange(len(points)) if mask is None else np.flatnonzero(mask)
    table = np.full(1 << max(len(rows) * 5 // 4, 15).bit_length(), _EMPTY, np.int32)
    (keys, bits), scales = np.empty((2, len(rows)), np.int64), np.ones(3) / np.asarray(size)
    return rows[: _select_first_rows(as_float32(points), tuple(scales), table, keys, bits, rows)]


@subroutine
def _encode_coordinate(scaled: float) -> int:
    return math.floor(min(max(scaled, 2.0 - _AXIS_BIAS), _AXIS_BIAS - 2.0)) + _AXIS_BIAS


@subroutine
def _hash_key(key: int) -> int:
    return (key ^ (key >> 29)) * 0x2545F4914F6CDD1D >> 32


@subroutine
def _find_slot(table: Indices, keys: Indices, key: int) -> int:
    mask = len(table) - 1
    slot = _hash_key(key) & mask
    while table[slot] != _EMPTY and keys[table[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@kernel
def _encode_points(points: Floats, inverse_size: float, keys: Indices) -> None:
    for i in range(len(points)):
        keys[i] = (
            (_encode_coordinate(points[i, 0] * inverse_size) << 2 * _AXIS_BITS)
            + (_encode_coordinate(points[i, 1] * inverse_size) << _AXIS_BITS)
            + _encode_coordinate(points[i, 2] * inverse_size)
        )


@kernel
def _assign_voxels(table: Indices, keys: Indices, point_keys: Indices) -> int:
    """Replace each point's key by its voxel's index. `table` holds 1 + that index, or 0."""
    count, mask = np.uint32(0), len(table) - 1
    for i in range(len(point_keys)):
        # An empty slot refers to keys[0], so it matches. Only a rare collision then branches.
        keys[0] = key = point_keys[i]
        slot = np.uint64(_hash_key(key) & mask)
        while keys[table[slot]] != key:
            slot = np.uint64((np.int64(slot) + 1) & mask)
        is_new = table[slot] == 0
        count = np.uint32(count + is_new)
        table[slot] = entry = np.uint32(table[slot] + count * is_new)
        keys[entry], point_keys[i] = key, np.int64(entry) - 1
    return int(count)


@kernel
def _select_first_rows(
    points: Floats,
    scales: tuple[float, ...],
    table: Indices,
    keys: Indices,
    bits: Indices,
    rows: Indices,
) -> int:
    """Move each voxel's first row to the front of `rows`, and return their count.

    The table holds blocks of 4x4x4 voxels with a bit for each, so most points need no lookup.
    """
    count, block_count, last_key = 0, 0, _EMPTY
    block = np.uint64(0)
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        x = _encode_coordinate(points[row, 0] * scales[0])
        y = _encode_coordinate(points[row, 1] * scales[1])
        z = _encode_coordinate(points[row, 2] * scales[2])
        key = (x >> 2 << 2 * _AXIS_BITS) + (y >> 2 << _AXIS_BITS) + (z >> 2)
        if key != last_key:
            slot, last_key = _find_slot(table, keys, key), key
            if table[slot] == _EMPTY:
                table[slot], keys[block_count], bits[block_count] = block_count, key, 0
                block_count += 1
            block = np.uint64(table[slot])
        bit = 1 << ((x & 3) * 16 + (y & 3) * 4 + (z & 3))
        # No branch, since a new voxel is about as likely as a known one.
        rows[np.uint64(count)] = rows[index]
        count += bits[block] & bit == 0
        bits[block] |= bit
    return count


@kernel
def _average_voxels(points: Floats, voxel_indices: Indices, sums: Floats, means: Floats) -> None:
    """`sums` has a count, and then a column for each of `points`. x, y and z are unrolled."""
    width = points.shape[1]
    for i in range(len(points)):
        row = np.uint64(voxel_indices[i])
        sums[row, 0] += 1
        sums[row, 1] += points[i, 0]
        sums[row, 2] += points[i, 1]
        sums[row, 3] += points[i, 2]
    for column in range(3, width):
        for i in range(len(points)):
            sums[np.uint64(voxel_indices[i]), column + 1] += points[i, column]
    for column in range(width):
        for voxel in range(len(means)):
            means[voxel, column] = sums[voxel, column + 1] / sums[voxel, 0]
