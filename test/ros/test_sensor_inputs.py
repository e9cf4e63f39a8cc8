"""A node with an IMU and several LiDARs, over real DDS."""

import importlib.util
import time

import numpy as np
from geometry_msgs.msg import Vector3
from rcl_interfaces.srv import GetParameters
from sensor_msgs.msg import Imu, PointCloud2

from usip_core import Scan
from usip_core.io.formats.pointcloud2 import decode_fields
from usip_ros.host.diagnostics import ERROR, WARN
from usip_ros.outputs.messages import make_header, make_scan_message

PERIOD = 2 * 10**8


def test_extra_topic_is_merged_and_sensors_without_tf_are_named(graph, drive):
    parameters = {"extra_topics": ["rear"], "imu_topic": "imu", "whole_scan": True}
    graph.start_node("completion tracker", parameters, arguments=["-p", "deskew:=off"])
    results = graph.collect_messages(PointCloud2, "usip/completed")
    front, rear = graph.create_scan_publisher(), graph.node.create_publisher(PointCloud2, "rear", 9)
    imu, points = graph.node.create_publisher(Imu, "imu", 9), drive[0].points[::40]
    points = points[np.linalg.norm(points, axis=1) < 30]
    stamps = iter(range(time.time_ns(), 2**62, PERIOD))

    def publish_sensors(rear_publisher, rear_frame, imu_frame="front_lidar"):
        scan = Scan(points[points[:, 0] > 0], next(stamps), "front_lidar")
        header = make_header(Scan(points, scan.stamp, imu_frame))
        imu.publish(Imu(header=header, linear_acceleration=Vector3(z=1.0)))  # in g
        front.publish(make_scan_message(scan))
        scan = Scan(points[points[:, 0] <= 0], scan.stamp + 10**7, rear_frame)
        rear_publisher.publish(make_scan_message(scan))
        graph.spin_for(PERIOD / 1e9)
        return graph.get_status("tracker")["message"]

    def is_merged():
        publish_sensors(rear, "front_lidar")
        return results and len(decode_fields(results[-1]).measured) == len(points)

    graph.wait_until(is_merged)
    (value,) = graph.call_service(GetParameters, "tracker/get_parameters", names=["deskew"]).values
    assert value.string_value == "off"
    assert graph.set_parameter("tracker", "deskew", True).successful  # `ros2 param set ... on`
    assert not graph.set_parameter("tracker", "deskew", "never").successful
    graph.wait_until(lambda: "must be in m/s²" in publish_sensors(rear, "front_lidar"))
    assert graph.get_status("tracker")["level"] == WARN
    graph.wait_until(
        lambda: "'mast' to 'front_lidar'" in publish_sensors(rear, "front_lidar", "mast")
    )
    assert "IMU" not in graph.get_status("completion")["message"]
    graph.wait_until(lambda: "'rear_lidar' on" in publish_sensors(front, "rear_lidar"))
    status = graph.get_status("tracker")
    assert status["level"] == ERROR
    assert "cannot be merged with those of 'front_lidar'" in status["message"]
    assert ("needs tf2_ros" in status["message"]) != bool(importlib.util.find_spec("tf2_ros"))
