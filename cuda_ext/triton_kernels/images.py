"""Range images and bird's-eye views."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import INF, get_block_rows, load_points
from usip_core.ops import bev
from usip_core.ops import range_image as projection

_BLOCK = 512
_ROWS = tl.constexpr(projection.ROWS)
_BINS = tl.constexpr(bev.BIN_COUNT)
_MARGIN = tl.constexpr(bev.MARGIN)


def range_image(points: Tensor, is_spherical: bool = False) -> Tensor:
    points, resolution = points.float().contiguous(), projection.get_resolution(is_spherical)
    image, grid = points.new_full((projection.ROWS, resolution[0]), math.inf), _get_grid(points)
    _render_ranges[grid](points, image, *points.shape, *resolution, is_spherical, _BLOCK)
    return image


def ray_overshoot(image: Tensor, points: Tensor, rows: int) -> Tensor:
    flat, resolution = points.float().reshape(-1, 3).contiguous(), projection.get_resolution(False)
    out, image = flat.new_empty(points.shape[:-1]), image.contiguous()
    _compare_ranges[_get_grid(flat)](flat, image, out, len(flat), *resolution, rows, _BLOCK)
    return out


def occupancy(points: Tensor, levels: Sequence[float], side: int) -> tuple[Tensor, Tensor, Tensor]:
    points, size = points.float().contiguous(), bev.get_pattern_size(levels)
    patterns = points.new_zeros(side * side, size, dtype=torch.uint8)
    counts = points.new_zeros(side * side, dtype=torch.int32)
    cells = points.new_empty(len(points), dtype=torch.long)
    outputs, edges = (patterns, counts, cells), tuple(map(float, levels))
    _fill_occupancy[_get_grid(points)](points, *outputs, *points.shape, side, edges, _BLOCK)
    return outputs


def _get_grid(points: Tensor) -> tuple[int]:
    return (triton.cdiv(len(points), _BLOCK),)


@triton.jit
def _project_points(x, y, z, column_count, row_scale, IS_SPHERICAL: tl.constexpr):
    """Return the pixel indices, the ranges and whether each point is in the image."""
    ranges = tl.sqrt(x * x + y * y + z * z) if IS_SPHERICAL else tl.sqrt(x * x + y * y)
    x_ratio = x / (tl.abs(x) + tl.abs(y))
    azimuth = tl.where(y >= 0, 1 - x_ratio, 3 + x_ratio)
    row = z / ranges * row_scale + _ROWS / 2
    is_inside = (row >= 0) & (row < _ROWS) & (azimuth == azimuth)
    column = tl.minimum(tl.maximum(azimuth * (column_count / 4), 0.0), column_count - 1.0)
    pixels = row.to(tl.int32) * column_count + column.to(tl.int32)
    return tl.where(is_inside, pixels, 0), ranges, is_inside


@triton.jit
def _render_ranges(
    points, image, count, width, column_count, row_scale,
    IS_SPHERICAL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    x, y, z = load_points(points, get_block_rows(BLOCK), count, width)
    pixels, ranges, is_inside = _project_points(x, y, z, column_count, row_scale, IS_SPHERICAL)
    tl.atomic_min(image + pixels, ranges, is_inside, sem="relaxed")


@triton.jit
def _compare_ranges(
    points, image, out, count, column_count, row_scale, RADIUS: tl.constexpr, BLOCK: tl.constexpr
):
    rows = get_block_rows(BLOCK)
    x, y, z = load_points(points, rows, count)
    pixels, ranges, is_inside = _project_points(x, y, z, column_count, row_scale, False)
    measured = tl.full([BLOCK], INF, tl.float32)
    for step in tl.static_range(2 * RADIUS + 1):
        sources = pixels + (step + 1) // 2 * (step % 2 * 2 - 1) * column_count
        mask = is_inside & (sources >= 0) & (sources < _ROWS * column_count)
        measured = tl.where(measured < INF, measured, tl.load(image + sources, mask, INF))
    tl.store(out + rows, tl.where(measured < INF, measured - ranges, float("nan")), rows < count)


@triton.jit
def _fill_occupancy(
    points, patterns, counts, cells, count, width, side, edges, BLOCK: tl.constexpr
):
    rows, half = get_block_rows(BLOCK), side // 2
    x, y, _ = load_points(points, rows, count, width)
    height, level = (
        tl.load(points + rows * width + 3, rows < count, 0.0),
        tl.full([BLOCK], -1, tl.int32),
    )
    for index in tl.static_range(len(edges)):
        level += (height > edges[index]).to(tl.int32)
    is_inside = (tl.abs(x) < half - _MARGIN) & (tl.abs(y) < half - _MARGIN) & (level >= 0)
    u = tl.floor(tl.where(is_inside, x, 0.0) * _BINS).to(tl.int32) + half * _BINS
    v = tl.floor(tl.where(is_inside, y, 0.0) * _BINS).to(tl.int32) + half * _BINS
    cell = tl.where(is_inside, u // _BINS * side + v // _BINS, 0)
    slots = ((cell * len(edges) + level) * _BINS + u % _BINS) * _BINS + v % _BINS
    tl.store(patterns + slots, tl.full([BLOCK], 1, tl.uint8), is_inside)
    tl.atomic_add(counts + cell, 1, is_inside, sem="relaxed")
    tl.store(cells + rows, cell, rows < count)
