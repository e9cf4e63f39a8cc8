"""The stages, and which of them a set of models needs."""

import functools
from collections.abc import Collection
from typing import Any

from usip_core.errors import InputError
from usip_core.keypoints.config import KeypointOptions
from usip_core.keypoints.detector import Detector
from usip_core.keypoints.keypoints import Keypoints
from usip_core.localization.global_localizer import Localizer
from usip_core.objects.detector import Completer, ObjectDetector, ObjectList, filter_objects
from usip_core.odometry.config import OdometryOptions
from usip_core.odometry.estimator import OdometryEstimator
from usip_core.odometry.masks import MovingBox
from usip_core.odometry.result import Odometry, RegistrationRequest
from usip_core.pipeline.pose_stage import PoseStage
from usip_core.pipeline.stage import Inputs, Stage
from usip_core.preprocessing.config import FrameOptions, ObstacleOptions
from usip_core.preprocessing.obstacles import SelectedPoints, find_farthest_returns, find_obstacles
from usip_core.preprocessing.preprocessed_scan import preprocess_example_scan
from usip_core.registration.alignment import align_features, extract_features, extract_pair_features
from usip_core.registration.registrar import create_matching_detector
from usip_core.registration.result import Registration
from usip_core.runtime.weights import TensorFile, get_license_terms
from usip_core.tracking.config import TrackerOptions
from usip_core.tracking.model import TrackingModel
from usip_core.tracking.track import Track
from usip_core.tracking.track_set import TrackSet

type Model = Detector | Completer | ObjectDetector | TrackingModel | Localizer


class _ModelStage[AnyModel: Model, Result](Stage[Result]):
    def __init__(self, model: AnyModel) -> None:
        self._model, self.options = model, model.options

    def warm_up(self) -> None:
        self._model.warm_up()


class KeypointStage(_ModelStage[Detector, Keypoints]):
    output_name = "keypoints"

    def process_scan(self, inputs: Inputs) -> Keypoints:
        return self._model.detect_keypoints(inputs["scan"])


class ObjectStage(_ModelStage[Completer | ObjectDetector, ObjectList[Any]]):
    output_name = "objects"

    def process_scan(self, inputs: Inputs) -> ObjectList[Any]:
        return self._model.detect_objects(inputs["scan"])


class DetectionStage(_ModelStage[TrackingModel, ObjectList[Any]]):
    """The tracker's input: objects of every class, down to its `weak_score`."""

    output_name = "detections"

    def process_scan(self, inputs: Inputs) -> ObjectList[Any]:
        return self._model.detector.detect_objects(inputs["scan"], self._model.options.weak_score)


class ObjectFilterStage(ObjectStage):
    """Takes the objects from the tracker's detections, so that the network runs once."""

    input_names = ("detections",)

    def process_scan(self, inputs: Inputs) -> ObjectList[Any]:
        model = self._model
        return filter_objects(inputs["detections"], model.options.min_score, model.labels)


class ObstacleStage(Stage[SelectedPoints]):
    """With the `FrameOptions` of a model, it shares that model's ground."""

    output_name = "obstacles"

    def __init__(self, options: FrameOptions, obstacle_options: ObstacleOptions) -> None:
        self.options, self._obstacle_options = options, obstacle_options

    def process_scan(self, inputs: Inputs) -> SelectedPoints:
        return find_obstacles(inputs["scan"], self._obstacle_options)

    def warm_up(self) -> None:
        find_obstacles(preprocess_example_scan(), self._obstacle_options)


class ClearingStage(Stage[SelectedPoints]):
    output_name = "clearing"

    def __init__(self, options: FrameOptions) -> None:
        self.options = options

    def process_scan(self, inputs: Inputs) -> SelectedPoints:
        return find_farthest_returns(inputs["scan"])

    def warm_up(self) -> None:
        find_farthest_returns(preprocess_example_scan())


class OdometryStage(Stage[Odometry | RegistrationRequest | None]):
    """Unless `is_required`, the output is None for a scan that has the robot's own odometry."""

    output_name = "odometry"
    input_names = ("scan", "context")
    is_stateful = True

    options: OdometryOptions

    def __init__(self, options: FrameOptions, is_required: bool) -> None:
        shared_type = OdometryOptions if isinstance(options, OdometryOptions) else FrameOptions
        self.options = OdometryOptions(**options.select_fields(shared_type).to_dict())
        self._is_required, self._is_restart = is_required, False
        self._estimator: OdometryEstimator | None = None

    def process_scan(self, inputs: Inputs) -> Odometry | RegistrationRequest | None:
        context, scan = inputs["context"], inputs["scan"]
        if context.guess is not None and not self._is_required:
            return None
        estimator = self._estimator = self._estimator or OdometryEstimator(
            context.imu, self._is_restart
        )
        if "global_registration" in inputs:
            return estimator.apply_global_registration(inputs["global_registration"])
        age, tracks = inputs["latest_tracks"] or (0, ())
        # A stationary track is a landmark.
        boxes = [
            MovingBox(t.corners * scan.frame.unit, t.velocity, age)
            for t in tracks
            if t.velocity.any()
        ]
        stamp, deskew = context.scan.stamp, self.options.deskew
        return estimator.estimate_odometry(scan, stamp, context.guess, boxes, deskew)

    def reset_state(self) -> None:
        self._is_restart, self._estimator = self._estimator is not None, None


