import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from usip_core import Detector, InputError, ops
from usip_core.datasets.tables import read_pairs
from usip_core.evaluation.repeatability import (
    compute_mean_repeatability,
    compute_repeatability,
    detect_pairs,
    group_pairs,
)
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.keypoints import models
from usip_core.preprocessing.preprocessed_scan import preprocess_example_scan
from usip_core.runtime import weights as weights_module
from usip_core.runtime.example_scan import make_example_scan
from usip_core.runtime.weights import PERMISSIVE_LICENSE, get_license_terms, list_shipped_weights
from usip_core.simulation.drives import simulate_random_drive
from usip_core.simulation.interiors import Room, Tunnel


def test_keypoints_are_sorted_separated_near_cloud_and_deterministic(detector, drive):
    points = drive[0].points
    keypoints = detector(points)
    assert 200 < len(keypoints) <= 256
    assert (keypoints.xyz.shape, keypoints.sigma.shape) == ((len(keypoints), 3), (len(keypoints),))
    assert keypoints.sigma[0] > 0
    assert (np.diff(keypoints.sigma) >= 0).all()
    assert pdist(keypoints.xyz).min() >= 1.0
    assert np.median(ops.compute_nearest_distances(keypoints.xyz, points)) < 0.15
    padded = np.r_[np.c_[points, points[:, 0]].astype(float), np.full((3, 4), np.nan)]
    assert np.array_equal(detector(padded).xyz, keypoints.xyz)
    assert np.array_equal(Detector(max_keypoints=10)(points).xyz, keypoints.xyz[:10])


def test_keypoints_repeat_across_viewpoint_and_heading(detector, drive):
    first, last, rotation = drive[0], drive[-1], make_yaw_pose(2.0)
    rotated_keypoints = detector(transform_points(rotation, last.points))
    a = transform_points(first.pose, detector(first.points).xyz)
    b = transform_points(last.pose @ rotation.T, rotated_keypoints.xyz)
    assert compute_repeatability(a, b, 64) > 40


def test_tilted_scan_gives_same_keypoints_in_input_frame(detector, drive):
    points, tilt = drive[0].points, Rotation.from_rotvec([15, -12, 0], degrees=True)
    restored = tilt.inv().apply(detector(tilt.apply(points)).xyz)
    assert compute_repeatability(detector(points).xyz, restored, 64) > 60


def test_default_precision_agrees_with_float32(detector, drive):
    expected = Detector(precision="float32")(drive[0].points)
    assert compute_repeatability(expected.xyz, detector(drive[0].points).xyz, 128) > 85


@pytest.mark.parametrize("world", [Room, Tunnel])
def test_indoor_keypoints_lie_on_structure(world):
    points = next(simulate_random_drive(world(1), 1, length=6.0)).points
    for weights in ("default", "simulated"):
        keypoints = Detector(weights=weights)(points)
        distances = ops.compute_nearest_distances(keypoints.xyz, points)
        assert len(keypoints) > 20
        assert np.median(distances[:16]) < 0.3
        assert distances.max() < 0.85


@pytest.mark.parametrize("count", [0, 1, 2, 20, 300])
def test_tiny_and_degenerate_clouds_give_valid_results(detector, completer, count):
    uniform = np.random.default_rng(count).uniform(-8, 8, (count, 3))
    for points in (uniform, uniform * (1, 1, 0), np.full((count, 3), 5), uniform * np.nan):
        keypoints = detector(points)
        assert len(keypoints) <= count
        assert np.isfinite(keypoints.xyz).all()
        assert completer(points) == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_gpu_raises_input_error():
    with pytest.raises(InputError, match="no usable GPU"):
        Detector(device="cuda")


