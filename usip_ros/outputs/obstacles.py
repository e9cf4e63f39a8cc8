"""A scan's points that mark and clear a costmap, and that feed the collision monitor."""

from typing import TYPE_CHECKING

import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import PointCloud2

from usip_core.io.recordings.scans import Scan
from usip_ros.outputs.messages import QUEUE_DEPTH, make_cloud_message, make_header

if TYPE_CHECKING:
    from usip_core.preprocessing.obstacles import SelectedPoints

# Nav2's collision monitor reads `height` if `use_global_height` is set.
_FIELDS = ("x", "y", "z", "height")


class SelectedPointPublisher:
    def __init__(self, node: Node, topic: str) -> None:
        self._publisher = node.create_publisher(PointCloud2, topic, QUEUE_DEPTH)

    @property
    def has_subscribers(self) -> bool:
        return bool(self._publisher.get_subscription_count())

    def publish_points(self, scan: Scan, selection: "SelectedPoints") -> None:
        """Publish the measured points of `scan` in `selection`, with its header."""
        # Stacking (M,) columns is faster than stacking (M, 3) rows.
        xyz = scan.points.take(selection.indices, axis=0)
        columns = np.column_stack([*xyz.T, selection.heights])
        self._publisher.publish(make_cloud_message(make_header(scan), _FIELDS, columns))
