"""TF needs tf2_ros and tf_transformations, which no wheel provides."""

import importlib.util

import numpy as np
import pytest
import rclpy
from builtin_interfaces.msg import Time
from exchange import exchange_scan
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from nav_msgs.msg import Odometry
from rclpy.parameter import Parameter
from rclpy.serialization import serialize_message
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, PointCloud2
from std_msgs.msg import Header
from visualization_msgs.msg import MarkerArray

from usip_core import Scan, ops
from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose, transform_points
from usip_core.io.formats.cdr import TYPESTORE
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE, decode_fields
from usip_core.io.recordings.bag_reader import TF_TYPE
from usip_core.io.recordings.messages import IMU_TYPE
from usip_core.io.recordings.storage.writer import open_bag_writer
from usip_ros.host.nodes import LocalizerNode
from usip_ros.host.tf import TfLookup, decode_transform, encode_transform
from usip_ros.outputs.messages import make_cloud_message, make_header, make_scan_message

NEEDS_ROS = "needs a ROS 2 install"


def make_transform(position, quaternion):
    return Transform(
        translation=Vector3(**dict(zip("xyz", map(float, position), strict=True))),
        rotation=Quaternion(**dict(zip("xyzw", map(float, quaternion), strict=True))),
    )


def make_link(parent, child, pose, second=0):
    header = Header(stamp=Time(sec=second), frame_id=parent)
    return TransformStamped(header=header, child_frame_id=child, transform=encode_transform(pose))


def test_transform_message_round_trip():
    pytest.importorskip("tf_transformations", reason=NEEDS_ROS)
    for quaternion in np.random.default_rng(0).normal(size=(50, 4)):
        pose = make_poses((1, -2, 3), quaternion)
        np.testing.assert_allclose(
            decode_transform(make_transform((1, -2, 3), quaternion)), pose, atol=1e-9
        )
        np.testing.assert_allclose(decode_transform(encode_transform(pose)), pose, atol=1e-9)


@pytest.mark.skipif(bool(importlib.util.find_spec("tf2_ros")), reason="tf2_ros is installed")
def test_missing_tf2_is_reported(graph):
    assert graph.spawn_node("detector", {"base_frame": "base_link"}).wait(60) == 1
    assert "base_frame needs tf2_ros" in graph.read_log("detector")


def test_base_frame_levels_a_scan_without_ground(graph, drive, detector):
    tf2_ros = pytest.importorskip("tf2_ros", reason=NEEDS_ROS)
    points = drive[0].points[drive[0].points[:, 2] > -1][::2]
    mount = make_poses((0, 0, 0), (1, 0, 0, 0))
    graph.start_node("detector", {"base_frame": "base_link"})
    results, publisher = (
        graph.collect_messages(PointCloud2, "usip/keypoints"),
        graph.create_scan_publisher(),
    )
    frame, broadcaster = graph.namespace[1:], tf2_ros.TransformBroadcaster(graph.node)

    def send_scan(second, has_tf):
        if has_tf:
            broadcaster.sendTransform(make_link("base_link", frame, mount, second))
        header = Header(stamp=Time(sec=second), frame_id=frame)
        publisher.publish(make_cloud_message(header, "xyz", transform_points(mount, points)))
        graph.spin_for(0.25)
        return results and results[-1].header == header

    graph.wait_until(
        lambda: send_scan(900, False) or "no TF transform" in graph.read_log("detector")
    )
    assert not results
    # The second time is a bag that has looped.
    for second in (900, 100):
        graph.wait_until(lambda second=second: send_scan(second, True))
        actual = transform_points(mount, decode_fields(results[-1]).measured)
        assert (
            np.median(ops.compute_nearest_distances(actual, detector(points, (0, 0, 1)).xyz)) < 0.01
        )


def test_sensor_frame_gives_the_origin_of_a_scan_in_another_frame(graph, drive, detector):
    tf2_ros = pytest.importorskip("tf2_ros", reason=NEEDS_ROS)
    odom, lidar = (f"{graph.namespace[1:]}_{name}" for name in ("odom", "lidar"))
    # Nothing in the cloud itself shows so small an offset.
    points, offset = np.random.default_rng(0).permutation(drive[0].points), (0.25, -0.125, 0.125)
    broadcaster = tf2_ros.StaticTransformBroadcaster(graph.node)
    broadcaster.sendTransform(make_link(odom, lidar, make_yaw_pose(0, offset)))
    graph.start_node("detector", {"sensor_frame": lidar})
    results, publisher = (
        graph.collect_messages(PointCloud2, "usip/keypoints"),
        graph.create_scan_publisher(),
    )

    def is_answered():
        publisher.publish(make_cloud_message(Header(frame_id=odom), "xyz", points + offset))
        graph.spin_for(0.25)
        return results

    graph.wait_until(is_answered)
    actual = decode_fields(results[0]).measured - offset
    assert np.median(ops.compute_nearest_distances(actual, detector(points).xyz)) < 0.01


