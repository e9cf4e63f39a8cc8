"""The IMU subscription, whose samples each scan takes along to its stage graph."""

import threading
import time
from collections import deque

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Imu

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.errors import InputError
from usip_core.imu_samples import ImuSamples
from usip_core.io.recordings.messages import StampedMessage, decode_imu_samples
from usip_core.io.recordings.scans import Scan, get_message_stamp
from usip_ros.host.subscription import resolve_topic
from usip_ros.host.tf import TfLookup

IMU_QUEUE_DEPTH = 2000  # messages; 2 s of the fastest IMUs
_MAX_LAG = NANOSECONDS_PER_SECOND // 5  # ns; a scan waits only for an IMU that lags by less
_LAG_TIMEOUT = 0.02  # s
_SILENCE_TIMEOUT = 2.0  # s


class ImuInput:
    """`warning` says why the last scan got no samples, or is ""."""

    def __init__(self, node: Node, topic: str, lookup: TfLookup) -> None:
        self._node, self._lookup, self.warning = node, lookup, ""
        self._topic, self._condition = (
            resolve_topic(node, topic, "imu_topic"),
            threading.Condition(),
        )
        self._messages: deque[StampedMessage] = deque(maxlen=IMU_QUEUE_DEPTH)
        self._last_stamp, self._last_receive_time = 0, time.monotonic()
        # Best effort matches every publisher.
        qos = QoSProfile(depth=IMU_QUEUE_DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT)
        node.create_subscription(Imu, topic, self._on_message, qos)

    def take_samples(self, scan: Scan) -> ImuSamples | None:
        """Return the samples since the last call in the axes of `scan`, or None."""
        end = scan.end_stamp
        with self._condition:
            self._condition.wait_for(
                lambda: not 0 < end - self._last_stamp < _MAX_LAG, _LAG_TIMEOUT
            )
            messages = list(self._messages)
            self._messages.clear()
        if not messages:
            if time.monotonic() - self._last_receive_time > _SILENCE_TIMEOUT:
                self.warning = f"no sensor_msgs/Imu message on {self._topic}; check `imu_topic`"
            return None
        imu_frame = messages[-1][0].header.frame_id or scan.frame_id
        try:
            scan_from_imu = self._lookup.lookup_mounting(self._node, scan.frame_id, imu_frame)
        except InputError as error:
            self.warning = f"the IMU on {self._topic} is not used: {error}"
            return None
        self.warning = ""
        return decode_imu_samples(messages, scan_from_imu)

    def _on_message(self, message: Imu) -> None:
        with self._condition:
            self._last_stamp = get_message_stamp(message, 0)
            self._last_receive_time = time.monotonic()
            self._messages.append((message, self._last_stamp))
            self._condition.notify()
