"""Odometry on one simulated drive, with faults in its stamps and its points."""

from dataclasses import replace

import numpy as np
import pytest

from usip_core import InputError, Scan, build_map
from usip_core.geometry import compute_box_corners, compute_pose_error, transform_points
from usip_core.odometry.masks import MovingBox, mask_boxes
from usip_core.odometry.sweep import Sweep
from usip_core.pipeline import Pipeline
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Sensor, fan
from usip_core.simulation.street import Street
from usip_core.simulation.sweeping import swept_scan

SENSOR, SPEED, PERIOD = Sensor(fan(15, -25, 24), 480, 1.8), 12.0, 10**8
STREET = Street(3, 30.0)


def get_pose(seconds):
    return STREET.sensor_pose(SPEED * seconds, SENSOR.height)


@pytest.fixture(scope="module")
def scans():
    scanner, rng = Scanner(STREET), np.random.default_rng(0)
    sweeps = (
        swept_scan(scanner, SENSOR, lambda t, i=i: get_pose(i / 10 + t), 0.1, rng)
        for i in range(16)
    )
    return [Scan(points, i * PERIOD, "lidar", times) for i, (points, times) in enumerate(sweeps)]


def run_odometry(scans, **options):
    pipeline = Pipeline(odometry=True, **options)
    return [next(pipeline(scan)) for scan in scans]


def compute_max_error(results, times):
    expected = [np.linalg.inv(get_pose(0)) @ get_pose(time) for time in times]
    return max(
        compute_pose_error(r.transform, p)[0] for r, p in zip(results, expected, strict=True)
    )


def test_wrong_stamps_and_a_swapped_order_are_absorbed(scans):
    order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 9, 11, 12]
    delays = {3: 98 * 10**6, 6: 10**9}
    results = run_odometry(replace(scans[i], stamp=i * PERIOD + delays.get(i, 0)) for i in order)
    assert compute_max_error(results, np.divide(order, 10)) < 0.1
    assert [result.corrected_stamp for result in results] == [i * PERIOD for i in order]
    assert [result.twist[3] for result in results[1:]] == pytest.approx([SPEED] * 12, abs=1)
    assert not any(result.is_restart for result in results)


@pytest.mark.parametrize("outlier", [0, 9 * 10**18])
def test_stamp_from_another_epoch_is_absorbed(scans, outlier):
    stamps = [outlier if index == 3 else 10**18 + index * PERIOD for index in range(7)]
    results = run_odometry(replace(s, stamp=t) for s, t in zip(scans, stamps, strict=False))
    assert compute_max_error(results, np.arange(7) / 10) < 0.1


def test_lasting_stamp_jump_is_reported_as_a_restart(scans):
    stamps = np.r_[100:103, 3:6] * PERIOD
    results = run_odometry(replace(s, stamp=int(t)) for s, t in zip(scans, stamps, strict=False))
    assert [result.is_restart for result in results] == [False] * 4 + [True, False]


def test_half_revolutions_are_tracked(scans):
    halves = [
        Scan(scan.points[mask], scan.stamp + half * PERIOD // 2, "", scan.times[mask] - half / 20)
        for scan in scans[:4]
        for half, mask in enumerate((scan.times < 0.05, scan.times >= 0.05))
    ]
    results = run_odometry(halves)[2:]
    assert "lost" not in {result.state for result in results}
    assert compute_max_error(results, np.arange(2, 8) / 20) < 0.15


def test_returns_at_the_range_limit_are_ignored(scans):
    limit, directions = 30.0, SENSOR.directions()
    misses = limit * directions[directions[:, 2] > 0.1]
    clouds = [np.r_[s.points[np.linalg.norm(s.points, axis=1) < limit], misses] for s in scans[:4]]
    results = run_odometry(Scan(cloud, i * PERIOD, "") for i, cloud in enumerate(clouds))
    assert compute_max_error(results, np.arange(4) / 10) < 0.2


def test_auto_stops_deskewing_only_for_scans_that_are_deskewed(scans):
    def deskew_scan(scan):
        start, points = scan.stamp / 1e9, scan.points.copy()
        for time in np.unique(times := scan.times.round(3)):
            motion = np.linalg.inv(get_pose(start)) @ get_pose(start + time)
            points[times == time] = transform_points(motion, points[times == time])
        return replace(scan, columns=points)

    results = run_odometry(map(deskew_scan, scans))
    assert not results[-1].is_deskewed
    assert compute_max_error(results, np.arange(16) / 10) < 0.15
    assert run_odometry(scans)[-1].is_deskewed
    assert not run_odometry(scans[:1], deskew="off")[0].is_deskewed


def test_planar_laser_scan_is_named():
    angles = np.linspace(0, 2 * np.pi, 720)
    ranges = 5 / np.maximum(np.abs(np.cos(angles)), 2 * np.abs(np.sin(angles)))
    points = np.c_[ranges * np.cos(angles), ranges * np.sin(angles), 0 * angles]
    with pytest.raises(InputError, match="2D laser scanner"):
        build_map(Scan(points, index * PERIOD, "") for index in range(3))


def test_tracked_box_is_masked_at_its_predicted_position():
    points = np.c_[np.arange(30.0), np.zeros((30, 2))]
    sweep = Sweep(points, None, 0.0, 0.1, np.eye(3)[2], np.eye(4))
    corners = compute_box_corners(np.array([10.0, 0, 0, 4, 2, 2, 0]))
    box, twist = MovingBox(corners, np.array([20.0, 0, 0]), 2), np.array([0, 0, 0, 5.0, 0, 0])
    remaining = mask_boxes(sweep, [box], twist, 0.1).points[:, 0]
    assert sorted(set(range(30)) - set(remaining)) == [11, 12, 13, 14, 15]
