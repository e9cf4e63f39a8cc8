"""Runs the player and some nodes in two processes, and measures the latency of each output."""

import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rclpy
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import PointCloud2
from visualization_msgs.msg import MarkerArray

from usip_core.arrays import NANOSECONDS_PER_SECOND
from usip_core.benchmarks.timing import summarize_times
from usip_core.errors import InputError
from usip_ros.harness.processes import restrict_discovery_to_localhost, spawn_node
from usip_ros.host.subscription import SCAN_TOPIC
from usip_ros.host.transport import configure_transport
from usip_ros.outputs.messages import STAMP_OFFSET, STAMP_STRUCT

OUTPUT_TYPES = {
    "usip/keypoints": PointCloud2,
    "usip/keypoint_markers": MarkerArray,
    "usip/objects": PointCloud2,
    "usip/completed": PointCloud2,
    "usip/object_markers": MarkerArray,
    "usip/tracks": PointCloud2,
    "usip/pose": PoseWithCovarianceStamped,
    "usip/match_markers": MarkerArray,
}
RESULT_TOPICS = {
    "detector": "usip/keypoints",
    "completion": "usip/completed",
    "tracker": "usip/tracks",
    "localizer": "usip/pose",
}
_STARTUP_TIMEOUT = 600.0  # s
_SCAN_TIMEOUT = 30.0  # s
_DRAIN_DURATION = 1.0  # s; for the results of the last scans


@dataclass
class ReplayResult:
    """Times are in ns since the epoch. A scan's stamp is the time of its publication."""

    arrival_times: dict[str, dict[int, int]]  # by topic and scan stamp
    start_time: int = 0
    peak_megabytes: int = 0
    sent_stamps: list[int] = field(default_factory=list)
    # The stamp and the serialized messages of the first scan with a message on every topic.
    sample: tuple[int, dict[str, bytes]] | None = None
    sample_index: int | None = None  # of that scan in the playback
    poses: list[bytes] = field(default_factory=list)
    _pending: dict[int, dict[str, bytes]] = field(default_factory=dict)

    def record_message(self, topic: str, message: bytes) -> None:
        """Record a serialized result. Deserializing markers would cost more CPU than the nodes."""
        # A MarkerArray starts with its 4-byte length.
        offset = STAMP_OFFSET + 4 * (OUTPUT_TYPES[topic] is MarkerArray)
        self.arrival_times[topic][stamp := _unpack_stamp(message, offset)] = time.time_ns()
        if topic == "usip/pose":
            self.poses.append(message)
        if self.sample is None:
            messages = self._pending.setdefault(stamp, {})
            messages[topic] = message
            if len(messages) == len(self.arrival_times):
                self.sample = stamp, messages

    def compute_latencies(self, topics: Sequence[str]) -> list[float]:
        """Return the ms from publication to the last of `topics`, for scans with all of them."""
        arrivals = [self.arrival_times[topic] for topic in topics]
        stamps = [stamp for stamp in self.sent_stamps if all(stamp in times for times in arrivals)]
        return [(max(times[stamp] for times in arrivals) - stamp) / 1e6 for stamp in stamps]

    def summarize_nodes(self) -> dict[str, dict[str, float]]:
        """Return the scan counts, result rate (Hz) and latencies (ms) of each subscribed node."""
        stamps, table = self.sent_stamps, {}
        groups = {node: [t] for node, t in RESULT_TOPICS.items() if t in self.arrival_times}
        period = (stamps[-1] - stamps[0]) / max(len(stamps) - 1, 1) / NANOSECONDS_PER_SECOND
        for name, topics in (groups | {"all, with markers": list(self.arrival_times)}).items():
            latencies = self.compute_latencies(topics)
            table[name] = {
                "scans": len(stamps),
                "answered": len(latencies),
                "Hz": len(latencies) / len(stamps) / period,
                **summarize_times(latencies or [math.nan]),
            }
        if keypoint_times := self.arrival_times["usip/keypoints"].values():
            startup = (min(keypoint_times) - self.start_time) / NANOSECONDS_PER_SECOND
            table[name] |= {"start s": startup, "peak MB": self.peak_megabytes}
        return table


