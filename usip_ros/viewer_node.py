"""The `viewer` node: starts RViz with the scans' frame as its fixed frame."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import yaml
from rclpy.parameter import Parameter
from sensor_msgs.msg import PointCloud2

from usip_core.errors import InputError
from usip_ros.host.config import ViewerOptions
from usip_ros.host.parameters import ParameterGroup
from usip_ros.host.runner import WorkerNode, run_worker
from usip_ros.host.subscription import SCAN_TOPIC, get_scan_publishers, select_reliability
from usip_ros.host.transport import configure_transport

_RELIABILITY_NAMES = {"reliable": "Reliable", "best_effort": "Best Effort"}


def _update_config(config: Any, frame_id: str, topics: dict[str, str], reliability: str) -> None:
    """Set an RViz configuration's fixed frame, resolved topic names and scan reliability."""
    manager = config["Visualization Manager"]
    manager["Global Options"]["Fixed Frame"] = frame_id
    for display in manager["Displays"]:
        topic = display.get("Topic", {})
        if topic.get("Value") == SCAN_TOPIC:
            topic["Reliability Policy"] = _RELIABILITY_NAMES[reliability]
        if topic.get("Value") in topics:
            topic["Value"] = topics[topic["Value"]]


class ViewerNode(WorkerNode):
    """RViz draws nothing without a valid fixed frame, which only a message's header can supply."""

    def __init__(self, overrides: list[Parameter]) -> None:
        super().__init__("viewer", overrides)
        path = Path(ParameterGroup(self, ViewerOptions()).current.config)
        if not path.is_file():
            raise InputError("set the `config` parameter to an RViz configuration file")
        self._config = yaml.safe_load(path.read_bytes())
        self._frame_id: str | None = None
        # Results have the scan's frame too, are small, and do not trigger the player's start.
        self._frame_subscriptions = [
            self.create_subscription(PointCloud2, topic, self._on_result, 1)
            for topic in ("usip/keypoints", "usip/completed")
        ]

    def _on_result(self, cloud: PointCloud2) -> None:
        self._frame_id = cloud.header.frame_id
        while self._frame_subscriptions:
            self.destroy_subscription(self._frame_subscriptions.pop())

    def run_loop(self) -> None:
        """Wait for the first result, then run RViz until it exits or the node stops."""
        self.get_logger().info("RViz opens with the first result")
        while self._frame_id is None:
            if self.stop_event.wait(0.05):
                return
        displays = self._config["Visualization Manager"]["Displays"]
        names = [display["Topic"]["Value"] for display in displays if "Topic" in display]
        topics = {name: self.resolve_topic_name(name) for name in names}
        reliability = select_reliability(get_scan_publishers(self))
        with tempfile.TemporaryDirectory() as directory, configure_transport():
            path = Path(directory) / "usip.rviz"
            _update_config(self._config, self._frame_id, topics, reliability)
            path.write_text(yaml.safe_dump(self._config))
            self._run_rviz(path)

    def _run_rviz(self, path: Path) -> None:
        sim_time = str(self.get_parameter("use_sim_time").value).lower()
        command = ["rviz2", "-d", str(path), "--ros-args", "-p", f"use_sim_time:={sim_time}"]
        for topic in ("/tf", "/tf_static"):
            command += ["-r", f"{topic}:={self.resolve_topic_name(topic)}"]
        try:
            rviz = subprocess.Popen(command)
        except FileNotFoundError:
            remedy = "source a ROS 2 install that has the package ros-$ROS_DISTRO-rviz2"
            raise InputError(f"rviz2 is not on the PATH; {remedy}") from None
        with rviz:
            while rviz.poll() is None:
                if self.stop_event.wait(0.1):
                    rviz.terminate()


def main() -> None:
    run_worker("viewer", ViewerNode)


if __name__ == "__main__":
    main()
