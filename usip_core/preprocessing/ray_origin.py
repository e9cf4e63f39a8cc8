"""The sensor's position, from depth edges in a scan that is stored in the driver's order.

Consecutive returns of a beam have nearly the same direction. Where one hits an object and the next
passes it, the line through both therefore intersects the sensor. An `edges` array is (E, 8) in m: a
point, the unit direction and the length of the depth jump, and the step length before it.
"""

import math
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats
from usip_core.jit import kernel, subroutine
from usip_core.ops.neighbors import compute_squared_distance
from usip_core.preprocessing.config import ORIGIN_THRESHOLDS as THRESHOLDS

_MAX_BEAM_COUNT = 128  # bounds the index stride between a beam's returns in a column-major scan
_SEARCH_SAMPLE_SIZES = (4_000, 16_000, 50_000)
_RESIDUAL_SCALES = (1e3, 8.0, 4.0, 2.0, 1.0, 0.5, 0.0, 0.0, 0.0)  # m; graduated non-convexity
_START_AZIMUTHS = np.arange(18) / 18  # revolutions; candidates for the start of the sweep
_REFINED_AZIMUTH_COUNT = 4
# numba kernels cannot read a dataclass.
_JUMP_LIMITS = THRESHOLDS.min_depth_jump, THRESHOLDS.max_depth_jump
_MIN_JUMP_RATIO = THRESHOLDS.min_jump_ratio
_MAX_EDGE_ANGLE = THRESHOLDS.max_edge_angle
_SCALE_LIMITS = THRESHOLDS.min_residual_scale, THRESHOLDS.max_residual_scale


class _LinearSystem(NamedTuple):
    """Normal equations in the state: the mid-sweep origin, and the xy translation per sweep."""

    hessian: Floats
    gradient: Floats
    inlier_fraction: float
    cost: float

    def solve_step(self, unknown_count: int) -> Floats:
        step = np.zeros(5)
        hessian = self.hessian[:unknown_count, :unknown_count] + 1e-9 * np.eye(unknown_count)
        step[:unknown_count] = np.linalg.solve(hessian, self.gradient[:unknown_count])
        return step


def estimate_ray_origin(cloud: Floats, unit: float) -> Floats | None:
    """Return the (3,) sensor position in `cloud`'s frame and unit, or None if it is unobservable.

    `unit` is in m. A position within `max_sensor_offset` of the origin is returned as zero.
    """
    for sample_size in _SEARCH_SAMPLE_SIZES:
        edges = _find_depth_edges(cloud, unit, sample_size)
        if len(edges) >= THRESHOLDS.min_edge_count_to_confirm and _is_origin_consistent(edges):
            return np.zeros(3)
        if len(edges) >= THRESHOLDS.min_edge_count_to_override:
            position = _fit_origin(cloud, unit, edges)
            return None if position is None else position / unit
        if len(edges) < sample_size // 4000 or sample_size > len(cloud):
            break
    return None


