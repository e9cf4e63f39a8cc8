"""Vehicle ground truth from several data sets and from simulation, in one format."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask
from usip_core.datasets.argoverse import ANNOTATIONS_FILE, read_sweeps
from usip_core.datasets.boxes import OTHER, VAN
from usip_core.datasets.kitti_odometry import read_lidar_poses
from usip_core.datasets.labeled_scans import LabeledScan, find_labeled_scans
from usip_core.errors import InputError
from usip_core.evaluation.config import THRESHOLDS
from usip_core.geometry import make_yaw_pose, transform_boxes, transform_points
from usip_core.io.formats.clouds import read_cloud, read_fields
from usip_core.labels import VEHICLE_LABELS
from usip_core.simulation.drives import DRIVE_LENGTH, simulate_random_drive
from usip_core.simulation.mesh_library import split_mesh_library
from usip_core.simulation.street import Street
from usip_core.simulation.surfaces import sample_outer_surface
from usip_core.simulation.world import WorldVehicle

# SemanticKITTI's class ids, and the range in meters beyond which it has no labels.
_PARKED_CAR_ID = 10
_CAR_IDS = (_PARKED_CAR_ID, 252)
_VEHICLE_IDS = (*_CAR_IDS, 13, 18, 20, 257, 258, 259)
_LABELED_RANGE = 50.0
_ARGOVERSE_VEHICLES = ("VEHICLE", "TRUCK", "BUS", "TRAILER")
_SIMULATED_STREET_COUNT = 12


class GroundTruthCar(NamedTuple):
    indices: Indices  # of its points in the scan
    track_id: str  # the same in every scan that shows this car
    box: Floats | None = None
    surface: Floats | None = None
    is_parked: bool = False


class GroundTruthScan(NamedTuple):
    points: Floats
    is_vehicle: Mask
    is_labeled: Mask  # whether a point lies in the annotated region
    cars: list[GroundTruthCar]
    frame_index: int = 0
    pose: Floats | None = None


class HeldOutCars:
    """The meshes that training excludes, as `library`, and the true surfaces of their cars."""

    def __init__(self, mesh_directory: Path) -> None:
        self.library = split_mesh_library(mesh_directory)[1]
        meshes = self.library.get("car", ())
        self._surfaces = {id(mesh): sample_outer_surface(mesh, 12_000) for mesh in meshes}

    def __contains__(self, vehicle: WorldVehicle) -> bool:
        return id(vehicle.model) in self._surfaces

    def locate_car(self, vehicle: WorldVehicle, pose: Floats) -> tuple[Floats, Floats]:
        """Return its (7,) box and (M, 3) surface in the frame of the 4x4 sensor `pose`."""
        box = transform_boxes(np.linalg.inv(pose), vehicle.box[None])[0]
        surface = self._surfaces[id(vehicle.model)] * box[3:6]
        surface[:, 2] += surface[:, :2] @ vehicle.slopes
        return box, transform_points(make_yaw_pose(box[6], box[:3]), surface)


def find_ground_truth(root: Path, meshes: Path | None) -> dict[str, Iterable[GroundTruthScan]]:
    """Return lazily read scans by data set name: all under `root`, and simulated with `meshes`."""
    sets: dict[str, Iterable[GroundTruthScan]] = {}
    if paths := sorted(root.glob("**/labels/*.label")):
        read_poses = functools.cache(read_lidar_poses)
        sets["SemanticKITTI"] = (_read_semantic_scan(p, read_poses(p.parents[1])) for p in paths)
    if scans := find_scans_with_boxes(root):
        sets["labelled boxes"] = map(_read_boxed_scan, scans)
    if logs := [path.parent for path in sorted(root.glob(f"**/{ANNOTATIONS_FILE}"))]:
        sets["Argoverse 2"] = _read_argoverse(logs, at_sensor=True)
        sets["Argoverse 2, vehicle frame"] = _read_argoverse(logs, at_sensor=False)
    if not sets:
        raise InputError(f"{root} holds no labeled scans; see docs/measurements/vehicles.md")
    return sets | ({"held-out meshes": _simulate_scans(meshes)} if meshes else {})


def find_scans_with_boxes(root: Path) -> list[LabeledScan]:
    """Return the scans of the evaluation split under `root` that have labeled boxes."""
    sequences = find_labeled_scans(root, "eval").values()
    return [scan for sequence in sequences for scan in sequence if scan.read_boxes]


def _read_semantic_scan(path: Path, poses: Floats | None) -> GroundTruthScan:
    sequence = path.parents[1]
    points = read_fields(sequence / "velodyne" / f"{path.stem}.bin").columns[:, :3]
    labels = np.fromfile(path, "<u4")
    if len(labels) != len(points):
        raise InputError(f"{path} has {len(labels)} labels for {len(points)} points")
    class_ids, cars = labels & 0xFFFF, []
    for label in np.unique(labels[np.isin(class_ids, _CAR_IDS)]):
        indices, is_parked = np.flatnonzero(labels == label), label & 0xFFFF == _PARKED_CAR_ID
        cars.append(GroundTruthCar(indices, f"{sequence} {label}", is_parked=is_parked))
    index = int(path.stem) if path.stem.isdigit() else 0
    pose = poses[index] if poses is not None and index < len(poses) else None
    is_labeled = (class_ids != 0) | (np.linalg.norm(points, axis=1) < _LABELED_RANGE)
    return GroundTruthScan(points, np.isin(class_ids, _VEHICLE_IDS), is_labeled, cars, index, pose)


def _read_boxed_scan(scan: LabeledScan) -> GroundTruthScan:
    assert scan.read_boxes
    truth, points = scan.read_boxes(), read_cloud(scan.file)
    is_car = truth.labels == "car"
    cars = _extract_cars(points, truth.boxes[is_car], truth.track_ids[is_car])
    is_vehicle = _is_in_boxes(points, truth.boxes[np.isin(truth.labels, (*VEHICLE_LABELS, VAN))])
    is_ignored = _is_in_boxes(points, truth.boxes[truth.labels == OTHER])
    is_labeled = truth.view.contains_points(points) & ~is_ignored
    return GroundTruthScan(points, is_vehicle, is_labeled, cars)


def _read_argoverse(logs: list[Path], at_sensor: bool) -> Iterator[GroundTruthScan]:
    for sweep in (sweep for log in logs for sweep in read_sweeps(log)):
        shift = make_yaw_pose(0, -sweep.sensor_position * at_sensor)
        points, boxes = transform_points(shift, sweep.points), transform_boxes(shift, sweep.boxes)
        rows = [any(word in name for word in _ARGOVERSE_VEHICLES) for name in sweep.categories]
        is_car, is_labeled = sweep.categories == "REGULAR_VEHICLE", np.ones(len(points), bool)
        cars = _extract_cars(points, boxes[is_car], sweep.track_ids[is_car])
        yield GroundTruthScan(points, _is_in_boxes(points, boxes[rows]), is_labeled, cars)


def _simulate_scans(mesh_directory: Path) -> Iterator[GroundTruthScan]:
    """Training uses neither these street seeds nor these meshes."""
    held_out = HeldOutCars(mesh_directory)
    for seed in range(_SIMULATED_STREET_COUNT):
        street = Street(seed, DRIVE_LENGTH, held_out.library)
        for scan in simulate_random_drive(street, seed):
            ids, is_labeled = scan.instances, np.ones(len(scan.points), bool)
            cars = [
                GroundTruthCar(np.flatnonzero(ids == i), "", *held_out.locate_car(car, scan.pose))
                for i, car in enumerate(street.vehicles, 1)
                if car in held_out
            ]
            yield GroundTruthScan(scan.points, ids > 0, is_labeled, cars)


def _extract_cars(points: Floats, boxes: Floats, track_ids: np.ndarray) -> list[GroundTruthCar]:
    cars = []
    for box, track_id in zip(boxes, track_ids, strict=True):
        indices = ops.find_points_in_box(points, box, THRESHOLDS.label_margin)
        min_z = box[2] - box[5] / 2 + THRESHOLDS.max_ground_height
        cars.append(GroundTruthCar(indices[points[indices, 2] > min_z], track_id, box))
    return cars


def _is_in_boxes(points: Floats, boxes: Floats) -> Mask:
    return ops.assign_points_to_boxes(points, boxes, THRESHOLDS.label_margin)[0] >= 0
