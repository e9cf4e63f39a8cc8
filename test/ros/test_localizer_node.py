"""The localizer, in a process of its own, over real DDS."""

from operator import attrgetter

import numpy as np
from exchange import exchange_scan, make_scan_message
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header
from std_srvs.srv import Trigger
from visualization_msgs.msg import Marker, MarkerArray

from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose
from usip_core.mapping.map_file import read_map
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.sensors import SENSORS
from usip_ros.host.diagnostics import WARN
from usip_ros.outputs.messages import decode_pose_message, make_pose_message


def test_localizer_publishes_only_verified_poses(graph, drive, street_map):
    path, mount = street_map
    graph.start_node("localizer", {"map": str(path), "map_frame": "site"})
    poses = graph.collect_messages(PoseWithCovarianceStamped, "usip/pose")
    matches, publisher = (
        graph.collect_messages(MarkerArray, "usip/match_markers"),
        graph.create_scan_publisher(),
    )
    pose, markers = exchange_scan(
        graph, publisher, make_scan_message(drive[1].points), poses, matches
    )
    assert pose.header.frame_id == "site"
    message = pose.pose.pose
    actual = make_poses(
        attrgetter(*"xyz")(message.position), attrgetter(*"xyzw")(message.orientation)
    )
    assert np.less(compute_pose_error(actual @ mount, drive[1].pose), (0.2, 0.5)).all()
    assert 0 < pose.pose.covariance[0] < 0.05
    assert len(markers.markers[0].points) > 30

    unrelated_scan = next(steady_drive(7, SENSORS["hdl64"], 1))
    (markers,) = exchange_scan(
        graph, publisher, make_scan_message(unrelated_scan.points, 2), matches
    )
    assert {marker.action for marker in markers.markers} == {Marker.DELETE}
    assert {pose.header.stamp.sec for pose in poses} == {1}
    graph.wait_until(lambda: "not localized" in graph.get_status("localizer")["message"])
    assert graph.get_status("localizer")["level"] == WARN

    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    clouds = graph.collect_messages(PointCloud2, "usip/map", latched)
    assert graph.wait_until(lambda: clouds)[0].header.frame_id == "site"
    assert clouds[0].width == len(read_map(path).sigma) > 400


def test_localizer_publishes_odometry_and_uses_robot_odometry_and_requests(
    graph, drive, street_map
):
    graph.start_node("localizer", {"map": str(street_map[0]), "odometry_topic": "wheels"})
    wheels = graph.node.create_publisher(Odometry, "wheels", 10)
    hints = graph.node.create_publisher(PoseWithCovarianceStamped, "initialpose", 1)
    odometry, publisher = (
        graph.collect_messages(Odometry, "usip/odometry"),
        graph.create_scan_publisher(),
    )
    matches = graph.collect_messages(MarkerArray, "usip/match_markers")
    graph.wait_until(lambda: wheels.get_subscription_count() and hints.get_subscription_count())

    def exchange_step(points, second):
        # The node's subscription is best effort, so it may lose the first messages.
        for seconds in (0, 9):
            message = Odometry(header=make_scan_message(points[:1], seconds).header)
            message.pose = make_pose_message(make_yaw_pose(0, (2 * seconds, 0, 0)), np.eye(6))
            wheels.publish(message)
        graph.spin_for(0.1)
        estimate, markers = exchange_scan(
            graph, publisher, make_scan_message(points, second), odometry, matches
        )
        assert (estimate.header.stamp.sec, estimate.header.frame_id) == (second, "usip_odom")
        return decode_pose_message(estimate.pose.pose), bool(markers.markers[0].points)

    assert exchange_step(drive[0].points, 1)[1]
    pose, has_searched = exchange_step(drive[1].points, 2)
    assert compute_pose_error(drive[0].pose @ pose, drive[1].pose)[0] < 0.05
    assert not has_searched
    # An empty scan follows the wheel odometry.
    assert (
        compute_pose_error(
            exchange_step(drive[2].points[:0], 3)[0], pose @ make_yaw_pose(0, (2, 0, 0))
        )[0]
        < 8e-3
    )

    client = graph.node.create_client(Trigger, "usip/relocalize")
    graph.wait_until(client.service_is_ready)
    graph.wait_until(client.call_async(Trigger.Request()).done)
    assert exchange_step(drive[3].points, 4)[1]
    assert graph.get_status("localizer")["restarts"] == 0
    scan = make_scan_message(drive[3].points, 5)
    scan.header.frame_id = "renamed"
    exchange_scan(graph, publisher, scan, odometry)
    graph.wait_until(lambda: graph.get_status("localizer")["restarts"] == 1)
    assert "restarted at stamp 5.000 s in 'renamed'" in graph.read_log("localizer")
    hints.publish(PoseWithCovarianceStamped(header=Header(frame_id="moon")))
    graph.wait_until(lambda: "initialpose is ignored" in graph.read_log("localizer"))


def test_localizer_without_a_map_exits_with_advice(graph):
    assert graph.spawn_node("localizer").wait(60) == 1
    assert "usip map" in graph.read_log("localizer")


def test_simulated_localizer_rejects_a_map_with_non_commercial_weights(graph, street_map):
    parameters = {"map": str(street_map[0]), "weights": "simulated"}
    (process := graph.start_node("localizer", parameters)).join(60)
    assert process.exitcode == 1
    assert "usip map --weights simulated" in graph.read_log("localizer").splitlines()[-1]
