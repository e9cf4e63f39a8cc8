"""Ground removal, the first step of object detection."""

from typing import NamedTuple

from torch import Tensor

from usip_core import ops
from usip_core.objects.config import VehicleConfig
from usip_core.preprocessing.preprocessed_scan import LevelCloud


class NonGround(NamedTuple):
    points: Tensor  # (S, 4) x, y, z in the level frame and height above the ground, in meters
    indices: Tensor  # (S,) into the input
    voxels: Tensor  # (V, 4) `points`, voxel-downsampled
    range_image: Tensor  # of the whole scan


def remove_ground(cloud: LevelCloud, config: VehicleConfig) -> NonGround:
    """Return the points between `config.ground_clearance` and `config.ceiling` in height."""
    limits = config.ground_clearance, config.ceiling, config.sparse_range
    points, rows = ops.crop_by_height(cloud.xyz, cloud.height, *limits)
    voxels = ops.downsample_voxels(points, config.voxel_size)
    return NonGround(points, cloud.indices.take(rows), voxels, ops.render_range_image(cloud.xyz))
