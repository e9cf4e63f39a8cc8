"""The scans that actors are pasted into, each with its annotations and its unlabeled regions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.datasets.boxes import KNOWN_LABELS, OTHER, TRAINING_LABELS, LabeledBoxes
from usip_core.geometry import make_yaw_pose, rotate_z, transform_boxes
from usip_core.objects.detector import ObjectDetector
from usip_core.preprocessing.preprocessed_scan import make_level_cloud
from usip_core.simulation.actors import NO_LABEL, Cutout
from usip_core.simulation.drives import DRIVE_LENGTH
from usip_core.simulation.floor_plans import BuildingFloor
from usip_core.simulation.mesh_library import MeshLibrary
from usip_core.simulation.meshes import Mesh
from usip_core.simulation.pasting import (
    GRID_RADIUS,
    BackgroundScan,
    compute_cell_indices,
    estimate_resolution,
)
from usip_core.simulation.rescan import render_view
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import Livox, Sensor, sample_any_lidar, sample_robot_lidar
from usip_core.simulation.street import Street
from usip_core.simulation.walks import select_open_position
from usip_core.simulation.world import Label
from usip_core.training.config import OBJECT_THRESHOLDS, PSEUDO_LABEL_THRESHOLDS
from usip_core.training.pseudo_labels import PseudoLabels

_SCANS_PER_WORLD = 3
_GROUP_LABELS = ("car", "pedestrian")  # the most common class of each class group
_SECTOR_MARGIN = 0.25  # rad of context beside a labeled sector
_MAX_CUTOUTS_PER_TRACK = 10
_MAX_CUTOUTS_PER_PLACE = 150  # of one class, since some tables give each box its own track
# m; a false positive keeps what lies just above it, such as the rest of a post.
_FALSE_BOX_GROWTH = (0, 0, 0.3, 0.1, 0.1, 0.6, 0)
_ROBOT_PROBABILITIES = (0.2, 0.6)  # of a small robot's sensor and mount: outdoors, indoors
_ROBOT_HEIGHTS = (0.25, 1.0)  # m
_KITTI_SENSOR_HEIGHT = 1.73  # m


class AnnotatedObject(NamedTuple):
    box: Floats  # (7,)
    label: str
    is_exact: bool = True  # False for a loose box and for a distant pseudo-label
    slopes: Floats = np.zeros(2)
    model: Mesh | None = None


class AnnotatedScan(NamedTuple):
    """A real scan with all that is known about its objects."""

    points: Floats  # (N, 3) in the level frame
    labels: LabeledBoxes | None
    pseudo_labels: PseudoLabels | None  # None if `labels` cover every class and direction
    false_boxes: Floats = np.zeros((0, 7))  # (F, 7) the teacher's false positives


class SourceScan(NamedTuple):
    background: BackgroundScan
    annotations: list[AnnotatedObject]
    unlabeled_cells: list[Indices]  # grid cells that may hold a vehicle, and a person, with no box
    is_real: bool
    is_indoors: bool = False
    half_angle: float = np.pi  # rad; actors are pasted within this angle of the x axis
    is_robot: bool = False  # the sensor is low, and people come close to it


def _make_source(
    points: Floats,
    objects: list[AnnotatedObject],
    is_real: bool,
    unlabeled: Sequence[Mask] = (),
    has_rings: bool = True,
) -> SourceScan:
    cloud = make_level_cloud(torch.from_numpy(as_float32(points)), 0.3, GRID_RADIUS)
    xyz, heights, rows = (field.numpy() for field in cloud)
    masks = unlabeled or 2 * [np.zeros(len(points), bool)]
    cells = [np.unique(compute_cell_indices(xyz[mask[rows]])) for mask in masks]
    return SourceScan(BackgroundScan(xyz, heights, has_rings), objects, cells, is_real)


def simulate_street_sources(seed: int, library: MeshLibrary) -> Iterator[SourceScan]:
    """Yield three scans of the street of `seed`. Its people have no boxes and are unlabeled."""
    street, rng = Street(seed, DRIVE_LENGTH, library), np.random.default_rng(seed)
    scanner = Scanner(street)
    for x in rng.uniform(0, DRIVE_LENGTH, _SCANS_PER_WORLD):
        sensor: Sensor | Livox = (car_sensor := sample_any_lidar(rng, is_indoors=False))
        height = car_sensor.height
        if is_robot := rng.random() < _ROBOT_PROBABILITIES[0]:
            sensor, height = sample_robot_lidar(rng), rng.uniform(*_ROBOT_HEIGHTS)
        scan = scanner.scan(sensor, street.sensor_pose(x, height), rng)
        objects, is_person = [], scan.labels == Label.PERSON
        for vehicle in street.vehicles:
            box = transform_boxes(np.linalg.inv(scan.pose), vehicle.box[None])[0]
            objects.append(AnnotatedObject(box, vehicle.label, True, vehicle.slopes, vehicle.model))
        unlabeled = np.zeros_like(is_person), is_person
        source = _make_source(scan.points, objects, False, unlabeled, isinstance(sensor, Sensor))
        yield source._replace(half_angle=_get_half_angle(sensor), is_robot=is_robot)


def simulate_floor_sources(seed: int) -> Iterator[SourceScan]:
    """Yield up to three scans of the building floor of `seed`, which has no objects."""
    rng = np.random.default_rng(seed)
    floor = BuildingFloor(seed, is_hall=rng.random() < 0.65, is_unoccupied=True)
    scanner = Scanner(floor)
    for _ in range(_SCANS_PER_WORLD):
        is_robot = rng.random() < _ROBOT_PROBABILITIES[1]
        low, high = _ROBOT_HEIGHTS if is_robot else (0.8, 2.0)
        candidates = rng.uniform((-0.45, -0.45, low), (0.45, 0.45, high), (3, 3))
        position = select_open_position(scanner, candidates * (*floor.size[:2], 1))
        sensor = sample_robot_lidar(rng) if is_robot else sample_any_lidar(rng, True)
        points = scanner.scan(sensor, make_yaw_pose(0, position), rng).points
        if np.median(np.linalg.norm(points, axis=1)) > OBJECT_THRESHOLDS.min_median_range:
            source = _make_source(points, [], False, has_rings=isinstance(sensor, Sensor))
            yield source._replace(
                is_indoors=True, half_angle=_get_half_angle(sensor), is_robot=is_robot
            )


def _get_half_angle(sensor: Sensor | Livox) -> float:
    return float(np.radians(sensor.field / 2)) if isinstance(sensor, Livox) else np.pi


def needs_pseudo_labels(labels: LabeledBoxes | None) -> bool:
    """Return whether a scan with these `labels` may show a vehicle or a person with no box."""
    if labels is None or labels.view.half_angle < np.pi:
        return True
    return not all(map(labels.is_complete, _GROUP_LABELS))


def make_surround_source(scan: AnnotatedScan) -> SourceScan:
    """Return the whole scan, with pseudo-labels wherever its labels do not apply."""
    objects, masks = _merge_labels(scan)
    return _make_source(scan.points, objects, True, masks)


def make_sector_source(scan: AnnotatedScan) -> SourceScan:
    """Return the scan's labeled sector, centered on the x axis, so that most of it has labels."""
    assert scan.labels
    view, (objects, masks) = scan.labels.view, _merge_labels(scan)
    if not KNOWN_LABELS.issuperset(scan.labels.complete_labels or scan.labels.labels):
        masks = [mask | ~view.contains_points(scan.points) for mask in masks]
    points, rotation = (
        rotate_z(scan.points, np.array(-view.heading, "f4")),
        make_yaw_pose(-view.heading),
    )
    rows = np.abs(np.arctan2(points[:, 1], points[:, 0])) < view.half_angle + _SECTOR_MARGIN
    objects = [item._replace(box=transform_boxes(rotation, item.box[None])[0]) for item in objects]
    source = _make_source(points[rows], objects, True, [mask[rows] for mask in masks])
    return source._replace(half_angle=min(1.1 * view.half_angle, np.pi))