class GlobalRegistrationStage(Stage[Registration]):
    """Answers the odometry's requests, with a map's keypoint model or with shipped weights."""

    output_name = "global_registration"
    input_names = ("request",)

    def __init__(self, model: Detector | str) -> None:
        self._model = model

    @property
    def detector(self) -> Detector:
        return _load_detector(self._model) if isinstance(self._model, str) else self._model

    def process_scan(self, inputs: Inputs) -> Registration:
        request = inputs["request"]
        return align_features(*extract_pair_features(self.detector, request.source, request.target))

    def warm_up(self) -> None:
        self.detector.warm_up()
        # The street model finds too few keypoints in the example scan to reach the matching.
        features = extract_features(
            self.detector.get_model("local", 1.0), preprocess_example_scan()
        )
        align_features(features, features)


class TrackingStage(Stage[list[Track]]):
    output_name = "tracks"
    input_names = ("scan", "context", "detections", "odometry")
    is_stateful = True
    options: TrackerOptions

    def __init__(self, tracker: TrackingModel) -> None:
        self.options = tracker.options
        self._tracks = TrackSet(tracker.options, tracker.detector.completion_model)

    def process_scan(self, inputs: Inputs) -> list[Track]:
        context, odometry = inputs["context"], inputs["odometry"]
        self._tracks.options, pose = self.options, odometry.transform if odometry else context.guess
        stamp = odometry.corrected_stamp if odometry else context.scan.stamp
        is_lost = bool(odometry and odometry.state == "lost")
        return self._tracks.process_detections(
            inputs["scan"], inputs["detections"], stamp, pose, odometry is None, is_lost
        )

    def reset_state(self) -> None:
        self._tracks.clear_tracks()


def create_stages(
    models: Collection[Model], is_stream: bool = True, odometry: bool = False, weights: str = ""
) -> list[Stage[Any]]:
    """Return the stages of `models` in topological order, the pose's first. See `Pipeline`."""
    detector, completer, tracker, localizer = (
        _find_model(models, model_type)
        for model_type in (Detector, Completer | ObjectDetector, TrackingModel, Localizer)
    )
    can_track = is_stream and _has_surfaces(localizer)
    stages: list[Stage[Any]] = []
    if odometry or can_track or tracker:
        options = next((m.options for m in (localizer, tracker, *models) if m), FrameOptions())
        stages.append(OdometryStage(options, odometry or can_track))
        stages.append(GlobalRegistrationStage(_select_keypoint_model(models, localizer, weights)))
    if localizer:
        stages.append(PoseStage(localizer, can_track))
    if tracker:
        stages += DetectionStage(tracker), TrackingStage(tracker)
    if detector:
        stages.append(KeypointStage(detector))
    if completer:
        is_shared = tracker and _get_model_key(completer) == _get_model_key(tracker.detector)
        stages.append(ObjectFilterStage(completer) if is_shared else ObjectStage(completer))
    return stages


def check_map_license(map_weights: dict[str, TensorFile], weights: str) -> None:
    """Raise InputError if `weights` is "simulated" and a map holds non-commercial ones."""
    for kind, file in map_weights.items() if weights == "simulated" else ():
        if _is_non_commercial(file, kind):
            raise InputError(
                f"weights is 'simulated', but {file.path} holds non-commercial {kind} weights; "
                "rebuild the map with `usip map --weights simulated`"
            )


def _is_non_commercial(file: TensorFile, kind: str) -> bool:
    return "non-commercial" in get_license_terms(file, kind)


def _find_model(models: Collection[Model], model_type: Any) -> Any:
    return next((model for model in models if isinstance(model, model_type)), None)


def _has_surfaces(localizer: Localizer | None) -> bool:
    # A map of format 1 has no surface points.
    return bool(localizer and len(localizer.map.surfaces))


def _get_model_key(detector: Completer | ObjectDetector) -> tuple[Any, ...]:
    return detector.weights_digest, detector.device, detector.options


def _select_keypoint_model(
    models: Collection[Any], localizer: Localizer | None, weights: str
) -> Detector | str:
    if localizer:
        check_map_license(localizer.map.weights, weights)
        return localizer.detector
    # The odometry must not add non-commercial terms to a model that is free of them.
    files = [(kind, file) for model in models for kind, file in model.weight_files.items()]
    is_restricted = all(_is_non_commercial(file, kind) for kind, file in files if kind != "local")
    return weights or ("default" if is_restricted else "simulated")


@functools.cache
def _load_detector(weights: str) -> Detector:
    return create_matching_detector(weights, "cpu", KeypointOptions())
