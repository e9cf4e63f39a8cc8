"""The arithmetic of the TF tree map, odom, base. It imports no ROS, and stamps are in ns."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats

if TYPE_CHECKING:
    from usip_core.odometry.result import Odometry

_HISTORY_SIZE = 32  # scans; more than the stages' queues hold


class PoseHistory:
    """The poses of the latest scans, written by one stage's thread and read by another's."""

    def __init__(self) -> None:
        self._entries: deque[tuple[int, Floats]] = deque(maxlen=_HISTORY_SIZE)

    def add_pose(self, stamp: int, pose: Floats) -> None:
        """Store the 4x4 `pose` of the scan at `stamp`."""
        self._entries.appendleft((stamp, pose))

    def get_pose(self, stamp: int) -> Floats | None:
        """Return the newest 4x4 pose that was stored for `stamp`, or None."""
        return next((pose for key, pose in list(self._entries) if key == stamp), None)


class BaseMotion(NamedTuple):
    """The fields of `Odometry`, for the base frame. Its odom frame is the first base pose."""

    stamp: int
    transform: Floats  # 4x4 odom_from_base
    covariance: Floats  # 6x6 of position and rotation, in odom's axes
    twist: Floats  # (6,) angular, then linear velocity, in the base's axes
    twist_covariance: Floats
    has_velocity: bool


class BaseOdometry:
    """Converts the LiDAR's odometry to the base frame. The pose is continuous over a restart."""

    def __init__(self) -> None:
        self.scan_poses = PoseHistory()  # odom_from_scan
        self._motion: BaseMotion | None = None
        self._odom_from_start = np.eye(4)

    def add_odometry(self, stamp: int, odometry: "Odometry", base_from_scan: Floats) -> BaseMotion:
        """Return the base's motion at a scan's `stamp`, given the LiDAR's 4x4 mounting."""
        start_from_base = odometry.transform @ np.linalg.inv(base_from_scan)
        if self._motion is None or odometry.is_restart:
            last_pose = self._motion.transform if self._motion else np.eye(4)
            self._odom_from_start = last_pose @ np.linalg.inv(start_from_base)
        odom_from_scan = self._odom_from_start @ odometry.transform
        pose = self._odom_from_start @ start_from_base
        # A rotation error about the LiDAR moves the base, and a base's rotation moves the LiDAR.
        jacobian = _make_adjoint(self._odom_from_start[:3, :3], odom_from_scan[:3, 3] - pose[:3, 3])
        jacobian = np.roll(jacobian, 3, axis=(0, 1))
        adjoint = _make_adjoint(base_from_scan[:3, :3], base_from_scan[:3, 3])
        self.scan_poses.add_pose(stamp, odom_from_scan)
        self._motion = BaseMotion(
            stamp,
            pose,
            jacobian @ odometry.covariance @ jacobian.T,
            adjoint @ odometry.twist,
            adjoint @ odometry.twist_covariance @ adjoint.T,
            odometry.has_velocity,
        )
        return self._motion

    def extrapolate_pose(self, stamp: int, max_duration: float) -> Floats | None:
        """Return 4x4 odom_from_base at constant twist, up to `max_duration` s after a scan."""
        if (motion := self._motion) is None:
            return None
        from usip_core.odometry.sweep import integrate_twist

        duration = (stamp - motion.stamp) / NANOSECONDS_PER_SECOND
        if not 0 < duration <= max_duration:
            return None
        return motion.transform @ integrate_twist(duration * motion.twist)


class MapCorrection:
    """The transform map_from_odom, which holds for `timeout` s after the last localized scan."""

    def __init__(self, timeout: float) -> None:
        self._timeout = round(timeout * NANOSECONDS_PER_SECOND)
        self._latest: tuple[int, Floats] | None = None

    def add_pose(self, stamp: int, map_from_scan: Floats, odom_from_scan: Floats) -> None:
        """Take a localized scan's two 4x4 poses."""
        self._latest = stamp, map_from_scan @ np.linalg.inv(odom_from_scan)

    def clear_pose(self) -> None:
        """Discard the transform, after its odom frame has changed."""
        self._latest = None

    def get_transform(self, stamp: int, max_lead: float = 0.0) -> Floats | None:
        """Return 4x4 map_from_odom at `stamp`, which may precede its scan by `max_lead` s."""
        latest, min_age = self._latest, -max_lead * NANOSECONDS_PER_SECOND
        return latest[1] if latest and min_age <= stamp - latest[0] <= self._timeout else None


def _make_adjoint(rotation: Floats, translation: Floats) -> Floats:
    """Return the 6x6 matrix that transforms a twist whose angular part comes first."""
    adjoint = np.kron(np.eye(2), rotation)
    adjoint[3:, :3] = np.cross(translation, rotation, axisb=0, axisc=0)
    return adjoint
