"""Nearest-neighbor search in a cloud, (N, 3), or in a batch of clouds, (B, N, 3)."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops import simd
from usip_core.ops.dispatch import as_contiguous_float32, operation
from usip_core.ops.lazy_torch import Tensor

# Above both of these counts, a k-d tree is faster than the SIMD search.
_TREE_REFERENCE_COUNT = 16_384
_TREE_PAIR_COUNT = 100_000_000


def find_nearest[Points: (Floats, Tensor)](queries: Points, references: Points) -> Points:
    """Return the (..., Q) index of each query's nearest reference."""
    return find_k_nearest(queries, references, 1)[..., 0]


def compute_nearest_distances(queries: Floats, references: Floats) -> Floats:
    """Return the (Q,) distances to the nearest reference; infinite if `references` is empty."""
    if not len(references):
        return np.full(len(queries), np.inf)
    return np.linalg.norm(queries - references[find_nearest(queries, references)], axis=1)


def _find_k_nearest_gpu(queries: Tensor, references: Tensor, k: int) -> Tensor:
    if queries.ndim == 2:
        return _find_k_nearest_gpu(queries[None], references[None], k)[0]
    return cuda_ext.get_backend().knn(*map(as_contiguous_float32, (queries, references)), k)


@operation(_find_k_nearest_gpu)
def find_k_nearest(queries: Floats, references: Floats, k: int) -> Indices:
    """Return (..., Q, k) indices into `references`, nearest first; the last repeats if k > N."""
    if queries.ndim == 2:
        return find_k_nearest(queries[None], references[None], k)[0]
    queries, references, count = as_float32(queries), as_float32(references), references.shape[1]
    if not queries.size:
        return np.zeros((*queries.shape[:2], k), np.int64)
    if not references.size:
        raise ValueError("cannot search for neighbors: `references` is empty")
    indices = np.zeros((*queries.shape[:2], min(k, count)), np.int64)
    if count > _TREE_REFERENCE_COUNT and count * queries.shape[1] > _TREE_PAIR_COUNT:
        from scipy.spatial import cKDTree

        for b, cloud in enumerate(references):
            tree = cKDTree(cloud, balanced_tree=False, compact_nodes=False)
            indices[b] = tree.query(queries[b], min(k, count))[1].reshape(indices.shape[1:])
    else:
        _search_batch(queries, references, indices)
    return indices if k <= count else indices[..., np.minimum(np.arange(k), count - 1)]


