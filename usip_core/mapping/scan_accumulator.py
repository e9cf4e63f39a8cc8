"""The input of the keypoint models on a moving sensor: a deskewed scan, or several sparse ones."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices, as_float32
from usip_core.geometry import compute_pose_error, transform_points
from usip_core.odometry.result import Odometry
from usip_core.odometry.sweep import deskew_points
from usip_core.odometry.update import LEVER_ARM
from usip_core.preprocessing.config import MAX_RANGE_LIMIT, FrameOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan


@dataclass(frozen=True)
class SubmapThresholds:
    """Which of the earlier sparse scans are accumulated for keypoint detection."""

    min_dense_point_count: int = 12_000  # points; a sparser scan needs others for keypoints
    min_scan_count: int = 8  # scans that are kept without any motion
    max_scan_count: int = 16  # scans
    min_translation: float = 0.8  # voxels since the last kept scan
    min_rotation: float = 8.0  # deg since the last kept scan
    max_distance: float = 20.0  # voxels from the newest scan
    max_drift: float = 2.0  # voxels; the standard deviation of the odometry up to the newest scan


SUBMAP_THRESHOLDS = SubmapThresholds()


class _StoredScan(NamedTuple):
    points: Floats  # (N, 3) deskewed, in meters
    pose: Floats  # 4x4 odom_from_sweep
    drift_variance: float  # voxels², of the odometry from the stream's start to this scan


class ScanAccumulator:
    """Keeps a stream's last sparse scans with their odometry poses."""

    def __init__(self) -> None:
        self._history: deque[_StoredScan] = deque(maxlen=SUBMAP_THRESHOLDS.max_scan_count)
        self._drift_variance = 0.0
        self._newest: tuple[PreprocessedScan, Odometry] | None = None

    def add_scan(self, scan: PreprocessedScan, odometry: Odometry) -> None:
        """Make `scan` the newest. Lost or restarted odometry discards the scans before it."""
        history = self._history
        if odometry.state == "lost" or odometry.is_restart:
            history.clear()
        elif self._newest and _is_sparse(self._newest[0]) and self._newest[1].state != "lost":
            pose = self._newest[1].sweep_pose
            distance, angle = compute_pose_error(pose, history[-1].pose) if history else (0, 0)
            if (
                len(history) < SUBMAP_THRESHOLDS.min_scan_count
                or distance > SUBMAP_THRESHOLDS.min_translation * odometry.sweep.voxel_size
                or angle > SUBMAP_THRESHOLDS.min_rotation
            ):
                points, _ = extract_returns(*self._newest)
                history.append(_StoredScan(points, pose, self._drift_variance))
        # Scans from before a degenerate stretch would give the pose at which it began.
        metric = np.repeat([1 / odometry.sweep.voxel_size, LEVER_ARM], 3)
        self._drift_variance += odometry.step_covariance.diagonal() @ metric**2
        min_variance = self._drift_variance - SUBMAP_THRESHOLDS.max_drift**2
        while history and history[0].drift_variance < min_variance:
            history.popleft()
        self._newest = scan, odometry

    def clear_history(self) -> None:
        """Discard all scans but the newest."""
        self._history.clear()

    def build_submap(self) -> tuple[PreprocessedScan, Floats]:
        """Return the points around the newest scan, and the 4x4 sweep_from_submap in meters."""
        assert self._newest
        scan, odometry = self._newest
        sweep, radius = odometry.sweep, SUBMAP_THRESHOLDS.max_distance * odometry.sweep.voxel_size
        neighbors = [
            transform_points(np.linalg.inv(odometry.sweep_pose) @ pose, points)
            for points, pose, _ in self._history
            if _is_sparse(scan) and math.dist(pose[:3, 3], odometry.sweep_pose[:3, 3]) < radius
        ]
        if not neighbors and not odometry.is_deskewed:
            return scan, np.linalg.inv(sweep.scan_from_sweep)
        points = np.concatenate([extract_returns(scan, odometry)[0], *neighbors])
        options = FrameOptions(scan.ranges.min_range, scan.ranges.max_range, unit="m")
        frame = estimate_sensor_frame(points, options, sweep.up, np.zeros(3))
        frame = frame if neighbors else replace(frame, cell=scan.frame.cell)
        return PreprocessedScan(points, frame, options), np.eye(4)


def _is_sparse(scan: PreprocessedScan) -> bool:
    return len(scan.points) < SUBMAP_THRESHOLDS.min_dense_point_count


def extract_returns(
    scan: PreprocessedScan, odometry: Odometry | None, max_range: float = 0.0
) -> tuple[Floats, Indices]:
    """Return the (M, 3) valid returns in m around the sensor, deskewed by `odometry`, and their
    (M,) indices. A `max_range` of 0 is no limit."""
    with np.errstate(invalid="ignore", over="ignore"):
        points = as_float32((scan.points - scan.frame.origin) * scan.frame.unit)
    scale = scan.frame.close_range_scale
    min_range = scan.ranges.scale_distances(scale).min_range / scale
    points, indices = ops.crop_by_range(points, min_range, max_range or MAX_RANGE_LIMIT)
    if scan.times is None or not (odometry and odometry.is_deskewed):
        return points, indices
    time_offsets = scan.times[indices] - np.float32(odometry.sweep.center_time)
    return deskew_points(points, time_offsets, odometry.sweep_twist), indices
