"""Tracking a moving sensor's pose in a map."""

import dataclasses

import numpy as np
import pytest
from posed_scans import STREET_SENSOR, assert_pose_near, get_street, simulate_street_scan

from usip_core import Localizer, Scan, build_map, ops
from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose, transform_points
from usip_core.localization.pose_tracker import PoseTracker
from usip_core.pipeline import Pipeline
from usip_core.registration.result import make_rejection
from usip_core.simulation.meshes import block, merge
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Sensor, fan
from usip_core.simulation.street import Street
from usip_core.simulation.sweeping import swept_scan
from usip_core.simulation.world import Label, Part, World

INDOOR_SENSOR = Sensor(fan(15, -15, 16), 600, max_range=12)


@pytest.fixture(scope="module")
def street_localizer():
    return Localizer(build_map(map(simulate_street_scan, np.arange(0, 61, 5.0)), check_poses=False))


def track_scan(pipeline, points, index, times=None):
    return next(pipeline(Scan(points, index * 10**8, "lidar", times=times)))


def assert_error_is_bounded(result, pose):
    """An accepted pose must be within 0.3 m of `pose`, or within 4 standard deviations."""
    deviation = np.linalg.eigvalsh(result.covariance[:3, :3])[-1] ** 0.5
    assert compute_pose_error(result.transform, pose)[0] < max(0.3, 4 * deviation)


def map_building(meshes, poses, sensor=INDOOR_SENSOR):
    """Return a pipeline with the map of `meshes` seen from `poses`, and a function that scans."""
    scanner, rng = Scanner(World([Part(merge(meshes), Label.BUILDING)])), np.random.default_rng(0)

    def simulate_points(pose):
        return scanner.scan(sensor, pose, rng).points

    keypoint_map = build_map([(simulate_points(pose), pose) for pose in poses], check_poses=False)
    return Pipeline(Localizer(keypoint_map)), simulate_points


def make_cabinets(seed, low, high, count):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform((0.4, 0.3, 0.7), (1.2, 0.6, 2.0), (count, 3))
    positions = rng.uniform(low, high, (count, 3))
    positions[::2, 1] *= -1
    return [block(*size).placed(xyz) for size, xyz in zip(sizes, positions, strict=True)]


def test_fast_drive_with_motion_distortion_needs_one_global_search(street_localizer, monkeypatch):
    searches, localize_scan = [], street_localizer.localize_scan
    monkeypatch.setattr(
        street_localizer, "localize_scan", lambda *args: searches.append(1) or localize_scan(*args)
    )
    street, scanner = get_street()
    pipeline, rng, errors = Pipeline(street_localizer), np.random.default_rng(0), []
    for index in range(12):

        def get_pose(seconds, index=index):
            return street.sensor_pose(2 + 1.5 * index + 15 * seconds, 1.8)

        points, times = swept_scan(scanner, STREET_SENSOR, get_pose, 0.1, rng)
        result = track_scan(pipeline, points, index, times)
        error = (result.transform - get_pose(0))[:3, 3]
        assert result
        assert error @ np.linalg.solve(result.covariance[:3, :3], error) < 7.8
        errors.append(np.linalg.norm(error))
    assert len(searches) == 1
    assert np.median(errors) < 0.04


def test_kidnapped_robot_is_relocalized_with_no_wrong_pose(street_localizer):
    pipeline = Pipeline(street_localizer)
    for index, x in enumerate([5, 5.5, 6, 52, 52.5, 53, 53.5, 54]):
        points, pose = simulate_street_scan(x, lateral_offset=0.5)
        result = track_scan(pipeline, points, index)
        assert result or 3 <= index <= 4
        assert not result or compute_pose_error(result.transform, pose)[0] < 0.15


