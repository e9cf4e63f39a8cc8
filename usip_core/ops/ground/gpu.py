"""The GPU ground estimator, as tensor operations on the grid. `cpu.py` documents each step."""

import math

import cuda_ext
from usip_core.ops.ground import config
from usip_core.ops.ground.config import BLOCK_SIDE, BORDER, CELL_SIZE, DIAGONAL, THRESHOLDS
from usip_core.ops.ground.gradients import fit_gradients
from usip_core.ops.lazy_torch import Tensor, torch


def estimate_ground_height(points: Tensor, max_range: float = math.inf) -> Tensor:
    """Return the (N,) ground z in m under (N, 3) `points`, in which rows of NaN are padding."""
    points = points.float()
    if max_range == math.inf:
        max_range = float(points.nan_to_num().abs().max())
    return _ground_heights(points.contiguous(), config.compute_half_side(max_range / CELL_SIZE))


@cuda_ext.define_kernel
def _ground_heights(points: Tensor, half: int) -> Tensor:
    side, z = 2 * half, points[:, 2].nan_to_num(math.inf)
    positions = (points[:, :2].nan_to_num() / CELL_SIZE + half).clamp(BORDER, side - BORDER - 1)
    u, v = positions.long().unbind(dim=1)
    min_z = z.new_full((side * side,), math.inf).scatter_reduce_(0, u * side + v, z, "amin")
    max_z = z.new_full((side * side,), -math.inf)
    max_z.scatter_reduce_(0, u * side + v, points[:, 2].nan_to_num(-math.inf), "amax")
    max_z = max_z.view(side, side)
    min_z = _remove_reflections(_remove_mirror_images(min_z.view(side, side), max_z))
    min_z, is_ground = _find_ground(min_z, CELL_SIZE, THRESHOLDS.min_pit_depth)
    is_ramp = _find_ramps(min_z, max_z, is_ground)
    ground = _extrapolate_ground(min_z, is_ground | is_ramp)
    ground = ground.where(is_ramp.any(), _fill_from_nearest(min_z, is_ground, CELL_SIZE)[1])

    corners = (positions - 0.5).long()
    x, y = (positions - 0.5 - corners).unbind(dim=1)
    index = corners[:, 0] * side + corners[:, 1]
    low, high = (ground.take(row).lerp(ground.take(row + 1), y) for row in (index, index + side))
    return low.lerp(high, x).where(is_ground.any(), z.min())


def _is_within_slope(min_z: Tensor, max_step: float) -> Tensor:
    limit, _ = _propagate_costs(min_z, min_z, max_step)
    return (min_z <= limit + THRESHOLDS.roughness) & (min_z < math.inf)


def _find_ground(min_z: Tensor, spacing: float, pit_depth: float) -> tuple[Tensor, Tensor]:
    """Return `min_z` without its pits, and the mask of the ground cells apart from ramps."""
    span, padded = 2 * BORDER + 1, torch.nn.functional.pad(min_z, (BORDER,) * 4, value=math.inf)
    rise = (padded.unfold(0, span, 1).unfold(1, span, 1) - min_z[:, :, None, None]).flatten(2)
    higher_count = ((rise >= pit_depth) & (rise < math.inf)).sum(dim=2)
    other_count = (rise < pit_depth).sum(dim=2)
    is_plateau = (rise.abs() < pit_depth / 2).sum(dim=2) >= THRESHOLDS.min_plateau_cells
    min_z = min_z.where((other_count > 3) | (higher_count < 2 * other_count), math.inf)
    return min_z, is_plateau | _is_within_slope(min_z, THRESHOLDS.max_slope * spacing)


