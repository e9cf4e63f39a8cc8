"""Simulated scans with their true poses, and an assertion on registration results."""

import functools

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, Sensor
from usip_core.simulation.street import Street
from usip_core.simulation.walks import walk

ARBITRARY_ROTATION = make_poses((0, 0, 0), Rotation.from_euler("xyz", (2.0, -0.7, 1.1)).as_quat())
STREET_SENSOR = Sensor(SENSORS["hdl32"].elevations, 720)


@functools.cache
def simulate_room():
    """Return three (points, pose) pairs of a LiDAR in a furnished room."""
    return walk(105, "rooms", 3)


@functools.cache
def simulate_depth_frames():
    """Return three (points, pose) pairs of a depth camera."""
    return walk(107, "depth camera", 3)


@functools.cache
def get_street():
    street = Street(5, 60.0)
    return street, Scanner(street)


def simulate_street_scan(x, lateral_offset=0.0):
    """Return the (points, pose) pair at `x` meters along the street."""
    street, scanner = get_street()
    pose = street.sensor_pose(x, 1.8) @ make_yaw_pose(0, (0, lateral_offset, 0))
    return scanner.scan(STREET_SENSOR, pose, np.random.default_rng(round(100 * x))).points, pose


def compute_map_from_world(first_pose):
    """Return the frame of a SLAM map whose first scan is a street scan at `first_pose`."""
    return np.linalg.inv(first_pose @ make_yaw_pose(0, (0, 0, -1.8)))


def make_pair(posed_scans):
    """Return the second scan, the first, and first_from_second."""
    (target, target_pose), (source, source_pose), *_ = posed_scans
    return source, target, np.linalg.inv(target_pose) @ source_pose


def assert_pose_near(result, expected, max_meters, max_degrees):
    assert result, result.reason
    distance, angle = compute_pose_error(result.transform, expected)
    assert distance < max_meters
    assert angle < max_degrees
