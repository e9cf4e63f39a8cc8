"""Neighbor search in tiles, so that the distance matrix is never stored.

A large cloud is sorted along a Z-order curve through a grid. Each tile then covers a few adjacent
cells, and a block of queries reads only the tiles that can hold one of its neighbors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import INF, compute_pair_distances, get_block_rows, load_points

_QUERIES = 32
_REFERENCES = 128
_KEYS = 512
_MIN_GRID_WORK = 1 << 16  # references times k; below it, a search costs less than the sort
_CELLS_PER_UNIT = tl.constexpr(256.0)  # 21 bits then cover coordinates of up to 4,096
_NO_KEY = tl.constexpr(2**63 - 1)


def knn(queries: Tensor, references: Tensor, k: int) -> Tensor:
    (batch, count, _), size = queries.shape, references.shape[1]
    out = torch.empty((batch, count, k), dtype=torch.long, device=queries.device)
    grid, slot_count = (batch * triton.cdiv(count, _QUERIES),), triton.next_power_of_2(k)
    arguments = queries, references, out, count, size, k, slot_count, _QUERIES
    if size * k < _MIN_GRID_WORK:
        _search_all[grid](*arguments, min(_REFERENCES, triton.next_power_of_2(size)))
        return out
    order, tile_count = _sort_by_cell(references), triton.cdiv(size, _REFERENCES)
    query_order = order if _is_same_cloud(queries, references) else _sort_by_cell(queries)
    bounds = references.new_empty(batch, tile_count, 6)
    _bound_tiles[(batch * tile_count,)](references, order, bounds, size, _REFERENCES)
    tiles = query_order, order, bounds, triton.next_power_of_2(tile_count)
    _search_grid[grid](*arguments, _REFERENCES, *tiles)
    return out


def _is_same_cloud(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.data_ptr() == b.data_ptr()


def _sort_by_cell(clouds: Tensor) -> Tensor:
    keys = clouds.new_empty(clouds.shape[:2], dtype=torch.long)
    _encode_cells[(triton.cdiv(keys.numel(), _KEYS),)](clouds, keys, keys.numel(), _KEYS)
    return keys.argsort(dim=1)


def merge_votes(points: Tensor, weights: Tensor, bandwidth: float) -> Tensor:
    sums = points.new_empty(len(points), 4)
    grid = (triton.cdiv(len(points), _QUERIES),)
    _merge_votes[grid](points, weights, sums, len(points), bandwidth**-2, _QUERIES, _REFERENCES)
    return sums


@triton.jit
def _spread_bits(coordinate):
    """Return the 21 bits of a cell coordinate, with two zero bits after each."""
    cell = tl.where(coordinate == coordinate, coordinate, INF) * _CELLS_PER_UNIT + 2**20
    bits = tl.minimum(tl.maximum(cell, 0.0), 2.0**21 - 1).to(tl.int64)
    bits = (bits | bits << 32) & 0x1F00000000FFFF
    bits = (bits | bits << 16) & 0x1F0000FF0000FF
    bits = (bits | bits << 8) & 0x100F00F00F00F00F
    bits = (bits | bits << 4) & 0x10C30C30C30C30C3
    return (bits | bits << 2) & 0x1249249249249249


@triton.jit
def _encode_cells(points, keys, count, BLOCK: tl.constexpr):
    rows = get_block_rows(BLOCK)
    x, y, z = load_points(points, rows, count)
    key = _spread_bits(x) << 2 | _spread_bits(y) << 1 | _spread_bits(z)
    tl.store(keys + rows, key, rows < count)


@triton.jit
def _compute_extent(values):
    low = tl.min(tl.where(values == values, values, INF), axis=0)
    return low, tl.max(tl.where(values == values, values, -INF), axis=0)


@triton.jit
def _bound_tiles(references, order, bounds, size, TILE: tl.constexpr):
    """Write each tile's minimum and maximum x, then y, then z."""
    tile_count = tl.cdiv(size, TILE)
    cloud = (tl.program_id(0) // tile_count).to(tl.int64)
    ranks = tl.program_id(0) % tile_count * TILE + tl.arange(0, TILE)
    rows = cloud * size + tl.load(order + cloud * size + ranks, ranks < size, 0)
    for axis in tl.static_range(3):
        low, high = _compute_extent(
            tl.load(references + 3 * rows + axis, ranks < size, float("nan"))
        )
        tl.store(bounds + 6 * tl.program_id(0) + 2 * axis, low)
        tl.store(bounds + 6 * tl.program_id(0) + 2 * axis + 1, high)


@triton.jit
def _compute_squared_gaps(values, intervals, mask):
    """Return the squared distances from the range of `values` to each interval."""
    low, high = _compute_extent(values)
    above, below = tl.load(intervals, mask, INF) - high, low - tl.load(intervals + 1, mask, -INF)
    gaps = tl.maximum(tl.maximum(above, below), 0.0)
    return gaps * gaps


@triton.jit
def _initialize_keys(x, k, SLOTS: tl.constexpr):
    """Return distinct placeholders. A key of -1 is never replaced, and marks an unused slot."""
    slots = tl.arange(0, SLOTS).to(tl.int64)[None, :]
    return tl.where((slots < k) & (x == x)[:, None], _NO_KEY - slots, -1)


@triton.jit
def _merge_tile(best, x, y, z, references, columns, size):
    """Return the smallest keys of `best` and of the references at `columns`, in any order."""
    xs, ys, zs = load_points(references, columns, size)
    squared = compute_pair_distances(x, y, z, xs, ys, zs)
    # Non-negative floats sort like their bits, so one integer holds distance and index.
    keys = (squared.to(tl.int32, bitcast=True).to(tl.int64) << 32) | columns[None, :]
    keys = tl.where(squared < INF, keys, _NO_KEY)
    min_key, max_key = tl.min(keys, axis=1), tl.max(best, axis=1)
    if best.shape[1] == 1:
        best = tl.minimum(best, min_key[:, None])
    else:
        while tl.max((min_key < max_key).to(tl.int32), axis=0) > 0:
            best = tl.where(best == max_key[:, None], tl.minimum(min_key, max_key)[:, None], best)
            min_key = tl.min(tl.where(keys > min_key[:, None], keys, _NO_KEY), axis=1)
            max_key = tl.max(best, axis=1)
    return best


@triton.jit
def _store_sorted(out, best, k, mask):
    last = tl.full([best.shape[0]], -1, tl.int64)
    nearest = tl.zeros([best.shape[0]], tl.int64)
    for slot in range(k):
        last = tl.min(tl.where(best > last[:, None], best, _NO_KEY), axis=1)
        nearest = tl.where(last >> 32 == _NO_KEY >> 32, nearest, last & 0x7FFFFFFF)
        tl.store(out + slot, nearest, mask)


@triton.jit
def _search_all(
    queries, references, out, count, size, k,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(count, BLOCK)
    cloud = (tl.program_id(0) // blocks).to(tl.int64)
    rows = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x, y, z = load_points(queries + 3 * cloud * count, rows, count)
    best = _initialize_keys(x, k, SLOTS)
    for start in range(0, size, TILE):
        columns = start + tl.arange(0, TILE)
        best = _merge_tile(best, x, y, z, references + 3 * cloud * size, columns, size)
    _store_sorted(out + (cloud * count + rows) * k, best, k, rows < count)


@triton.jit
def _search_grid(
    queries, references, out, count, size, k,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
    query_order, order, bounds, TILES: tl.constexpr,
):  # fmt: skip
    blocks, tile_count, tiles = tl.cdiv(count, BLOCK), tl.cdiv(size, TILE), tl.arange(0, TILES)
    cloud = (tl.program_id(0) // blocks).to(tl.int64)
    ranks = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(query_order + cloud * count + ranks, ranks < count, count)
    x, y, z = load_points(queries + 3 * cloud * count, rows, count)
    intervals = bounds + 6 * (cloud * tile_count + tiles)
    gaps = _compute_squared_gaps(x, intervals, tiles < tile_count)
    gaps += _compute_squared_gaps(y, intervals + 2, tiles < tile_count)
    gaps += _compute_squared_gaps(z, intervals + 4, tiles < tile_count)
    # The factor keeps each gap a lower bound, however the sums are rounded.
    gap_bits = (gaps * 0.9999).to(tl.int32, bitcast=True).to(tl.int64)
    tile_keys = tl.where(gaps < INF, gap_bits << 32 | tiles, _NO_KEY)
    best, tile_key = _initialize_keys(x, k, SLOTS), tl.min(tile_keys, axis=0)
    while (tile_key != _NO_KEY) & (tile_key >> 32 <= tl.max(tl.max(best, axis=1), axis=0) >> 32):
        tile_ranks = (tile_key & 0x7FFFFFFF) * TILE + tl.arange(0, TILE)
        columns = tl.load(order + cloud * size + tile_ranks, tile_ranks < size, size)
        best = _merge_tile(best, x, y, z, references + 3 * cloud * size, columns, size)
        tile_key = tl.min(tl.where(tile_keys > tile_key, tile_keys, _NO_KEY), axis=0)
    _store_sorted(out + (cloud * count + rows) * k, best, k, ranks < count)


@triton.jit
def _merge_votes(points, weights, sums, count, scale, BLOCK: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y, z = load_points(points, rows, count)
    sum_x, sum_y = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    sum_z, support = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, TILE):
        columns = start + tl.arange(0, TILE)
        xs, ys, zs = load_points(points, columns, count)
        dx, dy, dz = xs[None, :] - x[:, None], ys[None, :] - y[:, None], zs[None, :] - z[:, None]
        falloff = 1 - (dx * dx + dy * dy + dz * dz) * scale
        influence = falloff * tl.load(weights + columns, columns < count, 0.0)[None, :]
        is_close = falloff > 0
        sum_x += tl.sum(tl.where(is_close, influence * dx, 0.0), axis=1)
        sum_y += tl.sum(tl.where(is_close, influence * dy, 0.0), axis=1)
        sum_z += tl.sum(tl.where(is_close, influence * dz, 0.0), axis=1)
        support += tl.sum(tl.where(is_close, influence, 0.0), axis=1)
    tl.store(sums + 4 * rows, sum_x, rows < count)
    tl.store(sums + 4 * rows + 1, sum_y, rows < count)
    tl.store(sums + 4 * rows + 2, sum_z, rows < count)
    tl.store(sums + 4 * rows + 3, support, rows < count)
