"""The CPU ground estimator. In every grid, an infinite `min_z` marks an empty cell."""

from typing import Any

import numpy as np

from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel, subroutine
from usip_core.ops import simd
from usip_core.ops.dispatch import operation
from usip_core.ops.ground import config, gpu
from usip_core.ops.ground.config import (
    BLOCK_SIDE,
    BORDER,
    CELL_SIZE,
    DIAGONAL,
    LOWEST_POINT_OFFSET,
    RAMP_RADIUS,
    THRESHOLDS,
)
from usip_core.ops.ground.gradients import MOMENT_COUNT, fit_gradients

_HALF = np.float32(0.5)
_EMPTY = np.float32(np.inf)
_PADDING = np.full(simd.WIDTH, _EMPTY)


@operation(gpu.estimate_ground_height)
def estimate_ground_height(points: Floats, max_range: float = np.inf) -> Floats:
    """Return the (N,) ground z in m under finite, z-up (N, 3) `points`.

    A cell's lowest point is ground unless the slope down to another cell exceeds `max_slope`, or
    on a ramp `max_ramp_slope`. The other cells take the nearest ground's z, which in a scan with a
    ramp continues along its gradient. A `max_range` that bounds the points spares a GPU one host
    synchronization.
    """
    points = as_float32(points)
    if not len(points):
        return np.zeros(0, np.float32)
    half = config.compute_half_side(float(max(points.max(), -points.min())) / CELL_SIZE)
    min_z = np.full((2 * half, 2 * half), _EMPTY)
    max_z = -min_z
    coordinates, side = points.reshape(-1), 2 * half
    cells, fractions = np.empty(len(points), np.uint32), np.empty((2, len(points)), np.float32)
    _locate_points(coordinates, half, cells, *fractions)
    _compute_cell_extrema(coordinates, cells, min_z.reshape(-1), max_z.reshape(-1))
    with np.errstate(invalid="ignore", over="ignore"):
        _remove_mirror_images(min_z, max_z)
        _remove_reflections(min_z)
        is_ground = _find_ground(min_z, CELL_SIZE, THRESHOLDS.min_pit_depth)
        is_ramp = _find_ramps(min_z, max_z, is_ground)
    if is_ramp.any():
        min_z = _extrapolate_ground(min_z, is_ground | is_ramp)
    elif _fill_from_nearest(min_z, is_ground, CELL_SIZE)[half, half] == np.inf:
        return np.full(len(points), points[:, 2].min())
    _interpolate_grid(min_z.reshape(-1), side, cells, *fractions)
    return fractions[0]


def _is_within_slope(min_z: Floats, max_step: float) -> Mask:
    """Return the occupied cells from which no other lies more than `max_step` per cell lower."""
    limit = min_z.copy()
    _propagate_costs(limit, min_z.copy(), max_step)
    return (min_z <= limit + THRESHOLDS.roughness) & (min_z < np.inf)


def _find_ground(min_z: Floats, spacing: float, pit_depth: float) -> Mask:
    """Return the ground cells apart from ramps, and clear the pits in place."""
    is_pit, is_plateau = np.zeros((2, *min_z.shape), bool)
    padded = np.concatenate([min_z.reshape(-1), _PADDING])
    _classify_cells(
        padded, len(min_z), float(pit_depth), is_pit.reshape(-1), is_plateau.reshape(-1)
    )
    min_z[is_pit] = np.inf
    # A plateau, such as a bridge, is ground even far above other ground.
    return is_plateau | _is_within_slope(min_z, THRESHOLDS.max_slope * spacing)


def _fill_from_nearest(values: Floats, is_source: Mask, spacing: float) -> Floats:
    """Set each cell to its nearest source's value, in place, and return the distances to those."""
    distance = np.where(is_source, np.float32(0), _EMPTY)
    _propagate_costs(distance, values, float(spacing))
    return distance


def _fill_ground(min_z: Floats, spacing: float, pit_depth: float) -> Floats:
    return _fill_from_nearest(min_z, _find_ground(min_z, spacing, pit_depth), spacing)


