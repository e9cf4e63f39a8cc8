"""Compatibility with the files and the public names of earlier releases."""

import importlib
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.spatial import KDTree

from usip_core import Completer, Detector, Localizer, ShapeCompleter, read_cloud
from usip_ros.host.config import PARAMETER_NAMES

ROOT = Path(__file__).parents[1]
FLOAT32_CPU = {"device": "cpu", "precision": "float32"}
PUBLIC_NAMES = {
    "usip_core": "Completer DetectedObject Detector InputError Keypoints Localizer ObjectDetector "
    "Registrar Registration ShapeCompleter Track Tracker Vehicle build_map "
    "open_recording read_cloud read_fields register __version__",
    "usip_core.pipeline": "Pipeline",
    "usip_core.simulation.drives": "steady_drive",
    "usip_core.simulation.sensors": "Sensor",
    "usip_core.simulation.interiors": "Room Tunnel",
    "usip_core.cli": "main",
    "usip_ros.demo": "main",
    **{
        f"usip_ros.{name}_node": "main"
        for name in (
            "detector",
            "completion",
            "tracker",
            "localizer",
            "pipeline",
            "player",
            "viewer",
        )
    },
}


# For each result: how many of the best released rows are compared, and the tolerance in meters.
TOLERANCES = {"keypoints": (64, 0.2), "boxes": (8, 0.3), "shape": (None, 0.02)}
MIN_MATCHED_FRACTION = 0.8


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_public_names_are_importable(module):
    names = PUBLIC_NAMES[module].split()
    assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []


def extract_files(release, directory, output_directory):
    """Return {stem: path} for the files of `directory` at the release's commit."""

    def run_git(*arguments):
        process = subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)
        if process.returncode:
            pytest.skip(f"needs the project's history back to {release.name}")
        return process.stdout

    files = {}
    for name in run_git("ls-tree", "--name-only", release.name, f"{directory}/").decode().split():
        files[Path(name).stem] = file = output_directory / Path(name).name
        file.write_bytes(run_git("show", f"{release.name}:{name}"))
    return files


@pytest.fixture
def scan(lidar_data):
    return read_cloud(lidar_data / "kitti_odometry/sequences/00/velodyne/000003.bin")


def test_released_maps_give_the_released_pose(releases, scan):
    assert releases
    for release in releases:
        (path,) = release.glob("*.map")
        result = Localizer(path, **FLOAT32_CPU)(scan)
        expected = np.load(release / "answers.npz")["pose"]
        assert result.success
        assert np.linalg.norm(result.transform[:3, 3] - expected[:3, 3]) < 0.15
        np.testing.assert_allclose(result.transform[:3, :3], expected[:3, :3], atol=5e-3)


def run_released_models(weights, scan, shape):
    """Return the results of all files in `weights`, under the keys of answers.npz."""
    results = {"shape_generated": ShapeCompleter(weights=weights.pop("shapes_default"))(shape)}
    for name, suffix in (("default", ""), ("simulated", "_simulated"), ("fast", "_fast")):
        if detector_path := weights.pop(f"detector_{name}", None):
            options = dict(FLOAT32_CPU)
            if descriptor_path := weights.pop(f"descriptor_{name}", None):
                options |= {"descriptors": True, "descriptor_weights": descriptor_path}
            keypoints = Detector(weights=detector_path, **options)(scan)
            results[f"keypoints{suffix}"] = keypoints.xyz
            if descriptor_path:
                results[f"descriptors{suffix}"] = keypoints.descriptors
        if path := weights.pop(f"vehicles_{name}", None):
            vehicles = Completer(weights=path, **FLOAT32_CPU)(scan)
            results[f"boxes{suffix}"] = np.array([vehicle.box for vehicle in vehicles])
    if path := weights.pop("local_default", None):
        detector = Detector(model="local", local_weights=path, **FLOAT32_CPU)
        results["keypoints_local"] = detector(scan).xyz
    assert not weights
    return results


def test_released_weights_give_the_released_results(releases, scan, tmp_path):
    assert releases
    for release in releases:
        expected = np.load(release / "answers.npz")
        weights = extract_files(release, "usip_core/weights", tmp_path)
        results = run_released_models(weights, scan, expected["shape"])
        assert set(expected) == {*results, "shape", "pose"}
        for key in (key for key in results if not key.startswith("descriptors")):
            row_count, tolerance = TOLERANCES[key.partition("_")[0]]
            distances, indices = KDTree(results[key][:, :3]).query(expected[key][:row_count, :3])
            is_matched = distances < tolerance
            assert is_matched.mean() >= MIN_MATCHED_FRACTION, (release.name, key)
            descriptor_key = key.replace("keypoints", "descriptors")
            if descriptor_key != key and descriptor_key in results:
                products = results[descriptor_key][indices] * expected[descriptor_key][:row_count]
                assert np.median(products.sum(axis=1)[is_matched]) > 0.95, (release.name, key)


def test_released_parameter_files_name_only_existing_parameters(releases, tmp_path):
    assert releases
    for release in releases:
        paths = extract_files(release, "config", tmp_path).values()
        documents = [yaml.safe_load(path.read_text()) for path in paths if path.suffix == ".yaml"]
        nodes = [node for document in documents for node in document.values()]
        assert nodes
        assert all(node["ros__parameters"].keys() <= PARAMETER_NAMES for node in nodes)
