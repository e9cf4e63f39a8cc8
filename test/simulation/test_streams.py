from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from usip_core.simulation.faults import simulate_faulty_drive
from usip_core.simulation.imu import Imu
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Livox, Sensor
from usip_core.simulation.sites import make_site
from usip_core.simulation.streams import simulate_stream
from usip_core.simulation.trajectories import Trajectory, sample_drive, sample_handheld_walk
from usip_core.simulation.world import Label, Part, World

EXACT_IMU = Imu(noise_density=(0, 0), bias_sigma=(0, 0), bias_walk=(0, 0), position=(0.5, 0, 0))


def compute_line_positions(distances):
    return np.outer(distances, (1, 0, 0))


def make_turntable(rate):
    """A sensor that is rolled by 90 degrees and rotates about the world's z at `rate` rad/s."""
    times = np.linspace(-1, 101, 500)
    angles = np.outer(times, (rate, 0, 0)) + (0, 0, np.pi / 2)
    return Trajectory(times, np.zeros((len(times), 3)), angles)


@pytest.mark.parametrize("sensor", [Sensor((-40.0, 0.0), 90, noise=0), Livox(rays=600, noise=0)])
def test_points_lie_on_walls_at_their_point_times(sensor):
    rng = np.random.default_rng(0)
    scanner = Scanner(World([Part(block(10, 6, 4).placed((0, 0, -2)), Label.BUILDING)]))
    walk = sample_handheld_walk(compute_line_positions, 5.0, 2.0, rng)
    ((scan, pose),) = simulate_stream(scanner, sensor, walk, np.array([1.7]), rng)
    assert scan.stamp == 1_700_000_000
    assert pose == pytest.approx(walk.compute_poses(1.7))
    homogeneous = np.c_[scan.points, np.ones(len(scan.points))]
    deskewed = np.einsum("nij,nj->ni", walk.compute_poses(1.7 + scan.times), homogeneous)
    assert np.abs(deskewed[:, :3] / (5, 3, 2)).max(axis=1) == pytest.approx(1, abs=1e-4)
    assert np.abs((homogeneous @ pose.T)[:, :3] / (5, 3, 2)).max() > 1.01


def test_imu_measures_gravity_and_centripetal_acceleration_of_lever_arm():
    samples = EXACT_IMU.simulate_samples(make_turntable(2.0), 0, 1, np.random.default_rng(0))
    assert np.diff(samples.stamps).tolist() == [5_000_000] * 199
    np.testing.assert_allclose(samples.angular_velocity - (0, 2, 0), 0, atol=1e-6)
    np.testing.assert_allclose(samples.acceleration - (-2, 9.80665, 0), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("field", "step_sigma"), [("noise_density", 2**0.5 * 200**0.5), ("bias_walk", 200**-0.5)]
)
def test_imu_noise_has_configured_density(field, step_sigma):
    imu = replace(EXACT_IMU, **{field: (0.01, 0.1)})
    samples = imu.simulate_samples(make_turntable(0.0), 0, 20, np.random.default_rng(0))
    sigmas = [np.diff(values, axis=0).std() for values in samples[1:3]]
    assert sigmas == pytest.approx(step_sigma * np.array([0.01, 0.1]), rel=0.05)


def test_handheld_walk_reaches_peak_rate():
    walk = sample_handheld_walk(
        compute_line_positions, np.radians(300), 8, np.random.default_rng(1)
    )
    rotations = Rotation.from_matrix(walk.compute_poses(np.arange(0, 8, 0.01))[:, :3, :3])
    rates = np.degrees((rotations[:-1].inv() * rotations[1:]).magnitude()) / 0.01
    assert rates.max() == pytest.approx(300, rel=0.01)


def test_drive_stops_and_keeps_speed_and_acceleration_limits():
    drive = sample_drive(compute_line_positions, 7.0, 12.0, 90.0, np.random.default_rng(0))
    distances = drive.compute_poses(np.arange(0, 90, 0.1))[:, 0, 3]
    speeds = np.diff(distances) / 0.1
    assert distances[0] == pytest.approx(7)
    assert speeds.min() == pytest.approx(0, abs=1e-3)
    assert 8 < speeds.max() <= 12
    assert 2 < np.abs(np.diff(speeds)).max() / 0.1 <= 4


@pytest.mark.parametrize(
    ("fault", "scan_count", "backward_count", "repeated_count", "fault_count"),
    [
        ("pause", 50, 0, 0, 1),
        ("swapped stamps", 50, 2, 0, 4),
        ("duplicate stamp", 51, 0, 2, 2),
        ("packet loss", 48, 0, 0, 10),
        ("kidnapping", 50, 0, 0, 1),
    ],
)
def test_faults_alter_scans_and_keep_imu_in_order(
    fault, scan_count, backward_count, repeated_count, fault_count
):
    site = replace(make_site("hall", 0), sensor=Sensor((0.0,), 20))
    drive = simulate_faulty_drive(site, fault, 3, Imu())
    intervals = np.diff([item.scan.stamp for item in drive])
    assert len(drive) == scan_count
    assert ((intervals < 0).sum(), (intervals == 0).sum()) == (backward_count, repeated_count)
    assert sum(item.has_fault for item in drive) == fault_count
    imu_stamps = np.concatenate([item.scan.imu.stamps for item in drive if item.scan.imu])
    assert np.diff(imu_stamps).min() == 5_000_000
    assert imu_stamps[-1] >= drive[-1].scan.end_stamp
    if fault == "kidnapping":
        assert np.abs(np.diff([item.truth[0, 3] for item in drive])).max() > 5
