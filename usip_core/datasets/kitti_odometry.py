"""A KITTI odometry download: sequences/NN/velodyne, with poses/NN.txt beside `sequences`."""

import os
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats
from usip_core.datasets.config import THRESHOLDS
from usip_core.datasets.tables import ScanPair
from usip_core.errors import InputError
from usip_core.io.recordings.directories import find_cloud_files
from usip_core.io.recordings.poses import read_trajectory


def find_sequences(root: Path) -> dict[str, Path]:
    """Return sequence directories by name; empty unless `root` is a download or its `sequences`."""
    directories = [*root.glob("sequences/*/velodyne"), *root.glob("[0-9][0-9]/velodyne")]
    return {directory.parent.name: directory.parent for directory in sorted(directories)}


def _find_pose_file(sequence: Path) -> Path | None:
    """SemanticKITTI's poses.txt comes first, since it is more accurate."""
    sequence = Path(os.path.abspath(sequence))
    candidates = sequence / "poses.txt", sequence.parent.parent / "poses" / f"{sequence.name}.txt"
    return next(filter(Path.is_file, candidates), None)


def find_accompanying_poses(scan_directory: Path) -> Path | None:
    """Return the pose file or the KITTI OXTS records of `scan_directory`, or None."""
    directory = Path(os.path.abspath(scan_directory))
    if directory.name == "data":
        directory = directory.parent
    if directory.name in ("velodyne", "velodyne_points"):
        directory = directory.parent
    records = directory / "oxts/data", directory.parent.parent / "oxts" / f"{directory.name}.txt"
    return _find_pose_file(directory) or next(filter(Path.exists, records), None)


def read_lidar_poses(sequence: Path) -> Floats | None:
    """Return (N, 4, 4) world_from_lidar, or None if `sequence` has no pose file."""
    if (path := _find_pose_file(sequence)) is None:
        return None
    if not (sequence / "calib.txt").is_file():
        raise InputError(f"{sequence} needs its calib.txt to convert {path.name} to LiDAR poses")
    return read_trajectory(path, sequence).poses


def make_sequence_pairs(sequence: Path) -> list[ScanPair]:
    """Return USIP's pairs: keyframes just under every 10 m, paired where under 10 m apart."""
    if (poses := read_lidar_poses(sequence)) is None:
        return []
    files = find_cloud_files(sequence)
    if not all(file.stem.isdigit() and int(file.stem) < len(poses) for file in files):
        raise InputError(f"{sequence} has scans that are not numbered 0 to {len(poses) - 1}")
    poses = poses[[int(file.stem) for file in files]]
    positions, keyframes, max_distance = poses[:, :3, 3], [0], THRESHOLDS.max_pair_distance
    for index in range(1, len(files)):
        is_last, anchor = index + 1 == len(files), positions[keyframes[-1]]
        if is_last or np.linalg.norm(positions[index + 1] - anchor) >= max_distance:
            keyframes.append(index)
    distances = np.linalg.norm(positions[keyframes, None] - positions[keyframes], axis=-1)
    pairs = np.array(keyframes)[np.argwhere(np.triu(distances < max_distance, 1))]
    return [ScanPair(files[a], files[b], np.linalg.inv(poses[a]) @ poses[b]) for a, b in pairs]
