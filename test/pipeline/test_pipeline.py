"""The stage graph of the real models."""

import gc
import weakref

import numpy as np
import pytest

from usip_core import Detector, InputError, Localizer, Scan, Tracker
from usip_core.geometry import compute_pose_error
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.pipeline import Pipeline
from usip_core.pipeline.stages import create_stages


def make_stream(clouds):
    return [Scan(cloud, index * 10**8, "lidar") for index, cloud in enumerate(clouds)]


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *values: calls.append(1) or function(*values))
    return calls


@pytest.fixture(scope="module")
def tracker():
    return Tracker(device="cpu")


def test_results_come_in_the_documented_order_and_equal_those_of_single_calls(
    drive, detector, completer, tracker, street_map, monkeypatch
):
    localizer, points = Localizer(street_map[0]), drive[1].points
    expected = detector(points), completer(points), localizer(points)
    calls = [count_calls(monkeypatch, d, "detect_objects") for d in (completer, tracker.detector)]
    pipeline = Pipeline(localizer, tracker, completer, detector, odometry=True)
    keypoints, vehicles, odometry, tracks, pose = pipeline(Scan(points, 0, "lidar"))
    assert calls == [[], [1]]
    assert np.array_equal(keypoints.xyz, expected[0].xyz)
    assert keypoints.descriptors is None
    assert len(vehicles) > 0
    np.testing.assert_allclose([v.box for v in vehicles], [v.box for v in expected[1]], atol=1e-3)
    assert odometry.state == "tracked"
    assert len({track.id for track in tracks}) > 0
    assert np.array_equal(pose.inliers, expected[2].inliers)


def test_detector_with_other_options_than_the_trackers_runs_a_separate_inference(
    completer, tracker
):
    stricter = completer.with_options(completer.options.replace_fields({"min_score": 0.9}))
    assert Pipeline(stricter, tracker).stages["objects"].input_names == ("scan",)


def test_concurrent_stages_give_the_results_of_sequential_ones(
    drive, detector, object_detector, tracker, street_map
):
    models = detector, object_detector, tracker, Localizer(street_map[0])
    sequential, concurrent = Pipeline(*models), Pipeline(*models)
    scans = make_stream(scan.points[::3] for scan in drive[:3])
    futures = [concurrent.submit_scan(scan) for scan in scans][-1]
    keypoints, objects, tracks, pose = [list(sequential(scan)) for scan in scans][-1]
    concurrent.wait_until_idle()
    assert np.array_equal(futures["keypoints"].result().xyz, keypoints.xyz)
    for name, expected in (("objects", objects), ("tracks", tracks)):
        assert len(expected) > 0
        boxes = [item.box for item in futures[name].result()]
        np.testing.assert_allclose(boxes, [item.box for item in expected], atol=1e-3)
    assert pose.success
    np.testing.assert_allclose(futures["pose"].result().transform, pose.transform, atol=1e-4)


def test_new_options_keep_track_ids_and_odometry(drive, tracker):
    pipeline, scans = Pipeline(tracker, odometry=True), make_stream(s.points[::2] for s in drive)
    _, before = [list(pipeline(scan)) for scan in scans[:2]][-1]
    options = tracker.options.replace_fields({"max_range": 40.0, "max_age": 0.0})
    pipeline.set_stages(create_stages([tracker.with_options(options)], odometry=True))
    odometry, after = pipeline(scans[2])
    assert compute_pose_error(drive[0].pose @ odometry.transform, drive[2].pose)[0] < 0.1
    assert len({track.id for track in before} & {track.id for track in after}) > len(after) / 2
    assert not any(track.coasting for track in after)


def test_tracker_is_in_no_reference_cycle():
    gc.disable()
    try:
        reference = weakref.ref(Tracker(device="cpu"))
        assert reference() is None
    finally:
        gc.enable()


def test_stages_with_different_frame_options_are_rejected(completer):
    with pytest.raises(InputError, match="must agree"):
        Pipeline(Detector(max_range=30.0), completer)


def test_global_localization_runs_only_while_the_pose_is_unknown(drive, street_map, monkeypatch):
    localizer = Localizer(street_map[0])
    searches = count_calls(monkeypatch, localizer, "localize_scan")
    pipeline, counts = Pipeline(localizer), []
    for seconds, scan in zip((0, 0.1, 0.2, 60), drive, strict=True):
        (pose,) = pipeline(Scan(scan.points, int(seconds * 1e9), "lidar"))
        assert compute_pose_error(pose.transform @ street_map[1], scan.pose)[0] < 0.2
        counts.append(len(searches))
    assert counts == [1, 1, 1, 2]


def test_bag_is_a_stream_and_a_directory_of_clouds_is_not(usip, drive, tmp_path):
    clouds = [drive[0].points[::4] * 1000] * 2 + [drive[0].points[::4] * 100]
    write_bag(tmp_path / "bag", make_stream(clouds), "points", "sqlite3")
    assert usip("detect", tmp_path / "bag").count("keypoints") == 3
    (tmp_path / "clouds").mkdir()
    for index, cloud in enumerate(clouds):
        np.save(tmp_path / f"clouds/{index}.npy", cloud)
    assert "set `unit`" in usip("detect", tmp_path / "clouds", status=1)