def _search_batch(queries: Floats, references: Floats, indices: Indices) -> None:
    batch_size, count, _ = references.shape
    xyz = np.full((batch_size, 3, -(-count // simd.WIDTH) * simd.WIDTH), np.nan, np.float32)
    xyz[:, :, :count] = references.transpose(0, 2, 1)
    # Indices are bit-cast to float32, so that they can be selected with their distances.
    ids, order = np.arange(count, dtype=np.int32).view("f4"), sort_spatially(queries, simd.WIDTH)
    best, best_ids = np.empty((2, indices.shape[2], simd.WIDTH), np.float32)
    scratch = np.empty((3, simd.WIDTH), "f4"), np.empty(xyz.shape[2], "f4"), best, best_ids
    _search_groups(queries, order, xyz, ids, (*scratch, best_ids.view(np.int32)), indices)


@subroutine
def compute_squared_distance(points: Floats, i: int, j: int) -> float:
    """Return the squared distance between rows `i` and `j`."""
    dx, dy = points[i, 0] - points[j, 0], points[i, 1] - points[j, 1]
    dz = points[i, 2] - points[j, 2]
    return dx * dx + dy * dy + dz * dz


@kernel
def _search_groups(
    queries: Floats, order: Indices, xyz: Floats, ids: Floats, scratch: tuple, indices: Indices
) -> None:
    """Search for one compact group of queries at a time, with one query per SIMD element."""
    group, bounds, best, best_ids, best_indices = scratch
    count = order.shape[1]
    group_count = -(-count // simd.WIDTH)
    for group_index in range(len(queries) * group_count):
        b, start = group_index // group_count, group_index % group_count * simd.WIDTH
        for i in range(simd.WIDTH):
            row = order[b, min(start + i, count - 1)]
            for axis in range(3):
                group[axis, i] = queries[b, row, axis]
        _compute_lower_bounds(group, xyz[b], bounds)
        _search_shells(group, xyz[b], ids, bounds, best, best_ids)
        for i in range(min(simd.WIDTH, count - start)):
            for slot in range(len(best)):
                indices[b, order[b, start + i], slot] = best_indices[slot, i]


@subroutine
def _compute_lower_bounds(group: Floats, xyz: Floats, bounds: Floats) -> None:
    """Write each reference's squared distance to the bounding box of the (3, WIDTH) `group`."""
    size, zero = len(bounds), simd.splat(0)
    for axis in range(3):
        queries = simd.load(group, axis * simd.WIDTH)
        low = simd.splat(-simd.reduce_max(simd.maximum(zero - queries, simd.splat(-np.inf))))
        high = simd.splat(simd.reduce_max(simd.maximum(queries, simd.splat(-np.inf))))
        for j in range(0, size, simd.WIDTH):
            values = simd.load(xyz, axis * size + j)
            offset = values - simd.minimum(high, simd.maximum(low, values))
            simd.store(bounds, j, offset * offset + (simd.load(bounds, j) if axis else zero))


@subroutine
def _search_shells(
    group: Floats, xyz: Floats, ids: Floats, bounds: Floats, best: Floats, best_ids: Floats
) -> None:
    """Fill (k, WIDTH) `best` squared distances and `best_ids`, in shells of growing `bounds`."""
    size, last, zero = len(bounds), best.size - simd.WIDTH, simd.splat(0)
    for slot in range(0, best.size, simd.WIDTH):
        simd.store(best, slot, simd.splat(np.inf))
        simd.store(best_ids, slot, zero)
    x, y, z = simd.load(group, 0), simd.load(group, simd.WIDTH), simd.load(group, 2 * simd.WIDTH)
    inner, outer = np.float32(-1), np.float32(0)
    while True:
        unvisited = simd.splat(np.inf)
        for start in range(0, size, simd.WIDTH):
            bound = simd.load(bounds, start)
            is_beyond = simd.splat(outer) < bound
            unvisited = simd.where(is_beyond, simd.minimum(bound, unvisited), unvisited)
            bits = simd.to_bits((simd.splat(inner) < bound) & (bound <= simd.splat(outer)))
            while bits:
                j, bits = start + simd.find_first_set(bits), bits & (bits - 1)
                dx, dy = simd.load_splat(xyz, j) - x, simd.load_splat(xyz, size + j) - y
                dz = simd.load_splat(xyz, 2 * size + j) - z
                new, new_id = dx * dx + dy * dy + dz * dz, simd.load_splat(ids, j)
                old, old_id = simd.load(best, last), simd.load(best_ids, last)
                if last and not simd.to_bits(new < old):
                    continue
                for slot in range(last, 0, -simd.WIDTH):
                    previous = simd.load(best, slot - simd.WIDTH)
                    previous_id = simd.load(best_ids, slot - simd.WIDTH)
                    simd.store(best, slot, simd.maximum(previous, simd.minimum(new, old)))
                    closer_id = simd.where(new < old, new_id, old_id)
                    simd.store(best_ids, slot, simd.where(new < previous, previous_id, closer_id))
                    old, old_id = previous, previous_id
                simd.store(best, 0, simd.minimum(new, old))
                simd.store(best_ids, 0, simd.where(new < old, new_id, old_id))
        min_bound = -simd.reduce_max(zero - unvisited)
        worst = simd.reduce_max(simd.load(best, last))
        if min_bound >= worst:
            return
        # A shell that extends to `worst` is the last; smaller shells before it only lower `worst`.
        inner, outer = outer, min(worst, max(np.float32(4) * min_bound, worst / np.float32(8)))
        if outer == np.inf:
            outer = np.float32(16) * min_bound


def sort_spatially(batch: Floats, chunk_size: int) -> Indices:
    """Return the (B, N) order of (B, N, 3) points in xy tiles of about `chunk_size / 4` points.

    Consecutive chunks are then compact, so that a search can skip entire chunks.
    """
    side = math.isqrt(4 * batch.shape[1] // chunk_size) + 1
    order, tiles = np.empty(batch.shape[:2], np.int64), np.empty(batch.shape[1], np.int64)
    _sort_into_tiles(batch, side, tiles, np.zeros((len(batch), side * side + 1), np.int64), order)
    return order


@kernel
def _sort_into_tiles(
    batch: Floats, side: int, tiles: Indices, starts: Indices, order: Indices
) -> None:
    for b in range(len(batch)):
        for axis in range(2):
            low = high = batch[b, 0, axis]
            for i in range(len(tiles)):
                value = batch[b, i, axis]
                low, high = value if value < low else low, value if value > high else high
            scale = side / (high - low + 1e-6)
            for i in range(len(tiles)):
                step = min(max(int((batch[b, i, axis] - low) * scale), 0), side - 1)
                # Odd rows are reversed, so that consecutive tiles are always adjacent.
                row = tiles[i] * axis
                tiles[i] = row * side + (side - 1 - step if row & 1 else step)
        for i in range(len(tiles)):
            starts[b, tiles[i] + 1] += 1
        for tile in range(side * side):
            starts[b, tile + 1] += starts[b, tile]
        for i in range(len(tiles)):
            order[b, starts[b, tiles[i]]] = i
            starts[b, tiles[i]] += 1
