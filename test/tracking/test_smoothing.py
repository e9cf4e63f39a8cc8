"""Offline smoothing, on synthetic boxes."""

import numpy as np
import pytest
from synthetic_objects import EMPTY_SCAN, make_car_box, make_detection, track_boxes

from usip_core import InputError, smooth_tracks
from usip_core.geometry import transform_boxes
from usip_core.tracking.config import TrackerOptions
from usip_core.tracking.track_set import TrackSet


def smooth_results(results):
    smoothed = smooth_tracks(tracks for tracks, _ in results)
    return list(zip(smoothed, (pose for _, pose in results), strict=True))


def get_world_boxes(results):
    return np.array([transform_boxes(pose, track.box[None])[0] for (track,), pose in results])


@pytest.mark.parametrize(("speed", "acceleration"), [(0, 0), (-12, 0), (6, 2)])
def test_smoothed_track_has_one_size_and_smaller_errors(speed, acceleration):
    def get_boxes(time):
        return [
            make_car_box(30 + speed * time + acceleration * time**2 / 2, 4, np.pi * (speed < 0))
        ]

    times = np.arange(30) / 10
    live = track_boxes(get_boxes, times)
    smoothed, expected = smooth_results(live), np.concatenate([get_boxes(t) for t in times])
    boxes = get_world_boxes(smoothed)
    assert len(np.unique(boxes[:, 3:6], axis=0)) == 1
    assert np.cos(boxes[:, 6] - expected[:, 6]).min() > 0.99
    errors = [np.square(item - expected)[:, :4].mean() for item in (boxes, get_world_boxes(live))]
    assert errors[0] < 0.8 * errors[1]
    velocities = np.array([pose[:3, :3] @ track.velocity for (track,), pose in smoothed])
    assert velocities[:, 0] == pytest.approx(speed + acceleration * times, abs=1.2 * bool(speed))


def test_smoothed_track_spans_its_first_weak_detection_to_its_last_detection():
    def get_boxes(time):
        return [] if 1.5 <= time < 2 or time >= 3 else [make_car_box(10 + 5 * time, 4)]

    live = track_boxes(get_boxes, np.arange(36) / 10, lambda time: 0.45 if time < 0.5 else 0.9)
    assert [len(tracks) for tracks, _ in live] == [0] * 5 + [1] * 31
    smoothed = smooth_results(live)
    assert [[track.id for track in tracks] for tracks, _ in smoothed] == [[0]] * 30 + [[]] * 6
    assert [track.coasting for (track,), _ in smoothed[:30]] == [15 <= i < 20 for i in range(30)]
    assert [len(track.indices) for (track,), _ in smoothed[14:16]] == [300, 0]
    assert get_world_boxes(smoothed[:30])[:, 0] == pytest.approx(10 + np.arange(30) / 2, abs=0.2)


def test_smoothing_drops_clutter():
    results = track_boxes(lambda time: [make_car_box(20, 4)] * bool(time == 0.2), np.arange(9) / 10)
    assert results[2][0]
    assert [tracks for tracks, _ in smooth_results(results)] == [[]] * 9


def test_smoothing_joins_no_tracks_across_a_restart_and_repeats_a_repeated_result():
    track_set, results = TrackSet(TrackerOptions()), []
    for index in range(12):
        if index == 6:
            track_set.clear_tracks()
        detections = [make_detection(make_car_box(20, 4), label="forklift")]
        results.append(
            track_set.process_detections(EMPTY_SCAN, detections, index * 10**8, np.eye(4))
        )
    smoothed = smooth_tracks([results[0], *results])
    expected = [(0, "forklift")] * 7 + [(1, "forklift")] * 6
    assert [(track.id, track.label) for (track,) in smoothed] == expected


def test_smoothing_takes_no_scans_and_rejects_other_lists():
    assert list(smooth_tracks([])) == []
    with pytest.raises(InputError, match="Tracker"):
        smooth_tracks([[]])
