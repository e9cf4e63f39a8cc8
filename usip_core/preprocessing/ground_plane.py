"""A scan's up direction and tilt, from a RANSAC fit of its ground plane.

A `scan` is (N, 3), finite and in m, with the sensor at the origin.
"""

import functools
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats, Indices
from usip_core.geometry import compute_leveling_rotation, parse_axis
from usip_core.preprocessing.config import LEVELING_THRESHOLDS as THRESHOLDS
from usip_core.preprocessing.sampling import SAMPLE_SIZE, compute_range_percentile, compute_ranges

_SAMPLE_SIZE = 384
_HYPOTHESIS_COUNT = 192
_REFIT_COUNT = 4
_STREET_MEDIAN_RANGE = 7.0  # m; a smaller scene is enlarged to this for the fit
_MAX_SCALE = 4.0
_LEVEL_COSINE = np.cos(np.radians(THRESHOLDS.max_level_tilt))
_AXIS_COSINE = np.cos(np.radians(THRESHOLDS.max_axis_deviation))
_TILT_COSINE = np.cos(np.radians(THRESHOLDS.max_tilt))
_STEEP_COSINE = np.cos(np.radians(THRESHOLDS.max_steep_tilt))


class Leveling(NamedTuple):
    rotation: Floats  # 3x3 level_from_scan; its last row is the up direction
    is_conclusive: bool = False  # whether the scan shows open ground, which cannot be a ceiling
    warning: str = ""


class _Plane(NamedTuple):
    rotation: Floats  # 3x3 level_from_scan
    inlier_fraction: float
    z: float  # m, in the level frame


def estimate_tilt(scan: Floats, up: Floats) -> Leveling:
    """Return the leveling by the ground within `max_tilt` of the unit vector `up`, else by `up`."""
    ground = len(scan) >= THRESHOLDS.min_point_count and _fit_ground(_draw_sample(scan), up)
    return Leveling(ground.rotation if ground else compute_leveling_rotation(up))


def estimate_leveling(scan: Floats) -> Leveling:
    """Return the leveling about +z (REP 103), unless the rays or the ground rule +z out."""
    if len(scan) < THRESHOLDS.min_point_count:
        return Leveling(np.eye(3))
    sample = _draw_sample(scan)
    axis = _estimate_sensor_axis(sample)
    if ground := _find_ground(scan, sample, axis):
        rotation = ground.rotation
    else:
        # With no ground, only a camera's axes have a convention: y points down.
        rotation = compute_leveling_rotation(axis if axis[1] == -1 else parse_axis("z"))
    index = int(np.abs(rotation[2]).argmax())
    warning = (
        "the points contradict z up (REP 103): the estimated up is nearest to "
        f"{'-' * bool(rotation[2, index] < 0)}{'xyz'[index]}; set `up`, or a node's `base_frame`"
    )
    is_conclusive = ground is not None and _is_open_ground(sample, ground)
    return Leveling(rotation, is_conclusive, warning if rotation[2, 2] < _TILT_COSINE else "")


def _draw_sample(scan: Floats) -> Floats:
    return scan.take(_draw_indices(len(scan)), axis=0)


@functools.lru_cache(SAMPLE_SIZE)
def _draw_indices(count: int) -> Indices:
    return np.random.default_rng(0).integers(count, size=_SAMPLE_SIZE)


def _estimate_sensor_axis(sample: Floats) -> Floats:
    """Return the up direction that the ray pattern implies. Without it, a wall passes as ground."""
    rays = sample / (compute_ranges(sample)[:, None] + 1e-9)
    if rays[:, 2].mean() > THRESHOLDS.min_optical_cosine:
        return parse_axis("-y")
    variances, axes = np.linalg.eigh(np.einsum("ni,nj->ij", rays, rays) / len(rays))
    axis, is_flat = axes[:, 0], variances[0] < THRESHOLDS.max_spin_axis_ratio * variances[1]
    if not is_flat or variances[1] < THRESHOLDS.min_ray_spread or abs(axis[2]) > _AXIS_COSINE:
        return parse_axis("z")
    nearest = parse_axis(("x", "-y", "z")[np.abs(axis).argmax()])
    axis *= np.sign(axis @ nearest)
    return nearest if axis @ nearest > _AXIS_COSINE else axis


def _find_ground(scan: Floats, sample: Floats, axis: Floats) -> _Plane | None:
    """Return the ground near `axis`; failing that, an unambiguous inverted or steep one."""
    ground = _fit_ground(sample, axis)
    if ground and ground.inlier_fraction >= THRESHOLDS.min_conclusive_fraction:
        return ground
    inverted = _fit_ground(sample, -axis)
    # A plane with the sensor behind it is the ground seen from above, as before a descent.
    if inverted and inverted.z < -THRESHOLDS.max_inlier_distance:
        min_fraction = ground.inlier_fraction * (1 + _is_surface(scan, ground)) if ground else 0
        if inverted.inlier_fraction <= min_fraction or _has_floor(scan, axis):
            return ground
        is_large = inverted.inlier_fraction > THRESHOLDS.min_inverted_fraction
        is_plausible = is_large or _is_surface(scan, inverted)
        return inverted if is_plausible and _is_open_ground(sample, inverted) else ground
    if ground or not (steep := _fit_ground(sample, axis, _STEEP_COSINE)):
        return ground
    is_dominant = steep.inlier_fraction > THRESHOLDS.min_conclusive_fraction
    return steep if is_dominant and _is_surface(scan, steep) else None


