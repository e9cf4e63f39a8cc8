"""The public object detector and vehicle completer. Threads may share an instance."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike

from usip_core.arrays import Floats, Indices, Mask
from usip_core.config import ModelOptions
from usip_core.errors import WarningLog
from usip_core.geometry import compute_box_corners
from usip_core.labels import VEHICLE_LABELS
from usip_core.objects.config import THRESHOLDS, CompleterKeywords, CompleterOptions, VehicleConfig
from usip_core.objects.inference import DetectionQuery, DetectionTensors, infer_objects
from usip_core.objects.network import VehicleNetwork
from usip_core.objects.surfaces import SurfaceCompletionModel
from usip_core.preprocessing import preprocessed_scan
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan, preprocess_cloud
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.preprocessing.tiling import iterate_tiles
from usip_core.runtime.device import CPU
from usip_core.runtime.device_function import DeviceFunction, DeviceSelfTest, copy_to_device
from usip_core.runtime.weights import (
    WeightsSource,
    compute_content_digest,
    load_for_inference,
    read_weights,
)

_DEFAULT_QUERY = DetectionQuery(CompleterOptions.min_score, CompleterOptions.min_score)


@dataclass(frozen=True)
class DetectedObject:
    """One object, in the frame and unit of the input points."""

    indices: Indices  # of its measured points in the input
    generated: Floats  # (M, 3) predicted points on the unobserved part of its surface
    box: Floats  # center x, y, z, length, width, height, yaw
    score: float  # 0 to 1
    corners: Floats  # (8, 3) of the box; unlike the yaw, they also encode its tilt
    label: str = "car"  # one of the detector's `labels`


@dataclass(frozen=True)
class Vehicle(DetectedObject):
    """A car, a truck or a bus. Only vehicles have generated points."""


class ObjectList[Item: DetectedObject](list[Item]):
    """The objects of one scan. `compute_ground_mask()` returns an (N,) mask of its input points.

    `labels` are all classes of the weights, in the order that numeric tables index.
    """

    def __init__(
        self,
        objects: Iterable[Item],
        compute_ground_mask: Callable[[], Mask],
        labels: Sequence[str],
    ) -> None:
        super().__init__(objects)
        self.compute_ground_mask, self.labels = compute_ground_mask, labels


def filter_objects(
    objects: ObjectList[Any], min_score: float, labels: Sequence[str] | None = None
) -> ObjectList[Any]:
    """Return the `objects` with at least `min_score` and one of `labels`, or any, in order."""
    matches = (item for item in objects if labels is None or item.label in labels)
    selected = (item for item in matches if item.score >= min_score)
    return ObjectList(selected, objects.compute_ground_mask, objects.labels)


class _DetectorBase[Item: DetectedObject]:
    @property
    def labels(self) -> tuple[str, ...]:
        """The classes that it reports: the built-in ones, then those of a fine-tuning."""
        return self.config.labels

    def __init__(
        self,
        *,
        weights: WeightsSource = ModelOptions.weights,
        device: str = ModelOptions.device,
        **options: Unpack[CompleterKeywords],
    ) -> None:
        """weights: a file from `usip train vehicles`, or the name of a shipped model.
        options: any field of CompleterOptions, such as `min_score=0.8`.
        The attributes `device` and `device_choice` hold the selected device and the reason for it.
        """
        self.options, self._warnings = CompleterOptions().replace_fields(options), WarningLog()
        file = read_weights(weights, "vehicles")
        network, self.config = load_for_inference(file, "vehicles", VehicleConfig(), VehicleNetwork)
        self.weight_files, self.weights_digest = {"vehicles": file}, compute_content_digest(file)
        self.completion_model = SurfaceCompletionModel(network)

        def build_function(target: torch.device) -> Callable[..., DetectionTensors]:
            # A CPU recompiles its bfloat16 layers for every input size, and these sizes vary.
            use_bfloat16 = self.options.precision == "auto" and target != CPU
            return functools.partial(infer_objects, copy_to_device(network, target, use_bfloat16))

        example = preprocessed_scan.preprocess_example_scan()
        self_test = DeviceSelfTest(example.get_level_cloud, _DEFAULT_QUERY, _get_sorted_centers)
        self._infer = DeviceFunction(build_function, device, self_test)
        self.device, self.device_choice = self._infer.device, self._infer.device_choice

    def __call__(
        self, points: ArrayLike, up: ArrayLike | None = None, origin: ArrayLike | None = None
    ) -> list[Item]:
        """Return the objects in (N, 3+) `points`, in whose frame `up` and `origin` are given."""
        scan = preprocess_cloud(points, self.options, self._warnings, up, origin)
        return list(self.detect_objects(scan))

    def detect_objects(self, scan: PreprocessedScan, weak_score: float = 1.0) -> ObjectList[Item]:
        """Return the objects by descending score, down to min(`weak_score`, `min_score`)."""
        compute_mask = functools.partial(self._compute_ground_mask, scan)
        objects = ObjectList(self._detect_all(scan, weak_score), compute_mask, self.config.labels)
        return filter_objects(objects, min(weak_score, self.options.min_score), self.labels)

    def with_options(self, options: CompleterOptions) -> Self:
        """Return a copy that shares the networks. Read-only options must keep their values."""
        detector = copy.copy(self)
        detector.options = options
        return detector

    def warm_up(self) -> None:
        """Load or compile every kernel, so that the first scan has the steady-state latency."""
        # The default score reaches every step, whereas the user's min_score may skip some.
        self._infer(preprocessed_scan.preprocess_example_scan().get_level_cloud, _DEFAULT_QUERY)
        for scan in preprocessed_scan.make_warm_up_scans(self.options, self.device):
            self._detect_all(scan)

    def _detect_all(self, scan: PreprocessedScan, weak_score: float = 1.0) -> list[DetectedObject]:
        if scan.frame.is_map:
            return self._detect_in_tiles(scan)
        cloud = functools.partial(scan.get_level_cloud, default_max_range=self.config.input_range)
        min_score = self.options.min_score
        includes_people = self.labels != VEHICLE_LABELS
        query = DetectionQuery(min_score, min(weak_score, min_score), includes_people)
        return build_objects(self._infer(cloud, query), scan.frame, self.config.labels)

    def _compute_ground_mask(self, scan: PreprocessedScan) -> Mask:
        """Reflections below the road and points out of range are not ground."""
        is_ground = np.zeros(len(scan.points), bool)
        if scan.frame.is_map:
            for tile in iterate_tiles(scan):
                is_inside = tile.contains_points(tile.scan.frame.to_level_frame(tile.scan.points))
                is_ground[tile.indices[is_inside & self._compute_ground_mask(tile.scan)]] = True
        else:
            _, heights, indices = scan.get_level_cloud(CPU, self.config.input_range)
            is_ground[indices.numpy()] = np.abs(heights.numpy()) <= self.config.ground_clearance
        return is_ground

    def _detect_in_tiles(self, scan: PreprocessedScan) -> list[DetectedObject]:
        candidates = []
        for tile in iterate_tiles(scan):
            for item in self._detect_all(tile.scan):
                center = tile.scan.frame.to_level_frame(item.box[None, :3])
                if tile.contains_points(center, THRESHOLDS.tile_margin)[0]:
                    candidates.append(replace(item, indices=tile.indices[item.indices]))
        is_assigned, objects = np.zeros(len(scan.points), bool), []
        for item in sorted(candidates, key=lambda item: -item.score):
            free_indices = item.indices[~is_assigned[item.indices]]
            if len(free_indices) > (1 - THRESHOLDS.max_shared_fraction) * len(item.indices):
                is_assigned[free_indices] = True
                objects.append(replace(item, indices=free_indices))
        return objects


class ObjectDetector(_DetectorBase[DetectedObject]):
    """Detects the cars, trucks, buses, pedestrians and cyclists in a scan, highest score first."""


class Completer(_DetectorBase[Vehicle]):
    """Detects the vehicles in a scan and predicts their occluded sides, highest score first."""

    labels = VEHICLE_LABELS


def build_objects(
    tensors: DetectionTensors, frame: SensorFrame, label_names: Sequence[str]
) -> list[DetectedObject]:
    """Return the objects of CPU `tensors` by descending score, in `frame`'s input frame."""
    arrays = (tensor.numpy() for tensor in tensors)
    scores, boxes, labels, surfaces, is_unobserved, box_indices, indices = arrays
    input_boxes = frame.transform_boxes_to_input(boxes)
    corners = frame.to_input_frame(compute_box_corners(boxes).reshape(-1, 3)).reshape(-1, 8, 3)
    assigned = np.flatnonzero(box_indices >= 0)
    box_indices, indices = box_indices[assigned], indices[assigned]
    objects = []
    for i in np.argsort(-scores, kind="stable")[: (scores >= 0).sum()]:
        label = label_names[labels[i]]
        is_vehicle = label in VEHICLE_LABELS
        generated = surfaces[i].compress(is_unobserved[i], 0) if is_vehicle else boxes[:0, :3]
        object_type = Vehicle if is_vehicle else DetectedObject
        attributes = input_boxes[i], float(scores[i]), corners[i], label
        generated = frame.to_input_frame(generated)
        objects.append(object_type(indices[box_indices == i], generated, *attributes))
    return objects


def _get_sorted_centers(tensors: DetectionTensors) -> Floats:
    order = tensors.scores.argsort(descending=True)
    return tensors.boxes[order[tensors.scores[order] >= 0], :3].numpy()
