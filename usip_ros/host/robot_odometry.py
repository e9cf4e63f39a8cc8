"""The pose of a scan by the robot's own odometry, from TF or from a topic."""

import bisect
from collections import deque

import numpy as np
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Header

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.io.recordings.scans import NO_IMU, get_message_stamp
from usip_ros.host.config import RobotOdometryOptions
from usip_ros.host.parameters import ParameterGroup
from usip_ros.host.tf import TfLookup
from usip_ros.outputs.messages import decode_pose_message, get_stamp

_MAX_EXTRAPOLATION = NANOSECONDS_PER_SECOND // 5  # ns after the last message


class RobotOdometry:
    def __init__(self, node: Node, lookup: TfLookup) -> None:
        self._node, self._lookup = node, lookup
        self._options = ParameterGroup(node, RobotOdometryOptions()).current
        topic = self._options.imu_topic
        self.imu_topic = "" if topic == NO_IMU else topic
        self._messages: deque[tuple[int, Odometry]] = deque(maxlen=1000)  # with their stamps
        if self._options.odom_frame:
            lookup.start_listener(node, "odom_frame")
        elif topic := self._options.odometry_topic:
            node.create_subscription(Odometry, topic, self._on_message, qos_profile_sensor_data)

    def get_frame(self) -> str:
        """Return the frame of the poses, or "" while there is none."""
        messages = list(self._messages)[-1:]
        frame = self._options.odom_frame or next((m.header.frame_id for _, m in messages), "")
        return str(frame).lstrip("/")

    def lookup_pose(self, header: Header) -> Floats | None:
        """Return the 4x4 odom_from_scan in meters, or None if no source covers the scan's stamp."""
        try:
            if self._options.odom_frame:
                return np.linalg.inv(self._lookup.lookup_pose(self._options.odom_frame, header))
            return self._interpolate_pose(header) if self._options.odometry_topic else None
        except InputError as error:
            self._node.get_logger().warning(f"odometry ignored: {error}", throttle_duration_sec=10)
            return None

    def _on_message(self, message: Odometry) -> None:
        stamp = get_message_stamp(message, 0)
        if self._messages and stamp < self._messages[-1][0]:
            self._messages.clear()
        if not self._messages or stamp > self._messages[-1][0]:
            self._messages.append((stamp, message))

    def _interpolate_pose(self, header: Header) -> Floats:
        from usip_core.odometry.sweep import compute_twist, integrate_twist

        stamp = get_stamp(header)
        messages, topic = list(self._messages), self._options.odometry_topic
        if len(messages) < 2 or not messages[0][0] <= stamp <= messages[-1][0] + _MAX_EXTRAPOLATION:
            raise InputError(f"the messages on {topic} do not cover the scan's stamp, {stamp} ns")
        index = min(bisect.bisect(messages, stamp, key=lambda entry: entry[0]), len(messages) - 1)
        (start_stamp, before), (end_stamp, after) = messages[index - 1 : index + 1]
        start, end = decode_pose_message(before.pose.pose), decode_pose_message(after.pose.pose)
        fraction = (stamp - start_stamp) / (end_stamp - start_stamp)
        pose = start @ integrate_twist(fraction * compute_twist(np.linalg.inv(start) @ end))
        if after.child_frame_id.lstrip("/") in ("", header.frame_id.lstrip("/")):
            return pose
        self._lookup.start_listener(self._node, f"odometry of '{after.child_frame_id}'")
        return pose @ np.linalg.inv(self._lookup.lookup_pose(after.child_frame_id, header))