def _fit_ground(sample: Floats, up: Floats, min_cosine: float = _TILT_COSINE) -> _Plane | None:
    """Return the best ground plane whose normal has at least `min_cosine` with `up`."""
    rotation = compute_leveling_rotation(up)
    # In a room, an inlier band sized for a road would fit a plane through any wall or desk.
    median_range = compute_range_percentile(sample, 50)
    scale = float(np.clip(_STREET_MEDIAN_RANGE / (median_range + 1e-9), 1, _MAX_SCALE))
    points = sample @ (scale * rotation.T).astype(np.float32)
    z, count = np.sort(points[:, 2]), THRESHOLDS.min_level_sample_count
    spans = z[count:] - z[:-count]
    plane_z = z[spans.argmin() + count // 2]
    if spans.min() < 2 * THRESHOLDS.max_inlier_distance and _is_supporting(z - plane_z, plane_z):
        return _Plane(rotation, count / _SAMPLE_SIZE, plane_z / scale)

    normals, offsets = _sample_planes(points, min_cosine, is_room=scale >= 2)
    if not len(normals):
        return None
    heights = np.einsum("ti,is->ts", normals, points.T.copy()) - offsets[:, None]
    is_inlier = np.abs(heights) < THRESHOLDS.max_inlier_distance
    is_below = heights < -THRESHOLDS.min_off_plane_distance
    scores = np.count_nonzero(is_inlier, axis=1) - np.count_nonzero(is_below, axis=1)
    is_level = normals[:, 2] > _LEVEL_COSINE
    best, fraction = np.where(is_level, scores, 0).argmax(), scores.max() / _SAMPLE_SIZE
    is_tilted = not is_level[best] or scores.max() > THRESHOLDS.min_tilt_gain * scores[best]
    best = scores.argmax() if is_tilted else best
    if fraction <= THRESHOLDS.min_fraction or not _is_supporting(heights[best], offsets[best]):
        return None
    if not is_tilted:
        return _Plane(rotation, fraction, offsets[best] / scale)
    inliers = points[is_inlier[best]]
    variances, axes = np.linalg.eigh(np.cov(inliers.T))
    normal = axes[:, 0] * np.sign(axes[2, 0])
    if normal[2] <= min_cosine or variances[1] < THRESHOLDS.min_plane_deviation**2:
        return None
    plane_z = inliers.mean(axis=0) @ normal
    return _Plane(compute_leveling_rotation(normal @ rotation), fraction, plane_z / scale)


def _sample_planes(points: Floats, min_cosine: float, is_room: bool) -> tuple[Floats, Floats]:
    """Return the (H, 3) upward normals and (H,) offsets of the RANSAC hypotheses."""
    indices = np.random.default_rng(0).integers(_SAMPLE_SIZE, size=(4, 4 * _HYPOTHESIS_COUNT))
    a, b, c = points.take(indices[1:], axis=0)
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1) + np.float32(1e-9)
    normals /= np.copysign(lengths, normals[:, 2])[:, None]
    offsets = (normals * a).sum(axis=1)
    # The origin is above the ground or, in a vehicle's frame, on it. In a cluttered room, though,
    # a tilted plane through the origin is only the lowest beam.
    signs = np.where((normals[:, 2] > _LEVEL_COSINE) | (not is_room), 1, -1)
    is_valid = (normals[:, 2] > min_cosine) & (offsets < signs * THRESHOLDS.min_off_plane_distance)
    return normals[is_valid][:_HYPOTHESIS_COUNT], offsets[is_valid][:_HYPOTHESIS_COUNT]


def _is_supporting(heights: Floats, plane_z: float) -> bool:
    """Return whether most structure is above the plane; with none, whether the sensor is."""
    margin = THRESHOLDS.min_off_plane_distance
    above_count, below_count = np.sum(heights > margin), np.sum(heights < -margin)
    return bool(below_count < above_count / 2 or (below_count == 0 and plane_z < margin))


def _is_surface(scan: Floats, plane: _Plane) -> bool:
    """Return whether the point density peaks on the plane, unlike at the field of view's edge."""
    level, tolerance = scan @ plane.rotation.T, THRESHOLDS.max_inlier_distance
    terms, heights = np.c_[level[:, :2], np.ones(len(scan))], level[:, 2] - plane.z
    # A plane that counts as level may still be tilted by `max_level_tilt`.
    for _ in range(_REFIT_COUNT):
        is_inlier = np.abs(heights) < tolerance
        coefficients = np.linalg.lstsq(terms[is_inlier], heights[is_inlier], rcond=None)[0]
        heights = heights - terms @ coefficients
    inlier_count, slab_count = (np.sum(np.abs(heights - z) < tolerance) for z in (0, 3 * tolerance))
    return bool(inlier_count > THRESHOLDS.min_surface_contrast * slab_count)


def _has_floor(scan: Floats, up: Floats) -> bool:
    """Return whether the lowest 1 % of the points are coplanar, as in an upward-looking scan."""
    z = np.sort(scan @ up)
    return bool(z[len(z) // 100 + 1] - z[1] < THRESHOLDS.max_floor_span)


def _is_open_ground(sample: Floats, plane: _Plane) -> bool:
    """Return whether `plane` is wide, in a long-range scan with no second plane opposite it."""
    level = sample @ plane.rotation.T
    z, order = np.sort(level[:, 2]), np.abs(level[:, 2] - plane.z).argsort()
    inliers = level[order[: int(plane.inlier_fraction * _SAMPLE_SIZE)], :2]
    is_top_planar = z[-2] - z[-_SAMPLE_SIZE // 25] < THRESHOLDS.max_inlier_distance
    return bool(
        not (is_top_planar and z[-2] > plane.z + THRESHOLDS.min_room_height)
        and compute_range_percentile(sample, 95) > THRESHOLDS.min_outdoor_range
        and plane.z > -THRESHOLDS.max_sensor_height
        and np.linalg.eigvalsh(np.cov(inliers.T))[0] > THRESHOLDS.min_open_deviation**2
    )