def _find_depth_edges(cloud: Floats, unit: float, sample_size: int) -> Floats:
    # An even step could sample the same few beams every time.
    step = len(cloud) // sample_size | 1
    edges = np.empty((len(cloud) // step + 1, 8))
    return edges[: _fill_depth_edges(cloud, unit, step, edges)]


def _is_origin_consistent(edges: Floats) -> bool:
    system = _build_system(edges, np.zeros(5))
    return system.inlier_fraction >= THRESHOLDS.min_inlier_fraction and bool(
        np.linalg.norm(system.solve_step(3)) < THRESHOLDS.max_sensor_offset / 1.5
        or not _is_wide_fan(edges, np.zeros(3))
    )


def _fit_origin(cloud: Floats, unit: float, edges: Floats) -> Floats | None:
    state = np.r_[np.median(edges[:, :3], axis=0), 0, 0]
    for scale in _RESIDUAL_SCALES:
        state += (system := _build_system(edges, state, residual_scale=scale)).solve_step(3)
    if system.inlier_fraction < 0.8 * THRESHOLDS.min_inlier_fraction:
        return None
    all_edges = _find_depth_edges(cloud, unit, _SEARCH_SAMPLE_SIZES[-1])
    position, inlier_fraction = _refine_origin(all_edges, state)
    if inlier_fraction < THRESHOLDS.min_inlier_fraction:
        return None
    if (offset := np.linalg.norm(position)) < THRESHOLDS.max_sensor_offset:
        return np.zeros(3)
    is_weak = inlier_fraction < THRESHOLDS.min_small_offset_inlier_fraction
    if (is_weak and offset <= THRESHOLDS.small_offset) or not _is_wide_fan(edges, position):
        return None
    # A sensor's steps along a surface are small angles. A voxel filter's are entire voxels, and
    # the rows in which it stores them can intersect in one point by coincidence.
    step_angles = edges[:, 7] / np.linalg.norm(edges[:, :3] - position, axis=1)
    return position if np.median(step_angles) < THRESHOLDS.max_step_angle else None


def _is_wide_fan(edges: Floats, origin: Floats) -> bool:
    rays = edges[:, :3] - origin
    rays /= np.linalg.norm(rays, axis=1, keepdims=True) + 1e-9
    spread = np.linalg.eigvalsh(np.einsum("ni,nj->ij", rays, rays))[1] / len(edges)
    return bool(spread >= THRESHOLDS.min_ray_spread)


def _refine_origin(edges: Floats, state: Floats) -> tuple[Floats, float]:
    """Return the position and the inlier fraction of a static or a moving sensor, by lower cost.

    In a deskewed scan the rays start along the sensor's path, ordered by azimuth from an unknown
    start of the sweep.
    """
    for _ in range(3):
        state = state + (static := _build_system(edges, state)).solve_step(3)
    azimuths = np.arctan2(edges[:, 1] - state[1], edges[:, 0] - state[0]) / (2 * np.pi)
    times = [azimuths - start - np.floor(azimuths - start) - 0.5 for start in _START_AZIMUTHS]
    systems = [_build_system(edges, state, edge_times) for edge_times in times]
    cost_decreases = [system.gradient @ system.solve_step(5) for system in systems]
    candidates = []
    for index in np.argsort(cost_decreases)[-_REFINED_AZIMUTH_COUNT:]:
        moving = state + systems[index].solve_step(5)
        for _ in range(3):
            moving += (system := _build_system(edges, moving, times[index])).solve_step(5)
        candidates.append((moving, system))
    moving, system = min(candidates, key=lambda candidate: candidate[1].cost)
    if np.linalg.norm(moving[3:]) > THRESHOLDS.min_sweep_translation and system.cost < static.cost:
        return moving[:3], system.inlier_fraction
    return state[:3], static.inlier_fraction


def _build_system(
    edges: Floats, state: Floats, times: Floats | None = None, residual_scale: float = 0.0
) -> _LinearSystem:
    """`times` run from -0.5 to 0.5 over a sweep. A `residual_scale` of 0 selects one per edge."""
    times = np.zeros(len(edges)) if times is None else times
    arrays = np.zeros((5, 5)), np.zeros(5)
    return _LinearSystem(*arrays, *_accumulate_system(edges, times, state, residual_scale, *arrays))


@subroutine
def _find_beam_stride(points: Floats, i: int) -> int:
    """Return the index offset to the same beam's previous return, the nearest preceding point."""
    stride, min_squared = 1, np.inf
    for offset in range(1, _MAX_BEAM_COUNT + 1):
        squared = compute_squared_distance(points, i, i - offset)
        if 0 < squared < min_squared:
            stride, min_squared = offset, squared
    return stride


@subroutine
def _is_depth_edge(points: Floats, i: int, stride: int, limits: tuple[float, float]) -> bool:
    jump = compute_squared_distance(points, i, i + stride)
    if not limits[0] ** 2 < jump < limits[1] ** 2:
        return False
    before = compute_squared_distance(points, i, i - stride)
    after = compute_squared_distance(points, i + stride, i + 2 * stride)
    # A zero step lies between invalid returns, which some drivers store as (0, 0, 0).
    return before > 0 and after > 0 and jump > _MIN_JUMP_RATIO**2 * max(before, after)


@kernel
def _fill_depth_edges(points: Floats, unit: float, step: int, edges: Floats) -> int:
    count, stride, limits = 0, 1, (_JUMP_LIMITS[0] / unit, _JUMP_LIMITS[1] / unit)
    for n, i in enumerate(range(_MAX_BEAM_COUNT, len(points) - 2 * _MAX_BEAM_COUNT, step)):
        # The stride changes wherever a driver omits invalid returns, so it is refreshed regularly.
        if n % 128 and not _is_depth_edge(points, i, stride, limits):
            continue
        stride = _find_beam_stride(points, i)
        if _is_depth_edge(points, i, stride, limits):
            for axis in range(3):
                # Extrapolating the second surface back by one step gives a point on the first ray.
                on_ray = 2.0 * points[i + stride, axis] - points[i + 2 * stride, axis]
                edges[count, axis] = points[i, axis] * unit
                edges[count, 3 + axis] = (on_ray - points[i, axis]) * unit
            jump = math.sqrt(edges[count, 3] ** 2 + edges[count, 4] ** 2 + edges[count, 5] ** 2)
            for column in range(3, 6):
                edges[count, column] /= jump
            edges[count, 6] = jump
            edges[count, 7] = math.sqrt(compute_squared_distance(points, i, i - stride)) * unit
            count += 1
    return count


@kernel
def _accumulate_system(
    edges: Floats, times: Floats, state: Floats, scale: float, hessian: Floats, gradient: Floats
) -> tuple[float, float]:
    """Minimize the Geman-McClure cost of the distances from the edges' lines to the sensor."""
    inlier_count, cost = 0, 0.0
    for i in range(len(edges)):
        time, dx, dy, dz = times[i], edges[i, 3], edges[i, 4], edges[i, 5]
        x, y = edges[i, 0] - state[0] - time * state[3], edges[i, 1] - state[1] - time * state[4]
        z = edges[i, 2] - state[2]
        depth = x * dx + y * dy + z * dz
        x, y, z = x - depth * dx, y - depth * dy, z - depth * dz
        # A short jump at a long range constrains the origin poorly.
        edge_scale = _MAX_EDGE_ANGLE * abs(depth * (depth + edges[i, 6])) / edges[i, 6]
        sigma = scale if scale else min(max(edge_scale, _SCALE_LIMITS[0]), _SCALE_LIMITS[1])
        ratio = (x * x + y * y + z * z) / sigma**2
        inlier_count += ratio < 4
        cost += ratio / (1 + ratio)
        weight = 1 / (sigma * (1 + ratio)) ** 2
        residual, direction = (x, y, z, time * x, time * y), (dx, dy, dz, time * dx, time * dy)
        for a in range(5):
            gradient[a] += weight * residual[a]
            for b in range(5):
                hessian[a, b] -= weight * direction[a] * direction[b]
        for a in range(3):
            hessian[a, a] += weight
        for a in range(2):
            hessian[a, a + 3] += weight * time
            hessian[a + 3, a] += weight * time
            hessian[a + 3, a + 3] += weight * time * time
    return inlier_count / len(edges), cost
