"""A node's status on /diagnostics."""

import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.timer import Timer

OK = DiagnosticStatus.OK
WARN = DiagnosticStatus.WARN
ERROR = DiagnosticStatus.ERROR
_WINDOW_DURATION = 5.0  # s
_FAULT_LEVELS = {"rejected": ERROR, "lost": WARN, "dropped": WARN, "restarts": WARN}


def create_steady_timer(node: Node, period: float, callback: Callable[[], None]) -> Timer:
    """Return a timer of `period` seconds that also runs while simulated time is paused."""
    return node.create_timer(period, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


def join_statuses(statuses: Sequence[tuple[bytes, str]]) -> tuple[bytes, str]:
    """Return the highest level, and all messages from the most severe to the least."""
    ordered = sorted(statuses, key=lambda status: status[0], reverse=True)
    return ordered[0][0], "; ".join(message for _, message in ordered)


class Diagnostics:
    """Counts scans from any thread, and publishes once a second.

    get_status: returns the level and message to report along with recent faults.
    """

    def __init__(self, node: Node, get_status: Callable[[], tuple[bytes, str]]) -> None:
        self._node, self._get_status, self._lock = node, get_status, threading.Lock()
        self._counts = Counter(dict.fromkeys(("processed", *_FAULT_LEVELS), 0))
        self._samples: deque[tuple[float, float]] = deque(maxlen=1000)  # time, delay
        self._faults: dict[str, tuple[float, str]] = {}  # time, message
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        create_steady_timer(node, 1.0, self._publish_status)

    def record_processed(self, start_time: float) -> None:
        """Count a scan whose delay runs from the monotonic `start_time` (s) until now."""
        with self._lock:
            self._counts["processed"] += 1
            self._samples.append((now := time.monotonic(), now - start_time))

    def record_fault(self, fault: str, message: str, count: int = 1) -> None:
        """Count scans under the key `fault`: "rejected", "lost", "dropped" or "restarts"."""
        with self._lock:
            self._counts[fault] += count
            self._faults[fault] = time.monotonic(), message

    def _publish_status(self) -> None:
        start_time = time.monotonic() - _WINDOW_DURATION
        with self._lock:
            samples = [sample for sample in self._samples if sample[0] > start_time]
            faults = {key: text for key, (end, text) in self._faults.items() if end > start_time}
            values: dict[str, float] = dict(self._counts)
        duration = samples[-1][0] - samples[0][0] if samples else 0.0
        delays = [1000 * delay for _, delay in samples] or [0.0]
        values["rate_hz"] = round((len(samples) - 1) / duration if duration else 0.0, 2)
        values["delay_ms"] = round(statistics.median(delays), 2)
        values["max_delay_ms"] = round(max(delays), 2)

        level, message = self._get_status()
        recent = [
            (_FAULT_LEVELS[fault], faults[fault]) for fault in _FAULT_LEVELS if fault in faults
        ]
        level, message = join_statuses([*recent, (level, message)])
        name = self._node.get_fully_qualified_name()
        status = DiagnosticStatus(level=level, name=name, message=message, hardware_id="none")
        status.values = [KeyValue(key=key, value=str(value)) for key, value in values.items()]
        report = DiagnosticArray(status=[status])
        report.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(report)
