"""The real nodes, in processes of their own, over real DDS."""

import json
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
from exchange import exchange_scan, make_scan_message
from geometry_msgs.msg import PoseWithCovarianceStamped
from rcl_interfaces.srv import DescribeParameters, GetParameters, ListParameters
from sensor_msgs.msg import PointCloud2, PointField
from visualization_msgs.msg import Marker, MarkerArray

from usip_core import Detector, build_map, ops
from usip_core.geometry import transform_points
from usip_core.io.formats.pointcloud2 import decode_named_fields
from usip_core.objects.table import (
    OBJECT_FIELDS,
    OBJECT_POINT_FIELDS,
    build_object_table,
    build_point_table,
    sort_vehicles_first,
)
from usip_core.simulation.world import Label
from usip_core.tracking.table import TRACK_FIELDS, TRACK_POINT_FIELDS
from usip_ros.host.diagnostics import ERROR, WARN
from usip_ros.host.parameters import is_misspelling
from usip_ros.host.transport import read_socket_buffer_limit
from usip_ros.outputs.messages import make_cloud_message


def test_detector_publishes_the_librarys_keypoints(graph, drive, detector):
    graph.start_node("detector")
    outputs = (
        graph.collect_messages(PointCloud2, "usip/keypoints"),
        graph.collect_messages(MarkerArray, "usip/keypoint_markers"),
    )
    publisher, scan = graph.create_scan_publisher(), make_scan_message(drive[0].points)
    cloud, markers = exchange_scan(graph, publisher, scan, *outputs)
    expected = detector(drive[0].points)
    assert cloud.header == scan.header
    actual = decode_named_fields(cloud, ("x", "y", "z", "sigma"))
    np.testing.assert_allclose(actual[:32], np.c_[expected.xyz, expected.sigma][:32], atol=1e-3)
    (spheres,) = markers.markers
    assert spheres.type == Marker.SPHERE_LIST
    assert len(spheres.points) == len(spheres.colors) == cloud.width
    assert cloud.width == pytest.approx(len(expected.xyz), abs=3)
    assert spheres.colors[0].g > spheres.colors[-1].g

    assert graph.set_parameter("detector", "max_keypoints", 10).successful
    assert not graph.set_parameter("detector", "max_keypoints", 0).successful
    assert not graph.set_parameter("detector", "weights", "other").successful
    assert not graph.set_parameter("detector", "reliability", "sometimes").successful
    assert "below max_range" in graph.set_parameter("detector", "min_range", 90.0).reason
    assert (
        exchange_scan(graph, publisher, make_scan_message(drive[0].points, 2), *outputs)[0].width
        == 10
    )

    names = graph.call_service(ListParameters, "detector/list_parameters").result.names
    declared = sorted(set(names) - {"use_sim_time", "start_type_description_service"})
    described = graph.call_service(
        DescribeParameters, "detector/describe_parameters", names=declared
    )
    assert len(declared) == 24
    assert len(described.descriptors) == len(declared)
    assert all(descriptor.description for descriptor in described.descriptors)


