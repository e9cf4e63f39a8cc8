"""Checks that need parts of ROS 2 which no wheel provides."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header
from visualization_msgs.msg import MarkerArray

from usip_core.io.formats.pointcloud2 import decode_fields
from usip_ros.outputs.messages import make_cloud_message

EXAMPLE = Path(__file__).parents[2] / "docs/listener.py"


def test_codec_agrees_with_sensor_msgs_py():
    reference = pytest.importorskip("sensor_msgs_py.point_cloud2", reason="needs a ROS 2 install")
    rows = np.random.default_rng(0).random((20, 4), np.float32)
    message = make_cloud_message(Header(), ("x", "y", "z", "sigma"), rows)
    assert np.array_equal(reference.read_points_numpy(message), rows)
    assert np.array_equal(
        decode_fields(reference.create_cloud_xyz32(Header(), rows[:, :3].copy())).measured,
        rows[:, :3],
    )


@pytest.mark.parametrize(
    ("arguments", "nodes"),
    [
        (["detector.launch.py"], {"detector", "completion", "tracker"}),
        (
            ["detector.launch.py", "completion:=false", "tracking:=false", "use_sim_time:=true"],
            {"detector"},
        ),
        (["completion.launch.py", "topic:=front/cloud", "device:=cpu"], {"completion"}),
    ],
)
def test_launch_files_publish_their_outputs(graph, sequence, arguments, nodes):
    pytest.importorskip("launch_ros", reason="needs a ROS 2 install, with this package built")
    topics = {
        "detector": {"usip/keypoints": PointCloud2, "usip/keypoint_markers": MarkerArray},
        "completion": {"usip/completed": PointCloud2, "usip/object_markers": MarkerArray},
        "tracker": {"usip/tracks": PointCloud2, "usip/track_markers": MarkerArray},
    }
    messages = {
        node: [graph.collect_messages(k, t) for t, k in topics[node].items()] for node in topics
    }
    replay = [f"input:={sequence}", "loop:=true", f"namespace:={graph.namespace}"]
    example = [sys.executable, "-u", EXAMPLE, "--ros-args", "-r", f"__ns:={graph.namespace}"]
    with (
        subprocess.Popen(["ros2", "launch", "usip_ros", *arguments, *replay]) as launch,
        subprocess.Popen(example, stdout=subprocess.PIPE, text=True) as listener,
    ):
        try:
            graph.wait_until(lambda: all(len(out) > 15 for node in nodes for out in messages[node]))
        finally:
            launch.send_signal(signal.SIGINT)
            listener.send_signal(signal.SIGINT)
        printed = listener.stdout.read()
    assert launch.returncode == 0
    assert {node for node in messages if any(messages[node])} == nodes
    assert ("256 keypoints" in printed) == ("detector" in nodes)
    assert ("generated points" in printed) == ("completion" in nodes)


def test_launch_fails_if_a_node_fails(sequence):
    pytest.importorskip("launch_ros", reason="needs a ROS 2 install, with this package built")
    command = [
        "ros2",
        "launch",
        "usip_ros",
        "detector.launch.py",
        f"input:={sequence}",
        "up:=north",
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode
    assert "up must be one of" in process.stdout


def test_weights_argument_reaches_every_node(sequence):
    pytest.importorskip("launch_ros", reason="needs a ROS 2 install, with this package built")
    arguments = ["detector.launch.py", f"input:={sequence}", "weights:=simulated"]
    process = subprocess.run(
        ["ros2", "launch", "usip_ros", *arguments], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0
    assert process.stdout.count("vehicles_simulated") == 2
    assert "non-commercial" not in process.stdout


def test_localizer_launch_remaps_the_pose_topic(graph, sequence, street_map):
    pytest.importorskip("launch_ros", reason="needs a ROS 2 install, with this package built")
    poses = graph.collect_messages(PoseWithCovarianceStamped, "initialpose")
    replay = [f"input:={sequence}", "loop:=true", f"namespace:={graph.namespace}"]
    arguments = ["localizer.launch.py", f"map:={street_map[0]}", "pose_topic:=initialpose"]
    with subprocess.Popen(["ros2", "launch", "usip_ros", *arguments, *replay]) as launch:
        try:
            graph.wait_until(lambda: len(poses) > 5)
        finally:
            launch.send_signal(signal.SIGINT)
    assert launch.returncode == 0


def test_launch_ends_with_the_replay_and_arguments_override_params_file(
    graph, sequence, street_map, tmp_path
):
    pytest.importorskip("launch_ros", reason="needs a ROS 2 install, with this package built")
    keys = "/**", f"{graph.namespace}/detector", "/**/detector", f"{graph.namespace}/player"
    invalid = {"up": "north", "input": "nowhere", "max_keypoints": 7}
    (tmp_path / "my.yaml").write_text(
        json.dumps({key: {"ros__parameters": invalid} for key in keys})
    )
    source = tmp_path / "a: 'b' := 00"
    source.symlink_to(sequence)
    keypoints = graph.collect_messages(PointCloud2, "usip/keypoints")
    poses = graph.collect_messages(PoseWithCovarianceStamped, "usip/pose")
    arguments = [f"input:={source}", "rate:=0.2", "up:=z", "origin:=0,0,0", f"map:={street_map[0]}"]
    arguments += [f"params_file:={tmp_path / 'my.yaml'}", f"namespace:={graph.namespace}"]
    with subprocess.Popen(
        ["ros2", "launch", "usip_ros", "detector.launch.py", *arguments]
    ) as launch:
        try:
            graph.wait_until(lambda: launch.poll() is not None)
        finally:
            launch.send_signal(signal.SIGINT)
    assert launch.returncode == 0
    assert ([cloud.width for cloud in keypoints], len(poses)) == ([7] * 4, 4)


def test_objects_and_tracks_are_published_as_detections(graph, drive):
    vision_msgs = pytest.importorskip("vision_msgs.msg", reason="needs a ROS 2 install")
    graph.start_node("completion tracker")
    names = "usip/detections", "usip/tracked_detections"
    messages = [graph.collect_messages(vision_msgs.Detection3DArray, name) for name in names]
    publisher = graph.create_scan_publisher()

    def has_both():
        publisher.publish(make_cloud_message(Header(frame_id="lidar"), "xyz", drive[0].points))
        graph.spin_for(0.3)
        return all(messages)

    graph.wait_until(has_both)
    objects, tracks = (output[-1].detections for output in messages)
    assert "car" in {detection.results[0].hypothesis.class_id for detection in objects}
    assert len({int(track.id) for track in tracks}) == len(tracks) > 5


def test_nav2_launch_keeps_arguments_apart_and_namespaces_tf(graph, sequence, street_map, tmp_path):
    """A stand-in for nav2_bringup reports the scope that it is included in."""
    pytest.importorskip("launch_ros", reason="needs a ROS 2 install, with this package built")
    report = """
