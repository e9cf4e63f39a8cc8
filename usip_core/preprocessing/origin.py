"""Whether a cloud's sensor is at its origin (REP 103), elsewhere, or absent as in a merged map."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.preprocessing import sampling
from usip_core.preprocessing.config import ORIGIN_THRESHOLDS as THRESHOLDS
from usip_core.preprocessing.ray_origin import estimate_ray_origin

_SENSOR_HEIGHT = 1.73  # m, as in KITTI
_GROUND_NEIGHBOR_COUNT = 100
_BLOCK_SIDE = 5  # m

_OFFSET_WARNING = (
    "the sensor is not at the cloud's origin, as in an odom or map frame, so ranges are measured "
    "from its estimated position; set `origin`, or a node's `sensor_frame`"
)
_OUTSIDE_WARNING = (
    "the origin is outside the cloud, and the point order gives no other sensor position; if the "
    "sensor is not at the origin, set `origin`, or a node's `sensor_frame`"
)
_MAP_WARNING = (
    "the cloud is classified as a merged map, so it is processed in tiles and the range limits do "
    "not apply; if it is a single scan, set `origin`"
)


class Origin(NamedTuple):
    position: Floats  # (3,) in the cloud's frame and unit
    is_map: bool = False
    warning: str = ""


def estimate_origin(
    cloud: Floats, sample: Floats, unit: float, max_range: float, get_rotation: Callable
) -> Origin:
    """Return the intersection of the rays, or else zero.

    A cloud beyond the `max_range` of a sensor at zero gets a virtual sensor above its center.
    `get_rotation` maps an (M, 3) sample in m to its 3x3 leveling rotation.
    """
    if (position := estimate_ray_origin(cloud, unit)) is not None:
        return Origin(position, warning=_OFFSET_WARNING if position.any() else "")

    def has_distant_ground(position: Floats) -> bool:
        """Beyond `max_range`, a scan has only a few rings on the ground, but a map covers it."""
        centered = (sample - position) * unit
        min_fraction = max(THRESHOLDS.min_map_fraction, THRESHOLDS.min_map_point_count / len(cloud))
        if np.mean(sampling.compute_ranges(centered) > max_range) < min_fraction:
            return False
        points = sampling.center_on_sensor(cloud, position, unit)
        return _is_dense(sampling.select_beyond_range(points, max_range), get_rotation(centered))

    center, zero = np.median(sample, axis=0), np.zeros(3)
    near_range = sampling.compute_range_percentile(sample * unit, 10)
    center_range = sampling.compute_range_percentile((sample - center) * unit, 10)
    if near_range <= max(THRESHOLDS.min_outside_range, THRESHOLDS.min_outside_ratio * center_range):
        return Origin(zero, True, _MAP_WARNING) if has_distant_ground(zero) else Origin(zero)
    # A narrow view of distant objects also leaves the origin outside the cloud.
    if near_range < max_range and not has_distant_ground(zero):
        return Origin(zero, warning=_OUTSIDE_WARNING)
    rotation = get_rotation((sample - center) * unit)
    points = (sampling.sample_returns(cloud, 4 * sampling.SAMPLE_SIZE) - center) * unit
    level = np.einsum("ij,nj->ni", rotation, points)
    position = center + compute_virtual_sensor(level, max_range) @ rotation / unit
    is_map = has_distant_ground(position)
    return Origin(position, is_map, _MAP_WARNING if is_map else _OFFSET_WARNING)


def compute_virtual_sensor(points: Floats, max_range: float = np.inf) -> Floats:
    """Return a (3,) position above the median ground point of level, centered (N, 3) `points`."""
    points, _ = ops.crop_by_range(points, 0.0, max_range)
    heights = points[:, 2] - ops.estimate_ground_height(points)
    if not len(ground := points[heights < THRESHOLDS.max_ground_height]):
        return np.zeros(3)
    center = np.median(ground[:, :2], axis=0)
    nearest = np.argsort(np.linalg.norm(ground[:, :2] - center, axis=1))[:_GROUND_NEIGHBOR_COUNT]
    return np.array([*center, np.median(ground[nearest, 2]) + _SENSOR_HEIGHT], float)


def _is_dense(points: Floats, rotation: Floats) -> bool:
    flattened = np.einsum("ij,nj->ni", rotation * [[1], [1], [0]], points)
    blocks = np.floor(ops.downsample_voxels(flattened, 1.0)[:, :2] / _BLOCK_SIDE)
    _, cell_counts = np.unique(blocks[:, 0] + 1j * blocks[:, 1], return_counts=True)
    is_covered = cell_counts >= THRESHOLDS.min_block_coverage * _BLOCK_SIDE**2
    return bool(is_covered.sum() >= THRESHOLDS.min_map_block_count)