def test_completion_publishes_objects_and_deletes_stale_markers(
    graph, drive, completer, object_detector
):
    graph.start_node("completion")
    outputs = (
        graph.collect_messages(PointCloud2, "usip/completed"),
        graph.collect_messages(MarkerArray, "usip/object_markers"),
    )
    publisher, points = graph.create_scan_publisher(), drive[0].points
    object_clouds = graph.collect_messages(PointCloud2, "usip/objects")
    cloud, markers, rows = exchange_scan(
        graph, publisher, make_scan_message(points), *outputs, object_clouds
    )
    expected = build_object_table(sort_vehicles_first(object_detector(points)))
    np.testing.assert_allclose(decode_named_fields(rows, OBJECT_FIELDS), expected, atol=1e-3)
    vehicles, table = completer(points), decode_named_fields(cloud, OBJECT_POINT_FIELDS)
    expected = build_point_table(points, vehicles)
    assert sorted(table[table[:, 4] == 0, 0]) == sorted(expected[expected[:, 4] == 0, 0])
    assert table[:, 4].sum() >= 512 * len(vehicles) > 0
    point_counts = {(marker.ns, marker.id): len(marker.points) for marker in markers.markers}
    assert list(point_counts.values())[:3] == [
        24 * len(vehicles),
        *np.bincount(table[:, 4].astype(int)),
    ]

    cloud, markers = exchange_scan(graph, publisher, make_scan_message(points[:0], 2), *outputs)
    assert (cloud.width, tuple(field.name for field in cloud.fields)) == (0, OBJECT_POINT_FIELDS)
    assert {(m.ns, m.id) for m in markers.markers if m.action == Marker.DELETE} == set(point_counts)

    # A cloud that is marked as generated throughout holds nothing to complete.
    header, marked = make_scan_message(points, 3).header, np.c_[points, np.ones(len(points))]
    generated = make_cloud_message(header, ("x", "y", "z", "generated"), marked)
    assert exchange_scan(graph, publisher, generated, *outputs)[0].width == 0

    assert graph.set_parameter("completion", "whole_scan", True).successful
    cloud, _ = exchange_scan(graph, publisher, make_scan_message(points, 4), *outputs)
    marked = decode_named_fields(cloud, (*OBJECT_POINT_FIELDS, "ground"))[:, -1].sum()
    assert marked == pytest.approx((drive[0].labels == Label.GROUND).sum(), rel=0.1)


@pytest.mark.parametrize(
    ("reliability", "publisher_first"),
    [
        ("reliable", False),
        ("best_effort", True),
        pytest.param("best_effort", False, marks=pytest.mark.slow),
    ],
)
def test_full_scans_arrive_from_a_publisher_with_default_settings(
    graph, drive, reliability, publisher_first
):
    if reliability == "best_effort" and read_socket_buffer_limit() < 2**21:
        pytest.skip("net.core.rmem_max is too small for a best-effort scan")
    results = graph.collect_messages(PointCloud2, "usip/keypoints")
    publisher = graph.create_scan_publisher(reliability) if publisher_first else None
    graph.start_node("detector")
    graph.wait_until(lambda: "listening" in graph.read_log("detector"))
    publisher = publisher or graph.create_scan_publisher(reliability)
    exchange_scan(graph, publisher, make_scan_message(drive[0].points), results)
    for second in range(2, 12):
        publisher.publish(make_scan_message(drive[0].points, second))
        graph.wait_until(lambda second=second: results[-1].header.stamp.sec == second, timeout=20)
    graph.wait_until(lambda: reliability in graph.get_status("detector")["message"])


def test_node_rejects_malformed_scans_and_drops_under_overload(graph, drive):
    process = graph.spawn_node("detector")
    results, publisher = (
        graph.collect_messages(PointCloud2, "usip/keypoints"),
        graph.create_scan_publisher(),
    )
    scan, malformed = (
        make_scan_message(drive[0].points[::4]),
        make_scan_message(drive[0].points[:5]),
    )
    exchange_scan(graph, publisher, scan, results)
    malformed.width = 50
    for count in range(1, 3):
        publisher.publish(malformed)
        graph.wait_until(lambda count=count: graph.get_status("detector").get("rejected") == count)
    assert graph.get_status("detector")["level"] == ERROR
    assert graph.read_log("detector").count("scan rejected: cloud has 80 bytes") == 1

    for second in range(100, 200):
        scan.header.stamp.sec = second
        publisher.publish(scan)
    graph.wait_until(lambda: results[-1].header.stamp.sec == 199)
    seconds = [result.header.stamp.sec for result in results]
    assert seconds == sorted(seconds)
    graph.wait_until(lambda: graph.get_status("detector")["dropped"] > 0)
    assert graph.get_status("detector")["delay_ms"] > 0

    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 0
    assert "Traceback" not in graph.read_log("detector")


