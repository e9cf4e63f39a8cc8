"""Pose files, and the association of poses with scans."""

import contextlib

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from usip_core import InputError, open_recording
from usip_core.datasets.kitti_odometry import find_accompanying_poses
from usip_core.datasets.tables import read_pairs
from usip_core.geometry import CAMERA_FROM_LIDAR, compute_pose_error, make_poses, make_yaw_pose
from usip_core.io.recordings.pose_association import PoseAssociation
from usip_core.io.recordings.poses import read_trajectory
from usip_core.io.recordings.scan_stamps import parse_scan_indices, parse_scan_stamps

START = 1_700_000_000
TIMES = START + np.array([0.25, 0.5, 0.75, 1.0])
ANGLES = np.array([(0.02 * i, -0.01 * i, 0.7 + 0.2 * i) for i in range(4)])
XYZ = np.array([(12 + 3.0 * i, -7.0 + i * i, 0.1 * i) for i in range(4)])
XYZW = Rotation.from_euler("xyz", ANGLES).as_quat()
WXYZ = np.roll(XYZW, 1, axis=1)
POSES = make_poses(XYZ, XYZW)
KITTI, INDICES = POSES[:, :3].reshape(4, 12), np.arange(4)
TIME_NAMES = [f"{time}" for time in TIMES]


def write_scans(directory, names):
    """Each scan's x is its 1-based position in `names`."""
    directory.mkdir(parents=True, exist_ok=True)
    for position, name in enumerate(names, 1):
        np.save(directory / f"{name}.npy", np.full((1, 3), position))
    return directory


def write_table(path, *columns, header="", separator=" "):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack(columns), "%.19g", separator, header=header, comments="")
    return path


def associate_poses(scans, file):
    recording = open_recording(scans)
    association = PoseAssociation(recording, read_trajectory(file, scans))
    return [association.get_pose(index, scan.stamp) for index, scan in enumerate(recording)]


def associate_rows(scans, file):
    return [
        pose if pose is None else int(np.abs(POSES - pose).sum(axis=(1, 2)).argmin())
        for pose in associate_poses(scans, file)
    ]