def _merge_labels(scan: AnnotatedScan) -> tuple[list[AnnotatedObject], list[Mask]]:
    """Return the objects, and per class group an (N,) mask of the points that are no negatives."""
    points, labels, pseudo_labels, _ = scan
    objects, is_ignored = [], np.zeros(len(points), bool)
    is_unlabeled = [~is_ignored, ~is_ignored]
    if labels:
        objects, ignored_boxes = _to_annotations(labels), labels.boxes[labels.labels == OTHER]
        is_ignored = ops.assign_points_to_boxes(points, ignored_boxes, 0.3)[0] >= 0
        is_outside = ~labels.view.contains_points(points)
        is_unlabeled = [is_outside | (not labels.is_complete(name)) for name in _GROUP_LABELS]
    if pseudo_labels is None:
        return objects, [mask | is_ignored for mask in is_unlabeled]
    car_boxes, is_exact, may_be_vehicle, may_be_person = pseudo_labels
    # The teacher misses many people, and there are few except where one is labeled.
    may_be_person = may_be_person | any(item.label == "pedestrian" for item in objects)
    is_free = is_unlabeled[0] & ~is_ignored
    for box, is_exact_box in zip(car_boxes, is_exact.tolist(), strict=True):
        mask = is_free[ops.find_points_in_box(points, box, 0.1)]
        is_new = all(
            np.hypot(*(item.box - box)[:2]) > max(box[3], item.box[3]) / 2 for item in objects
        )
        if is_new and mask.sum() > PSEUDO_LABEL_THRESHOLDS.min_unlabeled_fraction * len(mask):
            objects.append(AnnotatedObject(box, "car", is_exact_box))
    masks = is_unlabeled[0] & may_be_vehicle, is_unlabeled[1] & may_be_person
    return objects, [mask | is_ignored for mask in masks]