def test_status_names_the_cause_of_a_scan_timeout(graph):
    graph.create_scan_publisher("best_effort")
    graph.start_node("detector", {"reliability": "reliable"})
    graph.wait_until(lambda: "set `reliability` to auto" in graph.get_status("detector")["message"])
    assert graph.get_status("detector")["level"] == WARN


def test_sigint_during_warm_up_exits_without_a_traceback(graph):
    process = graph.spawn_node("completion")
    graph.wait_until(lambda: "warming up" in graph.read_log("completion"))
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        graph.spin_for(0.1)
    assert process.wait(20) == 0
    assert "Traceback" not in graph.read_log("completion")


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("detector", {"weights": "missing"}, "neither a file"),
        ("detector", {"max_keypoints": 0}, "max_keypoints"),
        ("completion", {"min_score": 1}, "min_score"),
        ("completion", {"device": "tpu"}, "auto, cpu, cuda"),
        ("player", {}, "`input`"),
        ("detector", {"max_keypoint": 9}, "did you mean 'max_keypoints'"),
    ],
)
def test_invalid_parameter_exits_with_one_line(graph, name, parameters, message):
    assert graph.spawn_node(name, parameters).wait(60) == 1
    assert message in graph.read_log(name).splitlines()[-1]
    assert "Traceback" not in graph.read_log(name)


def test_detector_publishes_descriptors_on_request(graph, drive):
    graph.start_node("detector", {"descriptors": True, "precision": "float32"})
    output = graph.collect_messages(PointCloud2, "usip/keypoints")
    (cloud,) = exchange_scan(
        graph, graph.create_scan_publisher(), make_scan_message(drive[0].points), output
    )
    expected = Detector(descriptors=True, precision="float32")(drive[0].points)
    actual = decode_named_fields(cloud, ["sigma", *(f"descriptor_{i}" for i in range(64))])
    np.testing.assert_allclose(
        actual[:32], np.c_[expected.sigma, expected.descriptors][:32], atol=1e-3
    )


def test_tracker_keeps_ids_across_a_parameter_change_and_flags_its_points(graph, drive):
    graph.start_node("tracker")
    outputs = [
        graph.collect_messages(PointCloud2, f"usip/{name}") for name in ("tracks", "track_points")
    ]
    outputs.append(graph.collect_messages(MarkerArray, "usip/track_markers"))
    publisher, centers_by_id = graph.create_scan_publisher(), []
    for second, scan in enumerate(drive[:3], 1):
        assert graph.set_parameter("tracker", "max_range", 75.0 - second).successful
        rows, points, markers = exchange_scan(
            graph, publisher, make_scan_message(scan.points, second), *outputs
        )
        rows = dict(zip(TRACK_FIELDS, decode_named_fields(rows, TRACK_FIELDS).T, strict=True))
        centers = transform_points(scan.pose, np.c_[rows["x"], rows["y"], rows["z"]])
        centers_by_id.append(dict(zip(rows["track_id"], centers, strict=True)))
    persistent_ids = centers_by_id[0].keys() & centers_by_id[2].keys()
    assert len(persistent_ids) >= 0.8 * len(centers_by_id[0]) > 5
    displacements = [
        np.linalg.norm(centers_by_id[0][key] - centers_by_id[2][key]) for key in persistent_ids
    ]
    assert np.median(displacements) < 0.2
    # At 1 Hz, a new track whose car is missed once can take the detection of another car.
    assert np.mean(np.less(displacements, 3)) > 0.9
    assert np.median(np.hypot(rows["vx"], rows["vy"])) == 0

    points = decode_named_fields(points, TRACK_POINT_FIELDS)
    assert {tuple(flags) for flags in points[:, 4:]} == {(0, 0), (0, 1), (1, 0)}
    assert np.isin(points[~points[:, 4:].any(axis=1), 0], drive[2].points[:, 0]).all()
    assert markers.markers[0].action == Marker.DELETEALL
    assert {int(m.text) for m in markers.markers if m.ns == "ids"} == centers_by_id[2].keys()


