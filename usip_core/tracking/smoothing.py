"""Offline tracking: every box of a recording, estimated from the earlier and the later scans."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from usip_core.arrays import Floats, Indices
from usip_core.errors import InputError
from usip_core.tracking.config import SMOOTHING
from usip_core.tracking.kalman_filter import STATE_DTYPE
from usip_core.tracking.measurements import Measurements
from usip_core.tracking.series_smoothing import Timeline
from usip_core.tracking.surface_accumulator import make_box_pose
from usip_core.tracking.track import Surface, Track, build_tracks
from usip_core.tracking.track_filter import NO_TRACK, TrackFilter, compute_evidence
from usip_core.tracking.track_set import Observation, TrackList
from usip_core.tracking.trajectory_smoothing import smooth_trajectory


class _Trajectory(NamedTuple):
    first_scan: int
    states: np.ndarray  # (N,) rows of STATE_DTYPE, one for each scan
    point_indices: dict[int, Indices]  # by scan, where it was detected
    surface: Surface | None  # with box_from_body


def smooth_tracks(results: Iterable[Sequence[Track]]) -> Iterator[list[Track]]:
    """Return the tracks of each of a tracker's consecutive `results`, estimated from all of them.

    A track has one label and one size, and lasts from its first detection to its last.
    """
    observations: list[Observation] = []
    surfaces: dict[int, tuple[int, Surface]] = {}  # the last of each track, with its scan
    scan_indices, previous = [], None
    for tracks in results:
        if not isinstance(tracks, TrackList):
            raise InputError("smooth_tracks takes the lists that a Tracker returns, unchanged")
        if tracks is not previous:  # A repeated scan repeats its result.
            surfaces |= {key: (len(observations), item) for key, item in tracks.surfaces.items()}
            compact = [indices.astype(np.int32) for indices in tracks.observation.point_indices]
            observations.append(tracks.observation._replace(point_indices=compact))
        previous = tracks
        scan_indices.append(len(observations) - 1)
    by_scan = defaultdict(list)
    for trajectory in _estimate_trajectories(observations, surfaces) if observations else ():
        for offset in range(len(trajectory.states)):
            by_scan[trajectory.first_scan + offset].append(trajectory)
    return (_build_scan_tracks(observations[i], i, by_scan[i]) for i in scan_indices)


def _estimate_trajectories(
    observations: Sequence[Observation], surfaces: dict[int, tuple[int, Surface]]
) -> Iterator[_Trajectory]:
    """Detections are numbered through all scans."""
    columns = zip(*(item.measurements for item in observations), strict=True)
    measurements = Measurements(*map(np.concatenate, columns))
    scans = np.repeat(range(len(observations)), [len(item.track_ids) for item in observations])
    point_indices = [indices for item in observations for indices in item.point_indices]
    forward_ids = np.concatenate([item.track_ids for item in observations])
    intervals, pose_sigmas = np.array([(item.dt, item.pose_sigma) for item in observations]).T
    evidence = compute_evidence(measurements.scores, observations[-1].options.min_score)
    # A recording of a few scans cannot gather as much.
    min_evidence = min(SMOOTHING.min_evidence, len(observations))
    groups = _join_tracks(scans, forward_ids, _track_backwards(observations))
    groups = [rows for rows in groups if _compute_max_run(evidence[rows]) >= min_evidence]
    for track_id, rows in enumerate(groups):
        first, span = int(scans[rows[0]]), slice(scans[rows[0]], scans[rows[-1]] + 1)
        timeline = Timeline(intervals[span], pose_sigmas[span] ** 2, scans[rows] - first)
        states = smooth_trajectory(measurements.select_rows(rows), timeline)
        states["id"], surface = track_id, None
        if candidates := [
            surfaces[key] for key in set(forward_ids[rows].tolist()) & surfaces.keys()
        ]:
            scan, (points, generated, pose) = max(candidates, key=lambda item: len(item[1][0]))
            box_from_world = np.linalg.inv(make_box_pose(states["box"][scan - first]))
            surface = points, generated, box_from_world @ pose
        detected = {int(scans[row]): point_indices[row] for row in rows}
        yield _Trajectory(first, states, detected, surface)


def _compute_max_run(values: Floats) -> float:
    """Return the largest sum of consecutive `values`."""
    sums = np.r_[0, values.cumsum()]
    return float((sums - np.minimum.accumulate(sums)).max())


def _track_backwards(observations: Sequence[Observation]) -> Indices:
    """Return each detection's track id in reverse time, in which a track outlasts its start."""
    track_filter, ids, dt, pose_sigma = TrackFilter(itertools.count()), [], np.inf, 0.0
    for item in reversed(observations):
        if dt == np.inf:
            track_filter.states, dt = track_filter.states[:0], 0.0
        rows = track_filter.update_tracks(item.measurements, dt, pose_sigma, item.options)
        ids.append(track_filter.get_ids(rows))
        dt, pose_sigma = item.dt, item.pose_sigma
    return np.concatenate(ids[::-1])


def _join_tracks(scans: Indices, *id_arrays: Indices) -> list[Indices]:
    """Return the ascending detections of each object, in the order of their first ones.

    Two detections with one id in any of `id_arrays` are joined, unless that would give an object
    two detections in one scan. An earlier array has priority.
    """
    objects = DisjointSet(range(len(scans)))
    scan_sets = {row: {scan} for row, scan in enumerate(scans.tolist())}
    for ids in id_arrays:
        order = np.argsort(ids, kind="stable")
        order = order[ids[order] != NO_TRACK]
        for pair in np.c_[order[:-1], order[1:]][np.diff(ids[order]) == 0].tolist():
            small, large = sorted((scan_sets[objects[row]] for row in pair), key=len)
            if small.isdisjoint(large):
                large |= small
                objects.merge(*pair)
                scan_sets[objects[pair[0]]] = large
    return [np.array(rows) for rows in sorted(map(sorted, objects.subsets()))]


def _build_scan_tracks(
    observation: Observation, scan: int, trajectories: Sequence[_Trajectory]
) -> list[Track]:
    states = np.array([item.states[scan - item.first_scan] for item in trajectories], STATE_DTYPE)
    detected = [item.point_indices.get(scan) for item in trajectories]
    surfaces = [
        item.surface and (item.surface[0], item.surface[1], make_box_pose(box) @ item.surface[2])
        for item, box in zip(trajectories, states["box"], strict=True)
    ]
    context = observation.label_names, observation.frame, observation.world_from_level
    return build_tracks(states, detected, surfaces, *context)
