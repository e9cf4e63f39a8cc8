"""The preprocessed scan that stages share."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from usip_core import Localizer, Scan
from usip_core.errors import WarningLog
from usip_core.pipeline import Pipeline
from usip_core.preprocessing import preprocessed_scan
from usip_core.preprocessing.config import FrameOptions
from usip_core.preprocessing.preprocessed_scan import preprocess_cloud


@pytest.fixture
def ground_calls(monkeypatch):
    """The (min_range, max_range) of each call that crops a cloud and estimates its ground."""
    calls, make_level_cloud = [], preprocessed_scan.make_level_cloud

    def record_call(xyz, *limits):
        calls.append(limits)
        return make_level_cloud(xyz, *limits)

    monkeypatch.setattr(preprocessed_scan, "make_level_cloud", record_call)
    return calls


def test_all_stages_use_one_crop_and_ground(drive, detector, completer, street_map, ground_calls):
    pipeline, points = Pipeline(Localizer(street_map[0]), completer, detector), drive[1].points
    original = points.copy()
    ground_calls.clear()
    keypoints, vehicles, pose = pipeline(Scan(points, 0, "lidar"))
    assert ground_calls == [(1, 75)]
    assert pose.success
    assert np.array_equal(points, original)
    assert np.array_equal(keypoints.xyz, detector(points).xyz)
    assert len(vehicles) == len(completer(points)) > 0


def test_concurrent_readers_use_one_crop_and_ground(drive, ground_calls):
    scan = preprocess_cloud(drive[0].points, FrameOptions(), WarningLog())
    with ThreadPoolExecutor(8) as executor:
        clouds = list(executor.map(scan.get_level_cloud, [None] * 8, [60.0, 75.0] * 4))
    assert ground_calls == [(1, 75)]
    assert len({id(cloud) for cloud in clouds}) == 2
    short, full = clouds[:2]
    is_near = full.xyz.norm(dim=1) <= 60
    assert 0 < is_near.sum() < len(is_near)
    for actual, expected in zip(short, full, strict=True):
        assert np.array_equal(actual, expected[is_near])


def test_max_range_option_replaces_model_ranges(drive, ground_calls):
    scan = preprocess_cloud(drive[0].points, FrameOptions(max_range=20.0), WarningLog())
    assert scan.get_level_cloud() is scan.get_level_cloud(None, 75.0)
    assert ground_calls == [(1, 20)]


def test_scaled_scan_is_shared(drive):
    scan = preprocess_cloud(drive[0].points, FrameOptions(), WarningLog())
    assert scan.apply_scale(2.0).get_level_cloud() is scan.apply_scale(2.0).get_level_cloud()


def test_preprocessing_and_array_operations_import_no_torch():
    script = """if True:
        import sys
        from usip_core import ops
        from usip_core.preprocessing import config, frame_estimation, tiling
        from usip_core.runtime.example_scan import make_example_scan
        cloud = make_example_scan() + 40
        frame = frame_estimation.estimate_sensor_frame(cloud, config.FrameOptions())
        ops.downsample_voxels(frame.to_level_frame(cloud), 0.5)
        assert frame.origin.any() and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
