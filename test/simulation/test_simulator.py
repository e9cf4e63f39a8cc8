import numpy as np
import pytest
import torch

from usip_core import ops, read_cloud
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.meshes import block, read_mesh_library
from usip_core.simulation.rescan import render_distant_view, render_view_pair
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, Sensor
from usip_core.simulation.street import Street
from usip_core.simulation.surfaces import sample_outer_surface
from usip_core.simulation.world import Label, Part, World


def scan_room(*extra_parts, noise=0.0):
    room = Part(block(10, 6, 4).placed((0, 0, -2)), Label.BUILDING)
    sensor, pose = Sensor((-40.0, 0.0, 3.0), 360, noise=noise), make_yaw_pose(0.7, (1, -0.5, 0.3))
    return Scanner(World([room, *extra_parts])).scan(sensor, pose, np.random.default_rng(0))


def test_custom_beam_pattern_hits_walls_exactly():
    scan = scan_room()
    world_points = transform_points(scan.pose, scan.points)
    assert len(world_points) == 3 * 360
    np.testing.assert_allclose((np.abs(world_points) / (5, 3, 2)).max(axis=1), 1, atol=1e-4)
    elevations = np.degrees(np.arcsin(scan.points[:, 2] / np.linalg.norm(scan.points, axis=1)))
    assert set(elevations.round(2)) == {-40, 0, 3}


def test_range_noise_has_configured_standard_deviation():
    exact, noisy = (np.linalg.norm(scan_room(noise=noise).points, axis=1) for noise in (0.0, 0.05))
    assert (noisy - exact).std() == pytest.approx(0.05, rel=0.1)


def test_transparent_faces_transmit_rays_and_dark_faces_drop_them():
    screen = block(0.1, 4, 3).placed((3, 0, -1.5))
    transparent = scan_room(Part(screen, Label.FENCE, transparency=1.0))
    np.testing.assert_allclose(transparent.points, scan_room().points, atol=1e-3)
    opaque = scan_room(Part(screen, Label.FENCE))
    dark = scan_room(Part(screen, Label.FENCE, darkness=1.0))
    assert len(opaque.points) - len(dark.points) == (opaque.labels == Label.FENCE).sum() > 50


def test_vehicle_points_lie_in_their_boxes():
    street, sensor = Street(5), SENSORS["hdl32"]
    scan = Scanner(street).scan(sensor, street.sensor_pose(9, 1.8), np.random.default_rng(0))
    assert scan.instances.any()
    assert ((scan.instances > 0) == (scan.labels == Label.VEHICLE)).all()
    assert street.vehicles
    for instance, vehicle in enumerate(street.vehicles, 1):
        points = transform_points(scan.pose, scan.points[scan.instances == instance])
        assert len(ops.find_points_in_box(points, vehicle.box, 0.08)) == len(points)


def test_seed_determines_street():
    first, repeated, other = (next(steady_drive(seed, SENSORS["vlp16"], 1)) for seed in (1, 1, 2))
    assert np.array_equal(first.points, repeated.points)
    assert not np.array_equal(first.points, other.points)


def test_exported_poses_follow_kitti_convention(drive, sequence):
    def to_matrix(values):
        return np.vstack([np.reshape(values, (3, 4)), [0, 0, 0, 1]])

    to_camera = to_matrix(np.loadtxt(sequence / "calib.txt", usecols=range(1, 13)))
    first, *_, last = map(to_matrix, np.loadtxt(sequence / "poses.txt"))
    np.testing.assert_allclose(first, np.eye(4), atol=1e-9)
    expected = np.linalg.inv(drive[0].pose) @ drive[-1].pose
    np.testing.assert_allclose(np.linalg.inv(to_camera) @ last @ to_camera, expected, atol=1e-6)
    assert np.array_equal(read_cloud(sequence / "velodyne/000003.bin"), drive[3].points)
    labels = np.fromfile(sequence / "labels/000003.label", "<u4")
    assert np.array_equal(labels >> 16, drive[3].instances)


def test_rendered_views_are_subsets_from_distinct_viewpoints(drive):
    scan = drive[0].points
    first, second = render_view_pair(torch.from_numpy(scan), 5.0, np.random.default_rng(0))
    assert np.linalg.norm(first[1] - second[1]) > 2
    for view, pose in (first, second):
        points = transform_points(pose, view.numpy())
        assert 1000 < len(points) < len(scan)
        np.testing.assert_allclose(points, scan[ops.find_nearest(points, scan)], atol=1e-4)


def test_distant_view_keeps_coordinates_and_loses_density():
    y, z = np.meshgrid(np.arange(-2, 2, 0.03), np.arange(-1.5, 0.3, 0.07))
    wall = np.c_[np.full(y.size, 10), y.ravel(), z.ravel()].astype("f4")
    view = render_distant_view(
        np.r_[wall, -wall], np.array([-20.0, 0, 0]), np.random.default_rng(0)
    )
    assert ops.compute_nearest_distances(view, wall).max() < 1e-4
    assert 5 < len(wall) / len(view) < 20


def test_outer_surface_covers_block_except_underside():
    surface = sample_outer_surface(block(4, 2, 1.5), 256)
    np.testing.assert_allclose(np.abs(surface).max(axis=1), 0.5, atol=1e-4)
    below_top = surface[surface[:, 2] < 0.49]
    assert np.abs(below_top[:, :2]).max(axis=1).min() >= 0.49


def test_street_uses_vehicles_from_mesh_library(shape_data):
    library = read_mesh_library(shape_data / "meshes")
    model_ids = {id(vehicle.model) for vehicle in Street(0, models=library).vehicles}
    assert len(model_ids & set(map(id, library["car"]))) > 3
