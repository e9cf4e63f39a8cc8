"""The subscriptions that a process's scan nodes share, and the thread that submits their scans."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from rclpy.parameter import Parameter
from sensor_msgs.msg import PointCloud2

from usip_core.arrays import NANOSECONDS_PER_SECOND, as_cloud
from usip_core.errors import InputError
from usip_core.io.recordings.cloud_groups import Cloud, CloudGroup, CloudGrouper
from usip_core.io.recordings.merging import decode_group
from usip_core.io.recordings.messages import decode_cloud
from usip_core.io.recordings.scans import Scan, get_message_stamp
from usip_core.runtime.memory import freeze_allocations, trim_heap
from usip_ros.host.config import split_topics
from usip_ros.host.diagnostics import create_steady_timer, join_statuses
from usip_ros.host.imu_input import ImuInput
from usip_ros.host.nodes import SCAN_NODES, ScanNode
from usip_ros.host.runner import run_worker
from usip_ros.host.subscription import SCAN_TOPIC, ScanSubscription
from usip_ros.host.tf import TfLookup
from usip_ros.outputs.messages import make_header

_GROUP_TIMEOUT = 0.5  # s without a cloud, after which an incomplete group is processed
_MAX_CLOCK_OFFSET = 2.0  # s between a scan's stamp and its arrival


class ScanHost:
    """Loads and warms up the models, and only then subscribes to the scans."""

    def __init__(self, names: Collection[str], overrides: list[Parameter]) -> None:
        self.stop_event, self._lookup, self._is_ready = threading.Event(), TfLookup(), False
        self.nodes = [SCAN_NODES[n](overrides, self._lookup) for n in SCAN_NODES if n in names]
        if len({node.resolve_topic_name(SCAN_TOPIC) for node in self.nodes}) > 1:
            raise InputError("nodes in one process read one topic; start the others on their own")
        self._subscriptions = self._create_subscriptions()
        has_extra_topics, self._last_receive_time = len(self._subscriptions) > 1, 0.0
        # Only the odometry needs scans in one frame.
        merges_frames = has_extra_topics or any(node.robot_odometry for node in self.nodes)
        self._grouper = CloudGrouper(self._subscriptions[0].topic, has_extra_topics, merges_frames)
        nodes_by_frames = defaultdict(list)
        for node in self.nodes:
            options = node.node_options.current
            nodes_by_frames[options.base_frame, options.sensor_frame].append(node)
        self._group_inputs = [(n, self._create_imu_input(n)) for n in nodes_by_frames.values()]
        if has_extra_topics or any(imu for _, imu in self._group_inputs):
            # Sensors that share a frame need no TF.
            with suppress(InputError):
                self._lookup.start_listener(self.nodes[0], "")
        create_steady_timer(self.nodes[0], 0.2, self._refresh_subscriptions)
        create_steady_timer(self.nodes[0], 60.0, trim_heap)

    def run_loop(self) -> None:
        """Load the models, and return after `stop_event`, once every queued scan is done."""
        self.nodes[0].get_logger().info("warming up")
        with freeze_allocations():
            from usip_core.pipeline.executors import StageExecutor
            from usip_ros.host.node_group import NodeGroup

            self._groups = [
                NodeGroup(nodes, self._lookup, imu, self.nodes[-1])
                for nodes, imu in self._group_inputs
            ]
        # A TF lookup or a full queue blocks, which the thread that spins the nodes must not do.
        self._executor, self._is_ready = StageExecutor("scan", can_skip=True), True
        self.stop_event.wait()
        self._executor.wait_until_idle()
        for group in self._groups:
            group.graph.wait_until_idle()

    def _create_subscriptions(self) -> list[ScanSubscription]:
        """Return one for the scan topic, and then one for each of any node's `extra_topics`."""
        names = [
            SCAN_TOPIC,
            *split_topics([n.node_options.current.extra_topics for n in self.nodes]),
        ]
        subscriptions: dict[str, ScanSubscription] = {}
        for name in names:
            subscription = ScanSubscription(self.nodes[0], name, self._on_cloud, self._on_loss)
            subscriptions.setdefault(subscription.topic, subscription)
        return list(subscriptions.values())

    def _create_imu_input(self, nodes: list[ScanNode]) -> ImuInput | None:
        topics = {node.robot_odometry.imu_topic for node in nodes if node.robot_odometry} - {""}
        if len(topics) > 1:
            raise InputError(f"nodes that share their odometry need one imu_topic, got {topics}")
        return ImuInput(self.nodes[0], topics.pop(), self._lookup) if topics else None

    def _refresh_subscriptions(self) -> None:
        if not self._is_ready:
            return
        # If the nodes disagree, best_effort sorts first, and it matches every publisher.
        requested = {node.node_options.current.reliability for node in self.nodes}
        for subscription in self._subscriptions:
            subscription.refresh_qos(min(requested - {"auto"}, default="auto"))
        for node in self.nodes:
            node.subscription_status = join_statuses([s.status for s in self._subscriptions])
        if time.monotonic() - self._last_receive_time > _GROUP_TIMEOUT:
            self._queue_groups(self._grouper.flush_groups())

    def _on_loss(self, message: str, count: int) -> None:
        for node in self.nodes:
            node.diagnostics.record_fault("lost", message, count)

    def _on_cloud(self, topic: str, message: PointCloud2) -> None:
        self._last_receive_time, stamp = time.monotonic(), get_message_stamp(message, 0)
        now = self.nodes[0].get_clock().now().nanoseconds
        for node in self.nodes:
            node.set_warning(f"clock of {topic}", describe_clock_offset(topic, stamp, now))
        decode = partial(decode_cloud, message, stamp)
        receive_time = round(self._last_receive_time * NANOSECONDS_PER_SECOND)
        cloud = Cloud(topic, message.header.frame_id, stamp, decode, receive_time)
        self._queue_groups(self._grouper.add_cloud(cloud))

    def _queue_groups(self, cloud_groups: list[CloudGroup]) -> None:
        for clouds in cloud_groups:
            future = self._executor.submit_task(partial(self._submit_clouds, clouds), {})
            for node in self.nodes:
                node.set_warning("merging", "; ".join(clouds.warnings.values()))
                future.add_done_callback(partial(node.record_outcome, None))

    def _submit_clouds(self, clouds: CloudGroup, _: object) -> None:
        scan = decode_group(clouds, partial(self._lookup.lookup_mounting, self.nodes[0]))
        receive_time = clouds.clouds[0].receive_time / NANOSECONDS_PER_SECOND
        # Another node's completed cloud holds generated points, which are no measurements.
        # The coordinates are packed once, for the stages and for every output.
        scan = Scan(as_cloud(scan.points), scan.stamp, scan.frame_id, scan.times)
        self._lookup.handle_stamp(scan.stamp)
        for group in self._groups:
            try:
                group.submit_scan(scan, make_header(scan), receive_time)
            except InputError as error:
                for node in group.nodes:
                    node.reject_scan(error)


def describe_clock_offset(topic: str, stamp: int, now: int) -> str:
    """Return a warning if `stamp` is far from the node's time `now` (ns), or else ""."""
    offset = (stamp - now) / NANOSECONDS_PER_SECOND
    # Simulated time is 0 until the first message on /clock.
    if not now or abs(offset) <= _MAX_CLOCK_OFFSET:
        return ""
    return (
        f"the stamps on {topic} are {abs(offset):.1f} s {'ahead of' if offset > 0 else 'behind'} "
        "the node's clock, so TF cannot relate the results to other data; synchronize the sensor's "
        "clock or let its driver use ROS time, or set use_sim_time for a replay"
    )


def run_nodes(*names: str) -> None:
    """Run the named nodes in this process until a signal stops it."""
    # The networks release the GIL for each small kernel, then wait up to this long (s) for it.
    sys.setswitchinterval(0.0005)
    run_worker(names[0], partial(ScanHost, names))
