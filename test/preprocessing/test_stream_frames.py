"""Frame estimation over a stream of scans."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from usip_core import InputError, ops
from usip_core.arrays import as_cloud
from usip_core.preprocessing.config import ScanOptions
from usip_core.preprocessing.frame_estimation import StreamFrameEstimator, estimate_sensor_frame
from usip_core.simulation.drives import simulate_random_drive
from usip_core.simulation.interiors import Room

INVERT = np.float32([1, -1, -1])


def estimate_frames(clouds):
    estimator = StreamFrameEstimator()
    return [estimator.estimate_frame(as_cloud(cloud), ScanOptions()) for cloud in clouds]


def get_up_signs(frames):
    return [round(frame.input_from_level[2, 2] * frame.magnification) for frame in frames]


@pytest.fixture(scope="module")
def room():
    return next(simulate_random_drive(Room(3), 3, 6.0)).points[::3]


@pytest.fixture(scope="module")
def street(drive):
    return drive[0].points[::9]


@pytest.mark.parametrize("body_fraction", [0.6, 0.92, 0.98])
def test_returns_from_robot_body_do_not_change_keypoints(drive, detector, body_fraction):
    scene = drive[0].points[::4] * INVERT
    count = int(len(scene) * body_fraction / (1 - body_fraction))
    body = np.random.default_rng(0).uniform(-0.5, 0.5, (count, 3)).astype(np.float32)
    actual, expected = detector(np.r_[body, scene]).xyz, detector(scene).xyz
    assert np.median(ops.compute_nearest_distances(expected, actual)) < 0.05


def test_scale_is_constant_near_close_range_threshold(room):
    extent = np.quantile(np.linalg.norm(room, axis=1), 0.9)
    sizes = np.random.default_rng(0).normal(1.9, 0.07, 60)
    clouds = [room * np.float32(size / extent) for size in sizes]
    single_frames = [estimate_sensor_frame(cloud, ScanOptions()) for cloud in clouds]
    assert {frame.close_range_scale for frame in single_frames} == {1, 8}
    assert {frame.close_range_scale for frame in estimate_frames(clouds)} == {8}


def test_scale_follows_lasting_scene_change(room, street):
    frames = estimate_frames([room / 15] * 5 + [street] * 40)
    assert frames[8].close_range_scale > 1
    assert frames[-1].close_range_scale == 1


def test_up_and_unit_persist_through_ambiguous_scans(room, street):
    with pytest.raises(InputError, match="set `unit`"):
        estimate_frames([room * INVERT * 1000 / 3])
    assert get_up_signs(estimate_frames([room * INVERT * 2000])) == [1]

    clouds = [street * INVERT] * 4 + [room * INVERT / 3, street, street[:0]]
    frames = estimate_frames([cloud * 1000 for cloud in clouds])
    assert [frame.unit for frame in frames] == [0.001] * 7
    assert get_up_signs(frames[:-1]) == [-1] * 6


def test_convention_is_overridden_once_by_consecutive_scans(room, street):
    clouds = [room] * 6 + [street * INVERT] * 4 + [street] * 40
    frames = estimate_frames(clouds)
    assert get_up_signs(frames) == [1] * 9 + [-1] * 41
    assert len({warning for frame in frames for warning in frame.warnings}) == 1


def test_confirmed_convention_is_final(street):
    frames = estimate_frames([street] * 4 + [street * INVERT] * 40)
    assert get_up_signs(frames) == [1] * 44
    assert not any(frame.warnings for frame in frames)


def test_tilt_is_estimated_per_scan(street):
    tilted = Rotation.from_rotvec([0.25, 0, 0]).apply(street * INVERT)
    frame = estimate_frames([street * INVERT] * 4 + [tilted])[-1]
    assert frame.level_from_input[2, 2] == pytest.approx(-np.cos(0.25), abs=0.01)


def test_origin_follows_sensor_that_leaves_odom_origin(drive):
    offsets = np.float32([[0, 0, 0]] * 5 + [[2, 0, 0], [30, 5, 0]])
    frames = estimate_frames([drive[0].points + offset for offset in offsets])
    np.testing.assert_allclose([frame.origin for frame in frames], offsets, atol=0.05)


@pytest.mark.parametrize(
    ("frame_id", "stamp", "unit"), [("a", 9, 1), ("b", 9, 1e-3), ("a", 2, 1e-3)]
)
def test_new_frame_id_or_earlier_stamp_resets_stream(street, frame_id, stamp, unit):
    estimator, cloud = StreamFrameEstimator(), as_cloud(street)
    for index in range(5):
        estimator.estimate_frame(cloud, ScanOptions(), "a", index)
    assert estimator.estimate_frame(cloud * 1000, ScanOptions(), frame_id, stamp).unit == unit
