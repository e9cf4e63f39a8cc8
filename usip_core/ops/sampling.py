"""Farthest-point and strided sampling."""

import math

import numpy as np

import cuda_ext
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops import simd
from usip_core.ops.dispatch import as_contiguous_float32, operation, remove_padding_rows
from usip_core.ops.lazy_torch import Tensor, torch
from usip_core.ops.neighbors import sort_spatially

_BLOCK_SIZE = 128


def _sample_farthest_points_gpu(points: Tensor, count: int) -> Tensor:
    batch = as_contiguous_float32(points if points.ndim == 3 else points[None])
    samples = cuda_ext.get_backend().farthest_points(batch, min(count, batch.shape[1]))
    return samples if points.ndim == 3 else samples[0]


@operation(_sample_farthest_points_gpu)
def sample_farthest_points(points: Floats, count: int) -> Indices:
    """Return (..., min(count, N)) indices of (N, 3) or (B, N, 3) `points`, starting with 0.

    Any prefix is itself a farthest-point sample. After the last distinct point, indices are 0.
    """
    batch = as_float32(points if points.ndim == 3 else points[None])
    samples = np.zeros((len(batch), min(count, batch.shape[1])), np.int64)
    if samples.size:
        block_count = -(-batch.shape[1] // _BLOCK_SIZE)
        xyz = np.empty((3, block_count * _BLOCK_SIZE), np.float32)
        low, high = np.zeros((2, 3, -(-block_count // simd.WIDTH) * simd.WIDTH), np.float32)
        scratch = xyz, np.empty_like(xyz[0]), low, high, np.zeros_like(low[0])
        _sample_batch(batch, sort_spatially(batch, _BLOCK_SIZE), scratch, samples)
    return samples if points.ndim == 3 else samples[0]


@cuda_ext.define_kernel
def _even_rows(rows: Tensor, count: int) -> Tensor:
    ranks = (~rows[:, 0].isnan()).cumsum(dim=0)
    slots = torch.arange(min(count, len(rows)), device=rows.device)
    indices = torch.searchsorted(ranks, slots * ranks[-1:] // ranks[-1:].clamp(1, count) + 1)
    return rows[indices.clamp(max=len(rows) - 1)].where(indices[:, None] < len(rows), math.nan)


def _sample_evenly_gpu(rows: Tensor, count: int) -> Tensor:
    return remove_padding_rows(_even_rows(rows.contiguous(), count))


@operation(_sample_evenly_gpu)
def sample_evenly(rows: Floats, count: int) -> Floats:
    """Return at most `count` evenly spaced rows of (N, C) `rows`."""
    return rows if len(rows) <= count else rows.take(np.arange(count) * len(rows) // count, axis=0)


@kernel
def _sample_batch(batch: Floats, order: Indices, scratch: tuple, samples: Indices) -> None:
    # The sorted points and their squared distances to the sample; per block, the bounding box
    # and the maximum of those distances.
    xyz, distances, low, high, block_maxima = scratch
    for b in range(len(batch)):
        for i in range(len(distances)):
            block, row = i // _BLOCK_SIZE, order[b, min(i, order.shape[1] - 1)]
            distances[i] = block_maxima[block] = np.inf
            for axis in range(3):
                xyz[axis, i] = value = batch[b, row, axis]
                low[axis, block] = min(low[axis, block], value) if i % _BLOCK_SIZE else value
                high[axis, block] = max(high[axis, block], value) if i % _BLOCK_SIZE else value
        for n in range(1, samples.shape[1]):
            max_distance = _update_distances(batch[b, samples[b, n - 1]], scratch)
            if not max_distance:
                break
            start = _find_maximum(block_maxima, 0, max_distance) * _BLOCK_SIZE
            slot = _find_maximum(distances, start, max_distance)
            samples[b, n] = order[b, min(slot, order.shape[1] - 1)]


@subroutine
def _update_distances(point: Floats, scratch: tuple) -> np.float32:
    """Update the blocks whose bounding box is near enough to `point`; return the new maximum."""
    xyz, distances, low, high, block_maxima = scratch
    size, stride, overall_max = len(distances), len(block_maxima), simd.splat(0)
    x, y, z = simd.splat(point[0]), simd.splat(point[1]), simd.splat(point[2])
    for start in range(0, stride, simd.WIDTH):
        dx = x - _clamp_vector(x, low, high, start)
        dy = y - _clamp_vector(y, low, high, stride + start)
        dz = z - _clamp_vector(z, low, high, 2 * stride + start)
        bits = simd.to_bits(dx * dx + dy * dy + dz * dz < simd.load(block_maxima, start))
        while bits:
            block, bits = start + simd.find_first_set(bits), bits & (bits - 1)
            block_max = simd.splat(0)
            for i in range(block * _BLOCK_SIZE, (block + 1) * _BLOCK_SIZE, simd.WIDTH):
                dx, dy = simd.load(xyz, i) - x, simd.load(xyz, size + i) - y
                dz = simd.load(xyz, 2 * size + i) - z
                squared = simd.minimum(dx * dx + dy * dy + dz * dz, simd.load(distances, i))
                simd.store(distances, i, squared)
                block_max = simd.maximum(squared, block_max)
            block_maxima[block] = simd.reduce_max(block_max)
        overall_max = simd.maximum(simd.load(block_maxima, start), overall_max)
    return simd.reduce_max(overall_max)


@subroutine
def _clamp_vector(vector: simd.Vector, low: Floats, high: Floats, start: int) -> simd.Vector:
    return simd.minimum(simd.load(high, start), simd.maximum(simd.load(low, start), vector))


@subroutine
def _find_maximum(values: Floats, start: int, maximum: np.float32) -> int:
    for i in range(start, values.size, simd.WIDTH):
        bits = simd.to_bits(simd.splat(maximum) <= simd.load(values, i))
        if bits:
            return i + simd.find_first_set(bits)
    return 0
