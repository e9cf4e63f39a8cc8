"""TF lookups and broadcasts. Their libraries are imported only when a parameter needs them."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.time import Time
from std_msgs.msg import Header

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError, format_error

_LOOKUP_TIMEOUT = Duration(seconds=0.05)
_DISCOVERY_TIMEOUT = 2.0  # s after the listener's start, in which /tf_static should arrive


def decode_transform(message: Transform) -> Floats:
    """Return `message` as a 4x4 matrix."""
    import tf_transformations

    position, rotation = message.translation, message.rotation
    matrix = tf_transformations.quaternion_matrix([rotation.x, rotation.y, rotation.z, rotation.w])
    matrix[:3, 3] = position.x, position.y, position.z
    return np.asarray(matrix)


def encode_transform(pose: Floats) -> Transform:
    """Return the 4x4 `pose` as a message."""
    import tf_transformations

    quaternion = map(float, tf_transformations.quaternion_from_matrix(pose))
    return Transform(
        translation=Vector3(**dict(zip("xyz", pose[:3, 3].tolist(), strict=True))),
        rotation=Quaternion(**dict(zip("xyzw", quaternion, strict=True))),
    )


class TfLookup:
    """One TF buffer for the nodes of a process."""

    def __init__(self) -> None:
        self._buffer: Any = None
        self._last_stamp, self._discovery_deadline = 0, 0.0

    def start_listener(self, node: Node, reason: str) -> None:
        """Subscribe to TF, once. `reason` names the parameter in the error if TF is missing."""
        try:
            import tf2_ros
            import tf_transformations  # noqa: F401
        except ImportError as error:
            raise InputError(f"{reason} needs {error.name}, from a ROS 2 install") from error
        if self._buffer is None:
            self._buffer = tf2_ros.Buffer()
            self._listener = tf2_ros.TransformListener(self._buffer, node)
            self._discovery_deadline = monotonic() + _DISCOVERY_TIMEOUT

    def handle_stamp(self, stamp: int) -> None:
        """Take each scan's `stamp` (ns). After a bag has looped, TF would reject new transforms."""
        if self._buffer is not None and stamp < self._last_stamp - NANOSECONDS_PER_SECOND:
            self._buffer.clear()  # static transforms stay
        self._last_stamp = stamp

    def lookup_pose(self, frame: str, header: Header) -> Floats:
        """Return the 4x4 scan_from_frame at the scan's stamp, in meters."""
        return self._lookup_transform(
            header.frame_id, frame, Time.from_msg(header.stamp), _LOOKUP_TIMEOUT
        )

    def has_transform(self, target: str, frame: str) -> bool:
        """Return whether a running listener connects the two frames."""
        frames = target.lstrip("/"), frame.lstrip("/")
        return self._buffer is not None and bool(self._buffer.can_transform(*frames, Time()))

    def lookup_mounting(self, node: Node, target: str, frame: str) -> Floats:
        """Return the latest 4x4 target_from_frame. If needed, `node` first subscribes to TF."""
        if frame.lstrip("/") == target.lstrip("/"):
            return np.eye(4)
        self.start_listener(node, f"the transform from '{frame}' to '{target}'")
        timeout = Duration(seconds=max(self._discovery_deadline - monotonic(), 0.0))
        return self._lookup_transform(target, frame, Time(), timeout)

    def _lookup_transform(self, target: str, frame: str, time: Time, timeout: Duration) -> Floats:
        # Bags from ROS 1 may have the leading slash that tf2 rejects.
        frame, target = frame.lstrip("/"), target.lstrip("/")
        if frame == target:
            return np.eye(4)
        from tf2_ros import TransformException

        try:
            message = self._buffer.lookup_transform(target, frame, time, timeout)
        except TransformException as error:
            reason = format_error(error)
            raise InputError(f"no TF transform from '{frame}' to '{target}': {reason}") from error
        return decode_transform(message.transform)


def create_tf_sender(node: Node) -> Callable[[int, str, str, Floats], None]:
    """Return a function that broadcasts a stamp in ns, a parent, a child and a 4x4 pose."""
    from tf2_ros import TransformBroadcaster

    broadcaster = TransformBroadcaster(node)

    def send_transform(stamp: int, parent: str, child: str, pose: Floats) -> None:
        header = Header(stamp=Time(nanoseconds=stamp).to_msg(), frame_id=parent)
        transform = encode_transform(pose)
        broadcaster.sendTransform(
            TransformStamped(header=header, child_frame_id=child, transform=transform)
        )

    return send_transform
