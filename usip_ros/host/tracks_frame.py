"""The pose of each scan in the frame that the tracks are published in."""

from contextlib import suppress

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header

from usip_core.arrays import Floats
from usip_core.errors import InputError
from usip_core.messages.odometry import LIDAR_ODOM_FRAME
from usip_ros.host.frames import PoseHistory
from usip_ros.host.pose_broadcast import PoseBroadcaster
from usip_ros.host.robot_odometry import RobotOdometry
from usip_ros.host.tf import TfLookup
from usip_ros.outputs.messages import get_stamp

_DEFAULT_ODOM_FRAME = "odom"  # REP 105


class TracksFrame:
    """Tries the localizer in its stage graph, the robot's odometry, TF and the LiDAR odometry."""

    def __init__(self, node: Node, lookup: TfLookup, robot: RobotOdometry, name: str) -> None:
        self.name, self._lookup, self._robot = name.lstrip("/"), lookup, robot
        self.lidar_poses = PoseHistory()
        self.broadcaster: PoseBroadcaster | None = None
        self._has_used_tf = False
        if self.name != LIDAR_ODOM_FRAME:
            with suppress(InputError):  # The other sources need no TF.
                lookup.start_listener(node, "tracks_frame")

    def find_scan_pose(self, header: Header) -> Floats:
        """Return the 4x4 frame_from_scan in meters, or raise InputError."""
        lidar_pose = self.lidar_poses.get_pose(stamp := get_stamp(header))
        if self.broadcaster and lidar_pose is not None:
            pose = self.broadcaster.find_scan_pose(self.name, stamp, lidar_pose)
            if pose is not None:
                return pose
        if self.name == self._robot.get_frame():
            if (pose := self._robot.lookup_pose(header)) is None:
                raise InputError(f"the robot's odometry in '{self.name}' does not cover the scan")
            return pose
        self._has_used_tf |= self._lookup.has_transform(self.name, header.frame_id)
        if self._has_used_tf:
            return np.linalg.inv(self._lookup.lookup_pose(self.name, header))
        if lidar_pose is not None and self.name in (LIDAR_ODOM_FRAME, _DEFAULT_ODOM_FRAME):
            return lidar_pose
        raise InputError(f"neither TF nor a localized pose gives the scan's pose in '{self.name}'")
