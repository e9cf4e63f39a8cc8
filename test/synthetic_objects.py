"""Synthetic inputs for object tests: a scan with every label, and tracks of noisy boxes."""

import functools

import numpy as np
from staged_scans import simulate_staged_scan

from usip_core import DetectedObject
from usip_core.geometry import compute_box_corners, make_yaw_pose, transform_boxes
from usip_core.labels import VEHICLE_LABELS
from usip_core.preprocessing.config import RangeOptions
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.simulation import figures
from usip_core.simulation.cars import find_window_faces
from usip_core.simulation.heavy_vehicles import make_bus, make_truck
from usip_core.simulation.meshes import merge
from usip_core.simulation.world import Label, Part
from usip_core.tracking.config import TrackerOptions
from usip_core.tracking.track_set import TrackSet

EMPTY_SCAN = PreprocessedScan(np.zeros((0, 3)), SensorFrame(), RangeOptions())
POSITIONS = {
    "car": (12, 5),
    "truck": (-14, 9),
    "bus": (-6, -14),
    "pedestrian": (9, -3),
    "cyclist": (2, 10),
}


@functools.cache
def simulate_all_labels():
    """Return the (N, 3) points of a scan with one object per label, at POSITIONS."""
    rng, parts = np.random.default_rng(7), []
    meshes = {
        "truck": make_truck(rng),
        "bus": make_bus(rng),
        "pedestrian": figures.walker(rng),
        "cyclist": merge([figures.make_bicycle(rng), figures.make_rider(rng, True)]),
    }
    for label, mesh in meshes.items():
        glass = [0.8 * find_window_faces(mesh, label)] if label in VEHICLE_LABELS else []
        parts.append(Part(mesh.placed((*POSITIONS[label], 0), 0.2), Label.OTHER, *glass))
    return simulate_staged_scan([(*POSITIONS["car"], 0.2)], parts)[0].points


def make_car_box(x, y, yaw=0.0):
    return np.array([x, y, -1, 4, 1.7, 1.5, yaw])


def make_detection(box, score=0.9, label="car"):
    return DetectedObject(np.arange(300), [], box, score, compute_box_corners(box), label)


def track_boxes(get_boxes, times, get_score=lambda _: 0.9, speed=8.0):
    """Return (tracks, sensor pose) per time, for world boxes seen with noise by a moving sensor."""
    track_set, rng, results = TrackSet(TrackerOptions()), np.random.default_rng(0), []
    for time in times:
        pose = make_yaw_pose(0.1 * time, (speed * time, 0, 0))
        boxes = transform_boxes(np.linalg.inv(pose), np.reshape(get_boxes(time), (-1, 7)))
        boxes += rng.normal(0, (0.1, 0.05, 0.03, 0.25, 0.05, 0.05, 0.02), boxes.shape)
        detections = [make_detection(box, get_score(time)) for box in boxes]
        tracks = track_set.process_detections(EMPTY_SCAN, detections, round(time * 1e9), pose)
        results.append((tracks, pose))
    return results
