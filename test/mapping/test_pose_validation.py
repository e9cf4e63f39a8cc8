"""`usip map` with poses that the scans contradict, and with unreadable scans."""

import csv

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from usip_core import InputError, build_map
from usip_core.cli import main
from usip_core.geometry import (
    CAMERA_FROM_LIDAR,
    compute_pose_error,
    make_poses,
    make_yaw_pose,
    transform_points,
)
from usip_core.mapping.map_file import read_map
from usip_core.mapping.pose_validation import MAX_PAIR_COUNT, PairSampler
from usip_core.preprocessing.config import RangeOptions
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.world import Label, Part, World


@pytest.fixture(scope="module")
def rotating_drive(drive):
    """Subsampled scans of a sensor with an increasing yaw rate, and their poses."""
    clouds, poses = [], []
    for index, scan in enumerate(drive):
        rotation = make_yaw_pose(0.15 * index**2)
        clouds.append(transform_points(rotation.T, scan.points[::7]))
        poses.append(make_yaw_pose(0.7, (12, -7, 0)) @ scan.pose @ rotation)
    return clouds, np.array(poses)


def write_drive(directory, clouds, poses):
    """Return the command that maps the written drive."""
    (directory / "scans").mkdir()
    for index, points in enumerate(clouds):
        np.save(directory / f"scans/{index:06d}.npy", points)
    np.savetxt(directory / "scans/poses.txt", poses[:, :3].reshape(-1, 12))
    return ["map", directory / "scans", directory / "site.map", "--spacing", 1]


def move_w_first(poses):
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    return make_poses(poses[:, :3, 3], np.roll(quaternions, 1, axis=1))


def transpose_rotations(poses):
    return np.where(np.outer((1, 1, 1, 0), (1, 1, 1, 0)), poses.transpose(0, 2, 1), poses)


POSE_WRITERS = {
    "w-first": move_w_first,
    "column-major": transpose_rotations,
    "inverted": np.linalg.inv,
    "camera": lambda poses: CAMERA_FROM_LIDAR @ poses @ CAMERA_FROM_LIDAR.T,
    "mm": lambda poses: poses * (1, 1, 1, 1000),
    "applied": np.array,
}


@pytest.mark.parametrize("convention", POSE_WRITERS)
def test_error_names_the_option_that_corrects_the_poses(rotating_drive, tmp_path, usip, convention):
    clouds, poses = rotating_drive[0][:3], rotating_drive[1][:3]
    if convention == "applied":
        clouds = list(map(transform_points, poses, clouds))
    command = write_drive(tmp_path, clouds, POSE_WRITERS[convention](poses))
    assert f"--poses-are {convention}." in usip(*command, status=1)
    assert not (tmp_path / "site.map").exists()
    usip(*command, "--poses-are", convention)
    np.testing.assert_allclose(read_map(tmp_path / "site.map").poses, poses, atol=1e-3)


def test_error_names_an_index_offset_or_a_wrong_mount(rotating_drive):
    clouds, poses = rotating_drive
    for wrong_poses, cause in (
        (poses[[1, 2, 3]], "1 earlier: the pairing is shifted"),
        (poses @ make_yaw_pose(-np.pi / 2), "--mount 0 0 0 0 0 1.57"),
        (poses @ make_yaw_pose(-1.0), r"--mount 0 0 0 \S+ \S+ (1|0.99|1.01)\. "),
    ):
        with pytest.raises(InputError, match=cause):
            build_map(zip(clouds, wrong_poses, strict=False))
    assert len(build_map(zip(clouds[:2], wrong_poses, strict=False), check_poses=False)) == 1
    with pytest.raises(InputError, match="column-major"):
        build_map([(clouds[0], poses[0].T)])


def test_poses_are_validated_when_the_caller_reuses_one_array(rotating_drive):
    clouds, poses = rotating_drive
    buffer = np.empty((min(map(len, clouds)), 3), np.float32)

    def iterate_scans():
        for index in [0] * 6 + [1, 2, 3]:
            buffer[:] = clouds[index][: len(buffer)]
            yield buffer, np.linalg.inv(poses[index])

    with pytest.raises(InputError, match="in 3 of 3 pairs.*inverted"):
        build_map(iterate_scans())


def test_drift_is_accepted_while_moving_and_while_stationary(rotating_drive, drive, caplog):
    clouds, poses = rotating_drive
    drifts = [make_yaw_pose(0.02 * i, (0.3 * i, 0.1 * i, 0)) for i in range(4)]
    assert len(build_map(zip(clouds, poses @ drifts, strict=True), spacing=1.0)) == 4
    for amplitude in (1, 2):
        poses = [make_yaw_pose(0.01 * i, (amplitude * (i % 2), 0, 0)) for i in range(3)]
        assert len(build_map((drive[0].points[i::7], poses[i]) for i in range(3))) == 1
    assert "contradict" not in caplog.text


def test_millimeters_are_detected_at_low_speed(drive):
    clouds = [drive[0].points[i::7] - np.float32([0.1 * i, 0, 0]) for i in range(3)]
    poses = [make_yaw_pose(0, (100 * i, 0, 0)) for i in range(3)]
    with pytest.raises(InputError, match="--poses-are mm"):
        build_map(zip(clouds, poses, strict=True))


def test_degenerate_corridor_contradicts_only_poses_that_leave_it():
    scanner = Scanner(World([Part(block(400, 9, 5), Label.BUILDING)]))
    poses = np.array([make_yaw_pose(0.4, (x, 0.2, 1.3)) for x in (0, 5, 10)])
    clouds = [
        scanner.scan(SENSORS["vlp16"], pose, np.random.default_rng(seed)).points
        for seed, pose in enumerate(poses)
    ]
    assert len(build_map(zip(clouds, poses, strict=True))) == 3
    with pytest.raises(InputError, match="contradict"):
        build_map(zip(clouds, poses @ make_yaw_pose(np.pi / 2), strict=True))


def test_pair_sample_is_bounded_and_prefers_motion():
    sampler = PairSampler()
    for index in range(2000):
        scan = PreprocessedScan(np.full((1, 3), index), SensorFrame(), RangeOptions())
        sampler.add_scan(scan, make_yaw_pose(0, (max(index - 1000, 0), 0, 0)), None)
    starts = [first.pose_index for first, _ in sampler.finish_pairs()]
    assert len(starts) == MAX_PAIR_COUNT
    assert 900 < starts[0] < 1300 < 1700 < starts[-1]


def test_unreadable_scan_stops_neither_map_nor_locate(rotating_drive, tmp_path, capsys):
    clouds, poses = rotating_drive
    command = list(map(str, write_drive(tmp_path, clouds, poses)))
    (tmp_path / "scans/000001.npy").write_bytes(b"truncated")
    assert main(command) == 1
    assert "000001" in capsys.readouterr().err
    np.testing.assert_allclose(read_map(command[2]).poses, poses[[0, 2, 3]], atol=1e-3)
    assert main(["locate", *command[1:3], "--format", "csv"]) == 1
    captured = capsys.readouterr()
    assert "000001" in captured.err
    rows = list(csv.DictReader(captured.out.splitlines()))
    assert [row["scan"] for row in rows] == ["000000", "000002", "000003"]
    values = [float(rows[1][name]) for name in ("x", "y", "z", "qx", "qy", "qz", "qw")]
    assert np.less(compute_pose_error(make_poses(values[:3], values[3:]), poses[2]), 0.1).all()
