"""Reductions over voxels and over segments."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import get_block_rows, load_points

_KEYS = 256
_ROWS = 128
_CHANNELS = 32
_AXIS_BIAS = tl.constexpr(2**20)


def voxel_means(points: Tensor, size: float) -> Tensor:
    count, width = points.shape
    slot_count, column_count = triton.next_power_of_2(2 * count), triton.next_power_of_2(width + 1)
    # One allocation, so that one launch clears the keys, the first rows and the sums.
    table = points.new_zeros((width + 3) * slot_count, dtype=torch.long)
    sums, slots = table[2 * slot_count :].view(torch.float64), table.new_empty(count)
    scale_bits = int(np.float64(1 / size).view(np.int64))  # a float argument would be float32
    grid, means = (triton.cdiv(count, _KEYS),), torch.empty_like(points)
    sizes = count, width, slot_count, _KEYS, column_count
    _add_to_voxels[grid](points, table, sums, slots, scale_bits, *sizes)
    _average_voxels[grid](means, table, sums, slots, *sizes)
    return means


def segment_mean(rows: Tensor, segment: Tensor, count: int) -> tuple[Tensor, Tensor]:
    width, rows, segment = rows.shape[1], rows.contiguous(), segment.contiguous()
    sums, columns = rows.new_zeros(count, width + 1, dtype=torch.float64), width + 1
    means, sizes = (
        rows.new_empty(count, width, dtype=torch.float32),
        segment.new_empty(count).long(),
    )
    blocks = _KEYS, triton.next_power_of_2(columns)
    _add_to_segments[(triton.cdiv(len(rows), _KEYS),)](rows, segment, sums, *rows.shape, *blocks)
    _average_segments[(triton.cdiv(count, _KEYS),)](means, sizes, sums, count, width, *blocks)
    return means, sizes


def segment_max(rows: Tensor, segment: Tensor, count: int) -> Tensor:
    maxima = torch.full((count, rows.shape[1]), -math.inf, device=rows.device)
    grid = (triton.cdiv(len(rows), _ROWS), triton.cdiv(rows.shape[1], _CHANNELS))
    _reduce_max[grid](rows, segment, maxima, *rows.shape, _ROWS, _CHANNELS)
    return maxima


@triton.jit
def _add_rows(values, rows, sums, targets, mask, width, COLUMNS: tl.constexpr):
    """Add `rows` of `values`, and a count of 1, to the `targets` rows of (M, width + 1) `sums`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(values + rows[:, None] * width + columns, mask[:, None] & (columns < width), 1.0)
    is_active = mask[:, None] & (columns <= width) & (tile == tile)
    addresses = sums + targets[:, None] * (width + 1) + columns
    tl.atomic_add(addresses, tile.to(tl.float64), is_active, sem="relaxed")


@triton.jit
def _store_means(means, rows, count, sums, sources, mask, width, COLUMNS: tl.constexpr):
    """Write the means of the `sources` rows of `sums`, or NaN outside `mask`; return the counts."""
    columns, starts = tl.arange(0, COLUMNS)[None, :], sums + sources * (width + 1)
    totals = tl.load(starts[:, None] + columns, mask[:, None] & (columns < width), float("nan"))
    sizes = tl.load(starts + width, mask, 1.0)
    tile = (totals / sizes[:, None]).to(tl.float32)
    tl.store(
        means + rows[:, None] * width + columns, tile, (rows < count)[:, None] & (columns < width)
    )
    return sizes


@triton.jit
def _encode_coordinate(coordinate, scale):
    scaled = tl.where(coordinate == coordinate, coordinate, 0.0).to(tl.float64) * scale
    scaled = tl.minimum(tl.maximum(scaled, 2.0 - _AXIS_BIAS), _AXIS_BIAS - 2.0)
    return tl.floor(scaled).to(tl.int64) + _AXIS_BIAS


@triton.jit
def _add_to_voxels(
    points, table, sums, slots, scale_bits, count, width, size,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, scale = get_block_rows(BLOCK), scale_bits.to(tl.float64, bitcast=True)
    x, y, z = load_points(points, rows, count, width)
    key = _encode_coordinate(x, scale) << 42 | _encode_coordinate(y, scale) << 21
    key = tl.where(x == x, key | _encode_coordinate(z, scale), 0)
    # Compare-and-swap takes no mask. An element with no key swaps 0 for 0 in a separate slot, and
    # one that is already inserted finds its key again.
    slot = tl.where(key == 0, rows, ((key ^ (key >> 29)) * 0x2545F4914F6CDD1D) >> 32) & (size - 1)
    empty = tl.zeros([BLOCK], tl.int64)
    has_collision = tl.full([], 1, tl.int32)
    while has_collision > 0:
        stored = tl.atomic_cas(table + slot, empty, key, sem="relaxed")
        collision = ((stored != 0) & (stored != key) & (key != 0)).to(tl.int32)
        slot = (slot + collision) & (size - 1)
        has_collision = tl.max(collision, axis=0)
    tl.atomic_max(table + size + slot, (count - rows).to(tl.int64), key != 0, sem="relaxed")
    tl.store(slots + rows, slot, rows < count)
    _add_rows(points, rows, sums, slot, key != 0, width, COLUMNS)


@triton.jit
def _average_voxels(
    means, table, sums, slots, count, width, size, BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = get_block_rows(BLOCK)
    slot = tl.load(slots + rows, rows < count, 0)
    is_first = (tl.load(table + size + slot) == count - rows) & (rows < count)
    _store_means(means, rows, count, sums, slot, is_first, width, COLUMNS)


@triton.jit
def _add_to_segments(
    values, segment, sums, count, width, BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = get_block_rows(BLOCK)
    first = tl.load(values + rows * width, rows < count, float("nan"))
    targets = tl.load(segment + rows, rows < count, 0)
    _add_rows(values, rows, sums, targets, first == first, width, COLUMNS)


@triton.jit
def _average_segments(means, sizes, sums, count, width, BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    rows = get_block_rows(BLOCK)
    totals = _store_means(means, rows, count, sums, rows, rows < count, width, COLUMNS)
    tl.store(sizes + rows, totals.to(tl.int64), rows < count)


@triton.jit
def _reduce_max(values, segment, maxima, count, width, BLOCK: tl.constexpr, TILE: tl.constexpr):
    rows = get_block_rows(BLOCK).to(tl.int64)
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    inside = (rows < count)[:, None] & (columns < width)
    tile = tl.load(values + rows[:, None] * width + columns, inside, 0.0).to(tl.float32)
    targets = tl.load(segment + rows, rows < count, 0)[:, None] * width + columns
    tl.atomic_max(maxima + targets, tile, inside & (tile == tile), sem="relaxed")
