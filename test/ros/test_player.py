import shutil
from dataclasses import replace

import numpy as np
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, PointCloud2

from usip_core.io.formats.cdr import TYPESTORE
from usip_core.io.formats.pointcloud2 import CLOUD_TYPE, decode_fields
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.io.recordings.discovery import open_recording
from usip_core.io.recordings.messages import IMU_TYPE, decode_cloud
from usip_core.io.recordings.scans import Scan, get_message_stamp
from usip_core.io.recordings.storage.writer import open_bag_writer
from usip_ros.outputs.messages import make_header, make_scan_message


def test_player_waits_for_subscriber_and_skips_long_gaps(graph, sequence, drive, tmp_path):
    directory = shutil.copytree(sequence, tmp_path / "00")
    (directory / "times.txt").write_text("0\n0.1\n5000\n5000.1\n")
    clocks = graph.collect_messages(Clock, "clock")
    parameters = {"input": str(directory), "publish_clock": True}
    process = graph.spawn_node("player", parameters, arguments=["-r", "/clock:=clock"])
    graph.wait_until(lambda: "waiting" in graph.get_status("player")["message"])
    assert not clocks
    scans = graph.collect_messages(PointCloud2, "points")
    graph.wait_until(lambda: len(scans) == len(clocks) == 4)
    assert [scan.header.stamp.sec for scan in scans] == [0, 0, 5000, 5000]
    assert [clock.clock for clock in clocks] == [scan.header.stamp for scan in scans]
    for scan, expected in zip(scans, drive, strict=True):
        assert np.array_equal(decode_fields(scan).measured, expected.points)
    assert process.wait(20) == 0


def test_player_loops_bag_until_loop_is_disabled(graph, sequence, tmp_path):
    write_bag(tmp_path / "bag", open_recording(sequence), "velodyne_points", "sqlite3")
    scans = graph.collect_messages(PointCloud2, "points")
    parameters = {"input": str(tmp_path / "bag"), "loop": True, "rate": 0.5, "frame_id": "top"}
    process = graph.spawn_node("player", parameters)
    graph.wait_until(lambda: len(scans) >= 6)
    assert [scan.header.stamp.nanosec // 10**8 for scan in scans[:6]] == [0, 1, 2, 3, 0, 1]
    assert scans[0].header.frame_id == "top"
    assert graph.set_parameter("player", "loop", False).successful
    graph.wait_until(lambda: process.poll() == 0)


def test_player_keeps_the_imu_and_all_fields_when_it_restamps(graph, tmp_path):
    stamps, times, rings = 10**18 + np.arange(3) * 10**8, np.linspace(-0.1, 0, 9), np.arange(9)
    fields = [{"ring": rings.astype("u2"), "timestamp": stamp / 1e9 + times} for stamp in stamps]
    with open_bag_writer(tmp_path / "bag", "mcap") as writer:
        clouds = writer.add_connection("/lidar", CLOUD_TYPE, typestore=TYPESTORE)
        imu = writer.add_connection("/robot/imu", IMU_TYPE, typestore=TYPESTORE)
        for stamp, other_fields in zip(stamps.tolist(), fields, strict=True):
            scan = Scan(np.ones((9, 3)), stamp, "lidar", other_fields=other_fields)
            writer.write(clouds, stamp, serialize_message(make_scan_message(scan)))
            sample = Imu(header=make_header(replace(scan, stamp=stamp - 10**7)))
            sample.orientation.z = 0.5
            writer.write(imu, stamp, serialize_message(sample))
    samples = graph.collect_messages(Imu, "robot/imu")
    graph.start_node("player", {"input": str(tmp_path / "bag"), "restamp": True, "loop": True})
    messages = graph.collect_messages(PointCloud2, "points")
    graph.wait_until(lambda: len(samples) > 3 and len(messages) > 3)
    scan = decode_cloud(messages[-1], get_message_stamp(messages[-1], 0), keeps_all_fields=True)
    np.testing.assert_allclose(scan.times, times, atol=1e-6)
    assert np.array_equal(scan.other_fields["ring"], rings)
    assert samples[-1].orientation.z == 0.5
    assert abs(get_message_stamp(samples[-1], 0) - scan.stamp) < 60 * 10**9


def test_player_publishes_readable_scans_of_truncated_bag_then_fails(graph, tmp_path):
    bag = tmp_path / "take #2? 'é' [100%]"
    write_bag(bag, [Scan(np.ones((900, 3)), i, "lidar") for i in (1, 2, 3)], "points", "mcap")
    (file,) = bag.glob("*.mcap")
    file.write_bytes(file.read_bytes()[:28_000])
    scans = graph.collect_messages(PointCloud2, "points", qos_profile_sensor_data)
    process = graph.spawn_node("player", {"input": str(bag), "reliability": "best_effort"})
    graph.wait_until(lambda: process.poll() is not None)
    graph.wait_until(lambda: len(scans) == 2, timeout=5)
    assert process.returncode == 1
    assert "2 of 3 scans are readable" in graph.read_log("player")