def _find_ramps(min_z: Floats, max_z: Floats, is_ground: Mask) -> Mask:
    """Return the flat cells that are too steep for `is_ground`, but are many or on a steep plane.

    A scan line on an object in another one's shadow is neither.
    """
    is_candidate = _is_within_slope(min_z, THRESHOLDS.max_ramp_slope * CELL_SIZE) & ~is_ground
    is_candidate &= max_z - min_z < THRESHOLDS.max_ramp_span
    if np.count_nonzero(is_candidate) < THRESHOLDS.min_steep_cells:
        return np.zeros_like(is_candidate)
    slopes = np.hypot(*_fit_block_gradients(min_z, is_ground | is_candidate)) / CELL_SIZE
    is_steep = (slopes > THRESHOLDS.max_slope).repeat(BLOCK_SIDE, 0).repeat(BLOCK_SIDE, 1)
    is_ramp = is_candidate & is_steep
    if np.count_nonzero(is_ramp) < THRESHOLDS.min_steep_cells:
        return np.zeros_like(is_ramp)
    _add_clustered_cells(is_candidate, is_ramp)
    return is_ramp


def _fit_block_gradients(min_z: Floats, mask: Mask) -> tuple[Floats, Floats]:
    padded_count = len(min_z) // BLOCK_SIDE + 2
    _accumulate_moments(min_z, mask, moments := np.zeros((MOMENT_COUNT, *[padded_count] * 2)))
    return fit_gradients(moments)


def _extrapolate_ground(min_z: Floats, is_ground: Mask) -> Floats:
    """Return the z at each cell's center, from its nearest ground cell and that one's gradient."""
    nearest = np.arange(min_z.size, dtype=np.float32).reshape(min_z.shape)
    _fill_from_nearest(nearest, is_ground, 1.0)
    ground = np.empty_like(min_z)
    _follow_gradients(min_z, nearest, *_fit_block_gradients(min_z, is_ground), ground)
    return ground


def _remove_mirror_images(min_z: Floats, max_z: Floats) -> None:
    """Clear the cells that hold an object's mirror image, as on a wet road.

    Such cells can be a block's majority, so the reference ground comes from flat cells only.
    """
    ground = np.where(max_z - min_z < THRESHOLDS.max_flat_span, min_z, _EMPTY)
    _remove_reflections(ground)
    distance = _fill_ground(ground, CELL_SIZE, THRESHOLDS.min_pit_depth)
    _clear_mirrored_cells(min_z, min_z.copy(), max_z, ground, distance)