def test_malformed_parameter_file_exits_with_one_line(graph, tmp_path):
    (tmp_path / "my.yaml").write_text("/**:\n  ros__parameters:\n\tmin_range: [1.0\n")
    assert (
        graph.spawn_node("player", arguments=["--params-file", str(tmp_path / "my.yaml")]).wait(60)
        == 1
    )
    assert "my.yaml" in graph.read_log("player").splitlines()[-1]
    assert "Traceback" not in graph.read_log("player")


def test_parameters_of_other_nodes_are_ignored(graph, tmp_path):
    names = "device_ip base_frame_id max_angle range_max weight units min_score tf_child"
    shared = {"/**": {"ros__parameters": dict.fromkeys(names.split(), 0.5)}}
    (tmp_path / "robot.yaml").write_text(yaml.safe_dump(shared))
    graph.start_node("detector", arguments=["--params-file", str(tmp_path / "robot.yaml")])
    graph.wait_until(lambda: "warming up" in graph.read_log("detector"))
    assert "'weight' is ignored; did you mean 'weights'" in graph.read_log("detector")
    assert "min_score" not in graph.read_log("detector")


@pytest.mark.parametrize("name", ["max_rang", "max_ranges", "max_ragne", "max-range", "max_renge"])
def test_one_wrong_letter_is_a_misspelling(name):
    assert is_misspelling(name, "max_range")
    assert not is_misspelling(name, "min_range")
    assert not is_misspelling("max_angle", "max_range")


FAILING_DETECTOR = """
from usip_core import Detector
detect_keypoints = Detector.detect_keypoints

def fail_on_odd_point_count(self, scan):
    if len(scan.points) % 2:
        raise RuntimeError("injected")
    return detect_keypoints(self, scan)

Detector.detect_keypoints = fail_on_odd_point_count
from usip_ros.host.scan_host import run_nodes
run_nodes("detector", "completion", "tracker", "localizer")
"""


