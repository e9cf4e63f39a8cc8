"""Ground height and the ground plane."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from usip_core import ops, read_cloud
from usip_core.datasets.tables import read_training_index
from usip_core.geometry import transform_points
from usip_core.objects.config import VehicleConfig
from usip_core.objects.non_ground import remove_ground
from usip_core.preprocessing.config import FrameOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.preprocessing.ground_plane import estimate_leveling
from usip_core.preprocessing.preprocessed_scan import make_level_cloud
from usip_core.simulation.interiors import Tunnel
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, Livox
from usip_core.simulation.street import Street
from usip_core.simulation.world import Label


def sample_uniform(low, high, count):
    return np.random.default_rng(count).uniform(low, high, (count, 3)).astype(np.float32)


def make_road(slope=0.0):
    points = sample_uniform((-30, -30, -1.7), (30, 30, -1.7), 40000)
    points[:, 2] += slope * points[:, 0]
    return points


@pytest.mark.parametrize("slope", [0.0, 0.12, -0.12, 0.25, -0.25])
def test_ground_height_follows_slopes_and_continues_under_objects(slope):
    ground = make_road(slope)
    ground = ground[(np.abs(ground[:, :2] - (10, 5)) > (2, 1)).any(axis=1)]
    roof = sample_uniform((8, 4, -0.2), (12, 6, -0.2), 500)
    roof[:, 2] += slope * roof[:, 0]
    points = np.r_[roof, ground]
    height = points[:, 2] - ops.estimate_ground_height(points)
    assert np.abs(height[500:]).max() < 0.22
    assert np.abs(height[:500] - 1.5).max() < 0.25


@pytest.mark.parametrize(
    ("sensor_name", "gradient"),
    [("os1-64", (0.25, 0)), ("vlp16", (0.18, 0.18)), ("hdl32", (0, 0.25)), ("hdl64", (-0.15, 0))],
)
def test_ground_height_holds_where_level_street_becomes_steep(sensor_name, gradient):
    def compute_rise(points):
        distances = points[:, :2] @ np.abs(gradient) / np.hypot(*gradient)
        return np.sign(sum(gradient)) * np.hypot(*gradient) * (distances - 6).clip(0)

    street, sensor = Street(5, 20), SENSORS[sensor_name]
    for part in street.parts:
        part.mesh.vertices[:, 2] += compute_rise(part.mesh.vertices)
    pose = street.sensor_pose(0, sensor.height)
    scan = Scanner(street).scan(sensor, pose, np.random.default_rng(0))
    world = transform_points(pose, scan.points)
    expected = world[:, 2] - street.compute_ground_height(*world.T[:2]) - compute_rise(world)
    heights = scan.points[:, 2] - ops.estimate_ground_height(scan.points)
    is_on_ramp = (np.abs(compute_rise(world)) > 1) & (np.linalg.norm(scan.points, axis=1) < 50)
    ground, vehicles = (is_on_ramp & (scan.labels == key) for key in (Label.GROUND, Label.VEHICLE))
    assert ground.sum() > 300
    assert np.mean(heights[ground] > 0.22) < 0.05
    assert np.abs(heights - expected)[vehicles].sum() <= 0.3 * vehicles.sum()


@pytest.mark.parametrize(
    "outliers",
    [
        [[45, 40, -20]],
        [[5, 5, -2.4], [5.2, 5, -2.5]],
        sample_uniform((-42, 0, -17), (-38, 4, -16), 60),
        sample_uniform((10, 0, -9), (12, 2, -8), 30),
    ],
    ids=["far", "shallow", "far patch", "near patch"],
)
def test_reflections_below_road_do_not_lower_ground(outliers):
    ground = make_road()
    assert (
        np.abs(ops.estimate_ground_height(np.r_[ground, outliers])[: len(ground)] + 1.7).max()
        < 0.05
    )


@pytest.mark.parametrize("degrees", [(8, 0), (0, -15), (20, 20)])
def test_leveling_corrects_tilt(degrees):
    tilt = Rotation.from_rotvec([*degrees, 0], degrees=True)
    scan = np.r_[make_road(), sample_uniform((-20, 8, -1.7), (20, 8.1, 4), 60000)]
    rotation, _, warning = estimate_leveling(tilt.apply(scan).astype(np.float32))
    assert not warning
    np.testing.assert_allclose(rotation @ tilt.apply([0, 0, 1]), [0, 0, 1], atol=0.01)
    assert np.linalg.det(rotation) == pytest.approx(1)


def test_embankment_does_not_tilt_level_road():
    points = make_road()
    points[:, 2] += 0.4 * points[:, 1].clip(3, None) - 1.2
    assert estimate_leveling(points).rotation[2, 2] == 1
    assert estimate_leveling(sample_uniform((-9, -9, -9), (9, 9, 9), 5000)).rotation[2, 2] == 1


def test_bridge_beside_valley_is_ground():
    points = make_road()
    points[points[:, 1] > 10, 2] -= 6
    on_deck = points[:, 1] < 7
    assert np.abs(ops.estimate_ground_height(points)[on_deck] + 1.7).max() < 0.05


def test_ground_removal_matches_simulated_labels(drive):
    scan = drive[0]
    non_ground = np.zeros(len(scan.points), bool)
    non_ground[
        remove_ground(
            make_level_cloud(torch.from_numpy(scan.points)), VehicleConfig()
        ).indices.numpy()
    ] = True
    assert non_ground[scan.labels == Label.GROUND].mean() < 0.03
    assert non_ground[scan.labels == Label.VEHICLE].mean() > 0.9


def test_ground_height_near_sensor_in_real_scans(lidar_data):
    scans = [scan for group in read_training_index(lidar_data).values() for scan in group]
    assert scans
    for scan in scans:
        points, _ = ops.crop_by_range(read_cloud(scan.file), 1.0, 60.0)
        near = np.hypot(points[:, 0], points[:, 1]) < 6
        assert np.median(ops.estimate_ground_height(points)[near]) == pytest.approx(-1.75, abs=0.35)


@pytest.mark.parametrize("grade", [-0.06, -0.15])
@pytest.mark.parametrize("start", [5, 10])
def test_descending_road_does_not_invert_up_axis(grade, start):
    azimuths = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    slopes = np.tan(np.radians(np.linspace(2, 25, 32)))[:, None]
    level_ranges = 1.73 / slopes
    slope_ranges = (1.73 + grade * start) / np.maximum(slopes + grade * np.cos(azimuths), 1e-9)
    ranges = np.where(level_ranges * np.cos(azimuths) > start, slope_ranges, level_ranges)
    points = np.stack([ranges * np.cos(azimuths), ranges * np.sin(azimuths), -ranges * slopes], -1)
    leveling = estimate_leveling(points[ranges < 60].astype(np.float32))
    assert leveling.rotation[2, 2] > 0.98
    assert not leveling.warning


def test_upward_looking_sensor_in_tunnel_keeps_z_up():
    rng, sensor = np.random.default_rng(0), Livox(field=360, rays=20_000)
    for tunnel in map(Tunnel, range(4)):
        scanner = Scanner(tunnel)
        for x in (1, 20, 30):
            points = scanner.scan(sensor, tunnel.sensor_pose(x, 1.8), rng).points
            frame = estimate_sensor_frame(points, FrameOptions())
            assert frame.pose[2, 2] > 0.8
            assert not frame.origin.any()
            assert not frame.warnings
