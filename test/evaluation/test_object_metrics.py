"""IoU, average precision, and the vehicle and tracking metrics, on worked examples."""

import numpy as np
import pytest
from staged_scans import simulate_staged_scan
from synthetic_objects import make_car_box, track_boxes

from usip_core import Vehicle, ops
from usip_core.datasets.boxes import LabeledBoxes, SectorView
from usip_core.evaluation.average_precision import (
    BoxDetections,
    compute_average_precision,
    score_boxes,
)
from usip_core.evaluation.iou import compute_3d_iou, compute_bev_iou
from usip_core.evaluation.tracks import TrackedScan, score_tracks
from usip_core.evaluation.vehicle_baselines import fit_box
from usip_core.evaluation.vehicle_ground_truth import GroundTruthCar, GroundTruthScan
from usip_core.evaluation.vehicles import score_vehicles
from usip_core.geometry import compute_box_corners, transform_boxes

BOX = np.array([3, 1, 0, 4, 2, 1, 0.0])


def test_iou_on_worked_examples():
    assert compute_bev_iou(BOX, BOX + [1, 0, 9, 0, 0, 0, 0]) == pytest.approx(6 / 10)
    assert compute_bev_iou(BOX, BOX + [0, 0, 0, 0, 0, 0, np.pi / 2]) == pytest.approx(4 / 12)
    assert compute_3d_iou(BOX, BOX + [1, 0, 0.5, 0, 0, 0, 0]) == pytest.approx(3 / 13)
    assert compute_3d_iou(BOX, BOX + [0, 0, 2, 0, 0, 0, 0]) == 0


def test_iou_matches_monte_carlo_estimate():
    rng = np.random.default_rng(0)
    points = rng.uniform(-4, 4, (200_000, 3)) * (1, 1, 0.5)
    for a, b in rng.uniform((-1, -1, -0.3, 2, 1, 1, -4), (1, 1, 0.3, 5, 3, 2, 4), (8, 2, 7)):
        in_a, in_b = (set(ops.find_points_in_box(points, box)) for box in (a, b))
        assert compute_3d_iou(a, b) == pytest.approx(len(in_a & in_b) / len(in_a | in_b), abs=0.015)


def test_average_precision_on_worked_example():
    scores, is_true = np.array([0.7, 0.9, 0.8]), np.array([True, True, False])
    assert compute_average_precision(scores, is_true, 4) == pytest.approx(25 + 25 * 2 / 3)


def test_duplicate_is_false_positive_and_ignored_boxes_are_not():
    boxes = BOX + np.outer([10, 20, 30, 70, 10.1, 40], np.eye(7)[0])
    labels, is_evaluated = np.array(["car", "van", "car", "car"]), np.array([1, 1, 0, 1], bool)
    truth = LabeledBoxes(labels, labels, boxes[[0, 1, 2, 5]], is_evaluated, SectorView())
    detections = BoxDetections(np.array(["car"] * 5), boxes[:5], np.array([0.9, 1, 1, 1, 0.8]))
    row = score_boxes([(detections, truth)], 0.5)["average precision"]["car"]
    assert row == {"AP 0.7": 50, "AP 0.5": 50, "recall": 50, "boxes": 2, "precision": 50}


def test_vehicle_metrics_on_worked_example():
    wall = np.float32([(20, y, z) for y in np.arange(-2, 2, 0.02) for z in np.arange(-1, 0, 0.02)])
    car = np.linspace((5, 5, -1), (5, 6, 0), 100, dtype=np.float32)
    points, box = np.r_[car, car + 9, wall], np.array([5, 5.5, -0.5, 2, 1, 1, 0])
    # One point is in the free space before the wall, and three are occluded by the car.
    generated = np.float32([(10, 0, -0.45), *[(5.5, 5.5, -0.9)] * 3])
    vehicles = [
        Vehicle(np.arange(100), generated, box, 0.95, compute_box_corners(box)),
        Vehicle(np.arange(200, 300), generated, box, 0.6, compute_box_corners(box)),
    ]
    cars = [
        GroundTruthCar(np.arange(100), "a", box),
        GroundTruthCar(np.arange(100, 200), "b", box + 9),
    ]
    truth = GroundTruthScan(points, np.arange(len(points)) < 200, np.ones(len(points), bool), cars)
    table = score_vehicles(lambda _: vehicles, [truth, truth])[""]
    expected = {"precision": 0.5, "recall": 0.5, "box IoU": 1, "inside": 0.75, "coverage m": 0}
    expected |= {"passed by rays": 0.25, "objects": 4, "cars": 4, "boxed": 2, "tracked": 2}
    assert table["usip"] == pytest.approx(expected, abs=1e-4)
    assert table["usip, score 0.9 to 1.0"]["precision"] == 1


@pytest.mark.parametrize("yaw", [0.0, 0.3, 1.2, -2.5])
def test_baseline_fits_box_to_two_visible_sides(yaw):
    scan, size = simulate_staged_scan([(9.0, 6.0, yaw)])
    box = fit_box(scan.points[scan.instances == 1])
    assert compute_bev_iou(np.r_[9, 6, 0, size, yaw], box) > 0.7


def test_mot_metrics_on_worked_example():
    world_boxes = np.array([make_car_box(20, 4), make_car_box(30, -4), make_car_box(9, 9)])
    results, scans = track_boxes(lambda _: world_boxes[:2], np.arange(4) / 10, speed=0), []
    for index, (tracks, pose) in enumerate(results):
        boxes = transform_boxes(np.linalg.inv(pose), world_boxes)
        track_ids = np.array(list("abc" if index < 2 else "bac"))
        labels, is_evaluated = np.array(["car"] * 3), np.ones(3, bool)
        truth = LabeledBoxes(labels, track_ids, boxes, is_evaluated, SectorView())
        scans.append(TrackedScan(tracks, truth, index / 10, None))
    row = score_tracks(scans)["tracks"]["car"]
    assert (row["missed"], row["false"], row["switches"], row["MOTA"]) == (4, 0, 2, 50)
