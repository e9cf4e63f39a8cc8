"""Track management and state estimation, on synthetic boxes."""

import numpy as np
import pytest
from synthetic_objects import EMPTY_SCAN, make_car_box, make_detection, track_boxes

from usip_core.geometry import make_yaw_pose
from usip_core.labels import LABELS
from usip_core.tracking.config import TrackerOptions
from usip_core.tracking.table import TRACK_FIELDS, build_track_table
from usip_core.tracking.track_set import TrackSet


def process_car(track_set, index, score=0.9, pose=None, pose_source=0):
    detections = [make_detection(make_car_box(20, 4), score)]
    pose = np.eye(4) if pose is None else pose
    return track_set.process_detections(EMPTY_SCAN, detections, index * 10**8, pose, pose_source)


@pytest.mark.parametrize("rate", [5, 10, 20])
def test_velocity_is_zero_for_parked_car_and_estimated_for_moving_car(rate):
    def get_boxes(time):
        return [make_car_box(20, 4), make_car_box(60 - 12 * time, -3, np.pi)]

    results = track_boxes(get_boxes, np.arange(0, 2, 1 / rate))
    assert [sorted(track.id for track in tracks) for tracks, _ in results] == [[0, 1]] * 2 * rate
    tracks, pose = results[-1]
    parked, moving = sorted(tracks, key=lambda track: track.id)
    assert not parked.velocity.any()
    assert pose[:3, :3] @ moving.velocity == pytest.approx([-12, 0, 0], abs=0.7)
    assert parked.box[3] == pytest.approx(4, abs=0.17)
    assert 0.1 < np.sqrt(moving.covariance[3, 3]) < 1.5


def test_id_survives_occlusion_and_expires_after_max_age():
    def get_boxes(time):
        return [] if 2 <= time < 3 or time >= 3.5 else [make_car_box(10 + 5 * time, 4)]

    results = [tracks for tracks, _ in track_boxes(get_boxes, np.arange(55) / 10)]
    assert {track.id for tracks in results for track in tracks} == {0}
    expected = [False] * 2 + [True] * 10 + [False] * 2
    assert [tracks[0].coasting for tracks in results[18:32]] == expected
    assert not len(results[25][0].indices)
    assert results[48]
    assert not results[51]


def test_weak_detections_continue_tracks_but_start_none():
    def get_boxes(time):
        return [make_car_box(20, 4), *[make_car_box(30, -5)] * bool(time >= 1)]

    tracks, _ = track_boxes(get_boxes, np.arange(13) / 10, lambda t: 0.9 if t < 1 else 0.3)[-1]
    assert [(track.id, track.coasting) for track in tracks] == [(0, False)]


def test_heading_ignores_outliers_and_follows_motion():
    def get_boxes(time):
        outlier_yaw = np.pi * (round(10 * time) % 4 == 3)
        return [make_car_box(20, 4, outlier_yaw), make_car_box(8 * time, -3, np.pi)]

    results = track_boxes(get_boxes, np.arange(20) / 10)
    yaws = np.array(
        [[t.box[6] for t in sorted(tracks, key=lambda t: t.id)] for tracks, _ in results]
    )
    assert yaws.shape == (20, 2)
    assert (np.cos(yaws[:, 0]) > 0).all()
    assert (np.cos(yaws[5:, 1]) > 0).all()


def test_new_options_keep_tracks_and_clearing_never_reuses_ids():
    track_set = TrackSet(TrackerOptions())
    assert [track.id for track in process_car(track_set, 0)] == [0]
    track_set.options = TrackerOptions(min_score=0.8)
    assert [track.id for track in process_car(track_set, 1)] == [0]
    track_set.clear_tracks()
    assert not process_car(track_set, 2, score=0.79)
    assert [track.id for track in process_car(track_set, 3, score=0.99)] == [1]


def test_new_pose_source_keeps_tracks_stationary():
    track_set = TrackSet(TrackerOptions())
    process_car(track_set, 0)
    (track,) = process_car(track_set, 1, pose=make_yaw_pose(1, (50, 0, 0)), pose_source="odometry")
    assert (track.id, track.coasting, track.velocity.any()) == (0, False, False)


def track_positions(positions, period=0.1, lost_indices=(), label="car"):
    """Return the tracks of each scan, for a box at each (x, y) of `positions`, or none for None."""
    track_set, results = TrackSet(TrackerOptions()), []
    for index, position in enumerate(positions):
        detections = [make_detection(make_car_box(*position), label=label)] if position else []
        arguments = EMPTY_SCAN, detections, round(index * period * 1e9), np.eye(4)
        results.append(track_set.process_detections(*arguments, is_lost=index in lost_indices))
    return results


@pytest.mark.parametrize("period", [0.05, 0.1, 0.2])
@pytest.mark.parametrize("jump", [0.5, 1.0, 2.0, -3.5])
@pytest.mark.parametrize("prefix", [[0], [0, 0], [0, None], [0, 1, 0]])
def test_misplaced_first_boxes_give_no_velocity(period, jump, prefix):
    offsets = [*prefix, *[1] * 8]
    positions = [None if offset is None else (20 + jump * offset, 4) for offset in offsets]
    results = track_positions(positions, period)
    assert results[-1]
    assert not any(track.velocity.any() for tracks in results for track in tracks)


def test_fast_car_keeps_its_box_and_has_its_velocity_from_the_third_scan():
    results = track_positions([(20 + 2.5 * index, 4) for index in range(6)])
    assert [track.box[0] for (track,) in results] == pytest.approx(20 + 2.5 * np.arange(6), abs=0.2)
    assert [track.velocity[0] for (track,) in results] == pytest.approx([0, 0, *[25] * 4], abs=1)


def test_error_of_lost_odometry_is_no_velocity():
    positions = [(20 + 0.8 * min(index, 3), 4) for index in range(8)]
    results = track_positions(positions, lost_indices=(1, 2, 3))
    assert not any(track.velocity.any() for (track,) in results)
    expected = [x for x, _ in positions]
    assert [track.box[0] for (track,) in results] == pytest.approx(expected, abs=0.1)


def test_user_class_keeps_its_name_and_its_own_tracks():
    track_set = TrackSet(TrackerOptions())
    for index, label in enumerate(["forklift", "pallet", "car", "forklift"]):
        detections = [make_detection(make_car_box(20, 4), 0.99, label)]
        tracks = track_set.process_detections(EMPTY_SCAN, detections, index * 10**7, np.eye(4))
    assert {track.id: track.label for track in tracks} == {0: "forklift", 1: "pallet", 2: "car"}
    table = build_track_table(tracks, (*LABELS, "pallet", "forklift"))
    columns = [TRACK_FIELDS.index(name) for name in ("track_id", "label")]
    assert dict(table[:, columns].tolist()) == {0: 6, 1: 5, 2: 0}
