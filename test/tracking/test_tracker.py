"""Tracking on simulated scans."""

import itertools

import numpy as np
import pytest

from usip_core import InputError, Scan, Tracker, ops
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.pipeline import Pipeline
from usip_core.simulation.cars import measure_body_size, procedural_car
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, Sensor
from usip_core.simulation.surfaces import sample_outer_surface
from usip_core.simulation.world import Label, Part, World
from usip_core.tracking.table import build_track_table


@pytest.fixture(scope="module")
def tracker():
    return Tracker(device="cpu")


@pytest.mark.parametrize("speed", [0.0, -5.0])
def test_passed_car_is_completed_from_accumulated_views(tracker, speed):
    rng, sensor = np.random.default_rng(3), Sensor(SENSORS["hdl64"].elevations, 1000)
    mesh, ground = procedural_car(rng), Part(block(120, 120, 1).placed((0, 0, -1)), Label.GROUND)
    for index in range(16):
        time = index / 10
        position, pose = (12 + speed * time, 4, 0), make_yaw_pose(0, ((14 + speed) * time, 0, 1.73))
        world = World([ground, Part(mesh.placed(position, np.pi), Label.VEHICLE)])
        points = Scanner(world).scan(sensor, pose, rng).points
        (track,) = tracker(points, index * 10**8, pose)
    size = measure_body_size(mesh)
    box_pose = np.linalg.inv(pose) @ make_yaw_pose(np.pi, np.add(position, (0, 0, size[2] / 2)))
    surface = transform_points(box_pose, sample_outer_surface(mesh, 8000) * size)
    completed = np.r_[points[track.indices], track.remembered, track.generated]
    assert ops.compute_nearest_distances(track.remembered, surface).mean() < 0.05
    assert ops.compute_nearest_distances(track.generated, surface).mean() < 0.08
    assert ops.compute_nearest_distances(surface, completed).mean() < 0.07
    assert track.velocity[0] == pytest.approx(speed, abs=0.6)


def test_lasting_stamp_jump_new_frame_or_long_pause_restarts_tracks_with_new_ids(tracker, drive):
    pipeline, points, ids = Pipeline(tracker), drive[0].points[::3], []
    for time, frame_id in ((5, "a"), (5.1, "a"), (1, "a"), (1.1, "a"), (1.2, "b"), (90, "b")):
        (tracks,) = pipeline(Scan(points, round(time * 1e9), frame_id), guess=np.eye(4))
        assert tracks
        ids.append({track.id for track in tracks})
    assert ids[0] <= ids[1] <= ids[2]
    assert all(min(new) > max(old) for old, new in itertools.pairwise(ids[2:]))
    with pytest.raises(InputError, match="nanoseconds"):
        tracker(points, 0.1)


def test_duplicate_scan_counts_once(tracker, drive):
    def build_tables(repeat_counts):
        pipeline = Pipeline(tracker)
        for index, count in enumerate(repeat_counts):
            for _ in range(count):
                (tracks,) = pipeline(Scan(drive[index].points[::2], index * 10**9, ""))
            yield build_track_table(tracks)

    for expected, table in zip(build_tables([1, 1, 1]), build_tables([4, 2, 1]), strict=True):
        assert len(expected) > 5
        np.testing.assert_allclose(table, expected, atol=1e-3)


def test_different_scan_with_same_stamp_ends_all_tracks(tracker, drive):
    pipeline = Pipeline(tracker)
    (first,), (second,) = (
        list(pipeline(Scan(scan.points[::3], 0, ""), guess=np.eye(4))) for scan in drive[:2]
    )
    assert min(track.id for track in second) > max(track.id for track in first)


def test_tracking_does_not_change_detections(tracker, object_detector, drive):
    objects, _ = Pipeline(object_detector, tracker)(Scan(drive[0].points, 0, ""))
    assert objects
    for item, expected in zip(objects, object_detector(drive[0].points), strict=True):
        assert np.array_equal(item.indices, expected.indices)
        np.testing.assert_allclose(item.box, expected.box, atol=1e-3)
