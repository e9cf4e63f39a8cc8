"""Maps from scans without poses."""

import json

import numpy as np
import pytest
from posed_scans import STREET_SENSOR, compute_map_from_world, get_street, simulate_street_scan

from usip_core import Scan, build_map, ops, read_cloud
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.mapping.map_file import read_map
from usip_core.mapping.pose_graph import PoseGraph, PoseGraphEdge, optimize_pose_graph
from usip_core.mapping.scan_records import decode_record
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.world import Label, Part, World

pytest.importorskip("gtsam")


def test_scans_without_poses_give_a_map_a_trajectory_a_cloud_and_an_image(usip, tmp_path):
    (tmp_path / "drive").mkdir()
    positions = 14 * (1 - np.cos(np.linspace(0, 2 * np.pi, 40)))
    clouds, true_poses = zip(*map(simulate_street_scan, positions), strict=True)
    for index, points in enumerate(clouds):
        np.save(tmp_path / f"drive/{index}.npy", points)
    map_path, tum_path = tmp_path / "site.map", tmp_path / "path.txt"
    output = usip("map", tmp_path / "drive", map_path, "--trajectory", tum_path, "--json")
    summary = json.loads(output)
    assert summary["loops"] >= 2
    assert summary["loop_error"] < 0.05
    assert summary["path_length"] == pytest.approx(56, abs=0.5)
    assert summary["keyframes"] <= 8

    read_tum = pytest.importorskip("evo.tools.file_interface").read_tum_trajectory_file
    trajectory, expected = read_tum(tum_path), compute_map_from_world(true_poses[0]) @ true_poses
    np.testing.assert_allclose(trajectory.timestamps, np.arange(40) / 10)
    np.testing.assert_allclose(trajectory.poses_se3, expected, atol=0.06)
    locate = "locate", tmp_path / "drive/9.npy", map_path, "--trajectory"
    usip(*locate, tmp_path / "query.txt")
    (query_pose,) = read_tum(tmp_path / "query.txt").poses_se3
    np.testing.assert_allclose(query_pose, expected[9], atol=0.15)
    assert "exists" in usip(*locate, tum_path, status=1)

    usip("convert", map_path, tmp_path / "site.pcd")
    points = transform_points(expected[20], clouds[20][::50])
    assert np.median(ops.compute_nearest_distances(points, read_cloud(tmp_path / "site.pcd"))) < 0.3
    usip("view", map_path, tmp_path / "site.png")
    assert (tmp_path / "site.png").stat().st_size > 30_000
    keypoint_map = read_map(map_path)
    assert len(keypoint_map.path) == 40
    recorded = [
        transform_points(r.pose, decode_record(r.arrays).points) for r in keypoint_map.records
    ]
    assert np.median(ops.compute_nearest_distances(points, np.concatenate(recorded))) < 0.1


def test_dynamic_objects_are_removed_from_the_map():
    (street, _), rng, scans = get_street(), np.random.default_rng(0), []
    for index in range(7):
        van = block(5, 1.8, 2).placed(street.sensor_pose(8 + 5 * index, 0)[:3, 3])
        scanner = Scanner(World([*street.parts, Part(van, Label.VEHICLE)]))
        points = scanner.scan(STREET_SENSOR, street.sensor_pose(2.2 * index, 1.8), rng).points
        scans.append(Scan(points, index * 10**8, ""))
    cloud = transform_points(street.sensor_pose(0, 0), build_map(scans).build_surface_cloud())
    x, y, z = cloud[(np.abs(cloud[:, 1]) < 1.2) & (cloud[:, 0] > 0) & (cloud[:, 0] < 30)].T
    heights = z - street.compute_ground_height(x, y)
    assert ((heights > 0.5) & (heights < 2.2)).sum() <= 3 < (heights < 0.2).sum() / 20


def test_false_loop_closure_is_an_outlier():
    step, covariance = make_yaw_pose(2 * np.pi / 20, (4, 0, 0)), np.diag([1e-3] * 3 + [1e-5] * 3)
    biased_step = step @ make_yaw_pose(0.002, (0.02, 0, 0.01))
    truth = np.array([np.linalg.matrix_power(step, i) for i in range(30)])
    drifted = np.array([np.linalg.matrix_power(biased_step, i) for i in range(30)])
    edges = [PoseGraphEdge(i, i + 1, biased_step, covariance) for i in range(29)]
    true_ends = [(i, i + 20) for i in range(6)]
    loops = [PoseGraphEdge(*ends, np.eye(4), covariance) for ends in [*true_ends, (7, 28)]]
    graph = PoseGraph(drifted, np.zeros((30, 3, 3)), np.zeros(30, bool), (*edges,), (*loops,))
    graph = optimize_pose_graph(graph, None)
    assert [(loop.first, loop.second) for loop in graph.loops] == true_ends
    assert np.abs(graph.poses - truth).max() < 0.4 * np.abs(drifted - truth).max()
