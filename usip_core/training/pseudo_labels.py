"""Pseudo-labels for real scans, from a teacher's augmented views and from temporal consistency."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, Indices, Mask, as_float32
from usip_core.geometry import make_yaw_pose, rotate_z, transform_boxes, transform_points
from usip_core.io.recordings.scans import Scan
from usip_core.objects.detector import ObjectDetector
from usip_core.runtime.weights import get_license_terms
from usip_core.training.config import PSEUDO_LABEL_THRESHOLDS as THRESHOLDS

_VIEWS = tuple(itertools.product((0.0, 2.3), (1, -1)))  # yaw in rad, and the sign of y
_VOXEL_SIZE = 0.5  # m, of the grid in which static clutter is identified


class PseudoLabels(NamedTuple):
    car_boxes: Floats  # (B, 7)
    is_exact: Mask  # (B,) whether the box is accurate enough to be a regression target
    may_be_vehicle: Mask  # (N,) points that may belong to a vehicle with no box
    may_be_person: Mask  # (N,)


def label_place(scans: Sequence[Floats], teacher: ObjectDetector) -> list[PseudoLabels]:
    """Return labels for each (N, 3) scan. In a drive, nearby labels propagate to distant views."""
    labels = [_label_scan(points, teacher) for points in scans]
    # The odometry's keypoints must not add non-commercial terms to a teacher that has none.
    terms = get_license_terms(teacher.weight_files["vehicles"], "vehicles")
    weights = "default" if "non-commercial" in terms else "simulated"
    is_long = len(scans) >= THRESHOLDS.min_drive_scan_count
    if not (poses := _estimate_poses(scans, weights) if is_long else []):
        return labels
    parked_boxes, clutter = _find_parked_cars(labels, poses), _find_clutter(scans, labels, poses)
    for index, (points, label, pose) in enumerate(zip(scans, labels, poses, strict=True)):
        boxes = transform_boxes(np.linalg.inv(pose), parked_boxes)
        missed = boxes[~(_compute_distances(boxes, label.car_boxes) < boxes[:, 3:4] / 2).any(1)]
        is_clutter = np.isin(_compute_voxel_keys(pose, points), clutter)
        labels[index] = label._replace(
            car_boxes=np.r_[label.car_boxes, missed],
            is_exact=np.r_[label.is_exact, np.zeros(len(missed), bool)],
            may_be_vehicle=label.may_be_vehicle & ~is_clutter,
        )
    return labels


def _label_scan(points: Floats, teacher: ObjectDetector) -> PseudoLabels:
    may_be_vehicle = _compute_ranges(points) > THRESHOLDS.max_teacher_range
    may_be_person, rows = np.zeros(len(points), bool), []
    for yaw, sign in _VIEWS:
        view = rotate_z(points[:, :3], np.array(yaw, "f4")) * as_float32(np.array([1, sign, 1]))
        for detection in teacher(view):
            box, is_car = detection.box * [1, sign, 1, 1, 1, 1, sign], detection.label == "car"
            box = transform_boxes(make_yaw_pose(-yaw), box[None])[0]
            is_vehicle = detection.label in teacher.config.class_groups[0].labels
            min_score = THRESHOLDS.min_ignore_score if is_car else THRESHOLDS.min_rare_ignore_score
            if detection.score > (min_score if is_vehicle else THRESHOLDS.min_person_ignore_score):
                mask = may_be_vehicle if is_vehicle else may_be_person
                mask[ops.find_points_in_box(points, box, 0.4)] = True
            rows += [[*box, detection.score]] * is_car
    return PseudoLabels(*_fuse_views(np.reshape(rows, (-1, 8))), may_be_vehicle, may_be_person)


def _fuse_views(detections: Floats) -> tuple[Floats, Mask]:
    """Return (B, 7) mean boxes and which are exact, from all views' (D, 8) boxes with scores."""
    mean_boxes, is_exact = [], []
    for cluster in _cluster_boxes(detections, THRESHOLDS.view_cluster_radius):
        if detections[cluster, 7].sum() > THRESHOLDS.min_mean_score * len(_VIEWS):
            boxes = detections[cluster, :7]
            is_aligned = np.cos(boxes[:, 6] - boxes[0, 6]).min() > THRESHOLDS.min_exact_yaw_cosine
            is_near = _compute_ranges(boxes).max() < THRESHOLDS.max_exact_range
            is_exact.append(is_aligned and is_near)
            mean_boxes.append(_average_boxes(boxes))
    return np.reshape(mean_boxes, (-1, 7)), np.array(is_exact, bool)


