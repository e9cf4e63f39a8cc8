"""Bags with IMUs, static transforms and several LiDARs, and their conversion."""

from contextlib import suppress

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from scipy.spatial.transform import Rotation

from usip_core import InputError, Scan, open_recording
from usip_core.geometry import make_poses, make_yaw_pose, transform_points
from usip_core.io.formats.cdr import TYPESTORE
from usip_core.io.recordings import bag_writer
from usip_core.io.recordings.bag_types import BAG_TYPES
from usip_core.io.recordings.messages import IMU_TYPE

START, PERIOD = 1_700_000_000 * 10**9, 10**8
POINTS = np.random.default_rng(0).uniform(-30, 30, (50, 3)).astype(np.float32)
TIMES = np.linspace(0, 0.095, 50, dtype="f4")
MOUNTS = {
    "front": make_yaw_pose(0.3, (1, 0, 0.5)),
    "rear": make_poses((-1, 0.2, 0.4), (0.1, 0.2, 0.9, 0.3)),
    "imu": make_poses((0.1, 0.3, 0), (0.7, 0.1, 0, 0.7)),
}
FRONT_FROM = {name: np.linalg.inv(MOUNTS["front"]) @ pose for name, pose in MOUNTS.items()}
RATE, ACCELERATION = np.array([0.1, -0.2, 0.3]), np.array([0.5, 0.0, 9.8])


def list_clouds(frame_id, topic="/points", delay=0, times=TIMES):
    """POINTS as the LiDAR `frame_id` sees them, with the first one invalid."""
    points = transform_points(np.linalg.inv(FRONT_FROM[frame_id]), POINTS)
    points[0] = 0
    scans = [Scan(points, START + i * PERIOD + delay, frame_id, times) for i in range(6)]
    return [(scan.stamp + PERIOD, topic, bag_writer.make_cloud_message(scan)) for scan in scans]


def list_imu_messages(topic="/imu", clock_offset=0):
    types, entries = TYPESTORE.types, []
    vectors = [
        types["geometry_msgs/msg/Vector3"](*v @ FRONT_FROM["imu"][:3, :3])
        for v in (RATE, ACCELERATION)
    ]
    orientation, zeros = types["geometry_msgs/msg/Quaternion"](0, 0, 0, 1), np.zeros(9)
    for stamp in range(START, START + 7 * PERIOD, PERIOD // 10):
        header = BAG_TYPES.make_header(stamp + clock_offset, "imu")
        message = types[IMU_TYPE](header, orientation, zeros, vectors[0], zeros, vectors[1], zeros)
        entries.append((stamp + 1, topic, message))
    return entries


def list_transforms():
    links = [bag_writer.make_identity_link("base_link", name) for name in MOUNTS]
    for link, pose in zip(links, MOUNTS.values(), strict=True):
        position, rotation = link.transform.translation, link.transform.rotation
        position.x, position.y, position.z = pose[:3, 3]
        quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
        rotation.x, rotation.y, rotation.z, rotation.w = quaternion
    return [(START, "/robot/tf_static", bag_writer.make_tf_message([link])) for link in links]


def write_entries(path, *streams):
    is_ros1, connections = path.suffix == ".bag", {}
    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=8) as writer:
        for log_time, topic, message in sorted((e for s in streams for e in s), key=lambda e: e[0]):
            message_type = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=TYPESTORE)
            data = TYPESTORE.serialize_cdr(message, message_type)
            data = TYPESTORE.cdr_to_ros1(data, message_type) if is_ros1 else data
            writer.write(connections[topic], log_time, data)
    return path


