"""The scan subscription, which matches its publisher's QoS reliability."""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import PointCloud2

from usip_core.errors import InputError
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE
from usip_ros.host.diagnostics import ERROR, OK, WARN
from usip_ros.host.relay import RELAY_QOS, start_relay
from usip_ros.host.transport import (
    can_configure_transport,
    find_restrictive_limit,
    format_loss_advice,
)

SCAN_TOPIC = "points"
RELIABILITY_POLICIES = {
    "reliable": ReliabilityPolicy.RELIABLE,
    "best_effort": ReliabilityPolicy.BEST_EFFORT,
}
_SCAN_TIMEOUT = 5.0  # s
_RELAY_DELAY = 1.0  # s without a best-effort scan, after which the relay starts
_MAX_DIRECT_SIZE = 500_000  # bytes that fit a default publisher's shared memory
_MIN_SMALL_SCAN_COUNT = 10  # such scans that rule out the relay; the first can be a partial sweep


def resolve_topic(node: Node, topic: str, parameter: str) -> str:
    """Return the full name of `topic`; raise an InputError that names `parameter` if invalid."""
    try:
        return str(node.resolve_topic_name(topic))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{parameter}: '{topic}' is not a valid topic name") from error


def get_scan_publishers(node: Node, topic: str = SCAN_TOPIC) -> list[Any]:
    """Return the TopicEndpointInfo of each publisher on `topic`."""
    return node.get_publishers_info_by_topic(node.resolve_topic_name(topic))


def select_reliability(publishers: list[Any]) -> str:
    """Return "reliable", which retransmits, unless a publisher offers only "best_effort"."""
    offers = {info.qos_profile.reliability for info in publishers}
    return "best_effort" if ReliabilityPolicy.BEST_EFFORT in offers else "reliable"


class ScanSubscription:
    """Subscribes at the first `refresh_qos`, which should then be called a few times a second.

    on_scan: takes the full name of the topic `name`, and a message.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        on_scan: Callable[[str, Any], None],
        on_loss: Callable[[str, int], None],
    ) -> None:
        self._node, self._on_scan, self._on_loss = node, on_scan, on_loss
        self._name, self.topic = name, resolve_topic(node, name, "extra_topics")
        self._subscription: Any = None
        self._relay: tuple[Any, Any] | None = None  # its process, and the subscription to it
        self._small_scan_count = 0  # in a row, received without the relay
        self._deliveries: deque[tuple[bool, Any]] = deque(maxlen=5)  # whether relayed; the stamp
        self._reliability, self._last_receive_time, self.status = "", 0.0, (OK, "warming up")

    def refresh_qos(self, requested: str) -> None:
        """Resubscribe if needed, and update `status`. requested: a reliability, or "auto"."""
        publishers = get_scan_publishers(self._node, self._name)
        offered = select_reliability(publishers)
        if requested == "auto":
            requested = offered if publishers else self._reliability or offered
        if requested != self._reliability:
            self._create_subscription(requested)
        silence = time.monotonic() - self._last_receive_time
        is_limited = bool(publishers) and self._may_exceed_buffer_limit()
        if not is_limited:
            self._stop_relay()
        elif silence > _RELAY_DELAY and not self._relay and can_configure_transport():
            self._start_relay()
        if silence > _SCAN_TIMEOUT:
            message = f"no scan on {self.topic}: {self._find_cause(publishers, offered)}"
            if (status := (ERROR if is_limited else WARN, message)) != self.status:
                self._node.get_logger().warning(message)
            self.status = status

    def _may_exceed_buffer_limit(self) -> bool:
        is_small = self._small_scan_count >= _MIN_SMALL_SCAN_COUNT
        return self._reliability == "best_effort" and not is_small and find_restrictive_limit() > 0

    def _start_relay(self) -> None:
        topic = f"{self.topic}/_relay_{os.getpid()}"
        callback = functools.partial(self._receive_cloud, is_relayed=True)
        subscription = self._node.create_subscription(PointCloud2, topic, callback, RELAY_QOS)
        self._relay = start_relay(self.topic, topic, find_restrictive_limit()), subscription

    def _stop_relay(self) -> None:
        if self._relay:
            (process, subscription), self._relay = self._relay, None
            self._node.destroy_subscription(subscription)
            threading.Thread(target=process.communicate, daemon=True).start()  # closes its stdin

    def _create_subscription(self, reliability: str) -> None:
        if self._subscription is not None:
            self._node.destroy_subscription(self._subscription)
        events = SubscriptionEventCallbacks(message_lost=self._on_lost, use_default_callbacks=False)
        qos = QoSProfile(depth=5, reliability=RELIABILITY_POLICIES[reliability])
        self._subscription = self._node.create_subscription(
            PointCloud2, self._name, self._receive_cloud, qos, event_callbacks=events
        )
        self._reliability, self._last_receive_time = reliability, time.monotonic()
        self.status = OK, f"listening on {self.topic} ({reliability})"
        self._node.get_logger().info(self.status[1])

    def _receive_cloud(self, cloud: PointCloud2, is_relayed: bool = False) -> None:
        is_small = len(cloud.data) < _MAX_DIRECT_SIZE
        self._small_scan_count = (self._small_scan_count + (not is_relayed)) * is_small
        if (other_delivery := (not is_relayed, cloud.header.stamp)) in self._deliveries:
            self._deliveries.remove(other_delivery)
            return
        self._deliveries.append((is_relayed, cloud.header.stamp))
        self._last_receive_time = time.monotonic()
        self.status = OK, f"receiving {self.topic} ({self._reliability})"
        if self._relay:
            remedy = format_loss_advice()
            self.status = WARN, f"receiving {self.topic} by a relay, which can lose scans; {remedy}"
        self._on_scan(self.topic, cloud)

    def _on_lost(self, event: Any) -> None:
        if self._relay:  # these are not the relay's losses
            return
        message = "DDS reports lost scans"
        if self._reliability == "best_effort":
            message += f"; {format_loss_advice()}"
        self._on_loss(message, event.total_count_change)
        self._node.get_logger().warning(message, throttle_duration_sec=30.0)

    def _find_cause(self, publishers: list[Any], offered: str) -> str:
        if not publishers:
            is_extra = self._name != SCAN_TOPIC
            remedy = "check `extra_topics`" if is_extra else "set `topic`, or remap `points`"
            return f"the topic has no publisher; {remedy}"
        if all(info.topic_type != CLOUD_TYPE for info in publishers):
            return f"its type is {publishers[0].topic_type}; set the driver to publish PointCloud2"
        if offered != self._reliability == "reliable":
            return "its publisher is best effort; set `reliability` to auto"
        if self._reliability == "best_effort":
            return f"if its publisher is sending, {format_loss_advice()}"
        return "its publisher sends no messages"
