"""Track management for one stream of detections."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, Indices
from usip_core.geometry import transform_boxes, transform_points
from usip_core.labels import LABELS
from usip_core.objects.detector import DetectedObject
from usip_core.objects.surfaces import SurfaceCompletionModel
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.tracking.config import THRESHOLDS, TrackerOptions
from usip_core.tracking.kalman_filter import wrap_axis_angle
from usip_core.tracking.measurements import Measurements, build_measurements
from usip_core.tracking.surface_accumulator import SurfaceAccumulator, make_box_pose
from usip_core.tracking.track import Surface, Track, build_tracks
from usip_core.tracking.track_filter import NO_TRACK, TrackFilter

_MAX_VIEWS_PER_SCAN = 6  # bounds the time spent on accumulation
_SCORE_HALF_LIFE = 1.5  # s of coasting
_LOST_SPEED_SIGMA = 10.0  # m/s; the error of the sensor's velocity while its odometry is lost

type _Matches = dict[int, DetectedObject]  # by row of the state array


class Observation(NamedTuple):
    """The input of one scan's update, from which tracks can be estimated again offline."""

    measurements: Measurements
    track_ids: Indices  # (D,) of each measurement's track, confirmed or not, or NO_TRACK
    point_indices: list[Indices]  # of each measurement
    label_names: tuple[str, ...]
    dt: float  # s since the last scan; infinite for the first one in a world frame
    pose_sigma: float  # m; the error of the sensor's motion since the last scan
    frame: SensorFrame
    world_from_level: Floats
    options: TrackerOptions


class TrackList(list[Track]):
    """The tracks of one scan. `surfaces` holds those of the detected vehicles, by track id."""

    def __init__(
        self, tracks: Iterable[Track], observation: Observation, surfaces: dict[int, Surface]
    ) -> None:
        super().__init__(tracks)
        self.observation, self.surfaces = observation, surfaces


