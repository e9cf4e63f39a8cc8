"""The `player` node: publishes the scans of a recording at their recorded rate."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from builtin_interfaces.msg import Time
from rclpy.duration import Duration
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, PointCloud2

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.errors import InputError
from usip_core.fields import find_time_field
from usip_core.io.formats.point_times import DEFAULT_SCAN_PERIOD
from usip_core.io.recordings.directories import DirectoryRecording
from usip_core.io.recordings.messages import IMU_TYPE, StampedMessage
from usip_core.io.recordings.scan_stamps import MAX_STAMP
from usip_core.io.recordings.scans import Recording, Scan
from usip_ros.host.config import PlayerOptions
from usip_ros.host.diagnostics import OK, Diagnostics
from usip_ros.host.imu_input import IMU_QUEUE_DEPTH
from usip_ros.host.parameters import ParameterGroup
from usip_ros.host.runner import WorkerNode, run_worker
from usip_ros.host.subscription import RELIABILITY_POLICIES, SCAN_TOPIC, resolve_topic
from usip_ros.outputs.messages import STAMP_OFFSET, STAMP_STRUCT, make_scan_message

_DISCOVERY_DELAY = 0.3  # s; a subscriber is matched shortly before it can receive
_LINGER_DURATION = 0.5  # s; rmw_zenoh and best effort do not wait for acknowledgments
_ACK_TIMEOUT = Duration(seconds=7)  # Fast DDS retransmits a lost scan after 3 s


class PlayerNode(WorkerNode):
    def __init__(self, overrides: list[Parameter]) -> None:
        super().__init__("player", overrides)
        self._options, self._state = ParameterGroup(self, PlayerOptions()), "starting"
        self._diagnostics = Diagnostics(self, lambda: (OK, self._state))
        options = self._options.current
        qos = QoSProfile(depth=10, reliability=RELIABILITY_POLICIES[options.reliability])
        self._scan_publisher = self.create_publisher(PointCloud2, SCAN_TOPIC, qos)
        self._clock_publisher = options.publish_clock and self.create_publisher(Clock, "/clock", 10)
        self._deadline, self._period = 0.0, DEFAULT_SCAN_PERIOD
        self._errors: list[str] = []

    def run_loop(self) -> None:
        """Wait for subscribers, then play. Raise InputError at the end if scans were skipped."""
        options = self._options.current
        if not options.input:
            raise InputError("set the `input` parameter to a bag or a directory of clouds")
        recording = options.open_input()
        recording.keeps_all_fields = True
        if not isinstance(recording, DirectoryRecording):
            self._create_bag_publishers(recording, options.frame_id)
        self._set_state(f"waiting for a subscriber on {self._scan_publisher.topic_name}")
        while self._scan_publisher.get_subscription_count() < self._options.current.subscribers:
            if self.stop_event.wait(0.05):
                return
        self._set_state(f"playing {len(recording)} scans from {options.input}")
        self._deadline = time.monotonic() + _DISCOVERY_DELAY
        while self._publish_recording(recording) and self._options.current.loop:
            pass
        if not self.stop_event.is_set():
            self._scan_publisher.wait_for_all_acked(_ACK_TIMEOUT)
            self.stop_event.wait(_LINGER_DURATION)
            if self._errors:
                raise InputError(f"some scans could not be played: {self._errors[0]}")
            self._set_state("finished")

    def _create_bag_publishers(self, bag: Any, frame_id: str) -> None:
        """Publish the static transforms. The IMU's topic keeps its name, in this namespace."""
        from usip_core.io.recordings.bag_reader import TF_TYPE
        from usip_core.io.recordings.bag_writer import STATIC_TF_TOPIC, make_tf_message

        if topic := bag.imu_topic.strip("/"):
            resolve_topic(self, topic, "imu_topic")
            self._imu_publisher = self.create_publisher(Imu, topic, IMU_QUEUE_DEPTH)
        if not (links := bag.select_source_topics(frame_id).links):
            return
        try:
            from tf2_msgs.msg import TFMessage
        except ImportError:
            self.get_logger().warning("/tf_static is not played: it needs tf2_msgs, from ROS 2")
            return
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        publisher = self.create_publisher(TFMessage, STATIC_TF_TOPIC, latched)
        publisher.publish(bytes(_serialize_bag_message(make_tf_message(links), TF_TYPE)))

    def _set_state(self, state: str) -> None:
        self._state = state
        self.get_logger().info(state)

    def _read_scans(self, recording: Recording) -> Iterator[tuple[Scan, list[StampedMessage]]]:
        """Skip each unreadable scan, and end at the truncation of a bag."""
        with self._log_input_error():
            for load_scan in recording.iterate_message_loaders():
                with self._log_input_error():
                    yield load_scan()

    @contextmanager
    def _log_input_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if str(error) not in self._errors:
                self._errors.append(str(error))
                self.get_logger().error(str(error))

    def _publish_recording(self, recording: Recording) -> bool:
        """Return whether it published at least one scan and reached the end."""
        previous_stamp = None
        for scan, imu_messages in self._read_scans(recording):
            options = self._options.current
            if previous_stamp is not None:
                interval = (scan.stamp - previous_stamp) / NANOSECONDS_PER_SECOND
                self._period = interval if 0 < interval <= options.max_gap else self._period
            previous_stamp = scan.stamp
            # After a stall, continue from now: subscribers would drop a catch-up burst.
            self._deadline = max(self._deadline + self._period / options.rate, time.monotonic())
            # Serialize before the deadline, so that only the stamp is written after it.
            cloud = _serialize_scan(scan, options)
            self._publish_imu(scan, imu_messages, options)
            if self.stop_event.wait(self._deadline - time.monotonic()):
                return False
            stamp = time.time_ns() if options.restamp else scan.stamp
            seconds, nanoseconds = divmod(stamp, NANOSECONDS_PER_SECOND)
            STAMP_STRUCT.pack_into(cloud, STAMP_OFFSET, seconds, nanoseconds)
            if self._clock_publisher:
                self._clock_publisher.publish(Clock(clock=Time(sec=seconds, nanosec=nanoseconds)))
            self._scan_publisher.publish(bytes(cloud))
            self._diagnostics.record_processed(self._deadline)
        return previous_stamp is not None

    def _publish_imu(
        self, scan: Scan, messages: list[StampedMessage], options: PlayerOptions
    ) -> None:
        """Pace the messages so that the end of the sweep falls on the scan's deadline."""
        shift, end = 0, scan.end_stamp if messages else 0
        if options.restamp:
            remaining = round((self._deadline - time.monotonic()) * NANOSECONDS_PER_SECOND)
            shift = time.time_ns() + remaining - scan.stamp
        for message, stamp in messages:
            lead_time = (end - stamp) / NANOSECONDS_PER_SECOND / options.rate
            self.stop_event.wait(self._deadline - max(lead_time, 0.0) - time.monotonic())
            data = _serialize_bag_message(message, IMU_TYPE)
            # An IMU on another clock than the scans' can be shifted out of a stamp's range.
            new_stamp = min(max(stamp + shift, 0), MAX_STAMP - 1)
            STAMP_STRUCT.pack_into(data, STAMP_OFFSET, *divmod(new_stamp, NANOSECONDS_PER_SECOND))
            self._imu_publisher.publish(bytes(data))


def _serialize_scan(scan: Scan, options: PlayerOptions) -> bytearray:
    fields = scan.other_fields
    if options.restamp and scan.times is not None:
        # The driver's times may be absolute, so offsets from the stamp replace them.
        fields = {
            name: values for name, values in fields.items() if find_time_field([name]) is None
        }
    scan = replace(scan, frame_id=options.frame_id or scan.frame_id, other_fields=fields)
    return bytearray(serialize_message(make_scan_message(scan)))


def _serialize_bag_message(message: object, message_type: str) -> bytearray:
    from usip_core.io.formats.cdr import TYPESTORE

    return bytearray(TYPESTORE.serialize_cdr(message, message_type))


def main() -> None:
    run_worker("player", PlayerNode)


if __name__ == "__main__":
    main()