EUROC = (
    "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []"
)
TABLES = {
    "kitti": ((KITTI,), ""),
    "4x4": ((POSES.reshape(4, 16),), ""),
    "4x4 by columns": ((POSES.transpose(0, 2, 1).reshape(4, 16),), ""),
    "3x4 by columns": ((POSES[:, :3].transpose(0, 2, 1).reshape(4, 12),), ""),
    "blocks": ((POSES.reshape(16, 4),), ""),
    "index, 3x4": ((INDICES, KITTI), ""),
    "index from 1, 4x4": ((INDICES + 1, POSES.reshape(4, 16)), ""),
    "time, 3x4": ((TIMES, KITTI), "Drive 4"),
    "index, time, 3x4": ((INDICES, TIMES, KITTI), ""),
    "tum": ((TIMES, XYZ, XYZW), "# timestamp tx ty tz qx qy qz qw"),
    "tum in microseconds": ((TIMES * 1e6, XYZ, XYZW), ""),
    "tum and speeds": ((TIMES, XYZ, XYZW, XYZ), ""),
    "no time": ((XYZ, XYZW), ""),
    "w first": ((TIMES, XYZ, WXYZ), "time,px,py,pz,qw,qx,qy,qz"),
    "units": ((TIMES, XYZ * 1000, WXYZ), "# format: t [s] x [mm] y [mm] z [mm] qw qx qy qz"),
    "euroc": ((TIMES * 1e9, XYZ, WXYZ, XYZ), EUROC + ",v_RS_R_x [m s^-1],v_RS_R_y,v_RS_R_z"),
    "mcd": ((INDICES, TIMES, XYZ, XYZW), "num,t,x,y,z,qx,qy,qz,qw"),
    "argoverse": ((TIMES * 1e9, WXYZ, XYZ), "timestamp_ns,qw,qx,qy,qz,tx_m,ty_m,tz_m"),
    "two clocks": ((TIMES // 1, TIMES % 1 * 1e9, XYZ, XYZW), "sec,nsec,x,y,z,qx,qy,qz,qw"),
    "unnamed speeds": ((TIMES, XYZ, WXYZ, XYZ), "time x y z qw qx qy qz"),
    "unnamed index": ((INDICES, XYZ, WXYZ), "x y z qw qx qy qz"),
    "nclt": ((TIMES * 1e6, XYZ, ANGLES), ""),
    "degrees": ((XYZ, np.degrees(ANGLES)), "X,Y,Z,Roll (deg),Pitch (deg),Yaw (deg)"),
}


@pytest.mark.parametrize("name", TABLES)
def test_pose_tables_give_the_same_poses(tmp_path, name):
    columns, header = TABLES[name]
    separator = "," if "," in header else " "
    file = write_table(tmp_path / "table", *columns, header=header, separator=separator)
    for directory, names in (("numbered", INDICES), ("timed", TIME_NAMES)):
        actual = associate_poses(write_scans(tmp_path / directory, names), file)
        np.testing.assert_allclose(actual, POSES, atol=1e-4)


@pytest.mark.parametrize(
    ("names", "columns", "rows"),
    [
        ([0, 1, 3], (KITTI,), [0, 1, 3]),
        (["scan_1_v2", "scan_2_v2", "scan_4_v2"], (KITTI,), [0, 1, 3]),
        ([0, 10, 20, 30], (KITTI,), [0, 1, 2, 3]),
        ([0, 10, 20, 30], (INDICES, KITTI), [0, 1, 2, 3]),
        ([0, 2, 3], (TIMES, XYZ, XYZW), [0, 2, 3]),
        ([0, 1, 2, 3], (INDICES[[0, 2, 3]], KITTI[[0, 2, 3]]), [0, None, 2, 3]),
        ([0, 1, 3], (INDICES[1:], KITTI[1:]), [None, 1, 3]),
        ([0, 1, 2, 3], (np.where(INDICES[:, None] == 1, np.nan, KITTI),), [0, None, 2, 3]),
        ([0, 1, 2, 3], (TIMES * 0 + 1.7e9, XYZ, XYZW), [0, 1, 2, 3]),
        (TIME_NAMES, (TIMES[1:], XYZ[1:], XYZW[1:]), [None, 1, 2, 3]),
        (TIME_NAMES[::3], (TIMES, XYZ, XYZW), [0, 3]),
        ([*TIME_NAMES[:3], "map_v2"], (TIMES, XYZ, XYZW), [0, 1, 2, None]),
        (TIME_NAMES, (TIMES - START, XYZ, XYZW), [0, 1, 2, 3]),
    ],
)
def test_missing_scan_or_pose_does_not_shift_association(tmp_path, names, columns, rows):
    file = write_table(tmp_path / "table", *columns)
    assert associate_rows(write_scans(tmp_path / "scans", names), file) == rows


@pytest.mark.parametrize(
    ("names", "columns", "cause"),
    [
        (INDICES, (KITTI[:2],), "4 scans but 2 poses"),
        ([0, 1], (TIMES, XYZ, XYZW), "2 scans but 4 poses"),
        (TIME_NAMES[1:], (KITTI,), "3 scans but 4 poses"),
        (TIME_NAMES[1:], (INDICES, KITTI), "3 scans but 4 poses"),
        (TIME_NAMES[1:], (TIMES + 60, XYZ, XYZW), "clocks"),
        (INDICES, (XYZ, XYZ[:, :2]), "5 numbers"),
        (INDICES, (KITTI * 2,), "rigid"),
        (INDICES, (TIMES, XYZW, XYZ), "unit norm.*header"),
    ],
)
def test_mismatched_poses_error_names_the_cause(tmp_path, names, columns, cause):
    with pytest.raises(InputError, match=cause):
        associate_poses(
            write_scans(tmp_path / "scans", names), write_table(tmp_path / "table", *columns)
        )


def test_incomplete_quaternion_is_not_parsed_as_angles(tmp_path):
    file = write_table(tmp_path / "table", TIMES, XYZ, WXYZ[:, :3], header="t x y z qw qx qy")
    with pytest.raises(InputError, match="header needs qx qy qz qw"):
        read_trajectory(file, tmp_path)


def test_text_column_is_ignored(tmp_path):
    rows = [f"{time},odom,1,2,{z},0,0,0,1" for z, time in enumerate(TIMES)]
    names = [f"field.pose.position.{a}" for a in "xyz"] + [
        f"field.pose.orientation.{a}" for a in "xyzw"
    ]
    (tmp_path / "table").write_text(
        "\n".join([",".join(["%time", "field.header.frame_id", *names]), *rows])
    )
    actual = associate_poses(write_scans(tmp_path / "scans", TIME_NAMES[1::2]), tmp_path / "table")
    np.testing.assert_allclose(actual, [make_yaw_pose(0, (1, 2, z)) for z in (1, 3)])


def test_poses_are_interpolated_to_the_scans(tmp_path):
    text = (
        "Drive\r\nt;x;y;z;qw;qx;qy;qz\r\n0,2;2;0;0;0,7071;0;0;0,7071\r\n;;;\r\n0;0;0;0;1;0;0;0\r\n"
    )
    (tmp_path / "table").write_text(text)
    actual = associate_poses(
        write_scans(tmp_path / "scans", ["0.0", "0.1", "0.2"]), tmp_path / "table"
    )
    expected = [make_yaw_pose(i * np.pi / 4, (i, 0, 0)) for i in range(3)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_leading_index_and_kitti_camera_poses_are_converted(tmp_path):
    write_scans(tmp_path / "velodyne", [0, 1, 3])
    (tmp_path / "times.txt").write_text("0\n0.1\n0.2\n0.3\n")
    camera = CAMERA_FROM_LIDAR @ make_yaw_pose(0, (0.3, 0, 0))
    (tmp_path / "calib.txt").write_text("Tr: " + " ".join(map(str, camera[:3].ravel())))
    stored_rows = (camera @ POSES @ np.linalg.inv(camera))[:, :3].reshape(4, 12)
    file = write_table(tmp_path / "poses.txt", INDICES, stored_rows)
    assert find_accompanying_poses(tmp_path / "velodyne") == file
    np.testing.assert_allclose(associate_poses(tmp_path, file), POSES[[0, 1, 3]], atol=1e-9)
    (tmp_path / "calib.txt").write_text("P0: 1 0 0 0 0 1 0 0 0 0 1 0\n")
    with pytest.raises(InputError, match="'Tr:'"):
        read_trajectory(file, tmp_path)
    np.testing.assert_allclose(
        read_trajectory(file, tmp_path, "lidar").poses[0, :3].ravel(), stored_rows[0]
    )


@pytest.mark.parametrize("is_raw", [True, False])
def test_oxts_records_are_converted_to_lidar_poses(tmp_path, is_raw):
    # At 49 degrees north, a degree of latitude is 111,319 m on KITTI's sphere.
    degrees = (XYZ - XYZ[0])[:, 1::-1] / 111_319.49 / (1, np.cos(np.radians(49))) + (49, 8.4)
    records = np.c_[degrees, XYZ[:, 2] + 110, ANGLES, np.zeros((4, 24))]
    if is_raw:
        scans, calibration = tmp_path / "drive", tmp_path / "calib_imu_to_velo.txt"
        write_scans(scans / "velodyne_points/data", [0, 1, 3])
        for index in INDICES:
            write_table(scans / f"oxts/data/{index:010d}.txt", records[index][None])
        text = "calib_time: 25-May-2012 16:47:16\nR: 1 0 0 0 1 0 0 0 1\nT: -0.8 0.3 -0.8\n"
    else:
        scans, calibration = (
            write_scans(tmp_path / "velodyne/0001", [0, 1, 3]),
            tmp_path / "calib/0001.txt",
        )
        write_table(tmp_path / "oxts/0001.txt", records)
        text = "Tr_imu_velo 1 0 0 -0.8 0 1 0 0.3 0 0 1 -0.8\n"
    with pytest.raises(InputError, match="calib_imu_to_velo"):
        associate_poses(scans, find_accompanying_poses(scans))
    calibration.parent.mkdir(exist_ok=True)
    calibration.write_text(text)
    expected = make_yaw_pose(0, -XYZ[0]) @ POSES @ make_yaw_pose(0, (0.8, -0.3, 0.8))
    np.testing.assert_allclose(
        associate_poses(scans, find_accompanying_poses(scans)), expected[[0, 1, 3]], atol=1e-3
    )


def test_real_oxts_records_agree_with_the_scans(lidar_data):
    pairs = [pair for pair in read_pairs(lidar_data / "pairs.tsv") if "kitti_raw" in pair.a.parts]
    assert pairs
    drive = pairs[0].a.parent
    actual = read_trajectory(find_accompanying_poses(drive), drive)
    poses = dict(zip(actual.scan_indices, actual.poses, strict=True))
    for pair in pairs:
        motion = np.linalg.inv(poses[int(pair.a.stem)]) @ poses[int(pair.b.stem)]
        assert np.less(compute_pose_error(motion, pair.a_from_b), (0.5, 0.5)).all()


def test_corrupt_tables_and_random_names_raise_only_input_error(tmp_path):
    rng, scans = np.random.default_rng(0), write_scans(tmp_path / "scans", TIME_NAMES)
    fragments = ["nan", "inf", "1e308", "-", "\n", " ", "", "0", "x", "1700000000", ".", "_", "²"]
    for columns, header in TABLES.values():
        tokens = write_table(tmp_path / "table", *columns, header=header).read_text().split(" ")
        for _ in range(3):
            changed = list(tokens)
            changed[rng.integers(len(tokens))] = rng.choice(fragments)
            (tmp_path / "table").write_text(" ".join(changed))
            with contextlib.suppress(InputError):
                actual = associate_poses(scans, tmp_path / "table")
                assert all(pose is None or np.isfinite(pose).all() for pose in actual)
            stems = ["".join(rng.choice(fragments, 4)) for _ in range(3)]
            assert all(
                time is None or 0 <= time < 2**31 * 10**9 for time in parse_scan_stamps(stems)
            )
            assert len(parse_scan_indices(stems)) == 3
