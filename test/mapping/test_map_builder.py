"""Maps from scans with poses, and the map file."""

import dataclasses
import json

import numpy as np
import pytest
from posed_scans import simulate_depth_frames
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation

from usip_core import InputError, Scan, build_map
from usip_core.geometry import compute_pose_error, make_yaw_pose
from usip_core.io.recordings.bag_writer import make_cloud_message
from usip_core.mapping.map_file import KeyframeRecord, read_map
from usip_core.runtime.weights import SHIPPED_WEIGHTS_DIRECTORY


def test_damaged_map_errors_name_the_cause(street_map, tmp_path):
    path, keypoint_map = tmp_path / "map", read_map(street_map[0])
    content = bytearray(street_map[0].read_bytes())
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match="not a valid safetensors"):
        read_map(path)
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        read_map(path)
    for name in ("starts", "may_move"):
        truncated = dataclasses.replace(keypoint_map, **{name: getattr(keypoint_map, name)[:-1]})
        truncated.save(path, overwrite=True)
        with pytest.raises(InputError, match=f"damaged map .{name}"):
            read_map(path)
    save_file({}, path, {"kind": "map", "format_version": "4"})
    with pytest.raises(InputError, match="upgrade"):
        read_map(path)
    with pytest.raises(InputError, match="not a map"):
        read_map(SHIPPED_WEIGHTS_DIRECTORY / "detector_default.safetensors")


def test_records_survive_a_round_trip(street_map, tmp_path):
    records = tuple(
        KeyframeRecord(make_yaw_pose(count), {"xyz": np.full((count, 3), count, np.int16)})
        for count in (2, 0, 5)
    )
    dataclasses.replace(read_map(street_map[0]), records=records).save(tmp_path / "map")
    np.testing.assert_equal(read_map(tmp_path / "map").records, records)


def test_camera_that_rotates_in_place_adds_keyframes():
    points = simulate_depth_frames()[0][0]
    posed_scans = [(points, make_yaw_pose(yaw)) for yaw in (0, 0.01, 1.5, 3)]
    assert len(build_map(posed_scans, check_poses=False)) == 3


def test_kitti_sequence_maps_into_the_first_scans_frame(usip, sequence, drive, tmp_path):
    command = "map", sequence, tmp_path / "00.map", "--spacing", 3
    usip(*command)
    usip(*command, status=1)
    expected = [np.linalg.inv(drive[0].pose) @ drive[i].pose for i in (0, 2)]
    np.testing.assert_allclose(read_map(tmp_path / "00.map").poses, expected, atol=1e-6)
    row = json.loads(usip("locate", sequence / "velodyne/000003.bin", command[2], "--json"))
    assert compute_pose_error(drive[0].pose @ np.array(row["transform"]), drive[3].pose)[0] < 0.2


def write_drive_bag(path, drive, mount, has_tf):
    store = get_typestore(Stores.ROS2_HUMBLE)

    def make_message(type_name, *fields):
        package, _, name = type_name.rpartition("/")
        return store.types[f"{package or 'geometry_msgs'}/msg/{name}"](*fields)

    def make_header(second, frame_id):
        stamp = make_message("builtin_interfaces/Time", second, 0)
        return make_message("std_msgs/Header", stamp, frame_id)

    def encode_pose(type_name, position_type, pose):
        rotation = make_message("Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())
        return make_message(type_name, make_message(position_type, *pose[:3, 3]), rotation)

    def make_link(child, pose):
        transform = encode_pose("Transform", "Vector3", pose)
        return make_message("TransformStamped", make_header(1, "footprint"), child, transform)

    zero = make_message("Vector3", 0.0, 0.0, 0.0)
    twist = make_message("TwistWithCovariance", make_message("Twist", zero, zero), np.zeros(36))
    # The LiDAR and the body are both children of a third frame.
    footprint_from_body = make_yaw_pose(1.0, (0, 0, 0.3))
    links = [
        make_link("base_link", footprint_from_body),
        make_link("top", footprint_from_body @ mount),
    ]
    messages = [("/tf_static", 1, make_message("tf2_msgs/TFMessage", links))] * has_tf
    for second, scan in enumerate(drive, 1):
        body_pose = encode_pose("Pose", "Point", scan.pose @ np.linalg.inv(mount))
        pose = make_message("PoseWithCovariance", body_pose, np.zeros(36))
        odometry = make_message(
            "nav_msgs/Odometry", make_header(second, "odom"), "base_link", pose, twist
        )
        cloud = make_cloud_message(Scan(scan.points, second * 10**9, "top"))
        messages += [("/odom", second, odometry), ("/points", second, cloud)]
    with Writer(path, version=8) as writer:
        types = {topic: message.__msgtype__ for topic, _, message in messages}
        connections = {
            topic: writer.add_connection(topic, types[topic], typestore=store) for topic in types
        }
        for topic, second, message in messages:
            data = store.serialize_cdr(message, types[topic])
            writer.write(connections[topic], second * 10**9, data)


@pytest.mark.parametrize("has_tf", [True, False])
def test_bag_odometry_and_mount_build_a_map(usip, drive, tmp_path, has_tf):
    mount = make_yaw_pose(0.5, (1, 0, 1.5))
    write_drive_bag(tmp_path / "bag", drive, mount, has_tf)
    command = ["map", tmp_path / "bag", tmp_path / "site.map", "--spacing", 5]
    if not has_tf:
        assert "--mount" in usip(*command, status=1)
        command += ["--mount", 1, 0, 1.5, 0, 0, 0.5]
    usip(*command)
    keypoint_map = read_map(tmp_path / "site.map")
    np.testing.assert_allclose(keypoint_map.mount, mount, atol=1e-9)
    np.testing.assert_allclose(keypoint_map.poses, [drive[0].pose, drive[3].pose], atol=1e-6)
