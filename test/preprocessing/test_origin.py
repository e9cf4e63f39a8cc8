"""Estimation of the sensor's position, and tiling of merged maps."""

import itertools
import json

import numpy as np
import pytest
from scipy.spatial.distance import pdist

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
from usip_core.geometry import compute_pose_error, rotate_z, transform_points
from usip_core.io.recordings.discovery import open_recording
from usip_core.preprocessing import tiling
from usip_core.preprocessing.config import ScanOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.sensors import SENSORS

OFFSETS = [(-17, 11, 1.7), (3, 4, 9), (1.35, 0, 1.64), (0, 0, 1.73), (0.8, -0.4, 0), (4e5, 5e6, 99)]


def estimate_frame(points):
    return estimate_sensor_frame(as_cloud(points), ScanOptions())


def get_centers(vehicles):
    return np.array([vehicle.box[:3] for vehicle in vehicles]).reshape(-1, 3)


@pytest.mark.parametrize("sensor", ["hdl64", "vlp16", "os1-128"])
def test_ray_intersection_gives_sensor_position(sensor):
    points = next(steady_drive(2, SENSORS[sensor], 1)).points
    assert not estimate_frame(points).origin.any()
    for offset in OFFSETS:
        actual = estimate_frame(rotate_z(points, np.float32(1)) + np.array(offset))
        assert np.linalg.norm(actual.origin - offset) < 0.05
        assert "set `origin`" in actual.warnings[0]


def test_origin_is_estimated_in_column_major_and_millimeter_scans(drive):
    points = drive[0].points
    rays = SENSORS["hdl64"].directions()
    organized = np.full(rays.shape, np.nan)
    organized[ops.find_nearest(points / np.linalg.norm(points, axis=1, keepdims=True), rays)] = (
        points
    )
    column_major = organized.reshape(64, -1, 3).transpose(1, 0, 2).reshape(-1, 3)
    assert np.linalg.norm(estimate_frame(column_major + (1.5, 0, 1.7)).origin - (1.5, 0, 1.7)) < 0.1
    assert (
        np.linalg.norm(estimate_frame(1000 * (points + (3, 4, 9))).origin - (3000, 4000, 9000)) < 50
    )


def test_deskewed_scan_has_origin_at_mid_sweep(drive):
    points = drive[0].points.astype(float)
    points[:, 0] += 2.0 * np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi)
    assert not estimate_frame(points).origin.any()
    assert np.linalg.norm(estimate_frame(points + (3, 4, 9)).origin - (3, 4, 9)) < 0.06


@pytest.mark.parametrize("voxel_size", [0.01, 0.3])
def test_unordered_cloud_keeps_zero_origin_unless_impossible(drive, voxel_size):
    points = ops.downsample_voxels(drive[0].points, voxel_size)
    points = np.random.default_rng(0).permutation(points)
    for offset in ((0, 0, 0), (3, 4, 9)):
        frame = estimate_frame(points + offset)
        assert not frame.origin.any()
        assert not frame.is_map
    for offset in ((90, -20, 3), (4e5, 5e6, 99)):
        frame = estimate_frame(points + offset)
        assert np.linalg.norm(frame.origin - offset) < 2
        assert not frame.is_map
        assert "set `origin`" in frame.warnings[0]


def test_origin_outside_sparse_unordered_cloud_gives_warning(drive):
    points = np.random.default_rng(0).permutation(drive[0].points)[:1500]
    frame = estimate_frame(points + (50, 0, 0))
    assert not frame.origin.any()
    assert "set `origin`" in frame.warnings[0]


def test_real_scans_keep_their_vehicles_in_odom_frame(lidar_data, completer):
    scans = [read_cloud(group[0].file) for group in read_training_index(lidar_data).values()]
    distances = [
        ops.compute_nearest_distances(
            get_centers(completer(scan)), get_centers(completer(scan + offset)) - offset
        )
        for scan, offset in zip(scans, itertools.cycle(OFFSETS[:2]))
    ]
    assert np.mean(np.concatenate(distances) < 1) > 0.88


