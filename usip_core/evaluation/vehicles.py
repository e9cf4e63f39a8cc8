"""Vehicle completion metrics, as defined in docs/measurements/vehicles.md."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.evaluation import vehicle_baselines as baselines
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.iou import compute_bev_iou
from usip_core.evaluation.tables import Table
from usip_core.evaluation.vehicle_ground_truth import GroundTruthCar, GroundTruthScan
from usip_core.geometry import make_yaw_pose, transform_boxes, transform_points
from usip_core.objects.config import THRESHOLDS as DETECTION_THRESHOLDS
from usip_core.objects.detector import Vehicle

type _Completer = Callable[[Floats], Sequence[Vehicle]]

_RANGE_BINS = (0, 10, 20, 30, 50)  # m
_SCORE_BINS = (0.5, 0.7, 0.9, 1.0)
_MAX_TRACK_POINT_COUNT = 5000


class _Sample(NamedTuple):
    """The value of one metric for one detection or car."""

    method: str
    metric: str
    value: float
    distance: float
    score: float = 0.0


class _RayIndex:
    """Finds a scan's individual rays, independently of the range image that the model uses."""

    def __init__(self, points: Floats) -> None:
        ranges = np.linalg.norm(points, axis=1)
        is_valid = np.isfinite(ranges) & (ranges > 0)
        self._ranges = ranges[is_valid]
        self._tree = cKDTree(points[is_valid] / self._ranges[:, None], balanced_tree=False)

    def compute_free_space_fraction(self, points: Floats) -> float:
        ranges = np.linalg.norm(points, axis=1)
        angles, rays = self._tree.query(points / ranges[:, None])
        is_passed = self._ranges[rays] > ranges + THRESHOLDS.min_ray_overshoot
        return float((is_passed & (angles * ranges < THRESHOLDS.ray_radius)).mean())