def make_downscaled_source(points: Floats, rng: np.random.Generator) -> SourceScan:
    """Return a scan at under half scale: hedges and walls stay realistic, but no object does."""
    scale = rng.uniform(0.38, 0.52)
    points = as_float32(scale * points + rng.normal(0, 0.012, points.shape))
    position = np.r_[rng.normal(0, 1.5, 2), _KITTI_SENSOR_HEIGHT * (1 - scale) + rng.normal(0, 0.1)]
    return _make_source(render_view(torch.from_numpy(points), position, rng)[0].numpy(), [], True)


def make_negative_source(points: Floats, rng: np.random.Generator) -> SourceScan:
    """Return a level scan with no road users, randomly enlarged to vary its furniture's sizes."""
    source = _make_source(points * rng.uniform(1.0, 1.7), [], True)
    is_indoors = source.background.max_range < OBJECT_THRESHOLDS.max_indoor_range
    return source._replace(is_indoors=is_indoors)


def extract_cutouts(
    scans: Sequence[AnnotatedScan], cutouts: defaultdict[str, list[Cutout]]
) -> None:
    """Add a few views of each object in one place to `cutouts` by label, and false positives."""
    counts: Counter[object] = Counter()
    for index in np.random.default_rng(0).permutation(len(scans)):
        cloud, labels, _, false_boxes = scans[index]
        if labels is None or labels.is_loose:
            continue
        resolution, rows = (
            estimate_resolution(cloud),
            labels.is_evaluated & (labels.labels != OTHER),
        )
        items = [
            *zip(
                labels.labels[rows].tolist(),
                labels.track_ids[rows],
                labels.boxes[rows],
                strict=True,
            )
        ]
        for label, track_id, box in items + [(NO_LABEL, index, box) for box in false_boxes]:
            key = label, track_id
            if counts[key] >= _MAX_CUTOUTS_PER_TRACK or counts[label] >= _MAX_CUTOUTS_PER_PLACE:
                continue
            base = as_float32(box[:3] - (0, 0, box[5] / 2))
            points = cloud[ops.find_points_in_box(cloud, box, 0.1)]
            points = rotate_z(points - base, -box[6:].astype(np.float32))
            points = points[points[:, 2] > OBJECT_THRESHOLDS.min_cutout_height]
            if len(points) >= OBJECT_THRESHOLDS.min_cutout_point_count:
                counts.update([key, label])
                label, sensor = TRAINING_LABELS.get(label, label), rotate_z(-base, -box[6])
                cutouts[label].append(Cutout(label, box[3:6], points, sensor, resolution))


def find_false_boxes(
    points: Floats, labels: LabeledBoxes | None, teacher: ObjectDetector
) -> Floats:
    """Return (F, 7) boxes around what `teacher` detects in (N, 3) `points` against `labels`."""
    if labels is None or labels.is_loose:
        return np.zeros((0, 7))
    margin, boxes = OBJECT_THRESHOLDS.min_false_positive_distance, []
    is_labeled = ops.assign_points_to_boxes(points, labels.boxes, margin)[0] >= 0
    for item in teacher(points):
        is_in_view = labels.view.contains_points(points[item.indices]).all()
        if is_in_view and labels.is_complete(item.label) and not is_labeled[item.indices].any():
            boxes.append(item.box + _FALSE_BOX_GROWTH)
    return np.reshape(boxes, (-1, 7))


def _to_annotations(labels: LabeledBoxes) -> list[AnnotatedObject]:
    return [
        AnnotatedObject(box, TRAINING_LABELS.get(name, name), not labels.is_loose)
        for box, name in zip(labels.boxes, labels.labels.tolist(), strict=True)
        if name != OTHER
    ]
