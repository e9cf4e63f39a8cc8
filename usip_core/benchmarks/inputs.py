"""Benchmark inputs: consecutive scans from each sensor type, and partial shapes."""

from collections.abc import Sequence

import numpy as np

from usip_core.arrays import Floats, drop_invalid_returns
from usip_core.completion.config import SHAPE_POINT_COUNT
from usip_core.completion.partial_shapes import VIEWPOINTS, sample_viewpoints, split_by_holes
from usip_core.geometry import make_yaw_pose
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.interiors import Room
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, DepthCamera

SCAN_COUNT = 10
_LIDAR_BY_INPUT = {"16-beam": "vlp16", "64-beam": "hdl64", "128-beam": "os1-128"}
_JITTER = 0.02  # m


def make_benchmark_scans(name: str, user_scans: Sequence[Floats]) -> list[Floats]:
    """Return (N, 3) scans in meters, sensor frame. Any `user_scans` replace the 64-beam ones."""
    rng = np.random.default_rng(0)
    if name == "tenfold":
        repeated = (scan.repeat(10, axis=0) for scan in make_benchmark_scans("64-beam", user_scans))
        return [scan + _JITTER * rng.standard_normal(scan.shape, np.float32) for scan in repeated]
    if name == "64-beam" and user_scans:
        return list(user_scans)
    if name == "depth":
        scanner, camera = Scanner(Room(0)), DepthCamera(field=80, columns=640, max_range=8)
        poses = (make_yaw_pose(0.6 + 0.02 * i, (0.05 * i, 0, 1.2)) for i in range(SCAN_COUNT))
        return [drop_invalid_returns(scanner.scan(camera, pose, rng).points) for pose in poses]
    scans = steady_drive(0, SENSORS[_LIDAR_BY_INPUT[name]], SCAN_COUNT)
    return [drop_invalid_returns(scan.points) for scan in scans]


def make_example_shapes() -> list[Floats]:
    """Return a (1536, 3) unit sphere with a hole for each of PF-Net's viewpoints."""
    spheres = [sample_viewpoints(SHAPE_POINT_COUNT, np.random.default_rng(0))] * len(VIEWPOINTS)
    return list(split_by_holes(np.array(spheres), np.array(VIEWPOINTS), SHAPE_POINT_COUNT // 4)[0])


def describe_size(scans: Sequence[Floats]) -> str:
    """Return the mean point count of `scans` as text."""
    return f"{sum(map(len, scans)) // len(scans):,} points"
