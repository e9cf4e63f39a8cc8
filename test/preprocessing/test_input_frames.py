"""Clouds in other frames and units, and degenerate clouds."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from usip_core import (
    Completer,
    Detector,
    InputError,
    Localizer,
    build_map,
    ops,
    read_cloud,
    register,
)
from usip_core.arrays import as_cloud
from usip_core.datasets.tables import read_training_index
from usip_core.geometry import BOX_EDGES, compute_pose_error, make_yaw_pose, transform_points
from usip_core.io.recordings.discovery import open_recording
from usip_core.preprocessing.config import ScanOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.simulation.drives import simulate_drive
from usip_core.simulation.interiors import Room
from usip_core.simulation.sensors import SENSORS, Sensor

UTM = np.array([456_789.123, 5_432_109.876, 312.5])


def make_transform(rotation=None, translation=(0, 0, 0)):
    matrix = make_yaw_pose(0, translation)
    matrix[:3, :3] = np.eye(3) if rotation is None else rotation
    return matrix


FRAMES = {
    "upside down": (make_transform(np.diag([1, -1, -1])), "nearest to -z"),
    "camera": (make_transform([[0, -1, 0], [0, 0, -1], [1, 0, 0]]), "nearest to -y"),
    "steep": (
        make_transform(Rotation.from_euler("y", 65, degrees=True).as_matrix()),
        "nearest to x",
    ),
    "map": (make_transform(translation=UTM), "the sensor is not at"),
    "odometry": (make_transform(translation=(70, -20, 3)), "the sensor is not at"),
    "map, inverted": (make_transform(np.diag([1, -1, -1]), UTM), "nearest to -z"),
    "millimeters": (make_transform(1000 * np.eye(3)), "millimeters"),
}


def apply_transform(matrix, points):
    return transform_points(matrix, points.astype(float))


def scan_room(sensor):
    return next(simulate_drive(Room(3), sensor, [2.0], np.random.default_rng(0))).points


@pytest.mark.parametrize("name", FRAMES)
def test_keypoints_are_returned_in_input_frame_with_one_warning(name, drive, detector, caplog):
    (matrix, warning), points, new_detector = FRAMES[name], drive[0].points, Detector(device="cpu")
    actual, expected = new_detector(apply_transform(matrix, points)), detector(points)
    restored = apply_transform(np.linalg.inv(matrix), actual.xyz[:64])
    assert np.median(ops.compute_nearest_distances(restored, expected.xyz)) < 0.08
    scale = np.linalg.norm(matrix[0, :3])
    assert np.median(actual.sigma) / scale == pytest.approx(np.median(expected.sigma), rel=0.2)
    new_detector(apply_transform(matrix, points))
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize("name", FRAMES)
def test_vehicles_are_returned_in_input_frame(name, drive, completer):
    matrix, points = FRAMES[name][0], drive[0].points
    inverse, scale = np.linalg.inv(matrix), np.linalg.norm(matrix[0, :3])
    actual = completer(apply_transform(matrix, points))
    expected_vehicles = completer(points)[:3]
    assert len(expected_vehicles) == 3
    for expected in expected_vehicles:
        match = max(actual, key=lambda vehicle: np.isin(vehicle.indices, expected.indices).sum())
        assert np.linalg.norm(apply_transform(inverse, match.box[:3]) - expected.box[:3]) < 0.4
        assert match.box[3:6] / scale == pytest.approx(expected.box[3:6], abs=0.5)
        assert (
            ops.compute_nearest_distances(
                apply_transform(inverse, match.corners), expected.corners
            ).max()
            < 0.7
        )
        assert (
            np.median(
                ops.compute_nearest_distances(
                    apply_transform(inverse, match.generated), expected.generated
                )
            )
            < 0.15
        )
        if abs(matrix[2, 2]) == scale:
            length = np.diff(match.corners[BOX_EDGES[2]], axis=0)[0]
            assert np.arctan2(length[1], length[0]) == pytest.approx(match.box[6], abs=0.01)


def test_utm_coordinates_preserve_centimeters(drive, detector):
    points = drive[0].points.astype(float)
    far, farther = (detector(points + translation).xyz for translation in (UTM, UTM + 2**20))
    assert far.dtype == np.float64
    assert np.median(np.abs(farther - 2**20 - far)[:16]) < 0.005


@pytest.mark.parametrize("name", ["upside down", "camera", "map", "millimeters"])
def test_registration_and_localization_in_other_frames(name, drive):
    matrix, (first, second) = FRAMES[name][0], drive[:2]
    source, target = apply_transform(matrix, second.points), apply_transform(matrix, first.points)
    result = register(source, target)
    assert result.success
    actual = np.linalg.inv(matrix) @ result.transform @ matrix
    assert np.less(
        compute_pose_error(actual, np.linalg.inv(first.pose) @ second.pose), (0.1, 0.3)
    ).all()
    residuals = transform_points(result.transform, result.inliers[:, 0]) - result.inliers[:, 1]
    assert np.median(np.linalg.norm(residuals, axis=1)) < 0.3 * np.linalg.norm(matrix[0, :3])

    rigid = np.eye(4) if name == "millimeters" else matrix
    site_map = build_map([(target, first.pose @ np.linalg.inv(rigid))], device="cpu")
    localization = Localizer(site_map, device="cpu")(source)
    assert np.less(
        compute_pose_error(localization.transform @ rigid, second.pose), (0.2, 0.5)
    ).all()


def test_registration_rejects_mixed_units(drive):
    assert "millimeters" in register(drive[0].points * 1000, drive[1].points).reason


@pytest.mark.parametrize("sensor", [SENSORS["os1-128"], Sensor(tuple(range(-7, 52, 2)), 500, 1.0)])
def test_room_scan_keeps_z_up_without_warning(sensor):
    for signs in (1, (1, -1, -1)):
        actual = estimate_sensor_frame(scan_room(sensor) * signs, ScanOptions())
        assert actual.level_from_input is None
        assert not actual.warnings


def test_explicit_up_overrides_convention(detector):
    points = scan_room(SENSORS["os1-128"])
    inverted, expected = points * np.float32([1, -1, -1]), detector(points).xyz * (1, -1, -1)
    assert len(expected) > 15
    np.testing.assert_allclose(Detector(up="-z", device="cpu")(inverted).xyz, expected, atol=1e-4)
    np.testing.assert_allclose(detector(inverted, up=(0, 0, -9.8)).xyz, expected, atol=1e-4)
    with pytest.raises(InputError, match="direction"):
        detector(points, up=(0, 0, 0))


def test_ambiguous_unit_is_rejected(drive, detector):
    points = drive[0].points
    with pytest.raises(InputError, match="set `unit`"):
        detector(points * 100)
    actual = Detector(unit="cm", device="cpu")(points * 100).xyz / 100
    assert np.median(ops.compute_nearest_distances(actual, detector(points).xyz)) < 0.08


def test_close_range_cloud_gives_keypoints(detector):
    points = scan_room(SENSORS["os1-128"]) / 15
    actual = detector(points).xyz
    assert len(actual) > 20
    assert ops.compute_nearest_distances(actual, points).max() < 0.1
    spaced = Detector(nms_radius=0.3, device="cpu")(points).xyz
    assert np.sort(np.linalg.norm(spaced[:, None] - spaced, axis=2))[:, 1].min() >= 0.3
    assert not len(Detector(min_range=2.7, device="cpu")(points))


def test_up_and_origin_are_estimated_in_real_scans(lidar_data):
    scans_by_location = read_training_index(lidar_data)
    assert scans_by_location
    for scans in scans_by_location.values():
        points = read_cloud(scans[0].file)
        assert not estimate_sensor_frame(points, ScanOptions()).warnings
        for name in ("upside down", "camera", "steep"):
            matrix = FRAMES[name][0]
            assert (
                estimate_sensor_frame(
                    as_cloud(apply_transform(matrix, points)), ScanOptions()
                ).level_from_input[2]
                @ matrix[:3, 2]
                > 0.99
            )
        assert np.linalg.norm(estimate_sensor_frame(points + UTM, ScanOptions()).origin - UTM) < 0.4


def test_real_driver_scans_stay_upright_and_give_keypoints(lidar_data, detector):
    paths = [*lidar_data.glob("bags/*"), *lidar_data.glob("pcd/*")]
    assert paths
    for path in paths:
        points = next(iter(open_recording(path))).points
        up = estimate_sensor_frame(as_cloud(points), ScanOptions()).input_from_level[:, 2]
        assert up[2] == pytest.approx(1, abs=0.01), path
        assert len(detector(points)) >= 5


RNG = np.random.default_rng(0)
DEGENERATE_CLOUDS = {
    "empty": [],
    "one point": [[5, 0, 0]],
    "one far point": [UTM],
    "identical": np.full((5000, 3), 7.0),
    "identical and near": np.full((5000, 3), 1e-30),
    "zeros": np.zeros((5000, 3)),
    "NaN": np.full((5000, 3), np.nan),
    "infinite": np.full((5000, 3), np.inf),
    "floor": RNG.uniform((-30, -30, -1.7), (30, 30, -1.7), (20000, 3)),
    "wall": RNG.uniform((4, -9, -9), (4, 9, 9), (5000, 3)),
    "line": np.linspace((1, 0, 0), (50, 0, 0), 5000),
    "vast": RNG.normal(0, 1e9, (5000, 3)),
    "largest floats": RNG.choice([-1.7e308, 1.7e308, 3e38], (5000, 3)),
    "random bits": RNG.integers(2**32, size=(20000, 3), dtype=np.uint32).view(np.float32),
    "large integers": np.full((300, 3), 2**62),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DEGENERATE_CLOUDS)
def test_degenerate_clouds_give_small_finite_results(name, detector, completer):
    points = DEGENERATE_CLOUDS[name]
    actual = detector(points)
    assert np.isfinite(actual.xyz).all()
    assert len(actual) <= min(len(points), 256)
    assert not completer(points)
    assert not register(points, points).success


def test_extreme_outliers_do_not_change_detections(drive):
    points = drive[0].points
    outliers = np.float32([[1e30, 0, 0], [0, -3e38, 3e38], [1e7, 1e7, 1], [np.nan, 0, np.inf]])
    long_range_completer = Completer(max_range=300.0, device="cpu")
    assert [v.box.tolist() for v in long_range_completer(np.r_[points, outliers])] == [
        v.box.tolist() for v in long_range_completer(points)
    ]
