"""The values of `--poses-are`: pose conventions other than world_from_sensor in meters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from usip_core.arrays import Floats
from usip_core.geometry import CAMERA_FROM_LIDAR, make_poses

_IS_ROTATION = np.outer((1, 1, 1, 0), (1, 1, 1, 0))
_IS_TRANSLATION = np.outer((1, 1, 1, 0), (0, 0, 0, 1))


class PoseConvention(NamedTuple):
    description: str  # completes "they fit if ..."
    convert_poses: Callable[[Floats], Floats]  # from (N, 4, 4) poses as read to world_from_sensor


def _reorder_quaternions(poses: Floats) -> Floats:
    from scipy.spatial.transform import Rotation

    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    return make_poses(poses[:, :3, 3], np.roll(quaternions, -1, axis=1))


def _make_unit_convention(name: str, meters: float) -> PoseConvention:
    factors = np.where(_IS_TRANSLATION, meters, 1)
    return PoseConvention(f"the poses' unit is {name}", lambda poses: poses * factors)


# Where several fit a trajectory equally well, as on a straight road, the first is most probable.
POSE_CONVENTIONS = {
    "camera": PoseConvention(
        "the poses are a camera's, with z forward and y down",
        lambda poses: CAMERA_FROM_LIDAR.T @ poses @ CAMERA_FROM_LIDAR,
    ),
    "inverted": PoseConvention("the poses are inverted, sensor_from_world", np.linalg.inv),
    "w-first": PoseConvention("the quaternions have w first", _reorder_quaternions),
    "column-major": PoseConvention(
        "the rotations are column-major, or transposed",
        lambda poses: np.where(_IS_ROTATION, poses.transpose(0, 2, 1), poses),
    ),
    "applied": PoseConvention(
        "the scans are already in the world frame, with the poses applied",
        lambda poses: np.broadcast_to(np.eye(4), poses.shape),
    ),
    "mm": _make_unit_convention("millimeters", 0.001),
    "cm": _make_unit_convention("centimeters", 0.01),
    "feet": _make_unit_convention("feet", 0.3048),
    "lidar": PoseConvention(
        "the poses are the LiDAR's already, and no calib.txt is applied to them",
        lambda poses: CAMERA_FROM_LIDAR @ poses @ CAMERA_FROM_LIDAR.T,
    ),
}
