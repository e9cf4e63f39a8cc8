"""Labels, point assignment, false positives, filtering and the box table."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial.transform import Rotation
from staged_scans import simulate_staged_scan
from synthetic_objects import POSITIONS, simulate_all_labels

from usip_core import ObjectDetector, Vehicle
from usip_core.errors import WarningLog
from usip_core.evaluation.objects import count_objects, simulate_warehouse_scans
from usip_core.labels import LABELS, VEHICLE_LABELS
from usip_core.objects.detector import filter_objects
from usip_core.objects.table import build_object_table, build_point_table, compute_table_corners
from usip_core.ops.dispatch import enable_fixed_shapes
from usip_core.preprocessing.preprocessed_scan import preprocess_cloud
from usip_core.simulation import figures
from usip_core.simulation.world import Label, Part


def test_every_label_is_detected_and_only_vehicles_are_completed(object_detector):
    objects = object_detector(simulate_all_labels())
    assert sorted(item.label for item in objects) == sorted(LABELS)
    scores = [item.score for item in objects]
    assert scores == sorted(scores, reverse=True)
    for item in objects:
        assert np.hypot(*item.box[:2] - POSITIONS[item.label]) < 0.3 + 0.1 * item.box[3]
        assert isinstance(item, Vehicle) == (item.label in VEHICLE_LABELS)
        assert isinstance(item, Vehicle) == bool(len(item.generated))


def test_simulated_weights_detect_cars_and_people():
    objects = ObjectDetector(weights="simulated")(simulate_all_labels())
    boxes = {item.label: item.box for item in objects}
    for label in ("car", "pedestrian", "cyclist"):
        assert np.hypot(*boxes[label][:2] - POSITIONS[label]) < 0.5


def test_filtered_detections_equal_the_completer_result(object_detector, completer):
    scan = preprocess_cloud(simulate_all_labels(), object_detector.options, WarningLog())
    objects = object_detector.detect_objects(scan)
    vehicles = filter_objects(objects, completer.options.min_score, completer.labels)
    expected = completer.detect_objects(scan)
    assert len(expected) == len(VEHICLE_LABELS)
    assert [item.box.tolist() for item in vehicles] == [item.box.tolist() for item in expected]
    assert np.array_equal(vehicles.compute_ground_mask(), expected.compute_ground_mask())
    assert len(filter_objects(objects, objects[1].score)) == 2


def test_concurrent_calls_equal_sequential_calls(object_detector, drive):
    def compute_results(points):
        objects = object_detector(points)
        boxes = np.array([item.box for item in objects])
        completion = object_detector.completion_model.complete_clouds(
            [points[item.indices] for item in objects[:2]], boxes[:2]
        )
        return build_point_table(points, objects), boxes, *completion

    clouds = [simulate_all_labels(), drive[0].points[::2]]
    expected = list(map(compute_results, clouds))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(compute_results, 3 * clouds)), 3 * expected)


def test_person_beside_car_keeps_their_points(object_detector):
    car_width, detected_count = simulate_staged_scan([])[1][1], 0
    for seed in range(8):
        person = figures.walker(np.random.default_rng(seed))
        y = 6 - car_width / 2 - 0.1 - person.vertices[:, 1].max()
        part = Part(person.placed((3 + seed % 3, y, 0)), Label.PERSON)
        scan, _ = simulate_staged_scan([(4, 6, 0)], [part])
        indices = {item.label: item.indices for item in object_detector(scan.points)}
        expected = np.flatnonzero((scan.labels == Label.PERSON) & (scan.points[:, 2] > -1.45))
        if "pedestrian" in indices:
            detected_count += 1
            assert np.isin(expected, indices["pedestrian"]).mean() > 0.85
            assert np.isin(expected, indices["car"]).mean() < 0.1
    assert detected_count >= 6


def test_warehouses_give_few_false_vehicles(object_detector):
    assert count_objects(object_detector, simulate_warehouse_scans(4))["vehicles a scan"] <= 0.5


def test_table_rows_reproduce_corners_in_rotated_frame(object_detector):
    rotation = Rotation.from_euler("xz", [90, 30], degrees=True)
    objects = object_detector(rotation.apply(simulate_all_labels()), up=rotation.apply([0, 0, 1]))
    assert len(objects) >= 4
    corners = compute_table_corners(build_object_table(objects))
    np.testing.assert_allclose(corners, [item.corners for item in objects], atol=1e-3)


def test_fixed_shapes_give_the_same_detections(object_detector):
    """A CUDA graph processes every cell of the grid, those at its border too."""
    points = simulate_all_labels()
    expected = object_detector(points)
    with enable_fixed_shapes():
        actual = object_detector(points)
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose([o.box for o in actual], [o.box for o in expected], atol=1e-3)