def test_hint_localizes_a_scan_that_keypoints_cannot(street_localizer, monkeypatch):
    (points, pose), localize_scan = simulate_street_scan(32), street_localizer.localize_scan
    monkeypatch.setattr(
        street_localizer,
        "localize_scan",
        lambda scan, *_: localize_scan(dataclasses.replace(scan, points=points[:9])),
    )
    pipeline = Pipeline(street_localizer)
    assert not track_scan(pipeline, points, 0)
    pipeline.hint(make_yaw_pose(0.2, (33, 0.5, 0)))
    assert compute_pose_error(track_scan(pipeline, points, 1).transform, pose)[0] < 0.1
    pipeline.relocalize()
    assert not track_scan(pipeline, points, 2)


def test_hint_at_a_wrong_position_is_overruled(street_localizer):
    pipeline, (points, pose) = Pipeline(street_localizer), simulate_street_scan(32)
    pipeline.hint(make_yaw_pose(0, (12, 0, 0)))
    assert_pose_near(track_scan(pipeline, points, 0), pose, 0.1, 0.5)


def test_sparse_scans_from_before_a_pause_or_a_relocalization_are_discarded(street_localizer):
    pipeline = Pipeline(street_localizer)
    for index, x in [(0, 5), (1, 5.5), (2, 6), (100, 32), (101, 32.5), (102, 33), (103, 6)]:
        if index == 103:
            pipeline.relocalize()
        points, pose = simulate_street_scan(x)
        result = track_scan(pipeline, points[::3], index)
        if index >= 100:
            assert_pose_near(result, pose, 0.2, 1)


def test_mostly_covered_sensor_is_rejected(street_localizer):
    pipeline = Pipeline(street_localizer)
    for index, x in enumerate([5, 6, 7, 8, 9, 9.5]):
        points, _ = simulate_street_scan(x)
        is_visible = np.abs(points[:, 0]) < 0.15 * points[:, 1]
        result = track_scan(pipeline, points[is_visible | (index < 4)], index)
        assert bool(result) == (index < 4)
    assert "blocked" in result.reason


def test_pose_on_the_wrong_floor_is_corrected():
    heights = 0, 3.5
    meshes = [block(12, 8, 2.8).placed((0, 0, z)) for z in heights]
    for seed, z in enumerate(heights):
        meshes += make_cabinets(seed, (-5, 1.5, z), (5, 3.5, z), 8)
    poses = [make_yaw_pose(0, (x, 0, z + 0.6)) for z in heights for x in (-1.5, 0, 1.5)]
    pipeline, simulate_points = map_building(meshes, poses)
    for index, pose in enumerate([poses[1]] * 2 + [poses[4]] * 2):
        assert_pose_near(track_scan(pipeline, simulate_points(pose), index), pose, 0.05, 0.5)


def test_covariance_covers_an_unobservable_stop_in_a_corridor():
    meshes = [block(80, 2.4, 2.6), *make_cabinets(0, (-6, 0.9, 0), (-1, 1, 0), 6)]
    poses = [make_yaw_pose(0, (x, 0, 0.6)) for x in range(-2, 17, 2)]
    pipeline, simulate_points = map_building(meshes, poses)
    pipeline.hint(poses[0])
    for index, x in enumerate(
        np.cumsum([-2, 0.1, 0.2, 0.3, 0.4] + [0.5] * 25 + [0.3, 0.1] + [0] * 5)
    ):
        pose = make_yaw_pose(0, (x, 0, 0.6))
        result = track_scan(pipeline, simulate_points(pose), index)
        assert result or x > 3
        if not result:
            break
        assert_error_is_bounded(result, pose)
    assert not result or result.covariance[0, 0] > 0.5**2


def test_level_hint_localizes_a_tilted_sensor_in_a_repetitive_hall():
    meshes = [block(120, 10, 4)]
    for x in range(-30, 31, 5):
        meshes += [block(0.6, 0.6, 4).placed((x, 3, 0)), block(1.2, 1, 1.1).placed((x + 2, -3, 0))]
    mount = make_poses((0, 0, 1.2), (0, np.sin(0.25), 0, np.cos(0.25)))
    poses = [make_yaw_pose(0, (x, 0, 0)) @ mount for x in (0, 2, 4, 6, 8)]
    pipeline, simulate_points = map_building(
        meshes, poses, Sensor(fan(22, -22, 32), 400, max_range=25)
    )
    pose = make_yaw_pose(0.1, (6.5, 0.3, 0)) @ mount
    pipeline.hint(make_yaw_pose(0.3, (7.2, 0, 0)))
    # The third scan is verified again, and global localization cannot tell the bays apart.
    for index in range(3):
        assert_pose_near(track_scan(pipeline, simulate_points(pose), index), pose, 0.05, 0.5)


