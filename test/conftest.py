import os
from pathlib import Path

import numpy as np
import pytest
import torch

from usip_core import Completer, Detector, ObjectDetector, build_map
from usip_core.cli import main
from usip_core.geometry import make_yaw_pose
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.export import write_sequence
from usip_core.simulation.sensors import SENSORS
from usip_ros.harness.processes import restrict_discovery_to_localhost

restrict_discovery_to_localhost()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def get_data_directory(name):
    directory = Path(os.environ.get("USIP_DATA", "")) / name
    if "USIP_DATA" not in os.environ or not directory.is_dir():
        pytest.skip(f"needs real data: set USIP_DATA to the directory that holds {name}/")
    return directory


@pytest.fixture
def triton_kernels(monkeypatch):
    """Without a GPU, large tiles: the interpreter's run time depends on their number, not size."""
    pytest.importorskip("triton")
    sizes = {
        "neighbors._QUERIES": 512,
        "neighbors._REFERENCES": 512,
        "edges._NODES": 512,
        "edges._EDGES": 8192,
        "grids._KEYS": 4096,
        "grids._ROWS": 1024,
        "ground._BLOCKS": 64,
        "ground._CELLS": 2048,
        "ground._SOURCES": 64,
        "ground._POINTS": 8192,
        "images._BLOCK": 8192,
        "radius_search._CENTERS": 256,
        "radius_search._KEYS": 8192,
        "rows._BLOCK": 8192,
    }
    for name, size in sizes.items() if os.environ.get("TRITON_INTERPRET") else ():
        monkeypatch.setattr(f"cuda_ext.triton_kernels.{name}", size)


@pytest.fixture
def usip(capsys):
    """A function that runs `usip` and returns stdout, or stderr if `status` is not 0."""

    def run_command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run_command


@pytest.fixture(scope="session")
def lidar_data():
    return get_data_directory("lidar")


@pytest.fixture(scope="session")
def releases():
    return sorted(path for path in get_data_directory("released").iterdir() if path.is_dir())


@pytest.fixture(scope="session")
def shape_data():
    return get_data_directory("shapes")


@pytest.fixture(scope="session")
def drive():
    """Four KITTI-sized scans of a street that no model was trained on, 2 m apart."""
    return list(steady_drive(seed=0, sensor=SENSORS["hdl64"], scans=4, step=2.0))


@pytest.fixture(scope="session")
def sequence(drive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kitti") / "00"
    write_sequence(directory, drive, period=0.1)
    return directory


@pytest.fixture(scope="session")
def download(tmp_path_factory):
    """KITTI odometry's layout: two training sequences, one for validation, one for testing."""
    root = tmp_path_factory.mktemp("dataset")
    (root / "poses").mkdir()
    for index in (0, 8, 9, 11):
        directory = root / f"sequences/{index:02d}"
        write_sequence(directory, steady_drive(index, SENSORS["vlp16"], 5, step=4.0), period=0.1)
        (directory / "poses.txt").rename(root / f"poses/{index:02d}.txt")
    (root / "poses/11.txt").unlink()
    return root


@pytest.fixture(scope="session")
def detector():
    detector = Detector(device="cpu")
    detector.warm_up()
    return detector


@pytest.fixture(scope="session")
def completer():
    completer = Completer(device="cpu")
    completer.warm_up()
    return completer


@pytest.fixture(scope="session")
def object_detector():
    return ObjectDetector(device="cpu")


@pytest.fixture(scope="session")
def street_map(drive, tmp_path_factory):
    """The first and last scan of `drive`, by a sensor mounted off-center on its robot."""
    mount, path = make_yaw_pose(0.5, (1.0, 0.2, 1.5)), tmp_path_factory.mktemp("map") / "street.map"
    scans_with_poses = [(scan.points, scan.pose @ np.linalg.inv(mount)) for scan in drive]
    build_map(scans_with_poses, mount, spacing=5.0, device="cpu").save(path)
    return path, mount
