from collections import defaultdict

import numpy as np
import pytest
from staged_scans import simulate_staged_scan

from usip_core import ops, read_cloud
from usip_core.datasets.labeled_scans import find_labeled_scans
from usip_core.simulation.actors import make_mesh_actors
from usip_core.simulation.meshes import block
from usip_core.simulation.pasting import BackgroundScan, CompositeScan
from usip_core.simulation.sensors import Livox
from usip_core.simulation.world import Label, Part
from usip_core.training.object_sources import AnnotatedScan, extract_cutouts


def make_composite_scan(*parts):
    points = simulate_staged_scan([], parts)[0].points
    background = BackgroundScan(points, points[:, 2] + 1.73)
    return CompositeScan(background, np.random.default_rng(2), noise=0.0)


def test_actor_and_background_occlude_mutually():
    scan = make_composite_scan(Part(block(0.2, 6, 4).placed((8, 3, 0)), Label.BUILDING))
    bus = make_mesh_actors({}, 4, np.random.default_rng(0))["bus"][0]
    assert not scan.paste_actor(bus, np.array([8.0, 3]), 0, np.ones(3))
    pasted = scan.paste_actor(bus, np.array([16.0, 0]), np.pi / 2, np.ones(3))
    points = scan.compute_points()
    bus_points = points[ops.find_points_in_box(points, pasted.box, 0.05)]
    assert (bus_points[:, 2] > -1.4).sum() > 500
    assert bus_points[:, 1].max() < 0.05
    x, y, _ = points.T
    assert not ((x > 18) & (y < -0.02 * x) & (y > -0.1 * x)).any()


def test_actor_is_as_sparse_as_a_background_without_rings():
    rays = Livox(360, rays=20_000).directions()
    background = BackgroundScan(30 * rays, 30 * rays[:, 2] + 0.4, has_rings=False)
    scan = CompositeScan(background, np.random.default_rng(0))
    person = make_mesh_actors({}, 2, np.random.default_rng(0))["pedestrian"][0]
    assert scan.paste_actor(person, np.array([6.0, 0]), 0, np.ones(3))
    assert len(scan.compute_points()) <= len(rays)


def test_cutout_point_count_falls_with_range(lidar_data):
    cutouts = defaultdict(list)
    (real,) = find_labeled_scans(lidar_data, "train")["object_training_000008"]
    extract_cutouts([AnnotatedScan(read_cloud(real.file), real.read_boxes(), None)], cutouts)
    car, counts = cutouts["car"][0], []
    for range_factor in (1, 2):
        scan = make_composite_scan()
        pasted = scan.paste_actor(car, -range_factor * car.sensor[:2], 0, np.ones(3))
        points = scan.compute_points()
        counts.append(len(ops.find_points_in_box(points[points[:, 2] > -1.6], pasted.box, 0.15)))
    assert counts[0] == pytest.approx(len(car.points), rel=0.4)
    assert 2.5 < counts[0] / counts[1] < 6