def _remove_reflections(min_z: Floats) -> None:
    """Clear the cells far below a coarse ground estimate that is robust to outliers.

    One outlier that is classified as ground would invalidate the true ground for tens of meters.
    """
    block_count, pit_depth = len(min_z) // BLOCK_SIDE, THRESHOLDS.min_pit_depth
    coarse = np.full((block_count + 2 * BORDER, block_count + 2 * BORDER), _EMPTY)
    _compute_block_heights(min_z, np.empty(THRESHOLDS.min_block_cells // 2 + 1, "f4"), coarse)
    distance = _fill_ground(coarse, BLOCK_SIDE * CELL_SIZE, BLOCK_SIDE * pit_depth)
    limit = coarse - (pit_depth + THRESHOLDS.max_slope * (distance + BLOCK_SIDE * CELL_SIZE / 2))
    bands = min_z.reshape(block_count, BLOCK_SIDE, -1)
    bands[bands < limit[BORDER:-BORDER, None, BORDER:-BORDER].repeat(BLOCK_SIDE, axis=2)] = np.inf


def _propagate_costs(cost: Floats, value: Floats, step: float) -> None:
    """Run a distance transform in place, propagating `value`; ties take the smaller.

    A shortest path follows one axis and one diagonal, so it advances by a row or by a column in
    every step. Unlike the usual two-pass transform, such sweeps vectorize.
    """
    transposed = cost.T.copy(), value.T.copy()
    _sweep_rows(*transposed, step)
    cost[:], value[:] = transposed[0].T, transposed[1].T
    _sweep_rows(cost, value, step)


@subroutine
def _to_grid(coordinate: np.float32, half: int) -> np.float32:
    low, high = np.float32(BORDER), np.float32(2 * half - BORDER - 1)
    position = coordinate / np.float32(CELL_SIZE) + np.float32(half)
    # These comparisons also map NaN into the grid.
    position = position if position > low else low
    return position if position < high else high


@kernel
def _locate_points(coordinates: Floats, half: int, cells: Indices, us: Floats, vs: Floats) -> None:
    """Write each point's flat cell index, and its position in that cell."""
    for i in range(len(cells)):
        u, v = _to_grid(coordinates[3 * i], half), _to_grid(coordinates[3 * i + 1], half)
        cells[i] = np.int32(np.floor(u) * np.float32(2 * half) + np.floor(v))
        us[i], vs[i] = u - np.floor(u), v - np.floor(v)


@kernel
def _compute_cell_extrema(
    coordinates: Floats, cells: Indices, min_z: Floats, max_z: Floats
) -> None:
    for i in range(len(cells)):
        z, low, high = coordinates[3 * i + 2], min_z[cells[i]], max_z[cells[i]]
        min_z[cells[i]], max_z[cells[i]] = z if z < low else low, z if z > high else high


@kernel
def _interpolate_grid(ground: Floats, side: int, cells: Indices, us: Floats, vs: Floats) -> None:
    """Replace `us` by the flat `ground`'s values, which are those at the cells' centers."""
    for i in range(len(cells)):
        u, v = us[i] - _HALF, vs[i] - _HALF
        u_step, v_step = np.floor(u), np.floor(v)
        cell = np.int32(cells[i]) + np.int32(u_step * np.float32(side) + v_step)
        # Unsigned indices avoid numba's wraparound check.
        low, high = ground[np.uint32(cell)], ground[np.uint32(cell + side)]
        low += (v - v_step) * (ground[np.uint32(cell + 1)] - low)
        high += (v - v_step) * (ground[np.uint32(cell + side + 1)] - high)
        us[i] = low + (u - u_step) * (high - low)


@kernel
def _clear_mirrored_cells(
    output: Floats, min_z: Floats, max_z: Floats, ground: Floats, distance: Floats
) -> None:
    for u in range(BORDER, len(min_z) - BORDER):
        for v in range(BORDER, len(min_z) - BORDER):
            depth = ground[u, v] - min_z[u, v]
            min_depth = THRESHOLDS.min_mirror_depth + THRESHOLDS.mirror_depth_slope * distance[u, v]
            if depth > min_depth and max_z[u, v] - ground[u, v] > depth - THRESHOLDS.max_flat_span:
                for a in range(u - BORDER, u + BORDER + 1):
                    for b in range(v - BORDER, v + BORDER + 1):
                        if ground[a, b] - min_z[a, b] > THRESHOLDS.min_rim_depth:
                            output[a, b] = np.inf


@kernel
def _compute_block_heights(min_z: Floats, smallest: Floats, coarse: Floats) -> None:
    """Set each block with enough cells to its k-th smallest `min_z`; (k,) `smallest` is scratch."""
    for u in range(len(min_z) // BLOCK_SIDE):
        for v in range(len(min_z) // BLOCK_SIDE):
            count = 0
            for i in range(BLOCK_SIDE * BLOCK_SIDE):
                z = min_z[u * BLOCK_SIDE + i // BLOCK_SIDE, v * BLOCK_SIDE + i % BLOCK_SIDE]
                if z < np.inf:
                    for slot in range(len(smallest)):
                        stored = smallest[slot] if slot < count else _EMPTY
                        smallest[slot], z = min(stored, z), max(stored, z)
                    count += 1
            if count >= THRESHOLDS.min_block_cells:
                coarse[u + BORDER, v + BORDER] = smallest[-1]


@kernel
def _classify_cells(min_z: Floats, side: int, depth: float, is_pit: Mask, is_plateau: Mask) -> None:
    """A pit lies `depth` below nearly all its neighbors; a plateau is level with nearly all.

    The grids are flat, and `min_z` is padded by one vector. The border's cells are empty.
    """
    margin, zero, one, empty = BORDER * (side + 1), simd.splat(0), simd.splat(1), simd.splat(np.inf)
    for start in range(margin, side * side - margin, simd.WIDTH):
        z = simd.load(min_z, start)
        bits = simd.to_bits(z < empty)
        if not bits:
            continue
        level_count = higher_count = other_count = zero
        for row in range(start - margin, start + margin, side):
            for cell in range(row, row + 2 * BORDER + 1):
                rise = simd.load(min_z, cell) - z
                is_level = simd.maximum(rise, zero - rise) < simd.splat(depth / 2)
                is_higher = (simd.splat(depth) <= rise) & (rise < empty)
                level_count = level_count + simd.where(is_level, one, zero)
                higher_count = higher_count + simd.where(is_higher, one, zero)
                other_count = other_count + simd.where(rise < simd.splat(depth), one, zero)
        is_lowest = (other_count <= simd.splat(3)) & (other_count + other_count <= higher_count)
        pit_bits = simd.to_bits(is_lowest)
        plateau_bits = simd.to_bits(simd.splat(THRESHOLDS.min_plateau_cells) <= level_count)
        while bits:
            lane, bits = simd.find_first_set(bits), bits & (bits - 1)
            is_pit[start + lane] = pit_bits >> lane & 1
            is_plateau[start + lane] = plateau_bits >> lane & 1


@kernel
def _add_clustered_cells(is_candidate: Mask, is_ramp: Mask) -> None:
    side = len(is_ramp)
    for u in range(side):
        for v in range(side):
            if is_candidate[u, v]:
                count = 0
                for a in range(max(u - RAMP_RADIUS, 0), min(u + RAMP_RADIUS + 1, side)):
                    for b in range(max(v - RAMP_RADIUS, 0), min(v + RAMP_RADIUS + 1, side)):
                        count += is_candidate[a, b]
                is_ramp[u, v] |= count >= THRESHOLDS.min_ramp_cells


@kernel
def _accumulate_moments(min_z: Floats, is_ground: Mask, moments: Floats) -> None:
    for row in range(len(min_z)):
        for column in range(len(min_z)):
            if is_ground[row, column]:
                u, v, z = np.float64(row), np.float64(column), np.float64(min_z[row, column])
                terms = 1.0, u, v, z, u * u, u * v, v * v, u * z, v * z, z * z
                for i in range(MOMENT_COUNT):
                    moments[i, row // BLOCK_SIDE + 1, column // BLOCK_SIDE + 1] += terms[i]


@kernel
def _follow_gradients(
    min_z: Floats, nearest: Floats, along_u: Floats, along_v: Floats, ground: Floats
) -> None:
    side, block_side = np.uint32(len(min_z)), np.uint32(BLOCK_SIDE)
    for u in range(len(min_z)):
        for v in range(len(min_z)):
            index = np.uint32(nearest[u, v])
            a, b = index // side, index % side
            block = a // block_side, b // block_side
            du, dv = along_u[block], along_v[block]
            rise = du * (u - np.float64(a)) + dv * (v - np.float64(b))
            ground[u, v] = min_z[a, b] + rise + LOWEST_POINT_OFFSET * (abs(du) + abs(dv))


@kernel
def _sweep_rows(cost: Floats, value: Floats, step: float) -> None:
    """Update each row from three cells of the row before it, and then of the row after it."""
    straight, diagonal, side = np.float32(step), np.float32(step * DIAGONAL), len(cost)
    for sweep_step in range(2 * (side - 1)):
        is_forward = sweep_step < side - 1
        u = sweep_step + 1 if is_forward else 2 * side - 3 - sweep_step
        source = u - 1 if is_forward else u + 1
        costs, values, source_costs, source_values = cost[u], value[u], cost[source], value[source]
        for v in range(side - 2):
            left, middle = source_costs[v] + diagonal, source_costs[v + 1] + straight
            right, old_cost = source_costs[v + 2] + diagonal, costs[v + 1]
            best = _minimum(_minimum(left, middle), _minimum(right, old_cost))
            best_value = _select_value(old_cost, best, values[v + 1], _EMPTY)
            best_value = _select_value(left, best, source_values[v], best_value)
            best_value = _select_value(middle, best, source_values[v + 1], best_value)
            best_value = _select_value(right, best, source_values[v + 2], best_value)
            costs[v + 1], values[v + 1] = best, best_value


@subroutine
def _minimum(a: float, b: float) -> float:
    return a if a < b else b


@subroutine
def _select_value(cost: float, min_cost: float, value: Any, best_value: Any) -> Any:
    return value if (cost == min_cost) & (value < best_value) else best_value