def replay_recording(
    scan_count: int,
    player_parameters: Mapping[str, Any],
    nodes: str,
    parameters: Mapping[str, Any],
    topics: Sequence[str],
    is_stock_player: bool = False,
    on_result: Callable[[int], None] = lambda _: None,
) -> ReplayResult:
    """Play `scan_count` scans, looping, to the space-separated `nodes`; return what `topics` got.

    is_stock_player: the player keeps Fast DDS's default settings, as a driver does.
    on_result: called after each message, with the index of the last published scan.
    """
    restrict_discovery_to_localhost()
    namespace, result = f"/usip_replay_{os.getpid()}", ReplayResult({topic: {} for topic in topics})
    stamps = result.sent_stamps

    def on_message(topic: str, message: bytes) -> None:
        result.record_message(topic, message)
        on_result(len(stamps) - 1)

    def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition() and time.monotonic() < deadline:
            if any(process.poll() is not None for process in (host, player)):
                raise InputError("a node has exited; its error is printed above")
            executor.spin_once(timeout_sec=0.05)
        return condition()

    def wait_for_scans(count: int, timeout: float) -> None:
        if not wait_until(lambda: len(stamps) >= count, timeout):
            raise TimeoutError(f"the player published no scan for {timeout:.0f} s")

    with ExitStack() as stack:
        with configure_transport():
            rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
            stack.callback(rclpy.try_shutdown)
            listener = rclpy.create_node("listener", namespace=namespace)
        (executor := SingleThreadedExecutor()).add_node(listener)
        subscribe = functools.partial(listener.create_subscription, raw=True)
        for topic in topics:
            subscribe(OUTPUT_TYPES[topic], topic, functools.partial(on_message, topic), 10)
        # The player's clock lists every published scan, including those that no node receives.
        subscribe(Clock, "clock", lambda message: stamps.append(_unpack_stamp(message)), 100)
        result.start_time = time.time_ns()
        host = stack.enter_context(spawn_node(nodes, namespace, parameters))
        player = stack.enter_context(_spawn_player(namespace, player_parameters, is_stock_player))
        # The player waits for a second subscriber, which the listener becomes once it has
        # discovered every publisher. Otherwise the first scans would not be counted.
        names = [f"{namespace}/{topic}" for topic in (*topics, "clock")]
        wait_until(lambda: all(map(listener.count_publishers, names)), _STARTUP_TIMEOUT)
        trigger = subscribe(PointCloud2, SCAN_TOPIC, lambda _: None, qos_profile_sensor_data)
        wait_for_scans(1, _STARTUP_TIMEOUT)
        listener.destroy_subscription(trigger)
        for count in range(2, scan_count + 1):
            wait_for_scans(count, _SCAN_TIMEOUT)
        wait_until(lambda: False, _DRAIN_DURATION)
        # Overloaded stages skip different scans, so one with every result can come later.
        if wait_until(lambda: bool(result.sample and result.sample[0] in stamps), _SCAN_TIMEOUT):
            result.sample_index = stamps.index(result.sample[0]) if result.sample else None
        result.peak_megabytes = _read_peak_megabytes(host.pid)
    del stamps[scan_count:]
    return result


def _spawn_player(namespace: str, parameters: Mapping[str, Any], is_stock: bool) -> Any:
    defaults = {"loop": True, "restamp": True, "publish_clock": True, "subscribers": 2}
    environment = {"FASTDDS_BUILTIN_TRANSPORTS": "DEFAULT"} if is_stock else {}
    keywords: dict[str, Any] = {"arguments": ["-r", "/clock:=clock"], "environment": environment}
    return spawn_node("player", namespace, {**defaults, **parameters}, **keywords)


def _read_peak_megabytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)


def _unpack_stamp(message: bytes, offset: int = STAMP_OFFSET) -> int:
    seconds, nanoseconds = STAMP_STRUCT.unpack_from(message, offset)
    return int(seconds * NANOSECONDS_PER_SECOND + nanoseconds)
