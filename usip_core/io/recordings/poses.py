"""Pose files and KITTI's OXTS records, converted to the LiDAR's poses by KITTI's calibration."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError, format_error
from usip_core.geometry import CAMERA_FROM_LIDAR, make_poses
from usip_core.io.config import THRESHOLDS
from usip_core.io.formats.text_clouds import read_numeric_table
from usip_core.io.recordings.calibration import read_calibration_rows
from usip_core.io.recordings.pose_tables import Trajectory, parse_matrices, parse_trajectory
from usip_core.io.recordings.scan_stamps import find_stamp_file, read_stamps

_OXTS_WIDTH = 30
_EARTH_RADIUS = 6_378_137.0  # m


def read_trajectory(
    path: Path, scan_path: Path, body: str = "", correct: Callable[[Floats], Floats] = np.asarray
) -> Trajectory:
    """Return world_from_lidar poses, using any KITTI calibration files near `scan_path`.

    body: "camera" or "lidar" if known. With "robot", OXTS poses remain those of the IMU.
    correct: converts (T, 4, 4) poses from the file's convention, before any calibration.
    """
    try:
        trajectory, is_oxts = _read_poses(path)
        poses = trajectory.poses.copy()
        is_valid = np.isfinite(poses).all(axis=(1, 2))
        poses[is_valid] = correct(poses[is_valid])
        if is_oxts and not body:
            poses = poses @ _read_imu_from_lidar(path, scan_path)
        elif body == "camera" or (trajectory.is_matrix_format and body != "lidar"):
            default = CAMERA_FROM_LIDAR if body == "camera" else np.eye(4)
            camera_from_lidar = _read_camera_from_lidar(scan_path, default)
            poses = np.linalg.inv(camera_from_lidar) @ poses @ camera_from_lidar
    except ValueError as error:
        raise InputError(f"{path}: {format_error(error, 500)}") from error
    return trajectory._replace(poses=poses)


def _read_poses(path: Path) -> tuple[Trajectory, bool]:
    """Return the trajectory, and whether it consists of OXTS records."""
    if path.is_dir():
        return _read_oxts_directory(path), True
    names, rows = read_numeric_table(path)
    if rows.shape[1] == _OXTS_WIDTH and "qw" not in names:
        return Trajectory(_convert_oxts_records(rows)), True
    return parse_trajectory(names, rows), False


def _read_oxts_directory(path: Path) -> Trajectory:
    """`path` is a raw drive, its oxts/ or its oxts/data/."""
    directory = next(filter(Path.is_dir, (path / "oxts/data", path / "data")), path)
    files = {int(file.stem): file for file in directory.glob("*.txt") if file.stem.isdecimal()}
    if not (indices := sorted(files)):
        raise ValueError("is a directory without KITTI's numbered OXTS records")
    poses = _convert_oxts_records(np.array([_read_oxts_record(files[index]) for index in indices]))
    if len(files) > 1 and (stamp_path := find_stamp_file(directory.absolute().parent)):
        times = np.array(read_stamps(stamp_path, indices)) / NANOSECONDS_PER_SECOND
        if np.median(np.diff(times) / np.diff(indices)) < THRESHOLDS.min_synchronized_period:
            return Trajectory(poses, times)
    return Trajectory(poses, None, np.array(indices, float))


def _read_oxts_record(path: Path) -> Floats:
    try:
        return read_numeric_table(path)[1].reshape(_OXTS_WIDTH)
    except ValueError as error:
        raise ValueError(f"{path.name} is not one OXTS record of {_OXTS_WIDTH} numbers") from error


def _convert_oxts_records(records: Floats) -> Floats:
    """Return IMU poses, east-north-up from the first position, at KITTI's Mercator scale."""
    latitude, longitude = np.radians(records[:, :2].T)
    if not (np.isfinite(records[:, :6]).all() and np.abs(latitude).max() < np.pi / 2):
        raise ValueError("is not OXTS records, which start with latitude, longitude and altitude")
    radius = _EARTH_RADIUS * np.cos(latitude[0])
    positions = np.c_[radius * longitude, radius * np.arcsinh(np.tan(latitude)), records[:, 2]]
    quaternions = Rotation.from_euler("xyz", records[:, 3:6]).as_quat()
    return make_poses(positions - positions[0], quaternions)


def _read_imu_from_lidar(oxts_path: Path, scan_path: Path) -> Floats:
    oxts_path, scan_path = Path(os.path.abspath(oxts_path)), Path(os.path.abspath(scan_path))
    directories = [*oxts_path.parents[:3], oxts_path, scan_path, *scan_path.parents[:3]]
    paths = [oxts_path.parent.parent / "calib" / oxts_path.name]
    paths += [directory / "calib_imu_to_velo.txt" for directory in directories]
    for values in map(read_calibration_rows, filter(Path.is_file, paths)):
        if values.keys() >= {"R", "T"}:
            values["Tr_imu_velo"] = np.c_[values["R"].reshape(3, 3), values["T"]].ravel()
        for name in values.keys() & {"Tr_imu_velo", "Tr_imu_to_velo"}:
            return np.linalg.inv(parse_matrices(values[name].reshape(1, 12))[0])
    raise ValueError(
        "has IMU poses, and needs KITTI's calib_imu_to_velo.txt beside the drive, or "
        "calib/NNNN.txt for a tracking sequence; or give the LiDAR's pose on the IMU with --mount"
    )


def _read_camera_from_lidar(scan_path: Path, default: Floats) -> Floats:
    paths = (scan_path / "calib.txt", scan_path.resolve().parent / "calib.txt")
    if not (path := next(filter(Path.is_file, paths), None)):
        return default
    if len(values := read_calibration_rows(path).get("Tr", np.zeros(0))) != 12:
        raise ValueError(
            f"needs a line 'Tr:' of 12 numbers in {path} to convert camera poses to LiDAR poses; "
            "if they are LiDAR poses already, pass --poses-are lidar"
        )
    return parse_matrices(values[None])[0]