def test_covariance_and_pose_follow_a_map_with_drift():
    drift = np.diag([1.04, 1, 1])
    posed_scans = [simulate_street_scan(x) for x in np.arange(0, 21, 5.0)]
    for index, (points, pose) in enumerate(posed_scans):
        posed_scans[index] = points, make_yaw_pose(0, (drift - np.eye(3)) @ pose[:3, 3]) @ pose
    pipeline = Pipeline(Localizer(build_map(posed_scans, check_poses=False)))
    points, pose = simulate_street_scan(12)
    result = track_scan(pipeline, points, 0)
    error = np.linalg.norm(result.transform[:3, 3] - drift @ pose[:3, 3])
    assert error < 2 * result.covariance[0, 0] ** 0.5 < 0.3


def test_searches_are_rate_limited_while_lost(street_localizer, monkeypatch):
    searches = []
    monkeypatch.setattr(
        street_localizer, "localize_scan", lambda *_: searches.append(1) or make_rejection("lost")
    )
    pipeline = Pipeline(street_localizer)
    for index in range(25):
        points = simulate_street_scan(5)[0][index % 2 :: 8]
        assert track_scan(pipeline, points, index).reason == "lost"
    assert len(searches) == 11


def test_odometry_that_follows_traffic_gives_no_confident_pose():
    road = [block(400, 60, 0.1), *(block(400, 0.4, 3).placed((0, y, 0)) for y in (-9, 9))]
    cars = [block(4.5, 1.8, 1.5).placed((x, y, 0.2)) for x in (-8, 0, 8) for y in (-3.5, 3.5)]
    rng, poses = np.random.default_rng(0), [make_yaw_pose(0, (x, 0, 1.8)) for x in range(0, 12, 2)]

    def simulate_points(meshes, pose):
        scanner = Scanner(World([Part(merge(meshes), Label.OTHER)]))
        return scanner.scan(STREET_SENSOR, pose, rng).points

    posed_scans = [(simulate_points(road, pose), pose) for pose in poses]
    tracker = PoseTracker(Localizer(build_map(posed_scans, check_poses=False, model="street")))
    tracker.reset_pose(poses[0])
    results = []
    for pose in poses:
        points = simulate_points(road + [car.placed((pose[0, 3], 0, 0)) for car in cars], pose)
        # The first result of a stream says that the sensor is at the origin, with no error.
        outputs = Pipeline(odometry=True).process_scan(Scan(points, 0, "lidar"))
        results.append(tracker.track_pose(outputs["scan"], outputs["odometry"]))
        if results[-1]:
            assert_error_is_bounded(results[-1], pose)
    assert results[0]
    assert not results[-1]


def test_merged_cloud_maps_without_a_pose_and_is_tracked_far_from_its_origin(usip, tmp_path):
    street, rng = Street(6, 150.0), np.random.default_rng(0)
    scanner = Scanner(street)
    scans = [scanner.scan(STREET_SENSOR, street.sensor_pose(x, 1.8), rng) for x in range(0, 150, 4)]
    merged = np.concatenate([transform_points(scan.pose, scan.points) for scan in scans])
    np.save(tmp_path / "site.npy", ops.downsample_voxels(merged, 0.15))
    usip("map", tmp_path / "site.npy", tmp_path / "site.map")
    pipeline = Pipeline(Localizer(tmp_path / "site.map"))
    for index in range(4):
        scan = scanner.scan(STREET_SENSOR, street.sensor_pose(121 + index, 1.8), rng)
        result = track_scan(pipeline, scan.points, index)
        assert result
        assert compute_pose_error(result.transform, scan.pose)[0] < 0.15