@pytest.mark.parametrize(("name", "cell", "unit"), [("street", 0.0, 1.0), ("local", 0.5, 0.5)])
def test_model_reports_its_scale_and_weights(detector, name, cell, unit):
    model = detector.get_model(name, 0.5)
    keypoints = model.detect_keypoints(preprocess_example_scan(), 10)
    assert (model.name, model.cell, len(keypoints)) == (name, cell, 10)
    assert (keypoints.cell, keypoints.length_unit) == (cell, unit)
    assert keypoints.is_local == model.is_local == ("local" in model.weight_files)
    assert keypoints.descriptors is None


def test_local_model_reads_user_nms_radius_in_meters():
    keypoints = Detector(model="local", cell=0.3, nms_radius=2.0)(make_example_scan())
    assert len(keypoints) > 5
    assert 2.0 <= pdist(keypoints.xyz).min() < 4.0


def test_simulated_weights_load_nothing_non_commercial(monkeypatch):
    paths, read_file = set(), weights_module.read_tensor_file
    monkeypatch.setattr(
        weights_module, "read_tensor_file", lambda path: paths.add(path) or read_file(path)
    )
    detector = Detector(weights="simulated", descriptors=True, device="cpu")
    for name in ("street", "local"):
        keypoints = detector.get_model(name).detect_keypoints(preprocess_example_scan())
        assert len(keypoints.descriptors) > 0
    expected = {"detector_simulated", "descriptor_simulated", "local_default"}
    assert {path.stem for path in paths} == expected
    terms = {kind: get_license_terms(file, kind) for kind, file in detector.weight_files.items()}
    assert terms == dict.fromkeys(("detector", "descriptor", "local"), PERMISSIVE_LICENSE)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, "descriptor_default"),
        ({"weights": list_shipped_weights("detector")["simulated"]}, "descriptor_simulated"),
        ({"weights": "simulated", "descriptor_weights": "default"}, "descriptor_default"),
    ],
)
def test_descriptor_weights_follow_detector_unless_named(keywords, expected):
    detector = Detector(descriptors=True, device="cpu", **keywords)
    assert detector.weight_files["descriptor"].path.stem == expected


def test_concurrent_calls_match_serial_calls_and_load_local_model_once(monkeypatch):
    calls, create_function = [], models.create_local_function
    monkeypatch.setattr(
        models, "create_local_function", lambda *args: calls.append(args) or create_function(*args)
    )
    detector, scan = Detector(descriptors=True, device="cpu"), preprocess_example_scan()

    def detect_with(name):
        return detector.get_model(name).detect_keypoints(scan)

    names = ["local", "local", "street", "street"] * 2
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(detect_with, names))
    expected = {name: detect_with(name) for name in set(names)}
    assert len(calls) == 1
    for name, result in zip(names, results, strict=True):
        assert len(result) > 0
        np.testing.assert_array_equal(result.xyz, expected[name].xyz)
        np.testing.assert_array_equal(result.descriptors, expected[name].descriptors)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_process_gives_same_keypoints_as_parent(detector, drive):
    points, thread_count = drive[0].points[::4], torch.get_num_threads()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(detector(points).xyz))
    torch.set_num_threads(2)
    try:
        expected = detector(points).xyz
        child.start()
    finally:
        torch.set_num_threads(thread_count)
    try:
        np.testing.assert_allclose(results.get(timeout=60), expected, atol=1e-4)
    finally:
        child.kill()
        child.join()
    assert len(expected) > 0


def test_repeatability_on_real_scans(detector, lidar_data):
    def detect_arrays(scan):
        keypoints = detector(scan)
        assert np.hypot(*keypoints.xyz[:16, :2].T).min() > 2.2, "a keypoint is on the ego vehicle"
        return keypoints.xyz, keypoints.sigma

    groups = group_pairs(read_pairs(lidar_data / "pairs.tsv"))
    assert [len(pairs) for pairs in groups.values()] == [30, 7]
    for name, minimum in (("KITTI", 63), ("other sensors", 58)):
        assert compute_mean_repeatability(detect_pairs(detect_arrays, groups[name]))[64] >= minimum