def _estimate_poses(scans: Sequence[Floats], weights: str) -> list[Floats]:
    """Return (4, 4) poses from odometry, or none if the scans are not consecutive."""
    from usip_core.pipeline import Pipeline

    pipeline, poses = Pipeline(odometry=True, weights=weights), []
    for index, points in enumerate(scans):
        (odometry,) = pipeline(Scan(points, index * NANOSECONDS_PER_SECOND // 3, ""))
        if odometry.state == "lost":
            return []
        poses.append(odometry.transform)
    return poses


def _find_parked_cars(labels: Sequence[PseudoLabels], poses: Sequence[Floats]) -> Floats:
    """Return (B, 7) world boxes of the cars that are stationary while the sensor moves."""
    scan_boxes = [label.car_boxes for label in labels]
    boxes, parked = np.concatenate(list(map(transform_boxes, poses, scan_boxes))), []
    viewpoints = np.repeat(np.array(poses)[:, :2, 3], list(map(len, scan_boxes)), axis=0)
    for cluster in _cluster_boxes(boxes, THRESHOLDS.parked_cluster_radius):
        has_baseline = np.ptp(viewpoints[cluster], axis=0).max() > THRESHOLDS.min_parked_baseline
        if has_baseline and len(cluster) >= THRESHOLDS.min_observation_count:
            parked.append(_average_boxes(boxes[cluster]))
    return np.reshape(parked, (-1, 7))


def _find_clutter(
    scans: Sequence[Floats], labels: Sequence[PseudoLabels], poses: Sequence[Floats]
) -> Indices:
    """Return the keys of voxels that several nearby scans show, rarely as part of a vehicle."""
    occupied, vehicle_like = [], []
    for points, label, pose in zip(scans, labels, poses, strict=True):
        is_near = _compute_ranges(points) < THRESHOLDS.max_exact_range
        keys = _compute_voxel_keys(pose, points[is_near])
        occupied.append(np.unique(keys))
        vehicle_like.append(np.unique(keys[label.may_be_vehicle[is_near]]))
    keys, counts = np.unique(np.concatenate(occupied), return_counts=True)
    votes = np.bincount(np.searchsorted(keys, np.concatenate(vehicle_like)), minlength=len(keys))
    is_clutter = votes < THRESHOLDS.max_clutter_vehicle_fraction * counts
    return keys[is_clutter & (counts >= THRESHOLDS.min_observation_count)]


def _cluster_boxes(boxes: Floats, radius: float) -> list[Indices]:
    """Return the indices of greedy clusters of box centers, largest first."""
    is_near, clusters = _compute_distances(boxes, boxes) < radius, []
    while is_near.any():
        clusters.append(np.flatnonzero(is_near[is_near.sum(axis=1).argmax()]))
        is_near[clusters[-1]] = is_near[:, clusters[-1]] = False
    return clusters


def _average_boxes(boxes: Floats) -> Floats:
    axis = np.angle(np.exp(2j * boxes[:, 6]).sum()) / 2
    return np.r_[boxes[:, :6].mean(axis=0), axis + np.pi * (np.cos(boxes[:, 6] - axis).sum() < 0)]


def _compute_distances(boxes: Floats, other_boxes: Floats) -> Floats:
    return np.linalg.norm(boxes[:, None, :2] - other_boxes[:, :2], axis=2)


def _compute_ranges(points: Floats) -> Floats:
    return np.hypot(points[:, 0], points[:, 1])


def _compute_voxel_keys(pose: Floats, points: Floats) -> Indices:
    voxels = np.floor(transform_points(pose, points[:, :3]) / _VOXEL_SIZE)
    return voxels.astype(np.int64) @ (1 << 40, 1 << 20, 1)
