"""The choice between the street and local models, and the quality of their descriptors."""

import numpy as np
import pytest
import torch
from posed_scans import ARBITRARY_ROTATION, make_pair, simulate_depth_frames, simulate_room

from usip_core import Detector, ops
from usip_core.evaluation.repeatability import compute_repeatability
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.keypoints.config import LOCAL_PRESET, LocalConfig
from usip_core.keypoints.local_graph import build_local_graph
from usip_core.keypoints.local_network import LocalNetwork
from usip_core.runtime.weights import SHIPPED_WEIGHTS_DIRECTORY, load_for_inference
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.world import Label, Part, World


def test_street_descriptors_match_across_position_and_heading(drive, detector):
    descriptor_detector, rotation = Detector(descriptors=True), make_yaw_pose(2.0)
    source = descriptor_detector(drive[0].points)
    target = descriptor_detector(transform_points(rotation, drive[3].points))
    np.testing.assert_allclose(np.linalg.norm(source.descriptors, axis=1), 1, atol=1e-5)
    source_xyz = transform_points(drive[0].pose, source.xyz)
    target_xyz = transform_points(drive[3].pose @ rotation.T, target.xyz)
    is_repeated = ops.compute_nearest_distances(source_xyz, target_xyz) < 0.5
    matches = (source.descriptors @ target.descriptors.T).argmax(axis=1)
    errors = np.linalg.norm(target_xyz[matches] - source_xyz, axis=1)
    assert (errors[is_repeated] < 0.5).mean() > 0.7
    assert detector(drive[0].points).descriptors is None


def test_model_and_cell_follow_the_scene(detector, drive):
    room = simulate_room()[0][0]
    assert detector(drive[0].points).cell == 0
    assert 0.1 < detector(room).cell < 0.6
    assert 0.05 < detector(simulate_depth_frames()[0][0]).cell < 0.2
    assert detector(drive[0].points[::30]).cell > 0.4
    assert Detector(model="street")(room).cell == 0
    assert Detector(cell=0.4)(room).cell == 0.4
    weights_file = SHIPPED_WEIGHTS_DIRECTORY / "detector_default.safetensors"
    assert Detector(weights=weights_file)(room).cell == 0


def test_room_without_visible_ceiling_gets_the_local_model(detector):
    scanner = Scanner(World([Part(block(17, 15, 8), Label.BUILDING)]))
    scan = scanner.scan(SENSORS["vlp16"], make_yaw_pose(0, (2, 1, 1.1)), np.random.default_rng(0))
    assert detector(scan.points).cell


def test_local_network_is_rotation_equivariant():
    network, config = load_for_inference("default", "local", LocalConfig(), LocalNetwork)
    graph = build_local_graph(torch.from_numpy(simulate_room()[0][0] * 3), config)
    rotation = torch.tensor(ARBITRARY_ROTATION[:3, :3]).float()
    xyz, normals, attributes = graph.points.tensor_split([3, 6], dim=1)
    points = torch.cat([xyz @ rotation.T, normals @ rotation.T, attributes], 1)
    (_, keypoints, *_), descriptors = network(graph)
    rotated_graph = graph._replace(points=points, nodes=graph.nodes @ rotation.T)
    (_, rotated_keypoints, *_), rotated_descriptors = network(rotated_graph)
    np.testing.assert_allclose(rotated_keypoints.xyz, keypoints.xyz @ rotation.T, atol=5e-3)
    np.testing.assert_allclose(rotated_descriptors, descriptors, atol=5e-3)


@pytest.mark.parametrize("simulate_scans", [simulate_room, simulate_depth_frames])
def test_indoor_keypoints_repeat_and_lie_on_surfaces(detector, simulate_scans):
    source, target, truth = make_pair(simulate_scans())
    target_xyz = detector(target).xyz
    source_xyz = detector(transform_points(ARBITRARY_ROTATION, source)).xyz
    aligned = transform_points(truth @ ARBITRARY_ROTATION.T, source_xyz)
    assert compute_repeatability(target_xyz, aligned, 64, 0.1) > 25
    assert np.median(ops.compute_nearest_distances(target_xyz, target)) < 0.05


@pytest.mark.parametrize("sensor", ["hdl64", "vlp16"])
def test_featureless_floor_has_no_local_keypoints(sensor):
    scanner = Scanner(World([Part(block(300, 300, 0.1), Label.BUILDING)]))
    scan = scanner.scan(SENSORS[sensor], make_yaw_pose(0, (0, 0, 1.5)), np.random.default_rng(0))
    assert len(Detector(model="local")(scan.points)) == 0


def test_detection_cell_follows_the_weights_file():
    cells = [0.05, 0.2, 0.8]
    assert list(map(LOCAL_PRESET.select_detection_cell, cells)) == pytest.approx([0.07, 0.2, 0.4])
    assert list(map(LocalConfig().select_detection_cell, cells)) == pytest.approx(
        [0.05, 0.15, 0.56]
    )