import json, launch, pathlib

def save_scope(context):
    scope = json.dumps(context.launch_configurations, default=str)
    pathlib.Path(__file__).with_suffix(".json").write_text(scope)

def generate_launch_description():
    return launch.LaunchDescription([*INCLUDES, launch.actions.OpaqueFunction(function=save_scope)])
"""
    nav2, robot = tmp_path / "share/nav2_bringup/launch/navigation_launch.py", tmp_path / "robot.py"
    marker = tmp_path / "share/ament_index/resource_index/packages/nav2_bringup"
    config = Path(__file__).parents[2] / "launch/nav2.launch.py"
    include = f"INCLUDES = [launch.actions.IncludeLaunchDescription({str(config)!r})]"
    for path, text in {marker: "", nav2: report + "INCLUDES = []", robot: report + include}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    arguments = [f"map:={street_map[0]}", f"input:={sequence}", "loop:=true", "base_frame:=lidar"]
    command = ["ros2", "launch", robot, *arguments, f"namespace:={graph.namespace[1:]}"]
    prefixes = f"{tmp_path}:{os.environ['AMENT_PREFIX_PATH']}"
    motions = graph.collect_messages(Odometry, "odom")
    links = graph.collect_messages(importlib.import_module("tf2_msgs.msg").TFMessage, "tf")
    with subprocess.Popen(command, env=os.environ | {"AMENT_PREFIX_PATH": prefixes}) as launch:
        try:
            graph.wait_until(
                lambda: motions and len({m.transforms[0].header.frame_id for m in links}) > 1
            )
        finally:
            launch.send_signal(signal.SIGINT)
    assert launch.returncode == 0
    assert {link.transforms[0].child_frame_id for link in links} == {"odom", "lidar"}
    assert "params_file" not in json.loads(robot.with_suffix(".json").read_text())
    scope = json.loads(nav2.with_suffix(".json").read_text())
    assert "map" not in scope
    assert (Path(scope["params_file"]).name, scope["ros_namespace"]) == (
        "nav2.yaml",
        graph.namespace,
    )
    assert ["/usip/obstacles", f"{graph.namespace}/usip/obstacles"] in scope["ros_remaps"]
