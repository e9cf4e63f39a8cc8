"""The package as users get it: its version, its types, its weights and its optional libraries."""

import contextlib
import dataclasses
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import usip_core
from usip_core import InputError
from usip_core.completion.config import ShapeKeywords, ShapeOptions
from usip_core.keypoints.config import DetectorKeywords, DetectorOptions
from usip_core.localization.config import LocalizerKeywords, LocalizerOptions
from usip_core.mapping.config import MapKeywords, MapOptions
from usip_core.objects.config import CompleterKeywords, CompleterOptions
from usip_core.registration.config import RegisterKeywords, RegisterOptions
from usip_core.runtime.weights import (
    SHIPPED_WEIGHTS_DIRECTORY,
    read_tensor_file,
)
from usip_core.tracking.config import TrackerKeywords, TrackerOptions

ROOT = Path(__file__).parents[1]
EMBREE_MODULES = ("embreex", "embreex.mesh_construction", "embreex.rtcore_scene")


def test_version_is_consistent():
    for file, pattern in (
        ("setup.py", r'version="(.*)"'),
        ("package.xml", r"<version>(.*)<"),
        ("CHANGELOG.md", r"## (\d\S+)"),
    ):
        assert re.search(pattern, (ROOT / file).read_text())[1] == usip_core.__version__


@pytest.mark.parametrize(
    ("options", "keywords", "explicit_parameters"),
    [
        (DetectorOptions, DetectorKeywords, {"descriptor_weights", "local_weights"}),
        (CompleterOptions, CompleterKeywords, set()),
        (TrackerOptions, TrackerKeywords, set()),
        (ShapeOptions, ShapeKeywords, set()),
        (RegisterOptions, RegisterKeywords, set()),
        (MapOptions, MapKeywords, set()),
        (LocalizerOptions, LocalizerKeywords, set()),
    ],
)
def test_typed_keywords_match_option_fields(options, keywords, explicit_parameters):
    types = typing.get_type_hints(keywords)
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    assert types
    assert types.keys() == defaults.keys() - explicit_parameters
    for name, annotation in types.items():
        assert type(defaults[name]) in (annotation, *typing.get_args(annotation))


def test_mypy_reports_type_errors_in_user_code(tmp_path):
    api = pytest.importorskip("mypy.api")
    lines = [
        "import numpy as np, usip_core",
        "from usip_core import Completer, Detector, ops, register",
        "cloud = np.zeros((9, 3))",
        "Detector(max_keypoints=3, origin=(1, 2, 3))(cloud).xyz.mean()",
        "ops.find_k_nearest(cloud, cloud, k=3).mean()",
        "Detector(max_keypoint=3)  # wrong",
        "Completer(min_score='high')  # wrong",
        "register(cloud, cloud, refined=False)  # wrong",
        "Completer()(cloud)[0].boxes  # wrong",
        "ops.find_k_nearest(cloud, cloud, count=3)  # wrong",
        "usip_core.Detecter  # wrong",
    ]
    (tmp_path / "program.py").write_text("\n".join(lines))
    with contextlib.chdir(ROOT):
        report, _, _ = api.run([str(tmp_path / "program.py")])
    flagged = {int(line_number) for line_number in re.findall(r"program.py:(\d+): error", report)}
    assert flagged == {index for index, line in enumerate(lines, 1) if "wrong" in line}


@pytest.mark.parametrize(
    "path", sorted(SHIPPED_WEIGHTS_DIRECTORY.iterdir()), ids=lambda path: path.stem
)
def test_corrupted_shipped_weights_fail_checksum(path, tmp_path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    (tmp_path / path.name).write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        read_tensor_file(tmp_path / path.name)


def test_commands_run_without_optional_libraries_or_name_the_missing_one(
    usip, sequence, street_map, tmp_path, monkeypatch
):
    for name in ("open3d", "small_gicp", "lightning", "rclpy", *EMBREE_MODULES):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "usip_core.training.loop", raising=False)
    scan = sequence / "velodyne/000001.bin"
    for command in (
        ["detect", scan],
        ["complete", scan],
        ["locate", scan, street_map[0]],
        ["view", scan, tmp_path / "scan.png"],
        ["register", scan, scan, "--no-refine"],
    ):
        assert usip(*command)
    for command, library in (
        (["register", scan, scan], "small_gicp"),
        (["simulate", tmp_path / "street"], "'.[simulate]'"),
        (["train", "detector", "--output", tmp_path / "run"], "'.[train]'"),
    ):
        (line,) = usip(*command, status=1).splitlines()
        assert library in line


def test_node_reports_missing_rclpy_in_one_line():
    # Without its site packages, Python finds only our own code in the working directory.
    command = [sys.executable, "-S", "-E", "-m", "usip_ros.detector_node"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "rclpy" in process.stderr
