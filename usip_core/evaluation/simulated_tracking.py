"""Tracking on simulated drives past held-out parked cars and moving people."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from usip_core import Scan, Track, Tracker, ops, smooth_tracks
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.datasets.boxes import LabeledBoxes, SectorView
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.iou import compute_bev_iou
from usip_core.evaluation.tables import Table
from usip_core.evaluation.tracks import TrackedScan, score_tracks
from usip_core.evaluation.vehicle_ground_truth import HeldOutCars
from usip_core.geometry import transform_boxes
from usip_core.pipeline import Pipeline
from usip_core.progress import show_progress
from usip_core.simulation import figures
from usip_core.simulation.actors import MIN_PERSON_BOX_SIDE
from usip_core.simulation.meshes import merge
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.street import Street
from usip_core.simulation.world import Label, Part, World

_SCAN_COUNT = 36  # per drive, 1 m apart
_PERIOD = 0.1  # s
_PEOPLE = np.array(4 * ["pedestrian"] + 2 * ["cyclist"])
_SPEEDS = np.where(_PEOPLE == "pedestrian", 1.3, 4.5)  # m/s


def score_simulated_tracking(
    tracker: Tracker, meshes: Path, drive_count: int, is_smoothed: bool = False
) -> dict[str, Table]:
    """Return the passed cars' surface errors in cm, and the people's MOT metrics, by odometry."""
    held_out, scans, errors = HeldOutCars(meshes), [], []
    pipeline = Pipeline(tracker)
    for seed in show_progress(range(drive_count), "simulated drives"):
        street = Street(seed, float(_SCAN_COUNT), held_out.library)
        # A new frame ends all tracks at once, which one earlier stamp does not.
        for index, (points, pose, truth) in enumerate(_simulate_drive(street, seed)):
            stamp = round(index * _PERIOD * NANOSECONDS_PER_SECOND)
            (tracks,) = pipeline(Scan(points, stamp, f"drive_{seed}"))
            scans.append(TrackedScan(tracks, truth, index * _PERIOD, pose))
        for car in street.vehicles:
            x, y = car.box[:2]
            is_passed = min(x, _SCAN_COUNT - x) > THRESHOLDS.min_passed_distance
            if car in held_out and is_passed and abs(y) < THRESHOLDS.max_lateral_distance:
                errors.append(_measure_surface(*held_out.locate_car(car, pose), points, tracks))
    to_surface, from_surface = 100 * np.nanmean(np.reshape(errors, (-1, 2)), axis=0)
    row = {"to surface cm": to_surface, "from surface cm": from_surface, "cars": len(errors)}
    row["still tracked"] = int(np.isfinite(errors).all(axis=1).sum())
    if is_smoothed:
        pairs = zip(scans, smooth_tracks(scan.tracks for scan in scans), strict=True)
        scans = [scan._replace(tracks=smoothed) for scan, smoothed in pairs]
    return {"after a drive past": {"usip": row}, "simulated people": score_tracks(scans)["tracks"]}


def _measure_surface(
    box: Floats, surface: Floats, points: Floats, tracks: Sequence[Track]
) -> tuple[float, float]:
    """Return the mean distances to and from the true `surface`, or NaN if no track matches."""
    for track in tracks:
        if len(track.generated) and compute_bev_iou(track.box, box) > THRESHOLDS.min_passed_iou:
            completed = np.concatenate([points[track.indices], track.remembered, track.generated])
            to_surface = ops.compute_nearest_distances(track.generated, surface).mean()
            return to_surface, ops.compute_nearest_distances(surface[:3000], completed).mean()
    return np.nan, np.nan


def _simulate_drive(street: Street, seed: int) -> Iterator[tuple[Floats, Floats, LabeledBoxes]]:
    """People move along both lane edges. The street's static people have no box and are removed."""
    rng, sensor, view = np.random.default_rng(seed), SENSORS["hdl64"], SectorView()
    meshes = [
        figures.walker(rng)
        if label == "pedestrian"
        else merge([figures.make_bicycle(rng), figures.make_rider(rng, True)])
        for label in _PEOPLE
    ]
    sizes = np.array([mesh.size.clip(MIN_PERSON_BOX_SIDE) for mesh in meshes])
    track_ids = np.array([f"{seed} {index}" for index in range(len(meshes))])
    start_x, y = rng.permutation(len(meshes)) * 7.0 + 8, np.resize([1.55, -1.7], len(meshes))
    velocities, yaws = _SPEEDS * -np.sign(y), np.pi * (y > 0)
    scanner = Scanner(World([part for part in street.parts if part.label != Label.PERSON]))
    for index in range(_SCAN_COUNT):
        pose = street.sensor_pose(float(index), sensor.height)
        x = start_x + velocities * index * _PERIOD
        positions = np.c_[x, y, street.compute_ground_height(x, y)]
        placements = zip(meshes, positions, yaws, strict=True)
        people = World([Part(mesh.placed(xyz, yaw), Label.PERSON) for mesh, xyz, yaw in placements])
        # Shorten the rays that hit a person: rebuilding the whole world per scan would be slow.
        points = scanner.scan(sensor, pose, rng).points
        ranges = np.linalg.norm(points, axis=1)
        directions = points / ranges[:, None] @ pose[:3, :3].T
        hits = Scanner(people).measure_clearance(pose[:3, 3], directions)
        scales = np.minimum(ranges, hits + rng.normal(0, 0.015, len(hits))) / ranges
        points = points * scales[:, None].astype("f4")
        world_boxes = np.c_[positions + sizes * (0, 0, 0.5), sizes, yaws]
        boxes = transform_boxes(np.linalg.inv(pose), world_boxes)
        point_counts = ops.assign_points_to_boxes(points, boxes, 0.0)[1]
        is_evaluated = view.select_evaluated_boxes(boxes, point_counts)
        yield points, pose, LabeledBoxes(_PEOPLE, track_ids, boxes, is_evaluated, view)
