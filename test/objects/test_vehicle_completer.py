"""Vehicle detection and completion in single scans."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from staged_scans import simulate_staged_scan

from usip_core import Completer, ops
from usip_core.evaluation.iou import compute_bev_iou
from usip_core.evaluation.vehicle_ground_truth import find_ground_truth
from usip_core.evaluation.vehicles import score_vehicles
from usip_core.geometry import make_yaw_pose, rotate_z, transform_points
from usip_core.objects.config import VehicleConfig
from usip_core.objects.crops import extract_crops
from usip_core.objects.non_ground import remove_ground
from usip_core.preprocessing.preprocessed_scan import make_level_cloud
from usip_core.simulation.drives import DRIVE_LENGTH
from usip_core.simulation.mesh_library import split_mesh_library
from usip_core.simulation.meshes import block, make_cylinder, make_ellipsoid
from usip_core.simulation.props import make_foliage
from usip_core.simulation.reflections import add_ground_reflections
from usip_core.simulation.street import Street
from usip_core.simulation.surfaces import sample_outer_surface
from usip_core.simulation.world import Label, Part


def assert_detected(vehicles, poses, size, min_iou=0.7):
    assert len(vehicles) == len(poses) > 0
    for x, y, yaw in poses:
        expected = np.r_[x, y, 0, size, yaw]
        assert max(compute_bev_iou(expected, vehicle.box) for vehicle in vehicles) > min_iou


def test_adjacent_cars_beside_hedge_are_separated(completer):
    length = simulate_staged_scan([])[1][0]
    poses = [(x * (length + 0.25) + 2, 4.0, 0.0) for x in (-1, 0, 1)]
    hedge = make_foliage(np.random.default_rng(0), block(30, 1.0, 1.6).placed((0, 5.5, 0)))
    scan, size = simulate_staged_scan(poses, [hedge])
    vehicles = completer(scan.points)
    assert_detected(vehicles, poses, size)
    purities = [(scan.instances[vehicle.indices] > 0).mean() for vehicle in vehicles]
    assert np.mean(purities) > 0.8
    assert min(purities) > 0.75


def test_car_split_by_occlusion_is_one_detection(completer):
    poses, pole = [(0.0, 10.0, 0.1)], Part(make_cylinder(0.2, 5).placed((0, 4, 0)), Label.POLE)
    scan, size = simulate_staged_scan(poses, [pole])
    (vehicle,) = completer(scan.points)
    assert_detected([vehicle], poses, size)
    assert scan.points[vehicle.indices, 0].min() < -1 < 1 < scan.points[vehicle.indices, 0].max()


@pytest.mark.parametrize("slope", [0.0, 0.04, -0.12])
def test_generated_points_follow_ground_slope(completer, slope):
    scan, _ = simulate_staged_scan([(9.0, 4.0, 0.0)], slope=slope)
    (vehicle,) = completer(scan.points)
    x, _, z = vehicle.generated.T
    for half in (x < 9, x > 9):
        assert -0.1 < (z + 1.73 - slope * x)[half].min() < 0.25


@pytest.mark.parametrize("sensor", ["vlp16", "os1-128"])
def test_cars_are_detected_in_narrow_field_of_view(completer, sensor):
    poses = [(9.0, 2.5, 0.6), (12.0, -3.5, 3.0)]
    scan, size = simulate_staged_scan(poses, sensor=sensor)
    points = scan.points[scan.points[:, 0] > 1.4 * np.abs(scan.points[:, 1])]
    assert_detected(completer(points), poses, size, 0.65)


def test_cars_are_detected_beyond_60_m_unless_max_range_is_set(completer):
    points = simulate_staged_scan([(66.0, 2.0, 1.2)], sensor="os1-128")[0].points
    (vehicle,) = completer(points)
    assert np.hypot(*vehicle.box[:2] - (66, 2)) < 1
    assert not completer.with_options(completer.options.replace_fields({"max_range": 60}))(points)


def test_results_of_tilted_scan_are_in_input_frame(completer):
    scan, _ = simulate_staged_scan([(8.0, 4.0, 0.3)])
    tilt = Rotation.from_rotvec([12, -15, 0], degrees=True)
    (level,), (tilted,) = completer(scan.points), completer(tilt.apply(scan.points))
    np.testing.assert_allclose(tilted.box[:3], tilt.apply(level.box[:3]), atol=0.2)
    distances = ops.compute_nearest_distances(tilted.generated, tilt.apply(level.generated))
    assert np.median(distances) < 0.1


def test_walls_and_bushes_are_not_detected(completer):
    rng, parts = (
        np.random.default_rng(0),
        [Part(block(4.2, 0.3, 1.5).placed((5, -6, 0)), Label.FENCE)],
    )
    for x in (-8, 0, 8):
        bush = make_ellipsoid(rng, (4, 1.8, 1.7), 0.05)
        parts.append(make_foliage(rng, bush.placed((x, 7, -0.2))))
    assert completer(simulate_staged_scan([], parts)[0].points) == []


def test_wet_road_reflections_do_not_lower_the_ground(completer):
    poses = [(x, y, 0.0) for x in (-12, -6, 0, 6, 12, 18) for y in (-4, 4)]
    scan, size = simulate_staged_scan(poses)
    boxes = np.array([(x, y, size[2] / 2 - 1.73, *size, 0) for x, y, _ in poses])
    wet_points = add_ground_reflections(scan.points, boxes, 0.25, np.random.default_rng(0))
    cloud = make_level_cloud(torch.from_numpy(wet_points), 1, 25)
    assert (cloud.xyz[:, 2] - cloud.height).min() > -1.73 - 0.2
    assert len(completer(wet_points)) == len(completer(scan.points)) == len(poses)


def test_held_out_buses_and_trucks_keep_their_size(completer, shape_data):
    held_out, (x, y, yaw) = split_mesh_library(shape_data / "meshes")[1], (6.0, 10.0, 0.2)
    for label in ("bus", "truck"):
        ious = []
        for mesh in held_out[label][:3]:
            scan, size = simulate_staged_scan([(x, y, yaw)], mesh=mesh)
            expected, vehicles = np.r_[x, y, 0, size, yaw], completer(scan.points)
            ious.append(max((compute_bev_iou(expected, item.box) for item in vehicles), default=0))
        assert np.median(ious) > 0.6, label


def test_crop_is_yaw_invariant_and_its_transforms_are_inverse():
    points = simulate_staged_scan([(9.0, 4.0, 0.3)])[0].points
    results, config = [], VehicleConfig(points=128)
    for yaw in (0.0, np.pi):
        cloud = make_level_cloud(torch.from_numpy(rotate_z(points, np.float32(yaw))))
        _, _, voxels, range_image = remove_ground(cloud, config)
        proposal = torch.tensor([[9 * np.cos(yaw), 4 * np.cos(yaw), 0, 4.2, 1.8, 1.5, 0.3]]).float()
        crops, frames = extract_crops(voxels, range_image, proposal, config.class_groups[0])
        restored = frames.to_scan_points(crops.points[..., :3])
        assert ops.compute_nearest_distances(restored[0], voxels[:, :3]).max() < 1e-4
        torch.testing.assert_close(frames.to_scan_boxes(frames.to_crop_boxes(proposal)), proposal)
        results.append(crops)
    first, second = results
    torch.testing.assert_close(first.sensor_positions, second.sensor_positions, atol=0.02, rtol=0)
    assert (first.visibility - second.visibility).abs().mean() < 0.05
    # Near the ground, the space on the sensor's side of the car is free and the other is occluded.
    assert first.visibility[0, [0, -1], 3, 1].tolist() == [1, -1]


def test_completion_halves_distance_from_true_surface(completer, drive):
    scan, street, errors = drive[0], Street(0, DRIVE_LENGTH), []
    for vehicle in completer(scan.points):
        instance = np.bincount(scan.instances[vehicle.indices]).argmax()
        if len(vehicle.indices) < 100 or instance == 0:
            continue
        truth = street.vehicles[instance - 1]
        scan_from_box = np.linalg.inv(scan.pose) @ make_yaw_pose(truth.box[6], truth.box[:3])
        surface = sample_outer_surface(truth.model, 512) * truth.box[3:6]
        surface, measured = transform_points(scan_from_box, surface), scan.points[vehicle.indices]
        clouds = measured, np.r_[measured, vehicle.generated]
        errors.append([ops.compute_nearest_distances(surface, cloud).mean() for cloud in clouds])
    assert len(errors) >= 8
    measured_error, completed_error = np.mean(errors, axis=0)
    assert completed_error < min(0.15, measured_error / 2)


def test_vehicle_indices_refer_to_input_and_are_disjoint(completer, drive):
    points = np.r_[np.full((1000, 3), np.nan), drive[0].points]
    vehicles = completer(points)
    assert vehicles
    indices = np.concatenate([vehicle.indices for vehicle in vehicles])
    assert len(set(indices)) == len(indices)
    scores = [vehicle.score for vehicle in vehicles]
    assert scores == sorted(scores, reverse=True)
    for vehicle in vehicles:
        assert completer.options.min_score <= vehicle.score <= 1
        assert 512 <= len(vehicle.generated) <= 2048
        for cloud in (points[vehicle.indices], vehicle.generated):
            assert len(ops.find_points_in_box(cloud, vehicle.box, 0.4)) == len(cloud)


def test_ego_vehicle_is_not_detected(drive):
    scan = drive[0]
    nearest_car = scan.points[scan.instances == np.bincount(scan.instances)[1:].argmax() + 1]
    centered_car = nearest_car - (*nearest_car[:, :2].mean(axis=0), 0)
    roof_edge = np.linspace((-2, -0.8, -0.9), (-2, 0.8, -0.5), 70)
    roof_edge += np.tile(np.eye(3)[:2] / 9, (35, 1))
    completer = Completer(min_range=0.0, min_score=0.0)
    for ego_points in (centered_car, roof_edge):
        vehicles = completer(np.r_[scan.points[scan.instances == 0], ego_points])
        assert vehicles
        assert min(np.hypot(*vehicle.box[:2]) for vehicle in vehicles) > 3


def test_accuracy_on_real_scans(completer, lidar_data):
    pytest.importorskip("pyarrow", exc_type=ImportError)
    data_sets = find_ground_truth(lidar_data, None)
    rows = {
        name: score_vehicles(completer, data_sets[name])[""]["usip"]
        for name in ("SemanticKITTI", "labelled boxes", "Argoverse 2")
    }
    assert rows["SemanticKITTI"]["cars"] == 108
    for row in rows.values():
        assert min(row["precision"], row["recall"]) > 0.85
        assert row["passed by rays"] < 0.04
    assert rows["labelled boxes"]["box IoU"] > 0.78