def _fill_from_nearest(values: Tensor, is_source: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    """Return the distance to each cell's nearest source, and that one's value."""
    return _propagate_costs(torch.where(is_source, 0.0, math.inf), values, spacing)


def _fill_ground(min_z: Tensor, spacing: float, pit_depth: float) -> tuple[Tensor, Tensor]:
    return _fill_from_nearest(*_find_ground(min_z, spacing, pit_depth), spacing)


def _find_ramps(min_z: Tensor, max_z: Tensor, is_ground: Tensor) -> Tensor:
    is_candidate = _is_within_slope(min_z, THRESHOLDS.max_ramp_slope * CELL_SIZE) & ~is_ground
    is_candidate &= max_z - min_z < THRESHOLDS.max_ramp_span
    span, radius = 2 * config.RAMP_RADIUS + 1, config.RAMP_RADIUS
    pool = torch.nn.functional.avg_pool2d
    counts = pool(is_candidate[None].float(), span, 1, radius, divisor_override=1)[0]
    slopes = torch.hypot(*_fit_cell_gradients(min_z, is_ground | is_candidate)) / CELL_SIZE
    is_steep = is_candidate & (slopes > THRESHOLDS.max_slope)
    is_ramp = is_steep | (is_candidate & (counts >= THRESHOLDS.min_ramp_cells))
    return is_ramp & (is_steep.sum() >= THRESHOLDS.min_steep_cells)


def _fit_cell_gradients(min_z: Tensor, mask: Tensor) -> list[Tensor]:
    """Return, for each cell, the gradient of its block along u and along v."""
    indices = torch.arange(len(min_z), device=min_z.device)
    (u, v), z = torch.meshgrid([indices.double()] * 2, indexing="ij"), min_z.where(mask, 0).double()
    cells = torch.stack([torch.ones_like(z), u, v, z, u * u, u * v, v * v, u * z, v * z, z * z])
    moments = torch.nn.functional.avg_pool2d(cells * mask, BLOCK_SIDE, divisor_override=1)
    gradients = fit_gradients(torch.nn.functional.pad(moments, (1,) * 4))
    return [grid[indices[:, None] // BLOCK_SIDE, indices // BLOCK_SIDE] for grid in gradients]


def _extrapolate_ground(min_z: Tensor, is_ground: Tensor) -> Tensor:
    side = len(min_z)
    indices = torch.arange(side * side, device=min_z.device).view(side, side)
    _, nearest = _fill_from_nearest(indices.float(), is_ground, 1.0)
    nearest = nearest.nan_to_num(posinf=0).long()  # infinite if no cell is ground
    du, dv = (grid.take(nearest) for grid in _fit_cell_gradients(min_z, is_ground))
    rise = du * (indices // side - nearest // side) + dv * (indices % side - nearest % side)
    return min_z.take(nearest) + (rise + config.LOWEST_POINT_OFFSET * (du.abs() + dv.abs())).float()


def _remove_mirror_images(min_z: Tensor, max_z: Tensor) -> Tensor:
    flat_z = _remove_reflections(min_z.where(max_z - min_z < THRESHOLDS.max_flat_span, math.inf))
    distance, ground = _fill_ground(flat_z, CELL_SIZE, THRESHOLDS.min_pit_depth)
    depth = ground - min_z
    is_deep = depth > THRESHOLDS.min_mirror_depth + THRESHOLDS.mirror_depth_slope * distance
    is_image = is_deep & (max_z - ground > depth - THRESHOLDS.max_flat_span)
    dilated = torch.nn.functional.max_pool2d(is_image[None].float(), 2 * BORDER + 1, 1, BORDER)
    return min_z.where(~((dilated[0] > 0) & (depth > THRESHOLDS.min_rim_depth)), math.inf)


def _remove_reflections(min_z: Tensor) -> Tensor:
    side, min_count, pit_depth = BLOCK_SIDE, THRESHOLDS.min_block_cells, THRESHOLDS.min_pit_depth
    blocks = min_z.unfold(0, side, side).unfold(1, side, side).flatten(2).sort(dim=2).values
    coarse = blocks[..., min_count // 2].where(blocks[..., min_count - 1] < math.inf, math.inf)
    distance, ground = _fill_ground(coarse, side * CELL_SIZE, side * pit_depth)
    limit = ground - pit_depth - THRESHOLDS.max_slope * (distance + side * CELL_SIZE / 2)
    limit = limit[:, None, :, None].expand(-1, side, -1, side).reshape(min_z.shape)
    return min_z.where(~(min_z < limit), math.inf)


def _propagate_costs(cost: Tensor, value: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """A shortest path follows one axis and then one diagonal, so four passes suffice."""
    for du, dv, length in ((1, 0, 1.0), (0, 1, 1.0), (1, 1, DIAGONAL), (1, -1, DIAGONAL)):
        cost, value = _spread_along(cost, value, du, dv, step * length)
    return cost, value


def _spread_along(
    cost: Tensor, value: Tensor, du: int, dv: int, step_cost: float
) -> tuple[Tensor, Tensor]:
    """Return per grid cell the minimum `cost + steps * step_cost` along (du, dv), and its `value`.

    The grids are square. Among equal costs, the smallest value is taken.
    """
    side = len(cost)
    u, v, source = torch.meshgrid(*[torch.arange(side, device=cost.device)] * 3, indexing="ij")
    steps = source - (u if du else v)
    u, v = u + du * steps, v + dv * steps
    cell = u * side + v.clamp(0, side - 1)
    costs = (cost.take(cell) + steps.abs() * step_cost).where((v >= 0) & (v < side), math.inf)
    minima = costs.amin(dim=2)
    is_best = (costs == minima[..., None]) & costs.isfinite()
    return minima, value.take(cell).where(is_best, math.inf).amin(dim=2)
