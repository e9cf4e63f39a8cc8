"""The kernels in plain torch operations. These docstrings specify both backends."""

import math
from typing import Any

import torch
from torch import Tensor

from cuda_ext import TORCH_FUNCTIONS


def __getattr__(name: str) -> Any:
    if name not in TORCH_FUNCTIONS:
        raise AttributeError(f"the plain backend has no kernel '{name}'")
    return TORCH_FUNCTIONS[name]


def _compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Infinite for a NaN point. The matrix product that cdist uses would lose centimeters."""
    squared = sum((a[..., :, None, axis] - b[..., None, :, axis]) ** 2 for axis in range(3))
    return torch.as_tensor(squared).nan_to_num(math.inf, math.inf)


def knn(queries: Tensor, references: Tensor, k: int) -> Tensor:
    """Return (B, Q, k) indices, nearest first. The last valid index repeats, or 0 if none is."""
    squared = _compute_squared_distances(queries, references)
    count = min(k, squared.shape[2])
    minima, indices = squared.min(2, True) if k == 1 else squared.topk(count, 2, False)
    last = (minima.isfinite().sum(dim=2, keepdim=True) - 1).clamp(min=0)
    return indices.gather(2, torch.arange(k, device=indices.device).minimum(last))


def farthest_points(points: Tensor, count: int) -> Tensor:
    """Return (B, count) indices, starting with 0. After the last distinct point, 0 repeats."""
    distances = torch.where(points[..., 0].isnan(), -1.0, math.inf)
    samples = [torch.zeros(len(points), 1, dtype=torch.long, device=points.device)]
    for _ in range(count - 1):
        last = points.gather(1, samples[-1][..., None].expand(-1, 1, 3))
        distances = distances.fmin((points - last).square().sum(dim=2))
        samples.append(distances.argmax(dim=1, keepdim=True))
    return torch.cat(samples, dim=1)


def segment_max(rows: Tensor, segment: Tensor, count: int) -> Tensor:
    """Return (count, C) float32 maxima, -inf for an empty segment."""
    maxima = torch.full((count, rows.shape[1]), -math.inf, device=rows.device)
    values = rows.float().nan_to_num(-math.inf, math.inf, -math.inf)
    return maxima.scatter_reduce_(0, segment[:, None].expand_as(rows), values, "amax")


def suppress(points: Tensor, order: Tensor, radius: float, limit: int) -> Tensor:
    """Return (limit,) entries of `order` with no earlier selected point within `radius`, or -1."""
    points = points[order]
    is_candidate = ~points[:, 0].isnan()
    indices, selected = torch.arange(len(points), device=points.device), []
    for _ in range(limit):
        has_candidate, first = is_candidate.max(dim=0, keepdim=True)
        selected.append(order[first].where(has_candidate, -1))
        is_apart = (points - points[first]).square().sum(dim=1) >= radius**2
        is_candidate &= is_apart & (indices != first)
    return torch.cat(selected)


def merge_votes(points: Tensor, weights: Tensor, bandwidth: float) -> Tensor:
    """Return (M, 4) sums over the points within `bandwidth`: weighted offsets, and weights."""
    falloff = (1 - _compute_squared_distances(points, points) / bandwidth**2).clamp(min=0)
    influence = falloff * weights.nan_to_num()
    offsets = (points - points[:, None]).nan_to_num()
    return torch.column_stack([(influence[..., None] * offsets).sum(dim=1), influence.sum(dim=1)])


def _contains_points(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    x, y, z = (points[:, axis] - boxes[:, axis, None] for axis in range(3))
    cos, sin = boxes[:, 6:].cos(), boxes[:, 6:].sin()
    length, width, height = (boxes[:, 3:6, None] / 2 + margin).unbind(dim=1)
    along, across = cos * x + sin * y, cos * y - sin * x
    return (along.abs() <= length) & (across.abs() <= width) & (z.abs() <= height)


def first_box(points: Tensor, boxes: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Return what `ops.assign_points_to_boxes` returns."""
    is_inside = _contains_points(points, boxes, margin)
    in_any, first = is_inside.max(dim=0)
    return first.where(in_any, -1).int(), is_inside.sum(dim=1)


def sample_boxes(
    points: Tensor, inner: Tensor, outer: Tensor, count: int, quota: int
) -> tuple[Tensor, Tensor]:
    """Return `ops.sample_boxes`'s (B, count) indices, zero-padded, and (B, 2) inner and total."""
    is_outer = _contains_points(points, outer, 0.0)
    is_inner = is_outer & _contains_points(points, inner, 0.0)
    inner_ranks, shell_ranks = is_inner.cumsum(dim=1), (is_outer & ~is_inner).cumsum(dim=1)
    inner_count = inner_ranks[:, -1:].clamp(max=quota)
    shell_count = shell_ranks[:, -1:].minimum(count - inner_count)
    slots = torch.arange(count, device=points.device)
    regions = (inner_ranks, slots, inner_count), (shell_ranks, slots - inner_count, shell_count)
    samples = [
        torch.searchsorted(ranks, ((slot + 1) * ranks[:, -1:] - 1) // size.clamp(min=1) + 1)
        for ranks, slot, size in regions
    ]
    total = inner_count + shell_count
    indices = samples[0].where(slots < inner_count, samples[1]).where(slots < total, 0)
    return indices, torch.cat([inner_count, total], dim=1)