def test_explicit_origin_reproduces_sensor_frame_result(drive, completer, detector, usip, tmp_path):
    offset, points = (3.0, -4.0, 0.25), np.random.default_rng(0).permutation(drive[0].points)
    shifted, expected = points + offset, get_centers(completer(points)) + offset
    for actual in (completer(shifted, origin=offset), Completer(origin="3, -4, 0.25")(shifted)):
        np.testing.assert_allclose(get_centers(actual), expected, atol=1e-3)
    np.testing.assert_allclose(
        Detector(origin=offset)(shifted).xyz, detector(points).xyz + offset, atol=1e-3
    )
    np.save(tmp_path / "scan.npy", shifted)
    printed = json.loads(usip("complete", tmp_path / "scan.npy", "--origin", *offset, "--json"))
    np.testing.assert_allclose(np.array(printed["boxes"])[: len(expected), :3], expected, atol=1e-3)
    for invalid_origin in ((1, 2), "here", (0, 0, np.nan), 3):
        with pytest.raises(InputError, match="three numbers"):
            detector(shifted, origin=invalid_origin)


@pytest.mark.parametrize("is_ordered", [True, False])
def test_narrow_distant_view_keeps_zero_origin(drive, is_ordered):
    for yaw, (degrees, min_x) in itertools.product((0, 0.3, 3), ((5, 20), (10, 30), (15, 25))):
        points = rotate_z(drive[0].points, np.float32(yaw))
        is_in_wedge = np.abs(points[:, 1]) < np.tan(np.radians(degrees)) * points[:, 0]
        points = points[is_in_wedge & (points[:, 0] > min_x)]
        actual = estimate_frame(
            points if is_ordered else np.random.default_rng(0).permutation(points)
        )
        assert not actual.origin.any()
        assert not actual.is_map


def test_long_range_scan_is_not_classified_as_map(lidar_data):
    assert not estimate_frame(
        next(iter(open_recording(lidar_data / "bags/ros1_luminar.bag"))).points
    ).is_map


@pytest.fixture(scope="module")
def street():
    """A street of 200 m, as single scans and as a merged map."""
    scans = list(steady_drive(1, SENSORS["hdl32"], 11, step=20.0))
    merged = np.concatenate([transform_points(scan.pose, scan.points) for scan in scans])
    return scans, ops.downsample_voxels(merged, 0.1)


@pytest.mark.parametrize("offset", [(0, 0, 0), (4e5, 5e6, 99)])
def test_detection_covers_entire_merged_map(street, completer, detector, offset):
    scans, merged = street
    keypoints = detector(merged + np.array(offset)).xyz - offset
    assert len(keypoints) == 256
    assert np.histogram(keypoints[:, 0], 5, (0, 200))[0].min() > 10
    assert pdist(keypoints).min() > 0.999

    vehicles = completer(merged + np.array(offset))
    scan_detections = [
        transform_points(scan.pose, get_centers(v for v in completer(scan.points) if v.score > 0.9))
        for scan in scans
    ]
    assert (
        np.mean(
            ops.compute_nearest_distances(
                np.concatenate(scan_detections), get_centers(vehicles) - offset
            )
            < 1.5
        )
        > 0.9
    )
    assert vehicles
    indices = np.concatenate([vehicle.indices for vehicle in vehicles])
    assert len(set(indices)) == len(indices)
    for vehicle in vehicles:
        assert np.linalg.norm(merged[vehicle.indices].mean(axis=0) + offset - vehicle.box[:3]) < 6


def test_scan_is_localized_at_far_end_of_merged_map(street):
    scans, merged = street
    far_end, localizer = scans[-1], Localizer(build_map([(merged, np.eye(4))]))
    for actual in (
        register(far_end.points, merged).transform,
        np.linalg.inv(register(merged, far_end.points).transform),
        localizer(far_end.points).transform,
    ):
        assert np.less(compute_pose_error(actual, far_end.pose), (0.3, 1)).all()


def test_oversized_map_is_rejected(street, detector, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_TILE_COUNT", 3)
    with pytest.raises(InputError, match="split it into parts"):
        detector(street[1])
