"""Builds a keypoint map from scans, with known poses or by SLAM."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import Floats, as_cloud
from usip_core.config import ModelOptions
from usip_core.errors import InputError, WarningLog, logger
from usip_core.imu_samples import ImuSamples
from usip_core.keypoints.config import KeypointOptions
from usip_core.keypoints.detector import Detector
from usip_core.keypoints.models import KeypointModel
from usip_core.mapping.config import KEYFRAMES, MapKeywords, MapOptions
from usip_core.mapping.keyframe_selection import KeyframeGrid, validate_pose
from usip_core.mapping.loop_closure import Progress
from usip_core.mapping.map_file import (
    Keyframe,
    KeypointMap,
    MappingResult,
    join_keyframes,
    read_map,
)
from usip_core.mapping.map_optimizer import MapOptimizer
from usip_core.mapping.omissions import (
    ScanStatus,
    describe_omissions,
    group_omissions,
    is_incomplete,
)
from usip_core.mapping.pose_validation import PairSampler, validate_poses
from usip_core.mapping.record_collector import RecordCollector
from usip_core.mapping.segmentation import InputScan, SegmentTracker, TrackedScan
from usip_core.mapping.slam import SlamFrontEnd
from usip_core.odometry.imu import ImuBuffer
from usip_core.preprocessing.frame_estimation import StreamFrameEstimator
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.tiling import select_densest_tile, split_into_scans
from usip_core.registration.alignment import extract_features
from usip_core.registration.registrar import create_matching_detector
from usip_core.runtime.weights import WeightsSource

MAX_KEYFRAMES = 100_000
# The first scans select the keypoint model. SLAM needs more, to accumulate sparse scans.
_INITIAL_SCAN_COUNT = 6
_INITIAL_SLAM_SCAN_COUNT = 8
_NO_KEYFRAME_MESSAGE = "no scan has both a pose and any keypoints"
_INCOMPLETE_REMEDY = (
    "record the missing stretch again and add it with `usip map --extend`, or give the robot's "
    "odometry to `usip map --use-poses guess`"
)

type MapSource = str | Path | KeypointMap


class IncompleteMapError(InputError):
    """A part of the recording could not be joined. The attribute `map` holds the rest."""

    def __init__(self, result: MappingResult) -> None:
        omitted_count = sum(omission.scan_count for omission in result.omissions)
        total_count = omitted_count + len(result.stamps)
        cause = f"the map is incomplete: it lacks {omitted_count} of {total_count} scans"
        super().__init__(f"{cause}; {_INCOMPLETE_REMEDY}")
        self.map = result.map


class MapBuilder:
    """`build_map` for one scan at a time, so that the caller can skip an invalid scan.

    With `estimate_poses`, SLAM gives the poses, and any input poses only guide the odometry.
    `extend` is a map to add the scans to. It implies SLAM, with that map's weights and model.
    """

    def __init__(
        self,
        mount: Floats | None = None,
        *,
        estimate_poses: bool = False,
        extend: MapSource | None = None,
        weights: WeightsSource = ModelOptions.weights,
        device: str = ModelOptions.device,
        **options: Unpack[MapKeywords],
    ) -> None:
        self._options = MapOptions().replace_fields(options)
        self._base = base = None if extend is None else _read_base(extend)
        default_mount = base.mount if base else np.eye(4)
        self._mount = default_mount if mount is None else validate_pose(mount, "mount")
        if base:
            self._detector = _create_base_detector(base, device, self._options)
        else:
            self._detector = create_matching_detector(weights, device, self._options)
        self._imu, self._collector = ImuBuffer(), RecordCollector(self._options.dense)
        self._tracker = SegmentTracker(self._detector, self._imu, self._options.deskew)
        self._slam = SlamFrontEnd(self._imu, self._collector) if estimate_poses or base else None
        self._statuses: list[ScanStatus] = []
        self._frame_estimator, self._warnings = StreamFrameEstimator(), WarningLog()
        self._model: KeypointModel | None = None
        self._pending: list[tuple[PreprocessedScan, Callable[..., None]]] = []
        self._grid, self._sampler = KeyframeGrid(self._options.spacing), PairSampler()
        self._max_range = max(KEYFRAMES.max_range, self._options.spacing)
        self._keyframes: list[Keyframe] = []
        self._stamps: list[int] = []
        self._path: list[Floats] = []

    @property
    def failure_reason(self) -> str:
        """Why `finish_map` will raise, or empty. Further scans cannot change it."""
        count = len(self._slam.nodes if self._slam else self._keyframes) + len(self._base or ())
        if count > MAX_KEYFRAMES:
            return f"a map holds at most {MAX_KEYFRAMES:,} keyframes; increase spacing"
        return self._tracker.failure_reason

    def add_imu(
        self, stamp: int, angular_velocity: ArrayLike, linear_acceleration: ArrayLike
    ) -> None:
        """Add an IMU sample, as `Pipeline.add_imu` does."""
        self._imu.add_sample(stamp, angular_velocity, linear_acceleration)

    def set_imu_position(self, position: ArrayLike) -> None:
        """Set the IMU's (3,) position in the scans' frame, in meters."""
        self._imu.set_position(position)

    def add_scan(
        self,
        points: Floats,
        body_pose: Floats | None = None,
        stamp: int = 0,
        times: Floats | None = None,
        name: str = "",
        *,
        imu: ImuSamples | None = None,
        frame_id: str = "",
        intensity: Floats | None = None,
    ) -> None:
        """Add (N, 3) points with a 4x4 map_from_body, a stamp in ns and (N,) offsets in s.

        `name` identifies the scan if it is omitted. The keywords are those of a Scan.
        """
        if body_pose is not None or not self._slam:
            body_pose = validate_pose(body_pose, "a scan's pose")
        cloud = as_cloud(points).copy()  # The caller may reuse its arrays.
        intensity = None if intensity is None else np.array(intensity)
        if imu:
            self._imu.add_samples(imu)
        up = self._imu.estimate_up(stamp) if self._options.up == "auto" else None
        frame = self._frame_estimator.estimate_frame(cloud, self._options, frame_id, up=up)
        self._warnings.log_warnings(frame.warnings)
        scan = PreprocessedScan(cloud, frame, self._options, times)
        if self._base and frame.is_map:
            raise InputError(
                "a merged cloud cannot extend a map; give the scans that it is made of"
            )
        if self._slam:
            guess = None if body_pose is None else body_pose @ self._mount
            self._statuses.append(status := ScanStatus(name))
            input_scan = InputScan(scan, stamp, guess, intensity, status)
            self._queue_tracked_scans(self._tracker.track_scan(input_scan))
            return
        self._stamps.append(stamp)
        self._pending.append(
            (scan, functools.partial(self._insert_scan, scan, intensity, body_pose))
        )
        if self._model or frame.is_map or len(self._pending) >= _INITIAL_SCAN_COUNT:
            self._flush_pending()

    def finish_map(self, progress: Progress = lambda items, _: items) -> MappingResult:
        """Return the map and the trajectory, after loop closure or pose validation.

        Omitted scans are logged, and listed in the result.
        """
        self._queue_tracked_scans(self._tracker.finish_scans())
        self._flush_pending()
        if self._model and self._keyframes and self._options.check_poses:
            validate_poses(self._sampler, self._mount, self._model)
        if self.failure_reason or not (self._slam or self._keyframes):
            raise InputError(self.failure_reason or _NO_KEYFRAME_MESSAGE)
        if self._slam:
            return self._optimize_map(self._slam, progress)
        records = tuple(self._collector.finish_records())
        keypoint_map = replace(self._join_keyframes(self._keyframes), records=records)
        return MappingResult(keypoint_map, self._stamps, np.array(self._sampler.poses))

    def _optimize_map(self, slam: SlamFrontEnd, progress: Progress) -> MappingResult:
        if not (recording := slam.finish_nodes()).nodes:
            raise InputError(_NO_KEYFRAME_MESSAGE)
        optimizer = MapOptimizer(self._join_keyframes, self._grid.spacing, self._base, progress)
        result, omissions = optimizer.optimize_map(recording), group_omissions(self._statuses)
        for line in describe_omissions(omissions, len(self._statuses)):
            logger.warning(line)
        if len(result.stamps) == 1 and is_incomplete(omissions) and not self._base:
            raise InputError(
                "the odometry tracks no two consecutive scans; give the robot's odometry to "
                "`usip map --use-poses guess`"
            )
        return result._replace(omissions=omissions)

    def _queue_tracked_scans(self, scans: Iterable[TrackedScan]) -> None:
        for scan in scans:
            assert self._slam
            # A segment's first scan is deskewed only once a later one has measured the velocity.
            is_ready = self._model is not None and scan.odometry.has_velocity
            cloud = scan.input.scan if is_ready else scan.get_submap()[0]
            self._pending.append((cloud, functools.partial(self._slam.insert_scan, scan)))
            if is_ready or len(self._pending) >= _INITIAL_SLAM_SCAN_COUNT:
                self._flush_pending()

    def _join_keyframes(self, keyframes: list[Keyframe]) -> KeypointMap:
        assert self._model
        joined = join_keyframes(keyframes, self._mount, self._model.weight_files, self._model.cell)
        return replace(joined, max_range=self._max_range, path=np.reshape(self._path, (-1, 3)))

    def _flush_pending(self) -> None:
        pending, self._pending = self._pending, []
        if pending and not self._model:
            # The last scans have the best frame estimate, and a sparse scan shows little.
            scans = [scan for scan, _ in pending[0 if self._slam else -2 :]]
            self._model = self._detector.select_model(max(scans, key=lambda s: len(s.points)))
            if self._model.is_local and self._options.spacing == MapOptions.spacing:
                max_spacing = KEYFRAMES.max_local_spacing * self._model.cell
                self._grid = KeyframeGrid(min(self._options.spacing, max_spacing))
        for _, insert_scan in pending:
            insert_scan(self._model, self._grid.spacing)

    def _insert_scan(
        self,
        scan: PreprocessedScan,
        intensity: Floats | None,
        body_pose: Any,
        model: KeypointModel,
        spacing: float,
    ) -> None:
        features, grid = None, self._grid
        self._collector.add_posed_scan(scan, intensity, body_pose @ self._mount, spacing)
        for tile in split_into_scans(scan):
            pose, centroid = body_pose @ self._mount @ tile.frame.pose, np.zeros(3)
            if model.is_local and len(points := tile.get_level_cloud().xyz.numpy()):
                centroid = points[::16].mean(axis=0)
            if grid.is_vacant(view := np.r_[pose[:3, 3], pose[:3, :3] @ centroid]):
                keyframe = Keyframe.from_features(features := extract_features(model, tile), pose)
                if len(keyframe.xyz):
                    grid.add_view(view)
                    self._keyframes.append(keyframe)
        if scan.frame.is_map:
            self._max_range = max(self._max_range, KEYFRAMES.max_tile_range)
            scan, features = select_densest_tile(scan), None
        else:
            self._path.append((body_pose @ self._mount @ scan.frame.pose)[:3, 3])
        self._sampler.add_scan(scan, body_pose, features)


def _read_base(source: MapSource) -> KeypointMap:
    base = source if isinstance(source, KeypointMap) else read_map(source)
    if not len(base.surfaces):
        raise InputError(
            "a map of format 1 cannot be extended, since it has no surface points to verify a "
            "join; build it again from its recording, and extend that map"
        )
    return base


def _create_base_detector(base: KeypointMap, device: str, options: MapOptions) -> Detector:
    """Return a detector whose descriptors are comparable with those of `base`."""
    settings = options.select_fields(KeypointOptions).to_dict()
    settings |= {"descriptor_weights": base.weights["descriptor"], "cell": base.cell}
    settings["local_weights"] = base.weights.get("local", "auto")
    settings["model"] = "local" if base.cell else "street"
    return Detector(weights=base.weights["detector"], device=device, descriptors=True, **settings)


def map_recording(
    scans: Iterable[Any], mount: Floats | None, progress: Progress, **settings: Any
) -> MappingResult:
    """Return the map and the trajectory of a recording's scans, by SLAM."""
    builder = MapBuilder(mount, estimate_poses=True, **settings)
    for index, scan in enumerate(scans):
        keywords = {"imu": scan.imu, "intensity": scan.intensity}
        builder.add_scan(scan.points, None, scan.stamp, scan.times, str(index), **keywords)
        if builder.failure_reason:
            break
    return builder.finish_map(progress)


