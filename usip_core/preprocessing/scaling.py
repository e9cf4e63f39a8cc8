"""A cloud's scale: its length unit, close-range enlargement, and the local model's cell size."""

import math

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.errors import InputError
from usip_core.preprocessing import sampling
from usip_core.preprocessing.config import DEFAULT_MAX_RANGE, METERS_PER_UNIT
from usip_core.preprocessing.config import SCALE_THRESHOLDS as THRESHOLDS
from usip_core.preprocessing.sampling import compute_range_percentile, compute_ranges

_SPACING_QUERY_COUNT = 9
_ENLARGED_RANGE = 12.0  # m
_MAX_SCALE_EXPONENT = 10
_SCENE_VOXEL_SIZE = 0.5  # m
MAX_SAMPLE_SIZE = 16_384
_TARGET_CELL_COUNT = 1100
_CELL_SIZE_LIMITS = (0.002, 4.0)  # m


def estimate_unit(cloud: Floats, sample: Floats) -> float:
    """Return the m per unit: 1, unless the points are too distant and too sparse for meters."""
    median_range = compute_range_percentile(sample, 50)
    min_extent = THRESHOLDS.min_millimeter_extent
    if (
        median_range < min_extent
        or np.mean(compute_ranges(sample) < DEFAULT_MAX_RANGE) > THRESHOLDS.max_near_fraction
        or compute_range_percentile(sample - np.median(sample, axis=0), 50) < min_extent
        or _estimate_spacing(cloud, sample) < THRESHOLDS.min_millimeter_spacing
    ):
        return METERS_PER_UNIT["m"]
    if median_range < THRESHOLDS.min_unambiguous_range:
        raise InputError(
            f"ambiguous length unit: the median range is {median_range:.0f} and the points are "
            "sparse, as in millimeters or centimeters; set `unit` to mm, cm or m"
        )
    return METERS_PER_UNIT["mm"]


def estimate_scale(
    cloud: Floats, sample: Floats, origin: Floats, unit: float, min_range: float
) -> tuple[float, Floats]:
    """Return the power of two that enlarges a close-range cloud, or 1, and a sample of the scene.

    That (M, 3) sample is in m from the sensor. It omits the near returns if there is a scene beyond
    them, since they are then the robot's body.
    """
    sample, close_range = (sample - origin) * unit, THRESHOLDS.max_close_range
    median, extent = compute_range_percentile(sample, 50), compute_range_percentile(sample, 90)
    if median >= close_range or (median >= min_range and extent >= close_range):
        return 1.0, sample
    scene = sampling.select_beyond_range(
        sampling.center_on_sensor(cloud, origin, unit), close_range
    )
    # Outliers occupy one voxel each, so a surface must also have several points per voxel.
    count = THRESHOLDS.min_scene_voxel_count
    if len(scene) >= 4 * count and len(ops.downsample_voxels(scene, _SCENE_VOXEL_SIZE)) >= count:
        return 1.0, sampling.sample_returns(scene)
    if not 0 < extent < close_range:
        return 1.0, sample
    return 2.0 ** min(round(math.log2(_ENLARGED_RANGE / extent)), _MAX_SCALE_EXPONENT), sample


def _estimate_spacing(cloud: Floats, sample: Floats) -> float:
    """Return the median nearest-neighbor distance, searching only a thin slab around each query."""
    x, radius, spacings = np.ascontiguousarray(cloud[:, 0]), THRESHOLDS.min_millimeter_spacing, []
    for query in sample[:_SPACING_QUERY_COUNT]:
        slab = cloud[np.flatnonzero((x >= query[0] - radius) & (x <= query[0] + radius))]
        distances = compute_ranges(slab - query)
        spacings.append(distances[distances > 0].min(initial=np.inf))
    return float(np.median(spacings))


def is_street_scan(sample: Floats, point_count: int) -> bool:
    """Return whether (M, 3) `sample`, in the level frame, shows a dense scan of open ground."""
    far_count = np.sum(compute_ranges(sample) > THRESHOLDS.street_far_range)
    is_short_range = far_count <= THRESHOLDS.min_street_far_fraction * len(sample)
    if is_short_range or point_count < THRESHOLDS.min_street_point_count:
        return False
    z, horizontal_range = sample[:, 2], np.hypot(sample[:, 0], sample[:, 1])
    # Outdoors, the point density falls with height; a ceiling concentrates points in one layer.
    upper = np.sort(z[z > THRESHOLDS.min_ceiling_height])
    top = upper[len(upper) * 9 // 10 :][:1]
    layer_count = np.sum(np.abs(upper - top) < THRESHOLDS.ceiling_thickness / 2)
    max_layer_count = max(
        THRESHOLDS.min_ceiling_upper_fraction * len(upper), THRESHOLDS.min_ceiling_fraction * len(z)
    )
    return bool(
        np.mean(z < -THRESHOLDS.min_ground_depth) > THRESHOLDS.min_street_ground_fraction
        and np.mean(z > 0.5 * horizontal_range + 0.5) < THRESHOLDS.max_street_overhead_fraction
        and layer_count <= max_layer_count
    )


def estimate_cell_size(points: Floats) -> float:
    """Return the voxel size in m at which finite (N, 3) `points` occupy about 1,100 voxels."""
    sample, size = ops.sample_evenly(points, MAX_SAMPLE_SIZE), 0.7
    # A sparse scan must still put several points into each cell.
    target_count = max(min(_TARGET_CELL_COUNT, len(sample) / 5), 1)
    for _ in range(5):
        size *= (max(len(ops.downsample_voxels(sample, size)), 1) / target_count) ** 0.55
        size = min(max(size, _CELL_SIZE_LIMITS[0]), _CELL_SIZE_LIMITS[1])
    return size
