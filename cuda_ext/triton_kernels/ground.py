"""The ground estimator's steps, which `usip_core.ops.ground.cpu` documents.

A set of cells is a grid of distances: 0 for a member, and infinite for the others.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ext.triton_kernels.loads import INF, get_block_rows, load_points
from usip_core.ops.ground import config, gradients
from usip_core.ops.ground.config import THRESHOLDS

_POINTS = 512
_CELLS = 64
_SOURCES = 32
_BLOCKS = 4
_CELL_SIZE = tl.constexpr(config.CELL_SIZE)
_BORDER = tl.constexpr(config.BORDER)
_BLOCK_SIDE = tl.constexpr(config.BLOCK_SIDE)
_RAMP_RADIUS = tl.constexpr(config.RAMP_RADIUS)
_LOWEST_POINT_OFFSET = tl.constexpr(config.LOWEST_POINT_OFFSET)
_NEIGHBOR_WEIGHT = tl.constexpr(gradients.NEIGHBOR_WEIGHT)
_RIDGE = tl.constexpr(gradients.RIDGE)


def ground_heights(points: Tensor, half: int) -> Tensor:
    side, point_grid = 2 * half, (triton.cdiv(len(points), _POINTS),)
    # Each cell's minimum z and minimum -z; the third grid's first cell is the cloud's minimum z.
    extrema = points.new_full((3, side, side), math.inf)
    _scatter_extrema[point_grid](points, extrema, *points.shape, side, _POINTS)
    min_z, negated_max_z, lowest_z = extrema
    min_z = _remove_reflections(_remove_mirror_images(min_z, negated_max_z))
    min_z, ground = _find_ground(min_z, config.CELL_SIZE, THRESHOLDS.min_pit_depth)
    grid, heights = _fill_with_ramps(min_z, negated_max_z, ground), points.new_empty(len(points))
    _interpolate_grid[point_grid](points, grid, lowest_z, heights, *points.shape, side, _POINTS)
    return heights


def _map_cells(
    kernel: triton.JITFunction, output_count: int, grid: Tensor, *arguments: object
) -> list[Tensor]:
    """Return the grids that `kernel(*outputs, side, grid, *arguments, BLOCK)` writes."""
    outputs = [torch.empty_like(grid) for _ in range(output_count)]
    block = min(_CELLS, triton.next_power_of_2(grid.numel()))
    kernel[(triton.cdiv(grid.numel(), block),)](*outputs, len(grid), grid, *arguments, block)
    return outputs


def _propagate_costs(cost: Tensor, value: Tensor, step: float) -> list[Tensor]:
    """A shortest path follows one axis and then one diagonal, so two passes suffice."""
    cost, value = _map_cells(_spread_costs, 2, cost, value, step, 0, _SOURCES)
    return _map_cells(_spread_costs, 2, cost, value, step * config.DIAGONAL, 1, _SOURCES)


def _find_ground(min_z: Tensor, spacing: float, pit_depth: float) -> tuple[Tensor, Tensor]:
    min_z, plateaus = _map_cells(_classify_cells, 2, min_z, pit_depth, THRESHOLDS.min_plateau_cells)
    limit, _ = _propagate_costs(min_z, min_z, THRESHOLDS.max_slope * spacing)
    return min_z, _map_cells(_mark_ground, 1, min_z, limit, plateaus, THRESHOLDS.roughness)[0]


def _fill_ground(min_z: Tensor, spacing: float, pit_depth: float) -> list[Tensor]:
    min_z, ground = _find_ground(min_z, spacing, pit_depth)
    return _propagate_costs(ground, min_z, spacing)


def _remove_reflections(min_z: Tensor) -> Tensor:
    side, pit_depth = config.BLOCK_SIDE, THRESHOLDS.min_pit_depth
    coarse = min_z.new_empty(len(min_z) // side, len(min_z) // side)
    grid = (triton.cdiv(coarse.numel(), _BLOCKS),)
    _compute_block_heights[grid](coarse, len(coarse), min_z, THRESHOLDS.min_block_cells, _BLOCKS)
    filled = _fill_ground(coarse, side * config.CELL_SIZE, side * pit_depth)
    return _map_cells(_clear_reflections, 1, min_z, *filled, pit_depth, THRESHOLDS.max_slope)[0]


def _remove_mirror_images(min_z: Tensor, negated_max_z: Tensor) -> Tensor:
    limits = THRESHOLDS.max_flat_span, THRESHOLDS.min_mirror_depth, THRESHOLDS.mirror_depth_slope
    (flat_z,) = _map_cells(_select_flat_cells, 1, min_z, negated_max_z, THRESHOLDS.max_flat_span)
    filled = _fill_ground(_remove_reflections(flat_z), config.CELL_SIZE, THRESHOLDS.min_pit_depth)
    arguments = negated_max_z, *filled, *limits, THRESHOLDS.min_rim_depth
    return _map_cells(_clear_mirrored_cells, 1, min_z, *arguments)[0]


def _fit_gradients(min_z: Tensor, ground: Tensor, others: Tensor) -> Tensor:
    """Return the (2, B, B) gradients of the cells that are in either set."""
    count = len(min_z) // config.BLOCK_SIDE
    slopes, grid = min_z.new_empty(2, count, count), (triton.cdiv(count * count, _BLOCKS),)
    limits = THRESHOLDS.max_level_slope, THRESHOLDS.max_plane_residual, THRESHOLDS.max_ramp_slope
    _fit_planes[grid](slopes, count, min_z, ground, others, *limits, _BLOCKS)
    return slopes


def _fill_with_ramps(min_z: Tensor, negated_max_z: Tensor, ground: Tensor) -> Tensor:
    limit, _ = _propagate_costs(min_z, min_z, THRESHOLDS.max_ramp_slope * config.CELL_SIZE)
    limits = THRESHOLDS.roughness, THRESHOLDS.max_ramp_span
    (candidates,) = _map_cells(_mark_candidates, 1, min_z, negated_max_z, limit, ground, *limits)
    slopes, steep_count = _fit_gradients(min_z, ground, candidates), min_z.new_zeros(1)
    limits = THRESHOLDS.max_slope, THRESHOLDS.min_ramp_cells
    (ramps,) = _map_cells(_mark_ramps, 1, candidates, slopes, steep_count, *limits)
    condition = steep_count, THRESHOLDS.min_steep_cells
    sources, values = _map_cells(_select_sources, 2, min_z, ground, ramps, *condition)
    _, nearest = _propagate_costs(sources, values, 1.0)
    slopes = _fit_gradients(min_z, ground, ramps)
    return _map_cells(_follow_gradients, 1, min_z, nearest, slopes, *condition)[0]


@triton.jit
def _get_cells(side, BLOCK: tl.constexpr):
    """Return this program's cells. Past the grid's end, the last one repeats."""
    return tl.minimum(get_block_rows(BLOCK), side * side - 1)


@triton.jit
def _get_window(cells, side, RADIUS: tl.constexpr, SIZE: tl.constexpr):
    """Return the (BLOCK, SIZE) cells within RADIUS of `cells`, and the mask of the valid ones."""
    lanes, span = tl.arange(0, SIZE)[None, :], 2 * RADIUS + 1
    u = (cells // side)[:, None] + lanes // span - RADIUS
    v = (cells % side)[:, None] + lanes % span - RADIUS
    return u * side + v, (lanes < span * span) & (u >= 0) & (u < side) & (v >= 0) & (v < side)


@triton.jit
def _get_blocks(cells, side):
    return cells // side // _BLOCK_SIDE * (side // _BLOCK_SIDE) + cells % side // _BLOCK_SIDE


@triton.jit
def _load_slopes(slopes, cells, side):
    addresses, count = slopes + _get_blocks(cells, side), side // _BLOCK_SIDE
    return tl.load(addresses), tl.load(addresses + count * count)


@triton.jit
def _count_true(mask):
    return tl.sum(mask.to(tl.int32), axis=1)


@triton.jit
def _to_grid(coordinate, side):
    position = tl.where(coordinate == coordinate, coordinate, 0.0) / _CELL_SIZE + side // 2
    return tl.minimum(tl.maximum(position, _BORDER * 1.0), side - _BORDER - 1.0)


@triton.jit
def _scatter_extrema(points, extrema, count, width, side, BLOCK: tl.constexpr):
    x, y, z = load_points(points, get_block_rows(BLOCK), count, width)
    cells = _to_grid(x, side).to(tl.int32) * side + _to_grid(y, side).to(tl.int32)
    tl.atomic_min(extrema + cells, z, z == z, sem="relaxed")
    tl.atomic_min(extrema + side * side + cells, 0.0 - z, z == z, sem="relaxed")
    lowest_z = tl.min(tl.where(z == z, z, INF), axis=0)
    tl.atomic_min(extrema + 2 * side * side, lowest_z, sem="relaxed")


@triton.jit
def _interpolate_grid(points, grid, lowest_z, heights, count, width, side, BLOCK: tl.constexpr):
    rows = get_block_rows(BLOCK)
    x, y, _ = load_points(points, rows, count, width)
    x, y = _to_grid(x, side) - 0.5, _to_grid(y, side) - 0.5
    corners = grid + x.to(tl.int32) * side + y.to(tl.int32)
    x, y = x - tl.floor(x), y - tl.floor(y)
    low, high = tl.load(corners), tl.load(corners + side)
    low += y * (tl.load(corners + 1) - low)
    high += y * (tl.load(corners + side + 1) - high)
    z = low + x * (high - low)  # NaN if no cell is ground
    tl.store(heights + rows, tl.where(z == z, z, tl.load(lowest_z)), rows < count)


@triton.jit
def _merge_line(min_cost, min_value, cost, value, u, v, step_costs, side):
    sources, inside = u * side + v, (u >= 0) & (u < side) & (v >= 0) & (v < side)
    costs = tl.load(cost + sources, inside, INF) + step_costs
    new_min = tl.minimum(min_cost, tl.min(costs, axis=1))
    is_best = (costs == new_min[:, None]) & (costs < INF)
    line_value = tl.min(tl.load(value + sources, is_best, INF), axis=1)
    return new_min, tl.where(new_min < min_cost, line_value, tl.minimum(min_value, line_value))


@triton.jit
def _spread_costs(
    new_cost, new_value, side, cost, value, step_cost,
    SHEAR: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Take the cheapest source along both axes, or with a SHEAR of 1 along both diagonals."""
    cells = _get_cells(side, BLOCK)
    u, v = (cells // side)[:, None], (cells % side)[:, None]
    min_cost, min_value = tl.full([BLOCK], INF, tl.float32), tl.full([BLOCK], INF, tl.float32)
    for start in range(0, side, TILE):
        line = (start + tl.arange(0, TILE))[None, :]
        du, dv = line - u, line - v
        min_cost, min_value = _merge_line(
            min_cost, min_value, cost, value, u + du, v + SHEAR * du, tl.abs(du) * step_cost, side
        )
        min_cost, min_value = _merge_line(
            min_cost, min_value, cost, value, u - SHEAR * dv, v + dv, tl.abs(dv) * step_cost, side
        )
    tl.store(new_cost + cells, min_cost)
    tl.store(new_value + cells, min_value)


@triton.jit
def _classify_cells(cleared, plateaus, side, min_z, depth, min_level_count, BLOCK: tl.constexpr):
    cells = _get_cells(side, BLOCK)
    z = tl.load(min_z + cells)
    window, mask = _get_window(cells, side, _BORDER, 32)
    rise = tl.load(min_z + window, mask, INF) - z[:, None]
    higher_count, other_count = (
        _count_true((rise >= depth) & (rise < INF)),
        _count_true(rise < depth),
    )
    is_pit = (other_count <= 3) & (higher_count >= 2 * other_count)
    tl.store(cleared + cells, tl.where(is_pit, INF, z))
    is_plateau = _count_true(tl.abs(rise) < depth / 2) >= min_level_count
    tl.store(plateaus + cells, tl.where(is_plateau, 0.0, INF))


@triton.jit
def _mark_ground(ground, side, min_z, limit, plateaus, roughness, BLOCK: tl.constexpr):
    cells = _get_cells(side, BLOCK)
    z = tl.load(min_z + cells)
    is_within_slope = (z <= tl.load(limit + cells) + roughness) & (z < INF)
    tl.store(ground + cells, tl.where(is_within_slope, 0.0, tl.load(plateaus + cells)))


@triton.jit
def _compute_block_heights(coarse, count, min_z, min_cell_count, BLOCK: tl.constexpr):
    blocks, side = _get_cells(count, BLOCK), count * _BLOCK_SIDE
    centers = (blocks // count * side + blocks % count) * _BLOCK_SIDE + _BLOCK_SIDE // 2 * (
        side + 1
    )
    window, mask = _get_window(centers, side, _BLOCK_SIDE // 2, 32)
    z = tl.load(min_z + window, mask, INF)
    ranks = tl.sum((z[:, None, :] <= z[:, :, None]).to(tl.int32), axis=2)
    height = tl.min(tl.where(ranks > min_cell_count // 2, z, INF), axis=1)
    tl.store(coarse + blocks, tl.where(_count_true(z < INF) >= min_cell_count, height, INF))


@triton.jit
def _clear_reflections(cleared, side, min_z, distance, coarse, depth, slope, BLOCK: tl.constexpr):
    cells = _get_cells(side, BLOCK)
    z, blocks = tl.load(min_z + cells), _get_blocks(cells, side)
    max_depth = depth + slope * (tl.load(distance + blocks) + _BLOCK_SIDE * _CELL_SIZE / 2)
    tl.store(cleared + cells, tl.where(z < tl.load(coarse + blocks) - max_depth, INF, z))


@triton.jit
def _select_flat_cells(flat_z, side, min_z, negated_max_z, max_span, BLOCK: tl.constexpr):
    cells = _get_cells(side, BLOCK)
    z = tl.load(min_z + cells)
    tl.store(flat_z + cells, tl.where(-tl.load(negated_max_z + cells) - z < max_span, z, INF))


@triton.jit
def _clear_mirrored_cells(
    cleared, side, min_z, negated_max_z, distance, ground_z,
    max_span, min_depth, depth_slope, min_rim_depth, BLOCK: tl.constexpr,
):  # fmt: skip
    cells = _get_cells(side, BLOCK)
    window, mask = _get_window(cells, side, _BORDER, 32)
    ground = tl.load(ground_z + window, mask, 0.0)
    depth = ground - tl.load(min_z + window, mask, INF)
    is_deep = depth > min_depth + depth_slope * tl.load(distance + window, mask, 0.0)
    is_image = is_deep & (-tl.load(negated_max_z + window, mask, INF) - ground > depth - max_span)
    z = tl.load(min_z + cells)
    is_cleared = (_count_true(is_image) > 0) & (tl.load(ground_z + cells) - z > min_rim_depth)
    tl.store(cleared + cells, tl.where(is_cleared, INF, z))


@triton.jit
def _mark_candidates(
    candidates, side, min_z, negated_max_z, limit, ground, roughness, max_span, BLOCK: tl.constexpr
):
    cells = _get_cells(side, BLOCK)
    z = tl.load(min_z + cells)
    is_candidate = (z <= tl.load(limit + cells) + roughness) & (z < INF)
    is_candidate &= (tl.load(ground + cells) > 0) & (-tl.load(negated_max_z + cells) - z < max_span)
    tl.store(candidates + cells, tl.where(is_candidate, 0.0, INF))


@triton.jit
def _mark_ramps(
    ramps, side, candidates, slopes, steep_count, max_slope, min_count, BLOCK: tl.constexpr
):
    cells = _get_cells(side, BLOCK)
    du, dv = _load_slopes(slopes, cells, side)
    is_candidate = tl.load(candidates + cells) == 0
    is_steep = is_candidate & (tl.sqrt(du * du + dv * dv) / _CELL_SIZE > max_slope)
    window, mask = _get_window(cells, side, _RAMP_RADIUS, 64)
    is_clustered = _count_true(tl.load(candidates + window, mask, INF) == 0) >= min_count
    tl.store(ramps + cells, tl.where(is_steep | (is_candidate & is_clustered), 0.0, INF))
    tl.atomic_add(steep_count, tl.sum(is_steep.to(tl.float32), axis=0), sem="relaxed")


@triton.jit
def _select_sources(
    sources, values, side, min_z, ground, ramps, steep_count, min_steep_count, BLOCK: tl.constexpr
):
    """With a ramp, each cell needs its nearest source's index; otherwise only its z."""
    cells, has_ramp = _get_cells(side, BLOCK), tl.load(steep_count) >= min_steep_count
    ramp = tl.where(has_ramp, tl.load(ramps + cells), INF)
    tl.store(sources + cells, tl.minimum(tl.load(ground + cells), ramp))
    tl.store(values + cells, tl.where(has_ramp, cells.to(tl.float32), tl.load(min_z + cells)))


@triton.jit
def _follow_gradients(
    grid, side, min_z, nearest, slopes, steep_count, min_steep_count, BLOCK: tl.constexpr
):
    cells, has_ramp = _get_cells(side, BLOCK), tl.load(steep_count) >= min_steep_count
    value = tl.load(nearest + cells)
    sources = tl.where(has_ramp, value, 0.0).to(tl.int32)
    du, dv = _load_slopes(slopes, sources, side)
    rise = du * (cells // side - sources // side) + dv * (cells % side - sources % side)
    rise += _LOWEST_POINT_OFFSET * (tl.abs(du) + tl.abs(dv))
    tl.store(grid + cells, tl.where(has_ramp, tl.load(min_z + sources) + rise, value))


@triton.jit
def _clip_unit(values):
    return tl.minimum(tl.maximum(values, 0.0), 1.0)


@triton.jit
def _fit_planes(
    slopes, count, min_z, ground, others, level_slope, max_residual, max_slope, BLOCK: tl.constexpr
):
    """`gradients.fit_gradients`, on the cells of each block and of its neighbors."""
    blocks, side = _get_cells(count, BLOCK), count * _BLOCK_SIDE
    centers = (blocks // count * side + blocks % count) * _BLOCK_SIDE + _BLOCK_SIDE // 2 * (
        side + 1
    )
    window, mask = _get_window(centers, side, 3 * _BLOCK_SIDE // 2, 256)
    mask &= (tl.load(ground + window, mask, INF) == 0) | (tl.load(others + window, mask, INF) == 0)
    u = (window // side - (centers // side)[:, None]).to(tl.float32)
    v = (window % side - (centers % side)[:, None]).to(tl.float32)
    weights = tl.where(mask, tl.where(tl.abs(u) > _BLOCK_SIDE // 2, _NEIGHBOR_WEIGHT, 1.0), 0.0)
    weights *= tl.where(tl.abs(v) > _BLOCK_SIDE // 2, _NEIGHBOR_WEIGHT, 1.0)
    total, z = tl.sum(weights, axis=1) + 1e-9, tl.load(min_z + window, mask, 0.0)
    u -= (tl.sum(weights * u, axis=1) / total)[:, None]
    v -= (tl.sum(weights * v, axis=1) / total)[:, None]
    z -= (tl.sum(weights * z, axis=1) / total)[:, None]
    uu, vv = tl.sum(weights * u * u, axis=1) + _RIDGE, tl.sum(weights * v * v, axis=1) + _RIDGE
    uv, zz = tl.sum(weights * u * v, axis=1), tl.sum(weights * z * z, axis=1)
    uz, vz = tl.sum(weights * u * z, axis=1), tl.sum(weights * v * z, axis=1)
    determinant = uu * vv - uv * uv
    du, dv = (vv * uz - uv * vz) / determinant, (uu * vz - uv * uz) / determinant
    slope = tl.sqrt(du * du + dv * dv + 1e-12)
    residual = tl.sqrt(tl.maximum((zz - du * uz - dv * vz) / total, 0.0))
    factor = _clip_unit(slope / level_slope - 1) * _clip_unit(2 - residual / max_residual)
    factor *= _clip_unit(max_slope / slope)
    tl.store(slopes + blocks, factor * du)
    tl.store(slopes + count * count + blocks, factor * dv)