def test_simulated_nodes_log_their_terms_and_survive_another_nodes_exception(
    graph, drive, tmp_path
):
    posed_scans = [(scan.points, scan.pose) for scan in drive[:1]]
    build_map(posed_scans, weights="simulated", device="cpu").save(tmp_path / "site.map")
    overrides = {"map": str(tmp_path / "site.map"), "weights": "simulated"}
    graph.start_script(FAILING_DETECTOR, "--overrides", json.dumps(overrides))
    keypoints, *outputs = (
        graph.collect_messages(PointCloud2, f"usip/{name}")
        for name in ("keypoints", "objects", "tracks")
    )
    outputs.append(graph.collect_messages(PoseWithCovarianceStamped, "usip/pose"))
    publisher, points = graph.create_scan_publisher(), drive[0].points[::2]
    points = points[: len(points) // 2 * 2]
    exchange_scan(graph, publisher, make_scan_message(points[1:]), *outputs)
    graph.wait_until(lambda: graph.get_status("detector").get("rejected"))
    assert graph.get_status("detector")["level"] == ERROR
    assert "injected" in graph.get_status("detector")["message"]
    assert not keypoints
    exchange_scan(graph, publisher, make_scan_message(points, 2), keypoints, *outputs)
    for name in ("completion", "tracker", "localizer"):
        graph.wait_until(lambda name=name: graph.get_status(name).get("processed"))
        assert graph.get_status(name)["rejected"] == 0

    lines = [line for line in graph.read_log("script").splitlines() if " weights " in line]
    for name in ("detector", "completion", "tracker", "localizer"):
        assert any(f".{name}]" in line for line in lines)
    assert all("Apache-2.0" in line for line in lines)


def test_three_nodes_use_one_process_and_one_subscription(graph, drive, street_map, detector):
    names = "detector completion localizer"
    process = graph.spawn_node(names, {"map": str(street_map[0])})
    outputs = [
        graph.collect_messages(PointCloud2, f"usip/{name}") for name in ("keypoints", "completed")
    ]
    outputs.append(graph.collect_messages(PoseWithCovarianceStamped, "usip/pose"))
    publisher, points = graph.create_scan_publisher(), drive[1].points
    keypoints, vehicles, _ = exchange_scan(graph, publisher, make_scan_message(points), *outputs)
    assert (
        np.median(
            ops.compute_nearest_distances(
                decode_named_fields(keypoints, "xyz"), detector(points).xyz
            )
        )
        < 0.01
    )
    assert publisher.get_subscription_count() == 1
    graph.wait_until(lambda: all(graph.get_status(name).get("processed") for name in names.split()))
    # Private memory alone, since a CUDA build of torch also maps 200 MB more of its files.
    status = Path(f"/proc/{process.pid}/status").read_text()
    assert int(status.partition("RssAnon:")[2].split()[0]) < 600e6 / 1024

    # Each node keeps its own parameters, also those that change its preprocessing.
    assert graph.set_parameter("detector", "max_range", 15.0).successful
    assert graph.set_parameter("completion", "origin", [0.0, 0.0, 0.0]).successful
    assert "three numbers" in graph.set_parameter("completion", "origin", [0.0]).reason
    keypoints, unchanged, _ = exchange_scan(
        graph, publisher, make_scan_message(points, 2), *outputs
    )
    assert np.linalg.norm(decode_named_fields(keypoints, "xyz"), axis=1).max() < 16
    assert unchanged.data == vehicles.data


def test_node_handles_a_restarted_publisher_with_another_frame_and_clock(graph, drive, detector):
    graph.start_node("detector", {"max_keypoints": 32})
    results, points = graph.collect_messages(PointCloud2, "usip/keypoints"), drive[0].points[::3]
    expected = detector(points).xyz
    publisher = graph.create_scan_publisher()
    exchange_scan(graph, publisher, make_scan_message(points, 500), results)
    graph.wait_until(lambda: "s behind the node's clock" in graph.get_status("detector")["message"])
    status = graph.get_status("detector")
    offset = float(re.search(r"are ([\d.]+) s", status["message"])[1])
    assert (status["level"], offset) == (WARN, pytest.approx(time.time() - 500, abs=100))

    # The publisher restarts with earlier stamps and other frames: inverted, then georeferenced.
    graph.node.destroy_publisher(publisher)
    publisher = graph.create_scan_publisher()
    for second, signs, shift in ((3, (1, -1, -1), 0), (2, 1, np.array([4e5, 5e6, 100]))):
        scan = make_scan_message(points * signs + shift, second)
        scan.header.frame_id = f"frame_{second}"
        (cloud,) = exchange_scan(graph, publisher, scan, results)
        assert cloud.header == scan.header
        assert {field.datatype for field in cloud.fields} == {PointField.FLOAT32}
        actual = (decode_named_fields(cloud, "xyz") - shift) * signs
        assert np.median(ops.compute_nearest_distances(actual, expected)) < 0.1
    assert graph.read_log("detector").count("up is nearest to -z") == 1


def test_up_accepts_an_unquoted_y(graph):
    graph.start_node("detector", arguments=["-p", "up:=y"])
    (value,) = graph.call_service(GetParameters, "detector/get_parameters", names=["up"]).values
    assert value.string_value == "y"


@pytest.mark.slow
def test_nodes_in_two_namespaces_are_isolated(graph, other_graph, drive):
    pairs = (graph, 5), (other_graph, 7)
    for ros_graph, count in pairs:
        ros_graph.start_node("detector", {"max_keypoints": count})
    results = [ros_graph.collect_messages(PointCloud2, "usip/keypoints") for ros_graph, _ in pairs]
    for (ros_graph, count), messages in zip(pairs, results, strict=True):
        exchange_scan(
            ros_graph,
            ros_graph.create_scan_publisher(),
            make_scan_message(drive[0].points[::4], count),
            messages,
        )
    for (ros_graph, count), messages in zip(pairs, results, strict=True):
        ros_graph.wait_until(
            lambda ros_graph=ros_graph: ros_graph.get_status("detector").get("processed")
        )
        assert {(cloud.width, cloud.header.stamp.sec) for cloud in messages} == {(count, count)}