def test_localizer_broadcasts_map_to_odom_at_scan_stamps_until_tf_timeout(graph, drive, street_map):
    tf2_ros = pytest.importorskip("tf2_ros", reason=NEEDS_ROS)
    odom, lidar, site = (f"{graph.namespace[1:]}_{name}" for name in ("odom", "lidar", "map"))
    odom_from_lidar, buffer = make_yaw_pose(1.0, (3, 4, 1)), tf2_ros.Buffer()
    tf_handles = (
        tf2_ros.TransformListener(buffer, graph.node),
        tf2_ros.StaticTransformBroadcaster(graph.node),
    )
    tf_handles[1].sendTransform(make_link(odom, lidar, odom_from_lidar))
    graph.start_node("localizer", {"map": str(street_map[0]), "map_frame": site, "tf_child": odom})
    publisher = graph.create_scan_publisher()

    def is_connected():
        header = Header(stamp=Time(sec=1), frame_id=lidar)
        publisher.publish(make_cloud_message(header, "xyz", drive[1].points))
        graph.spin_for(0.25)
        return buffer.can_transform(site, lidar, Time())

    graph.wait_until(is_connected)
    actual = decode_transform(buffer.lookup_transform(site, lidar, Time()).transform)
    assert np.less(compute_pose_error(actual, drive[1].pose), (0.2, 0.5)).all()

    def get_latest_second():
        return buffer.lookup_transform(site, odom, Time()).header.stamp.sec

    # Each is post-dated by the default transform_tolerance.
    assert get_latest_second() == 2
    matches = graph.collect_messages(MarkerArray, "usip/match_markers")
    for second in (2, 9):
        header = Header(stamp=Time(sec=second), frame_id=lidar)

        def is_rejected(header=header):
            publisher.publish(make_cloud_message(header, "xyz", drive[1].points[:9]))
            graph.spin_for(0.5)
            return matches and matches[-1].markers[0].header.stamp == header.stamp

        graph.wait_until(is_rejected)
        assert get_latest_second() == 3


def start_tf_tree(graph, mount):
    """Return the four frame names, a buffer, and the handles that keep the static link alive."""
    tf2_ros = pytest.importorskip("tf2_ros", reason=NEEDS_ROS)
    names = [f"{graph.namespace[1:]}_{name}" for name in ("map", "odom", "base", "lidar")]
    buffer, broadcaster = tf2_ros.Buffer(), tf2_ros.StaticTransformBroadcaster(graph.node)
    listener = tf2_ros.TransformListener(buffer, graph.node)
    broadcaster.sendTransform(make_link(*names[2:], mount))
    return names, buffer, (listener, broadcaster)


def test_broadcast_odom_gives_the_full_tf_tree(graph, drive, street_map):
    mount = street_map[1]
    (site, odom, base, lidar), buffer, tf_handles = start_tf_tree(graph, mount)
    frames = {"map_frame": site, "tf_child": odom, "base_frame": base, "broadcast_odom": True}
    graph.start_node("localizer", {"map": str(street_map[0]), **frames})
    publisher = graph.create_scan_publisher()
    for second, scan in enumerate(drive[:3], 1):

        def has_moved(second=second, scan=scan):
            header = Header(stamp=Time(sec=second), frame_id=lidar)
            publisher.publish(make_cloud_message(header, "xyz", scan.points))
            graph.spin_for(0.5)
            is_connected = buffer.can_transform(odom, base, Time())
            return (
                is_connected
                and buffer.lookup_transform(odom, base, Time()).header.stamp.sec == second
            )

        graph.wait_until(has_moved)
    first, last = (drive[index].pose @ np.linalg.inv(mount) for index in (0, 2))
    for parent, expected in ((site, last), (odom, np.linalg.inv(first) @ last)):
        actual = decode_transform(buffer.lookup_transform(parent, base, Time()).transform)
        assert np.less(compute_pose_error(actual, expected), (0.05, 0.3)).all()


