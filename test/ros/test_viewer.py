import os
from pathlib import Path

import numpy as np
import yaml
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header

from usip_ros.outputs.messages import make_cloud_message

CONFIG = Path(__file__).parents[2] / "config/usip.rviz"


def test_rviz_starts_with_scan_frame_and_resolved_topics(graph, tmp_path):
    # A fake rviz2 that saves the configuration it receives.
    (tmp_path / "rviz2").write_text('#!/bin/sh\ncp "$2" "$(dirname "$0")/opened.rviz"\n')
    (tmp_path / "rviz2").chmod(0o755)
    scans = graph.create_scan_publisher("best_effort")
    results = graph.node.create_publisher(PointCloud2, "usip/keypoints", 1)
    process = graph.spawn_node(
        "viewer", {"config": str(CONFIG)}, environment={"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )

    def has_opened():
        results.publish(make_cloud_message(Header(frame_id="os_lidar"), "xyz", np.zeros((0, 3))))
        graph.spin_for(0.2)
        return process.poll() == 0

    graph.wait_until(has_opened)
    manager = yaml.safe_load((tmp_path / "opened.rviz").read_text())["Visualization Manager"]
    assert manager["Global Options"]["Fixed Frame"] == "os_lidar"
    topics = {d["Topic"]["Value"]: d["Topic"]["Reliability Policy"] for d in manager["Displays"]}
    assert topics == {
        scans.topic_name: "Best Effort",
        f"{graph.namespace}/usip/keypoint_markers": "Reliable",
        f"{graph.namespace}/usip/completed": "Reliable",
        f"{graph.namespace}/usip/object_markers": "Reliable",
        f"{graph.namespace}/usip/track_markers": "Reliable",
    }
