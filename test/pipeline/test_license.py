"""With `simulated` weights, no non-commercial file is opened."""

import pytest

from usip_core import Detector, InputError, Localizer, ObjectDetector, Registrar, Scan, Tracker
from usip_core.pipeline import Pipeline, stages
from usip_core.runtime import weights

KEYPOINT_FILES = {"detector_simulated", "descriptor_simulated"}
PERMISSIVE_FILES = KEYPOINT_FILES | {"vehicles_simulated", "local_default"}


@pytest.fixture
def opened(monkeypatch):
    """The stems of the weights files that have been read."""
    stems, read_file = set(), weights.read_tensor_file
    monkeypatch.setattr(weights, "read_tensor_file", lambda p: stems.add(p.stem) or read_file(p))
    stages._load_detector.cache_clear()
    return stems


def test_tracker_without_a_pose(opened, drive):
    tracker = Tracker(weights="simulated")
    for index, scan in enumerate(drive[:2]):
        tracker(scan.points[::4], index * 10**8)
    assert KEYPOINT_FILES <= opened <= PERMISSIVE_FILES


@pytest.mark.parametrize("model_type", [None, Detector, ObjectDetector])
def test_odometry_of_a_pipeline(opened, drive, model_type):
    if model_type:
        pipeline = Pipeline(model_type(weights="simulated"), odometry=True)
    else:
        pipeline = Pipeline(odometry=True, weights="simulated")
    for index, scan in enumerate(drive[:2]):
        pipeline.process_scan(Scan(scan.points[::4], index * 10**8, ""))
    assert KEYPOINT_FILES <= opened <= PERMISSIVE_FILES


def test_registrar(opened):
    Registrar(weights="simulated")
    assert KEYPOINT_FILES <= opened <= PERMISSIVE_FILES


@pytest.mark.parametrize(
    ("command", "output", "options"),
    [
        ("track", "tracks.csv", []),
        ("view", "tracks.png", ["--tracks", "--scans", 2]),
        ("map", "site.map", ["--use-poses", "none"]),
    ],
)
def test_commands(opened, usip, sequence, tmp_path, command, output, options):
    usip(command, sequence, tmp_path / output, "--weights", "simulated", *options)
    assert KEYPOINT_FILES <= opened <= PERMISSIVE_FILES


def test_default_tracker_keeps_the_default_keypoints(opened):
    assert Pipeline(Tracker()).stages["global_registration"].detector
    assert {"detector_default", "descriptor_default"} <= opened


def test_map_with_non_commercial_weights_is_rejected(street_map):
    with pytest.raises(InputError, match="non-commercial detector weights"):
        Pipeline(Localizer(street_map[0]), weights="simulated")