def test_bag_with_two_lidars_and_an_imu_is_merged_by_the_players_static_tf(graph, drive, tmp_path):
    pytest.importorskip("tf2_ros", reason=NEEDS_ROS)
    front, rear, imu = (f"{graph.namespace[1:]}_{name}" for name in ("front", "rear", "imu"))
    points, mount = drive[0].points[::10], make_poses((-1, 0.2, 0.3), (0.1, 0, 0.9, 0.2))
    points = points[np.linalg.norm(points, axis=1) < 30]
    rear_points = transform_points(np.linalg.inv(mount), points[points[:, 0] <= 0])
    links = [make_link(front, rear, mount), make_link(rear, imu, np.eye(4))]
    entries = [
        (
            0,
            "/tf_static",
            TF_TYPE,
            importlib.import_module("tf2_msgs.msg").TFMessage(transforms=links),
        )
    ]
    gravity = Vector3(**dict(zip("xyz", (9.81 * mount[2, :3]).tolist(), strict=True)))
    for stamp in range(10**9, 4 * 10**9, 10**7):
        sample = Imu(header=make_header(Scan(points, stamp, imu)), linear_acceleration=gravity)
        entries.append((stamp, "/imu", IMU_TYPE, sample))
        clouds = {0: (points[points[:, 0] > 0], front), 3 * 10**7: (rear_points, rear)}
        if cloud := clouds.get(stamp % (2 * 10**8)):
            message = make_scan_message(Scan(cloud[0], stamp, cloud[1]))
            entries.append((stamp, "/points", CLOUD_TYPE, message))
    with open_bag_writer(tmp_path / "bag", "mcap") as writer:
        channels = {entry[1:3] for entry in entries}
        connections = {c[0]: writer.add_connection(*c, typestore=TYPESTORE) for c in channels}
        for stamp, topic, _, message in entries:
            writer.write(connections[topic], stamp, serialize_message(message))
    graph.start_node("completion tracker", {"imu_topic": "imu", "whole_scan": True})
    results = graph.collect_messages(PointCloud2, "usip/completed")
    graph.start_node("player", {"input": str(tmp_path / "bag"), "loop": True})
    graph.wait_until(lambda: results and len(decode_fields(results[-1]).measured) == len(points))
    assert results[-1].header.frame_id == front
    assert ops.compute_nearest_distances(decode_fields(results[-1]).measured, points).max() < 1e-3
    graph.wait_until(lambda: graph.get_status("tracker").get("processed", 0) > 10)
    assert "IMU" not in graph.get_status("tracker")["message"]


def test_initialpose_is_the_pose_of_the_base_frame(graph, street_map):
    tf2_ros = pytest.importorskip("tf2_ros", reason=NEEDS_ROS)
    base, lidar = (f"{graph.namespace[1:]}_{name}" for name in ("base", "lidar"))
    base_from_lidar, map_from_base = make_yaw_pose(np.pi, (0.5, 0, 1)), make_yaw_pose(1, (7, 2, 0))
    broadcaster = tf2_ros.StaticTransformBroadcaster(graph.node)
    broadcaster.sendTransform(make_link(base, lidar, base_from_lidar))
    parameters = {"map": str(street_map[0]), "base_frame": base}
    node = LocalizerNode(
        [Parameter(k, value=v) for k, v in parameters.items()], lookup := TfLookup()
    )
    try:
        node.load_model()
        graph.wait_until(
            lambda: rclpy.spin_once(node, timeout_sec=0) or lookup.has_transform(base, lidar)
        )
        map_from_body = node.convert_hint(map_from_base, Header(frame_id=lidar))
    finally:
        node.destroy_node()
    np.testing.assert_allclose(
        map_from_body @ street_map[1], map_from_base @ base_from_lidar, atol=1e-6
    )


def test_odom_transform_is_extrapolated_to_the_clock_until_scans_stop(graph, drive, street_map):
    mount = street_map[1]
    (site, odom, base, lidar), buffer, tf_handles = start_tf_tree(graph, mount)
    parameters = {"map_frame": site, "tf_child": odom, "base_frame": base, "broadcast_odom": True}
    parameters |= {"map": str(street_map[0]), "use_sim_time": True, "tracks_frame": odom}
    graph.start_node("tracker localizer", parameters, arguments=["-r", "/clock:=clock"])
    motions = graph.collect_messages(Odometry, "usip/base_odometry")
    tracks = graph.collect_messages(PointCloud2, "usip/tracks")
    clock, publisher = graph.node.create_publisher(Clock, "clock", 1), graph.create_scan_publisher()
    for second, scan in enumerate(drive[:3], 1):
        header = Header(stamp=Time(sec=second), frame_id=lidar)
        message = make_cloud_message(header, "xyz", scan.points)
        motion, rows = exchange_scan(graph, publisher, message, motions, tracks)
    assert (motion.header.frame_id, motion.child_frame_id, rows.header.frame_id) == (
        odom,
        base,
        odom,
    )
    velocity = motion.twist.twist.linear
    np.testing.assert_allclose((velocity.x, velocity.y), 2 * mount[:2, 0], atol=0.15)

    now = Time(sec=3, nanosec=400_000_000)
    graph.wait_until(
        lambda: clock.publish(Clock(clock=now)) or buffer.can_transform(site, base, now)
    )
    actual = decode_transform(buffer.lookup_transform(site, lidar, now).transform)
    expected = drive[2].pose[:3, 3] + 0.4 * (drive[3].pose - drive[2].pose)[:3, 3]
    np.testing.assert_allclose(actual[:3, 3], expected, atol=0.1)
    clock.publish(Clock(clock=Time(sec=4)))
    graph.spin_for(0.3)
    assert not buffer.can_transform(odom, base, Time(sec=4))
