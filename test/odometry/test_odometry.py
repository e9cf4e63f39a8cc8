"""LiDAR odometry on simulated and real scans."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial import KDTree

from usip_core import open_recording
from usip_core.geometry import compute_pose_error, make_yaw_pose, transform_points
from usip_core.io.recordings.scans import Scan
from usip_core.odometry.local_map import SEARCH_RADIUS, LocalMap
from usip_core.odometry.sweep import compute_twist, deskew_points, integrate_twist
from usip_core.pipeline import Pipeline
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, Sensor, fan
from usip_core.simulation.street import Street
from usip_core.simulation.sweeping import swept_scan
from usip_core.simulation.traps import trap_scans
from usip_core.simulation.world import Label, Part, World

SENSOR = Sensor(SENSORS["hdl32"].elevations, 720)
STAMP = 1_700_000_000_250_000_000


def test_deskewing_matches_the_exact_motion():
    rng = np.random.default_rng(0)
    points, seconds = rng.normal(0, 20, (40, 3)), rng.uniform(-0.05, 0.05, 40)
    twist = np.array([0.1, -0.2, 1.0, 20, 1, 0])
    exact = [
        transform_points(integrate_twist(t * twist), p)
        for p, t in zip(points, seconds, strict=True)
    ]
    np.testing.assert_allclose(deskew_points(points, seconds, twist), exact, atol=2e-3)
    np.testing.assert_allclose(compute_twist(integrate_twist(twist)), twist, atol=1e-9)


@pytest.fixture(scope="module")
def street():
    world = Street(3, 30.0)
    return world, Scanner(world)


def run_odometry(scans, guesses=None):
    pipeline = Pipeline(odometry=True)
    guesses = guesses or [None] * len(scans)
    return [next(pipeline(scan, guess=g)) for scan, g in zip(scans, guesses, strict=True)]


def test_skewed_scans_at_uneven_intervals_give_the_pose_at_every_stamp(street):
    (world, scanner), rng, scans = street, np.random.default_rng(0), []
    for second in (seconds := [0, 0.1, 0.2, 0.5, 0.6, 0.7, 1.0]):
        points, times = swept_scan(
            scanner, SENSOR, lambda t, s=second: world.sensor_pose(15 * (s + t), 1.8), 0.1, rng
        )
        scans.append(Scan(points, STAMP + round(second * 1e9), "lidar", times=times))
    results = run_odometry(scans)
    truth = [world.sensor_pose(15 * second, 1.8) for second in seconds]
    assert [result.stamp for result in results] == [scan.stamp for scan in scans]
    assert {result.state for result in results} == {"tracked"}
    actual, expected = (
        np.linalg.inv(poses[1]) @ poses[-1] for poses in ([r.transform for r in results], truth)
    )
    assert np.less(compute_pose_error(actual, expected), (0.06, 0.3)).all()
    assert results[-1].twist[3] == pytest.approx(15, abs=0.3)


def test_global_registration_recovers_a_jump_and_an_unrelated_scan_is_lost(street):
    (world, scanner), rng = street, np.random.default_rng(0)
    poses = [world.sensor_pose(x, 1.8) for x in (0, 0.5, 1.0, 7)]
    poses[-1] = poses[-1] @ make_yaw_pose(2.5)
    clouds = [scanner.scan(SENSOR, pose, rng).points for pose in poses]
    clouds += [clouds[0][:0], Scanner(Street(4)).scan(SENSOR, poses[0], rng).points]
    results = run_odometry(
        [Scan(cloud, index * 10**8, "lidar") for index, cloud in enumerate(clouds)]
    )
    assert [result.state for result in results[2:]] == ["tracked", "recovered", "lost", "lost"]
    assert compute_pose_error(results[3].transform, np.linalg.inv(poses[0]) @ poses[3])[0] < 0.1


def test_local_map_restarts_with_the_first_scan_after_a_gap_that_left_it(street):
    (world, scanner), rng = street, np.random.default_rng(0)
    scanners, stamps = [scanner] * 3 + [Scanner(Street(4))] * 2, [0, 1, 2, 100, 101]
    poses = [world.sensor_pose(x, 1.8) for x in (0, 1, 2, 0, 0.2)]
    results = run_odometry(
        [
            Scan(source.scan(SENSOR, pose, rng).points, stamp * 10**8, "")
            for source, pose, stamp in zip(scanners, poses, stamps, strict=True)
        ]
    )
    assert [result.is_restart for result in results] == [False, False, False, True, False]
    step = np.linalg.inv(results[3].transform) @ results[4].transform
    assert compute_pose_error(step, np.linalg.inv(poses[3]) @ poses[4])[0] < 0.05


def test_odometry_covariance_grows_in_degenerate_corridor_unless_guided():
    scanner = Scanner(World([Part(block(400, 5, 3), Label.BUILDING)]))
    sensor, rng = Sensor(fan(30, -30, 32), 512, max_range=40), np.random.default_rng(0)
    poses = [make_yaw_pose(0.02 * n, (0.3 * n, 0.02 * n, 1)) for n in range(8)]
    scans = [Scan(scanner.scan(sensor, p, rng).points, n * 10**8, "") for n, p in enumerate(poses)]
    wheels = [
        make_yaw_pose(1, (9, 9, 0)) @ make_yaw_pose(0.02 * n, (0.3 * n, 0, 0)) for n in range(8)
    ]
    guided, unguided = run_odometry(scans, wheels)[-1], run_odometry(scans)[-1]
    assert guided.state == unguided.state == "unfixed"
    assert compute_pose_error(poses[0] @ guided.transform, poses[-1])[0] < 0.05
    along, across, _ = np.sqrt(np.diag(unguided.covariance)[:3])
    assert along > abs(unguided.transform[0, 3] - 2.1) > 10 * across


def test_traffic_at_the_sensors_speed_is_marked_degenerate():
    drive = trap_scans("traffic", 1, SENSOR, np.arange(5) / 5)
    scans = [Scan(scan.points, index * 10**8, "") for index, scan in enumerate(drive)]
    assert {result.state for result in run_odometry(scans)[2:]} == {"unfixed"}
    guided = run_odometry(scans, [scan.pose for scan in drive])[-1]
    along, across, _ = (np.linalg.inv(drive[-1].pose) @ drive[0].pose @ guided.transform)[:3, 3]
    assert abs(along) < 0.1
    assert abs(across) < 0.1


def test_rotation_drift_is_bounded_with_sixteen_beams():
    drive = list(steady_drive(0, SENSORS["vlp16"], 40, 2.5))
    last = run_odometry([Scan(scan.points, index * 10**8, "") for index, scan in enumerate(drive)])[
        -1
    ]
    assert compute_pose_error(drive[0].pose @ last.transform, drive[-1].pose)[1] < 0.5


def test_stationary_sensor_in_a_real_street_is_not_degenerate(lidar_data):
    directories = sorted((lidar_data / "kitti_odometry/sequences").iterdir())[:3]
    assert directories
    for directory in directories:
        points = next(iter(open_recording(directory))).points
        scans = [Scan(points[index::2], index * 10**8, "") for index in range(2)]
        assert run_odometry(scans)[-1].state == "tracked"


def test_sparse_street_scan_constrains_the_pose(lidar_data):
    rng = np.random.default_rng(0)
    points = next(iter(open_recording(lidar_data / "kitti_odometry/sequences/00"))).points
    scans = [Scan(rng.permutation(points)[:1800], index * 10**8, "") for index in range(4)]
    assert {result.state for result in run_odometry(scans)} == {"tracked"}


def test_odometry_imports_no_torch():
    code = "import sys, usip_core.odometry.estimator; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_local_map_matches_the_nearest_point_within_its_search_radius():
    rng = np.random.default_rng(0)
    points, queries = rng.uniform(-6, 6, (2, 500, 3)) + (5e5, -5e5, 0)
    matches = LocalMap(points, 0.3).match_points(queries)
    distances, nearest = KDTree(points).query(queries)
    np.testing.assert_array_equal(matches.rows, np.flatnonzero(distances < 0.3 * SEARCH_RADIUS))
    np.testing.assert_allclose(
        matches.offsets, (queries - points[nearest])[matches.rows], atol=1e-4
    )


def test_height_settles_once_floor_and_ceiling_are_out_of_view():
    scanner, rng = (
        Scanner(World([Part(block(5, 6, 2.6), Label.BUILDING)])),
        np.random.default_rng(0),
    )
    heights = np.r_[0.3, 0.35, 0.4, 0.45, np.full(16, 0.5)]
    sensors = [Sensor(fan(30, -30, 24), 360)] * 5 + [Sensor(fan(4, -4, 16), 360)] * 15
    scans = [
        Scan(scanner.scan(sensor, make_yaw_pose(0, (0, 0, z)), rng).points, index * 10**8, "")
        for index, (sensor, z) in enumerate(zip(sensors, heights, strict=True))
    ]
    last = run_odometry(scans)[-1]
    assert last.state == "unfixed"
    assert abs(last.transform[2, 3] - 0.2) < 0.25 < last.covariance[2, 2] ** 0.5
