"""Greedy selection, with one program for each cloud."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext import plain
from cuda_ext.triton_kernels.loads import compute_pair_distances, load_points

# Larger clouds overflow one multiprocessor's registers.
_MAX_POINT_COUNT = 16384
_CANDIDATES = 128
_SELECTED = 64


def _get_config(count: int) -> dict[str, int]:
    block = max(triton.next_power_of_2(count), 32)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def farthest_points(points: Tensor, count: int) -> Tensor:
    batch, size, _ = points.shape
    if size > _MAX_POINT_COUNT:
        return plain.farthest_points(points, count)
    samples = torch.zeros((batch, count), dtype=torch.long, device=points.device)
    _sample_farthest[(batch,)](points, samples, size, count, **_get_config(size))
    return samples


def suppress(points: Tensor, order: Tensor, radius: float, limit: int) -> Tensor:
    indices = torch.full((limit,), -1, dtype=torch.long, device=points.device)
    arguments = points, order, indices, len(points), limit, radius**2, _CANDIDATES, _SELECTED
    _run_nms[(1,)](*arguments, num_warps=8, num_stages=1)
    return indices


@triton.jit
def _compute_squared(xs, ys, zs, point):
    dx, dy, dz = xs - tl.load(point), ys - tl.load(point + 1), zs - tl.load(point + 2)
    return dx * dx + dy * dy + dz * dz


@triton.jit
def _sample_farthest(points, samples, size, count, BLOCK: tl.constexpr):
    cloud = tl.program_id(0).to(tl.int64)
    points += 3 * cloud * size
    xs, ys, zs = load_points(points, tl.arange(0, BLOCK), size)
    distances = _compute_squared(xs, ys, zs, points)
    distances = tl.where(distances >= 0, distances, -1.0)
    max_distance, index = tl.max(distances, axis=0, return_indices=True)
    slot = tl.full([], 1, tl.int32)
    while (slot < count) & (max_distance > 0):
        tl.store(samples + cloud * count + slot, index)
        squared = _compute_squared(xs, ys, zs, points + 3 * index)
        distances = tl.where(squared < distances, squared, distances)
        max_distance, index = tl.max(distances, axis=0, return_indices=True)
        slot += 1


@triton.jit
def _run_nms(
    points, order, indices, size, limit, squared_radius, BLOCK: tl.constexpr, TILE: tl.constexpr
):
    """Decide BLOCK candidates at a time, with the result of deciding them one by one."""
    lanes = tl.arange(0, BLOCK)
    start, count = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    while (start < size) & (count < limit):
        rows = tl.load(order + start + lanes, start + lanes < size, size)
        x, y, z = load_points(points, rows, size)
        is_free = (x == x).to(tl.int32)
        for first_slot in range(0, count, TILE):
            slots = first_slot + tl.arange(0, TILE)
            selected = tl.load(indices + slots, slots < count, size, cache_modifier=".cg")
            xs, ys, zs = load_points(points, selected, size)
            is_close = compute_pair_distances(x, y, z, xs, ys, zs) < squared_radius
            is_free &= 1 - tl.max(is_close.to(tl.int32), axis=1)
        is_close = compute_pair_distances(x, y, z, x, y, z) < squared_radius
        conflicts = (is_close & (lanes[None, :] < lanes[:, None])).to(tl.int32)
        # Round n settles every candidate whose chain of earlier conflicts is shorter than n.
        is_selected, has_changed = is_free, tl.max(is_free, axis=0)
        while has_changed > 0:
            updated = is_free & (1 - tl.max(conflicts & is_selected[None, :], axis=1))
            is_selected, has_changed = updated, tl.max(updated ^ is_selected, axis=0)
        targets = count + tl.cumsum(is_selected, axis=0) - 1
        tl.store(indices + targets, rows, (is_selected > 0) & (targets < limit))
        tl.debug_barrier()  # other threads load these indices next
        count += tl.sum(is_selected, axis=0)
        start += BLOCK
