"""A map, the poses in it, and the inlier keypoints of each global localization."""

from typing import TYPE_CHECKING

from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header
from visualization_msgs.msg import MarkerArray

from usip_core.arrays import Floats
from usip_core.messages.markers import serialize_match_markers
from usip_ros.outputs.messages import QUEUE_DEPTH, ROS_TYPES, make_cloud_message, make_pose_message

if TYPE_CHECKING:
    from usip_core import Registration

_MAX_MAP_POINTS = 200_000  # more would exceed a DDS message, and add no visible detail


class PosePublisher:
    def __init__(self, node: Node, map_frame: str) -> None:
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._pose = node.create_publisher(PoseWithCovarianceStamped, "usip/pose", QUEUE_DEPTH)
        self._map = node.create_publisher(PointCloud2, "usip/map", latched)
        self._matches = node.create_publisher(MarkerArray, "usip/match_markers", QUEUE_DEPTH)
        self._map_frame = map_frame

    def publish_map(self, cloud: Floats) -> None:
        """Publish (N, 4) rows of x, y, z and sigma in the map frame, subsampled if necessary."""
        header, stride = Header(frame_id=self._map_frame), len(cloud) // _MAX_MAP_POINTS + 1
        self._map.publish(make_cloud_message(header, ("x", "y", "z", "sigma"), cloud[::stride]))

    def publish_pose(
        self, header: Header, registration: "Registration", map_from_scan: Floats
    ) -> None:
        """Publish a successful pose, and lines from `map_from_scan` (4, 4) to the inliers."""
        map_header = Header(stamp=header.stamp, frame_id=self._map_frame)
        if registration.success:
            pose = make_pose_message(registration.transform, registration.covariance)
            self._pose.publish(PoseWithCovarianceStamped(header=map_header, pose=pose))
        if self._matches.get_subscription_count():
            position, inliers = map_from_scan[:3, 3], registration.inliers[:, 1]
            self._matches.publish(serialize_match_markers(ROS_TYPES, map_header, position, inliers))
