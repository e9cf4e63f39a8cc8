"""Object detection metrics: average precision, robustness and false positives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from usip_core.arrays import Floats, drop_invalid_returns
from usip_core.datasets.kitti_boxes import read_published_detections
from usip_core.datasets.labeled_scans import LabeledScan
from usip_core.evaluation.average_precision import BoxDetections, score_boxes, stack_detections
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.iou import compute_bev_iou
from usip_core.evaluation.tables import Table
from usip_core.geometry import make_yaw_pose, rotate_z, transform_boxes
from usip_core.io.formats.clouds import read_cloud
from usip_core.labels import VEHICLE_LABELS
from usip_core.objects.detector import DetectedObject, ObjectDetector
from usip_core.progress import show_progress
from usip_core.simulation.reflections import add_ground_reflections
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.warehouses import Warehouse

type _Detector = Callable[[Floats], Sequence[DetectedObject]]

_REFLECTED_FRACTION = 0.25


def score_detector(detector: ObjectDetector, scans: Sequence[LabeledScan]) -> dict[str, Table]:
    """Return the tables of `score_boxes`. AP also ranks boxes below the detector's min_score."""
    options = detector.options.replace_fields({"min_score": THRESHOLDS.min_ranked_score})
    samples = [
        (_detect_boxes(detector.with_options(options), read_cloud(scan.file)), scan.read_boxes())
        for scan in show_progress(scans, "detecting")
        if scan.read_boxes
    ]
    return score_boxes(samples, detector.options.min_score)


def score_published(directory: Path, scans: Sequence[LabeledScan]) -> dict[str, Table]:
    """Return the tables of `score_boxes` over all published boxes, whose scores have no scale."""
    samples = [
        (BoxDetections(*read_published_detections(directory, scan.file)), scan.read_boxes())
        for scan in scans
        if scan.read_boxes
    ]
    return score_boxes(samples, -np.inf)


def _detect_boxes(detector: _Detector, points: Floats) -> BoxDetections:
    objects = detector(points)
    return stack_detections(objects, [len(item.indices) for item in objects])


def score_robustness(detector: _Detector, scans: Iterable[Floats]) -> Table:
    """Return the percentage of objects that are redetected after each perturbation of a scan."""
    rng, min_iou = np.random.default_rng(0), THRESHOLDS.min_match_iou
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for points in map(drop_invalid_returns, scans):
        (labels, boxes, _, _), yaw = _detect_boxes(detector, points), rng.uniform(0, 2 * np.pi)
        is_vehicle, is_car = np.isin(labels, VEHICLE_LABELS), labels == "car"
        rotated = _detect_boxes(detector, rotate_z(points, np.array(yaw, "f4")))
        rotated_boxes = transform_boxes(make_yaw_pose(-yaw), rotated.boxes)
        wet_points = add_ground_reflections(points, boxes[is_car], _REFLECTED_FRACTION, rng)
        for name, rows, new_boxes in (
            ("vehicles, turned about z", is_vehicle, rotated_boxes),
            ("people, turned about z", ~is_vehicle, rotated_boxes),
            ("cars, on a wet road", is_car, _detect_boxes(detector, wet_points).boxes),
        ):
            outcomes[name] += [
                any(compute_bev_iou(box, new) >= min_iou for new in new_boxes)
                for box in boxes[rows]
            ]
    return {
        name: {"kept %": 100 * float(np.mean(is_redetected)), "objects": len(is_redetected)}
        for name, is_redetected in outcomes.items()
        if is_redetected
    }


def count_objects(detector: _Detector, scans: Iterable[Floats]) -> dict[str, float]:
    """Return the mean detection counts per scan: false positives, if the site has no objects."""
    masks = [np.isin(_detect_boxes(detector, points).labels, VEHICLE_LABELS) for points in scans]
    return {
        "vehicles a scan": float(np.mean([is_vehicle.sum() for is_vehicle in masks])),
        "people a scan": float(np.mean([(~is_vehicle).sum() for is_vehicle in masks])),
        "scans": len(masks),
    }


def simulate_warehouse_scans(count: int = 40) -> Iterator[Floats]:
    """Yield (N, 3) sensor-frame points of `count` warehouses, cycling through the named sensors."""
    for seed in range(count):
        sensor = list(SENSORS.values())[seed % len(SENSORS)]
        pose = make_yaw_pose(seed, (0, 0, sensor.height))
        yield Scanner(Warehouse(seed)).scan(sensor, pose, np.random.default_rng(seed)).points