class _MetricAccumulator:
    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        # Measured and completed points by track id, in the frame of the labeled box.
        self._views: dict[str, list[Floats]] = defaultdict(list)
        self._completions: dict[str, list[tuple[str, float, Floats]]] = defaultdict(list)
        self._parked_boxes: dict[tuple[str, int], Floats] = {}  # by track id and frame index

    def add_scan(self, truth: GroundTruthScan, results: dict[str, Sequence[Vehicle]]) -> None:
        rays = _RayIndex(truth.points)
        cars = [car for car in truth.cars if len(car.indices) >= THRESHOLDS.min_car_point_count]
        for method, vehicles in results.items():
            vehicle_indices = np.full(len(truth.points), -1)
            for index, vehicle in enumerate(vehicles):
                vehicle_indices[vehicle.indices] = index
                if (is_true := _is_true_positive(truth, vehicle)) is not None:
                    bin_values = np.hypot(*vehicle.box[:2]), vehicle.score
                    self._samples.append(_Sample(method, "precision", is_true, *bin_values))
            for car in cars:
                votes = vehicle_indices[car.indices][vehicle_indices[car.indices] >= 0]
                is_detected = 2 * len(votes) > len(car.indices)
                match = vehicles[int(np.bincount(votes).argmax())] if is_detected else None
                self._add_car(method, car, match, truth, rays)
        for car in truth.cars:
            if car.box is not None and car.track_id:
                self._views[car.track_id].append(_to_box_frame(truth.points[car.indices], car.box))

    def _add_car(
        self,
        method: str,
        car: GroundTruthCar,
        match: Vehicle | None,
        truth: GroundTruthScan,
        rays: _RayIndex,
    ) -> None:
        distance = np.hypot(*truth.points[car.indices, :2].mean(axis=0))
        if distance <= THRESHOLDS.max_recall_range:
            self._samples.append(_Sample(method, "recall", match is not None, distance))
        if match is None:
            return
        completed = np.r_[truth.points[match.indices], match.generated]
        metrics = _compute_shape_metrics(car, match, completed, rays)
        self._samples += [_Sample(method, *metric, distance) for metric in metrics]
        if car.box is not None and car.track_id:
            completion = method, distance, _to_box_frame(completed, car.box)
            self._completions[car.track_id].append(completion)
        if method == "usip" and car.is_parked and truth.pose is not None:
            world_box = transform_boxes(truth.pose, match.box[None])[0]
            self._parked_boxes[car.track_id, truth.frame_index] = world_box

    def build_tables(self) -> dict[str, Table]:
        rows = defaultdict(list)
        for sample in itertools.chain(self._samples, self._compute_coverage()):
            rows[sample.method].append(sample)
        samples = rows.get("usip", [])
        for near, far in itertools.pairwise(_RANGE_BINS):
            rows[f"usip, {near} to {far} m"] = [s for s in samples if near <= s.distance < far]
        for low, high in itertools.pairwise(_SCORE_BINS):
            rows[f"usip, score {low} to {high}"] = [s for s in samples if low < s.score <= high]
        tables = {"": {name: _average_samples(group) for name, group in rows.items() if group}}
        jitter = self._compute_jitter()
        return tables | ({"jitter of parked cars": jitter} if jitter else {})

    def _compute_coverage(self) -> Iterator[_Sample]:
        for track_id, completions in self._completions.items():
            if len(self._views[track_id]) > 1:
                points = np.concatenate(self._views[track_id])
                points = points[:: len(points) // _MAX_TRACK_POINT_COUNT + 1]
                for method, distance, completed in completions:
                    coverage = ops.compute_nearest_distances(points, completed).mean()
                    yield _Sample(method, "coverage m", coverage, distance)

    def _compute_jitter(self) -> Table:
        boxes = self._parked_boxes
        steps = np.abs([boxes[k, i + 1] - boxes[k, i] for k, i in boxes if (k, i + 1) in boxes])
        if not len(steps):
            return {}
        changes = {
            "centre m": np.hypot(steps[:, 0], steps[:, 1]),
            "length m": steps[:, 3],
            "width m": steps[:, 4],
            "axis degrees": np.degrees(np.abs((steps[:, 6] + np.pi / 2) % np.pi - np.pi / 2)),
        }
        return {
            row: {name: float(np.quantile(values, quantile)) for name, values in changes.items()}
            | {"steps": len(steps)}
            for row, quantile in (("median", 0.5), ("90th percentile", 0.9))
        }


def _compute_shape_metrics(
    car: GroundTruthCar, match: Vehicle, completed: Floats, rays: _RayIndex
) -> Iterator[tuple[str, float]]:
    generated = match.generated
    beltline_z = match.box[2] + (DETECTION_THRESHOLDS.beltline_fraction - 0.5) * match.box[5]
    if len(opaque_points := generated[generated[:, 2] < beltline_z]):
        yield "passed by rays", rays.compute_free_space_fraction(opaque_points)
    if car.box is not None:
        yield "box IoU", compute_bev_iou(car.box, match.box)
        if len(generated):
            footprint = np.r_[car.box[:5], np.inf, car.box[6]]
            inside = ops.find_points_in_box(generated, footprint, THRESHOLDS.inside_margin)
            yield "inside", len(inside) / len(generated)
    if car.surface is not None:
        yield "from surface m", ops.compute_nearest_distances(car.surface[:3000], completed).mean()
        if len(generated):
            yield "to surface m", ops.compute_nearest_distances(generated, car.surface).mean()


def _to_box_frame(points: Floats, box: Floats) -> Floats:
    return transform_points(np.linalg.inv(make_yaw_pose(box[6], box[:3])), points)


def _average_samples(samples: list[_Sample]) -> dict[str, float]:
    """Return the mean of each metric, and the sample counts."""
    values = defaultdict(list)
    for sample in samples:
        values[sample.metric].append(sample.value)
    counts = {"objects": "precision", "cars": "recall", "boxed": "box IoU", "tracked": "coverage m"}
    means: dict[str, float] = {name: float(np.mean(group)) for name, group in values.items()}
    return means | {count: len(values[name]) for count, name in counts.items() if name in values}


def score_vehicles(
    completer: _Completer, scans: Iterable[GroundTruthScan], with_baselines: bool = False
) -> dict[str, Table]:
    """Return the metrics by method, range and score under "", and other tables by title."""
    accumulator = _MetricAccumulator()
    for truth in scans:
        points, vehicles = truth.points, completer(truth.points)
        results = {"usip": vehicles}
        if with_baselines:
            results |= {
                "measured alone": [baselines.keep_measured_points(points, v) for v in vehicles],
                "mirrored": [baselines.complete_by_mirroring(points, v) for v in vehicles],
                "mean car": [baselines.complete_with_mean_car(points, v) for v in vehicles],
                "geometry alone": baselines.detect_by_clustering(points),
            }
        accumulator.add_scan(truth, results)
    return accumulator.build_tables()


def select_example_vehicles(
    completer: _Completer, scans: Iterable[GroundTruthScan]
) -> dict[str, tuple[Floats, Floats]]:
    """Return measured and generated points by title: 3 cars by IoU rank, and 1 false positive."""
    cars, false_positives, examples = [], [], {}
    for truth in scans:
        boxes = [car.box for car in truth.cars if car.box is not None]
        for vehicle in completer(truth.points):
            clouds = truth.points[vehicle.indices], vehicle.generated
            iou = max((compute_bev_iou(box, vehicle.box) for box in boxes), default=0)
            if _is_true_positive(truth, vehicle) is False:
                false_positives.append((vehicle.score, clouds))
            elif iou > 0 and len(vehicle.indices) >= THRESHOLDS.min_car_point_count:
                cars.append((iou, clouds))
    cars.sort(key=lambda car: car[0])
    for rank, quantile in (("upper quartile", 0.75), ("median", 0.5), ("worst", 0)) if cars else ():
        iou, clouds = cars[int(quantile * len(cars))]
        examples[f"{rank}: box IoU {iou:.2f}"] = clouds
    if false_positives:
        score, clouds = max(false_positives, key=lambda example: example[0])
        examples[f"not labeled a vehicle: score {score:.2f}"] = clouds
    return examples


def _is_true_positive(truth: GroundTruthScan, vehicle: Vehicle) -> bool | None:
    """Return None outside the annotated region."""
    if truth.is_labeled[vehicle.indices].mean() <= THRESHOLDS.min_labeled_fraction:
        return None
    return bool(truth.is_vehicle[vehicle.indices].mean() > 0.5)