def check_imu_samples(scans):
    stamps = np.concatenate([scan.imu.stamps for scan in scans])
    assert np.array_equal(stamps, START + np.arange(61) * PERIOD // 10)
    for scan in scans:
        assert scan.imu.stamps[-2] <= scan.end_stamp <= scan.imu.stamps[-1]
        assert np.allclose(scan.imu.angular_velocity, RATE)
        assert np.allclose(scan.imu.acceleration, ACCELERATION)
        assert np.allclose(scan.imu.position, FRONT_FROM["imu"][:3, 3])


@pytest.mark.parametrize("name", ["bag", "ros1.bag"])
def test_only_imu_is_read_in_the_scans_axes_and_survives_conversion(usip, tmp_path, name):
    streams = list_clouds("front"), list_imu_messages(), list_transforms()
    check_imu_samples(list(open_recording(path := write_entries(tmp_path / name, *streams))))
    assert all(scan.imu is None for scan in open_recording(path, imu_topic="none"))
    usip("convert", path, tmp_path / "copy", "--frame-id", "renamed", "--storage", "mcap")
    check_imu_samples(list(open_recording(tmp_path / "copy")))
    assert "durability: 1" in (tmp_path / "copy/metadata.yaml").read_text()


def test_several_imus_are_listed_and_one_can_be_selected(tmp_path, caplog):
    imus = list_imu_messages("/a"), list_imu_messages("/b")
    path = write_entries(tmp_path / "bag", list_clouds("front"), *imus, list_transforms())
    assert all(scan.imu is None for scan in open_recording(path))
    assert "--imu-topic or imu_topic to one of: /a, /b" in caplog.text
    check_imu_samples(list(open_recording(path, imu_topic="b")))
    with pytest.raises(InputError, match="no Imu on 'c'; choose one of: /a, /b"):
        open_recording(path, imu_topic="c")


def test_imu_without_tf_is_used_only_on_request(tmp_path, caplog):
    path = write_entries(tmp_path / "bag", list_clouds("front"), list_imu_messages())
    assert all(scan.imu is None for scan in open_recording(path))
    assert "does not connect 'imu' to 'front', so the IMU on /imu is not used" in caplog.text
    scan = next(iter(open_recording(path, imu_topic="/imu")))
    assert np.allclose(scan.imu.angular_velocity, RATE @ FRONT_FROM["imu"][:3, :3])
    assert "assumed to have the scans' axes" in caplog.text


@pytest.mark.parametrize("offset", [-START + 1, 37 * 10**9])
def test_imu_on_another_clock_arrives_in_recording_order(tmp_path, offset):
    streams = list_clouds("front"), list_imu_messages(clock_offset=offset), list_transforms()
    scans = open_recording(write_entries(tmp_path / "bag", *streams))
    assert [len(scan.imu.stamps) for scan in scans] == [10] * 6


@pytest.mark.parametrize("topics", [["/points"], ["/points", "/rear"]])
@pytest.mark.parametrize("times", [TIMES, None], ids=["timed", "untimed"])
def test_two_lidars_are_merged_by_tf_with_their_times(usip, tmp_path, topics, times):
    clouds = list_clouds("front", times=times), list_clouds("rear", topics[-1], 3 * 10**7, times)
    path = write_entries(tmp_path / "bag", *clouds, list_transforms())
    usip("convert", path, tmp_path / "copy", *(f"--bag-topic={topic}" for topic in topics))
    offsets = TIMES[1:] * (times is not None)
    for recording in (open_recording(path, topics), open_recording(tmp_path / "copy")):
        assert len(recording) == 6
        assert [scan.stamp for scan in recording] == [START + i * PERIOD for i in range(6)]
        for scan in recording:
            assert scan.frame_id == "front"
            np.testing.assert_allclose(scan.points, np.tile(POINTS[1:], (2, 1)), atol=1e-4)
            np.testing.assert_allclose(scan.times, np.r_[offsets, offsets + 0.03], atol=1e-6)


def test_two_lidars_without_tf_are_refused_by_name(usip, tmp_path):
    path = write_entries(tmp_path / "bag", list_clouds("front"), list_clouds("rear", delay=10**7))
    error = usip("map", path, tmp_path / "site.map", status=1)
    assert "'rear' on /points cannot be merged with those of 'front'" in error
    assert len(list(open_recording(path, merge_frames=False))) == 12


def test_lidar_without_tf_that_starts_late_fails_its_scans(tmp_path):
    clouds = list_clouds("front") + list_clouds("front", delay=6 * PERIOD)
    path = write_entries(tmp_path / "bag", clouds, list_clouds("rear", delay=8 * PERIOD + 1)[:3])
    stamps = []
    for load_scan in open_recording(path).iterate_loaders():
        with suppress(InputError):
            stamps.append((load_scan().stamp - START) // PERIOD)
    assert stamps[:9] == list(range(9))
    assert not {9, 10} & set(stamps)


def test_generated_points_are_not_merged(tmp_path):
    scan = Scan(np.c_[POINTS, np.arange(50) >= 10], START, "front", extra_names=("generated",))
    completed = [(START + PERIOD, "/completed", bag_writer.make_cloud_message(scan))]
    path = write_entries(tmp_path / "bag", list_clouds("front")[:1], completed)
    (merged,) = open_recording(path, ["points", "completed"])
    assert np.array_equal(merged.points[49:], POINTS[:10])


@pytest.mark.parametrize("suffix", [".npy", ".pcd", ".csv"])
def test_conversion_keeps_every_field(usip, tmp_path, suffix):
    fields = {"t": (TIMES * 1e9).astype("u4"), "ring": np.arange(50, dtype="u2")}
    fields |= {"range": np.linspace(0, 1e5, 50), "generated": np.arange(50, dtype="u1") % 2}
    records = np.rec.fromarrays([*POINTS.T, *fields.values()], names=[*"xyz", *fields])
    names, path = " ".join(records.dtype.names), tmp_path / f"1700000000.5{suffix}"
    header = f"FIELDS {names}\nSIZE 4 4 4 4 2 8 1\nTYPE F F F U U F U\nPOINTS 50\nDATA ascii"
    if suffix == ".npy":
        np.save(path, records)
    else:
        np.savetxt(path, records, header=header if suffix == ".pcd" else names, comments="")
    usip("convert", path, tmp_path / "first")
    usip("convert", tmp_path / "first", tmp_path / "second")
    recording = open_recording(tmp_path / "second")
    recording.keeps_all_fields = True
    (scan,) = recording
    assert np.array_equal(scan.points, POINTS[::2])
    assert list(scan.other_fields) == ["t", "ring", "range"]
    for name, values in scan.other_fields.items():
        assert np.array_equal(values, fields[name])
        assert values.dtype == (float if suffix == ".csv" else fields[name].dtype)


def test_fractional_point_times_are_scaled_by_the_recording_period(tmp_path):
    scans = [Scan(POINTS, START + i * PERIOD // 2, "a", np.linspace(0, 1, 50)) for i in range(3)]
    bag_writer.write_bag(tmp_path / "bag", scans, "points", "mcap")
    (tmp_path / "files").mkdir()
    for scan in scans:
        records = np.rec.fromarrays([*POINTS.T, scan.times], names="x,y,z,time")
        np.save(tmp_path / f"files/{scan.stamp}.npy", records)
    for scan in (*open_recording(tmp_path / "bag"), *open_recording(tmp_path / "files")):
        np.testing.assert_allclose(scan.times, np.linspace(0, 0.05, 50), atol=1e-6)
