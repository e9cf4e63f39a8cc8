"""A scan's measured points that are not ground, whatever their class, and the ends of its rays."""

from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices
from usip_core.preprocessing.config import ObstacleOptions
from usip_core.preprocessing.preprocessed_scan import LARGEST_MODEL_RANGE, PreprocessedScan

_VOXEL_SHAPE = np.array([1.0, 1.0, 3.0])  # a costmap needs its resolution only horizontally
_SECTOR_COUNT = 1024  # 4 cm apart at 6 m


class SelectedPoints(NamedTuple):
    indices: Indices  # (M,) into the scan's points
    heights: Floats  # (M,) m above the local ground


def find_obstacles(scan: PreprocessedScan, options: ObstacleOptions) -> SelectedPoints:
    """Return the points in range that lie between the two heights, thinned to one per voxel."""
    cloud = scan.get_level_cloud(default_max_range=LARGEST_MODEL_RANGE)
    xyz, heights, indices = (tensor.numpy() for tensor in cloud)
    mask = heights > options.min_obstacle_height
    if options.max_obstacle_height:
        mask &= heights < options.max_obstacle_height
    size = options.obstacle_voxel_size * _VOXEL_SHAPE
    rows = (
        ops.sample_voxels(xyz, size, mask) if options.obstacle_voxel_size else np.flatnonzero(mask)
    )
    return SelectedPoints(indices.take(rows), heights.take(rows))


def find_farthest_returns(scan: PreprocessedScan) -> SelectedPoints:
    """Return the farthest point of each azimuth sector. Their rays cover all that a scan clears."""
    cloud = scan.get_level_cloud(default_max_range=LARGEST_MODEL_RANGE)
    xyz, heights, indices = (tensor.numpy() for tensor in cloud)
    x, y = xyz[:, 0].copy(), xyz[:, 1].copy()
    sectors = (np.arctan2(y, x) * (_SECTOR_COUNT / 2 / np.pi) + _SECTOR_COUNT / 2).astype(np.int64)
    rows = ops.find_nearest_per_pixel(sectors, -(x * x + y * y), _SECTOR_COUNT + 1)
    return SelectedPoints(indices.take(rows), heights.take(rows))