def build_map(
    scans: Iterable[Any],
    mount: Floats | None = None,
    *,
    extend: MapSource | None = None,
    weights: WeightsSource = ModelOptions.weights,
    device: str = ModelOptions.device,
    **options: Unpack[MapKeywords],
) -> KeypointMap:
    """Return the map of (points, 4x4 map_from_body) pairs, or of a recording's scans by SLAM.

    `mount` is the 4x4 body_from_sensor, and `options` are the fields of MapOptions. Poses that
    registration contradicts raise an InputError that names the probable cause.
    `extend` is a map or its path, to which a recording is added. A recording with a part that
    cannot be joined raises an IncompleteMapError, which holds the rest.
    """
    settings: dict[str, Any] = {"weights": weights, "device": device, **options}
    first = list(itertools.islice(remaining := iter(scans), 1))
    scans = itertools.chain(first, remaining)
    if first and hasattr(first[0], "stamp"):
        result = map_recording(scans, mount, lambda items, _: items, extend=extend, **settings)
        if is_incomplete(result.omissions):
            raise IncompleteMapError(result)
        return result.map
    if extend is not None:
        raise InputError("`extend` needs stamped scans, as `open_recording` gives them")
    builder = MapBuilder(mount, **settings)
    for points, body_pose in scans:
        builder.add_scan(points, body_pose)
        if builder.failure_reason:
            break
    return builder.finish_map().map
