"""rclpy's messages and publishers, for the message builders of usip_core."""

import array
import importlib
import importlib.util
import math
import struct
from operator import attrgetter
from typing import Any

import numpy as np
from geometry_msgs.msg import Pose
from rclpy.node import Node
from rclpy.serialization import serialize_message
from std_msgs.msg import Header

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.geometry import make_poses
from usip_core.io.recordings.message_types import PACKAGES, MessageTypes
from usip_core.io.recordings.scans import Scan
from usip_core.messages.sink import Publisher

QUEUE_DEPTH = 5
# In a serialized message that starts with a header, the stamp follows the 4-byte CDR prefix.
STAMP_STRUCT = struct.Struct("<iI")
STAMP_OFFSET = 4


class _RosTypes(MessageTypes):
    def serialize_message(self, message: Any) -> bytes:
        return bytes(serialize_message(message))

    def _load_constructor(self, package: str, name: str) -> Any:
        return getattr(importlib.import_module(f"{package}.msg"), name)

    def _convert_bytes(self, data: np.ndarray) -> Any:
        # For anything but an array.array, rclpy validates every byte in Python.
        converted = array.array("B")
        converted.frombytes(data.data)
        return converted


ROS_TYPES = _RosTypes()
make_cloud_message = ROS_TYPES.make_cloud_message
make_pose_message = ROS_TYPES.make_pose_message
make_scan_message = ROS_TYPES.make_scan_message


class _UnavailablePublisher:
    def publish(self, message: Any, /) -> None:
        pass

    def get_subscription_count(self) -> int:
        return 0


class NodeSink:
    """A MessageSink that publishes from `node`."""

    types = ROS_TYPES

    def __init__(self, node: Node) -> None:
        self._node = node

    def create_publisher(self, type_name: str, topic: str) -> Publisher:
        """Return a publisher. It does nothing if the type's package, vision_msgs, is missing."""
        if not importlib.util.find_spec(PACKAGES[type_name]):
            return _UnavailablePublisher()
        return self._node.create_publisher(getattr(ROS_TYPES, type_name), topic, QUEUE_DEPTH)


def make_header(scan: Scan) -> Header:
    """Return the stamp and the frame of `scan`."""
    return ROS_TYPES.make_header(scan.stamp, scan.frame_id)


def get_stamp(header: Header) -> int:
    """Return the header's stamp in nanoseconds."""
    return int(header.stamp.sec * NANOSECONDS_PER_SECOND + header.stamp.nanosec)


def decode_pose_message(pose: Pose) -> Floats:
    """Return `pose` as a (4, 4) matrix."""
    values = *attrgetter(*"xyz")(pose.position), *attrgetter(*"xyzw")(pose.orientation)
    if not all(map(math.isfinite, values)) or not any(values[3:]):
        raise InputError(f"a pose needs a finite position and a nonzero quaternion, got {values}")
    return make_poses(values[:3], values[3:])
