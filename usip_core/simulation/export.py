"""Export of a simulated drive as a KITTI odometry sequence with SemanticKITTI labels."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from usip_core.io.atomic import open_atomic_output
from usip_core.simulation.scanner import SimulatedScan

# KITTI's poses are those of a camera: x right, y down, z forward.
_CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])


def write_sequence(output_directory: Path, scans: Iterable[SimulatedScan], period: float) -> None:
    """Write scans, labels, poses, calibration and stamps that are `period` s apart."""
    with open_atomic_output(output_directory) as directory:
        for name in ("velodyne", "labels"):
            (directory / name).mkdir(parents=True)
        poses = []
        for index, scan in enumerate(scans):
            rows = np.column_stack([scan.points, np.zeros(len(scan.points))])
            rows.astype("<f4").tofile(directory / f"velodyne/{index:06d}.bin")
            labels = scan.labels | scan.instances << 16
            labels.astype("<u4").tofile(directory / f"labels/{index:06d}.label")
            poses.append(scan.pose @ _CAMERA_FROM_LIDAR.T)
        relative_poses = np.linalg.inv(poses[0]) @ np.array(poses)
        np.savetxt(directory / "poses.txt", relative_poses[:, :3].reshape(-1, 12), "%.9e")
        np.savetxt(directory / "times.txt", np.arange(len(poses)) * period, "%.6e")
        calibration = " ".join(f"{value:g}" for value in _CAMERA_FROM_LIDAR[:3].flat)
        (directory / "calib.txt").write_text(f"Tr: {calibration}\n")