class TrackSet:
    """`options` and `completion_model` may be reassigned between scans; tracks and ids persist."""

    def __init__(
        self, options: TrackerOptions, completion_model: SurfaceCompletionModel | None = None
    ) -> None:
        self.options, self.completion_model = options, completion_model
        self._ids, self._label_names = itertools.count(), tuple[str, ...](LABELS)
        self.clear_tracks()

    def clear_tracks(self) -> None:
        """End all tracks and reset the world frame. Ids are never reused."""
        self._filter = TrackFilter(self._ids)
        self._accumulators: dict[int, SurfaceAccumulator] = {}
        self._stamps: tuple[int, int] | None = None  # the last one, and the largest
        self._pose_source: Hashable = None
        self._world_from_odom, self._pose, self._motion = np.eye(4), np.eye(4), np.eye(4)
        self._time_since_completion = 0.0

    def process_detections(
        self,
        scan: PreprocessedScan,
        detections: Sequence[DetectedObject],
        stamp: int,
        odom_from_scan: Floats,
        pose_source: Hashable = 0,
        is_lost: bool = False,
    ) -> TrackList:
        """Return the confirmed tracks at `stamp` (ns) in the scan's frame, by descending score.

        pose_source: identifies the odom frame of `odom_from_scan` (4x4, m), which may change.
        is_lost: `odom_from_scan` is a prediction, whose error must not pass as object motion.
        """
        frame, is_first = scan.frame, self._stamps is None
        world_from_level = self._update_pose(frame, odom_from_scan, pose_source) @ frame.pose
        world_from_input = world_from_level @ np.linalg.inv(frame.input_from_level)
        dt, sensor = self._advance_time(stamp), world_from_level[:3, 3]
        names = tuple(dict.fromkeys([*self._label_names, *(item.label for item in detections)]))
        self._label_names, pose_sigma = names, _LOST_SPEED_SIGMA * dt * is_lost

        previous_states = self._states
        measurements = build_measurements(detections, names, world_from_input, sensor)
        rows = self._filter.update_tracks(measurements, dt, pose_sigma, self.options)
        self._move_accumulators(previous_states, is_lost)
        matches = dict(zip(rows.tolist(), detections, strict=True))
        matches.pop(NO_TRACK, None)

        remembered = {track_id: entry.points for track_id, entry in self._accumulators.items()}
        self._accumulate_views(scan.points, matches, world_from_input, sensor)
        self._time_since_completion += dt
        if self._time_since_completion >= THRESHOLDS.min_completion_interval:
            self._complete_surfaces(world_from_level)
        ids, point_indices = self._filter.get_ids(rows), [item.indices for item in detections]
        context = np.inf if is_first else dt, pose_sigma, frame, world_from_level, self.options
        observation = Observation(measurements, ids, point_indices, names, *context)
        return self._build_track_list(observation, matches, remembered)

    @property
    def _states(self) -> np.ndarray:
        return self._filter.states

    def _update_pose(self, frame: SensorFrame, odom_from_scan: Floats, source: Hashable) -> Floats:
        """Return world_from_scan. A new odom frame is anchored at the constant-velocity pose."""
        if self._stamps is None:
            self._pose = np.linalg.inv(frame.pose)
        if self._stamps is None or source != self._pose_source:
            self._pose_source = source
            self._world_from_odom = self._pose @ self._motion @ np.linalg.inv(odom_from_scan)
        pose = self._world_from_odom @ odom_from_scan
        self._pose, self._motion = pose, np.linalg.inv(self._pose) @ pose
        return pose

    def _advance_time(self, stamp: int) -> float:
        """Return the time step in s. It is 0 for one stamp that is out of order."""
        previous, latest = self._stamps or (stamp, stamp)
        if previous < stamp <= latest:  # It was `latest` that was wrong.
            latest = previous
        self._stamps = stamp, max(stamp, latest)
        return max(stamp - latest, 0) / NANOSECONDS_PER_SECOND

    def _move_accumulators(self, previous_states: np.ndarray, is_lost: bool) -> None:
        """Keep the surfaces of the remaining tracks, and move each along with its box."""
        previous_rows = {track_id: i for i, track_id in enumerate(previous_states["id"].tolist())}
        accumulators, self._accumulators = self._accumulators, {}
        for row, (track_id, is_moving) in enumerate(self._states[["id", "is_moving"]].tolist()):
            if not (accumulator := accumulators.get(track_id)):
                continue
            if is_moving or is_lost:
                old, box = previous_states[previous_rows[track_id]], self._states["box"][row].copy()
                if is_moving and not old["is_moving"]:
                    continue  # Its views were merged as stationary, so they may be smeared.
                box[6] = old["box"][6] + wrap_axis_angle(box[6] - old["box"][6])
                motion = make_box_pose(box) @ np.linalg.inv(make_box_pose(old["box"]))
                accumulator.pose = motion @ accumulator.pose
            self._accumulators[track_id] = accumulator

    def _accumulate_views(
        self, points: Floats, matches: _Matches, world_from_input: Floats, sensor: Floats
    ) -> None:
        view_count, ids, boxes = 0, self._states["id"].tolist(), self._states["box"]
        for row, detection in matches.items():
            if not len(detection.generated):
                continue
            if ids[row] not in self._accumulators:
                generated = transform_points(world_from_input, detection.generated.astype(float))
                self._accumulators[ids[row]] = SurfaceAccumulator(boxes[row], generated, sensor)
            accumulator = self._accumulators[ids[row]]
            if view_count < _MAX_VIEWS_PER_SCAN and accumulator.is_novel_view(sensor):
                view = transform_points(world_from_input, points[detection.indices].astype(float))
                accumulator.add_view(view, boxes[row], sensor, self._states["is_moving"][row])
                view_count += 1

    def _complete_surfaces(self, world_from_level: Floats) -> None:
        """Complete in one batch: a network call costs far more than one more vehicle in it."""
        entries = [self._accumulators.get(track_id) for track_id in self._states["id"].tolist()]
        pending = {i: entry for i, entry in enumerate(entries) if entry and entry.needs_completion}
        if not pending or self.completion_model is None:
            return
        level_from_world, self._time_since_completion = np.linalg.inv(world_from_level), 0.0
        surfaces, boxes = self.completion_model.complete_clouds(
            [transform_points(level_from_world @ e.pose, e.points) for e in pending.values()],
            transform_boxes(level_from_world, self._states["box"][list(pending)]),
        )
        surfaces = transform_points(world_from_level, surfaces.astype(float))
        boxes = transform_boxes(world_from_level, boxes.astype(float))
        for accumulator, surface, box in zip(pending.values(), surfaces, boxes, strict=True):
            accumulator.update_generated(surface, box)

    def _build_track_list(
        self, observation: Observation, matches: _Matches, remembered: dict[int, Floats]
    ) -> TrackList:
        is_recent = self._states["coast_time"] <= self.options.max_age
        (rows,) = np.nonzero(is_recent & (self._states["evidence"] >= THRESHOLDS.min_evidence))
        states, entries = self._states[rows], self._accumulators
        states["score"] *= 0.5 ** (states["coast_time"] / _SCORE_HALF_LIFE)
        point_indices = [matches[row].indices if row in matches else None for row in rows.tolist()]
        surfaces = [
            (remembered.get(track_id, entry.points[:0]), entry.generated, entry.pose)
            if (entry := entries.get(track_id))
            else None
            for track_id in states["id"].tolist()
        ]
        context = observation.label_names, observation.frame, observation.world_from_level
        detected_surfaces = {
            track_id: (entry.points, entry.generated, entry.pose)
            for track_id in observation.track_ids.tolist()
            if (entry := entries.get(track_id))
        }
        tracks = build_tracks(states, point_indices, surfaces, *context)
        return TrackList(tracks, observation, detected_surfaces)
