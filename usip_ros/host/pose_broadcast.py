"""The localizer's TF broadcasts, and its odometry in the base frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.messages.odometry import OdometryPublisher
from usip_ros.host.config import LocalizerNodeOptions
from usip_ros.host.diagnostics import create_steady_timer
from usip_ros.host.frames import BaseOdometry, MapCorrection
from usip_ros.host.tf import TfLookup, create_tf_sender
from usip_ros.outputs.messages import NodeSink, get_stamp

_UNCONNECTED_ODOM_FRAME = "usip_base_odom"


class PoseBroadcaster:
    """Sends map_frame to tf_child and, with broadcast_odom, tf_child to the base frame."""

    def __init__(
        self, node: Node, lookup: TfLookup, options: LocalizerNodeOptions, base_frame: str
    ) -> None:
        self._node, self._lookup, self._options = node, lookup, options
        self._base_frame, self._child_frame, self._extrapolated_stamp = base_frame, base_frame, 0
        self._odometry, self._correction = BaseOdometry(), MapCorrection(options.tf_timeout)
        # The LiDAR odometry's frame in the map, for results that do not wait for their scan's pose.
        self._lidar_correction = MapCorrection(options.tf_timeout)
        odom_frame = options.tf_child if options.broadcast_odom else _UNCONNECTED_ODOM_FRAME
        self._output = OdometryPublisher(NodeSink(node), "usip/base_odometry", odom_frame)
        if options.tf_child:
            lookup.start_listener(node, "tf_child")
            self._send_transform = create_tf_sender(node)
        if options.broadcast_odom and options.tf_rate:
            create_steady_timer(node, 1 / options.tf_rate, self._send_extrapolated_pose)

    def handle_odometry(self, header: Header, odometry: Any) -> None:
        """Take each scan's odometry, in that stage's thread, so that no localization delays it."""
        if odometry.is_restart:
            self._lidar_correction.clear_pose()
        child_frame = self._child_frame = self._base_frame or header.frame_id
        with self._log_lookup_error():
            base_from_scan = np.linalg.inv(self._lookup.lookup_pose(child_frame, header))
            motion = self._odometry.add_odometry(get_stamp(header), odometry, base_from_scan)
            if self._options.broadcast_odom:
                self._send_transform(
                    motion.stamp, self._options.tf_child, child_frame, motion.transform
                )
            if self._output.has_subscribers:
                self._output.publish_odometry(
                    Header(stamp=header.stamp, frame_id=child_frame), motion
                )

    def handle_pose(self, header: Header, map_from_scan: Floats | None, odometry: Any) -> None:
        """Take each scan's 4x4 pose, or None. The last one then holds for tf_timeout."""
        stamp, options = get_stamp(header), self._options
        if map_from_scan is not None and odometry:
            self._lidar_correction.add_pose(stamp, map_from_scan, odometry.transform)
        if not options.tf_child:
            return
        with self._log_lookup_error():
            if map_from_scan is not None:
                self._correction.add_pose(stamp, map_from_scan, self._find_odom_pose(header))
        if (pose := self._correction.get_transform(stamp)) is not None:
            # As in AMCL, it is post-dated, so that a lookup until the next one succeeds.
            stamp += round(options.transform_tolerance * NANOSECONDS_PER_SECOND)
            self._send_transform(stamp, options.map_frame, options.tf_child, pose)

    def find_scan_pose(self, frame: str, stamp: int, lidar_pose: Floats) -> Floats | None:
        """Return 4x4 frame_from_scan without TF, or None if this node does not know it.

        lidar_pose: the scan's pose by the LiDAR odometry.
        """
        if self._options.broadcast_odom and frame == self._options.tf_child:
            return self._odometry.scan_poses.get_pose(stamp)
        if frame != self._options.map_frame:
            return None
        correction = self._lidar_correction.get_transform(stamp, self._options.tf_timeout)
        return None if correction is None else correction @ lidar_pose

    def _find_odom_pose(self, header: Header) -> Floats:
        pose = self._odometry.scan_poses.get_pose(get_stamp(header))
        if self._options.broadcast_odom and pose is not None:
            return pose
        return np.linalg.inv(self._lookup.lookup_pose(self._options.tf_child, header))

    def _send_extrapolated_pose(self) -> None:
        options = self._options
        # One period ahead, so that a lookup at the current time need not wait.
        period = round(NANOSECONDS_PER_SECOND / options.tf_rate)
        stamp = self._node.get_clock().now().nanoseconds + period
        pose = self._odometry.extrapolate_pose(stamp, options.max_extrapolation)
        if pose is not None and stamp != self._extrapolated_stamp:
            self._extrapolated_stamp = stamp
            self._send_transform(stamp, options.tf_child, self._child_frame, pose)

    @contextmanager
    def _log_lookup_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._node.get_logger().warning(str(error), throttle_duration_sec=5.0)
