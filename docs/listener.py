"""Reads two result clouds with sensor_msgs_py. Run it while detector.launch.py is running."""

import contextlib

import rclpy
from sensor_msgs.msg import PointCloud2
from sensor_msgs_py.point_cloud2 import read_points


def on_keypoints(cloud: PointCloud2) -> None:
    keypoints = read_points(cloud)
    print(f"{len(keypoints)} keypoints, minimum sigma {keypoints['sigma'][:1]}")


def on_vehicles(cloud: PointCloud2) -> None:
    points = read_points(cloud)
    generated = points[points["generated"] == 1]
    print(f"{len(set(points['object_id']))} vehicles, {len(generated)} generated points")


rclpy.init()
node = rclpy.create_node("listener")
node.create_subscription(PointCloud2, "usip/keypoints", on_keypoints, 5)
node.create_subscription(PointCloud2, "usip/completed", on_vehicles, 5)
with contextlib.suppress(KeyboardInterrupt):
    rclpy.spin(node)
