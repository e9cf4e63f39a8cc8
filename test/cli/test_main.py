"""The `usip` entry point: imports, the version, and the advice in error messages."""

import re
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest

from usip_core import __version__
from usip_core.cli import main
from usip_core.cli.console import remove_unsupported_advice


def test_help_and_version_import_no_torch_and_core_imports_no_ros():
    script = """
import contextlib, importlib, pkgutil, sys, usip_core.cli
for flag in ("--help", "--version"):
    with contextlib.suppress(SystemExit):
        usip_core.cli.main([flag])
assert "torch" not in sys.modules
for module in pkgutil.walk_packages(usip_core.__path__, "usip_core."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
assert not {"rclpy", "usip_ros", "open3d"} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith(f"\nusip {__version__}\n")


def test_invalid_input_prints_one_line(usip, sequence, tmp_path):
    for arguments in (
        ["detect", tmp_path / "missing"],
        ["detect", sequence, tmp_path / "all.ply"],
        ["detect", sequence, "--max-keypoints", 0],
        ["complete", tmp_path],
        ["convert", sequence, tmp_path / "bag", "--topic", "my points"],
        ["eval", "detector", tmp_path],
    ):
        assert usip(*arguments, status=1).count("\n") == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("a exists; pass --overwrite", "a exists"),
        ("bad poses; pass --mount; or --no-check-poses", "bad poses; or --no-check-poses"),
        ("--mount is invalid; see the docs", None),
        ("truncated; run `ros2 bag reindex --storage mcap`", None),
        ("no scans in a; b--c or a/--b", None),
    ],
)
def test_advice_is_removed_only_for_unsupported_flags(message, expected):
    assert remove_unsupported_advice(message, Namespace(check_poses=None)) == (expected or message)


def test_overwrite_is_not_advised_where_it_replaces_nothing(usip, sequence, tmp_path):
    (bag := tmp_path / "bag").touch()
    for arguments in (
        ["convert", sequence, bag],
        ["simulate", bag],
        ["detect", sequence, bag, "--format", "bag"],
    ):
        error = usip(*arguments, status=1)
        assert "already exists" in error
        assert "--overwrite" not in error


def test_missing_small_gicp_affects_only_refinement_and_gives_valid_advice(
    usip, drive, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "small_gicp", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    for index in range(3):
        np.save(f"scans/{index}.npy", drive[index].points[::4])
    assert "tracks" in usip("track", "scans")
    (error,) = usip("register", "scans/0.npy", "scans/0.npy", status=1).splitlines()
    assert "small_gicp" in error
    assert "--no-refine" in error
    with pytest.raises(SystemExit):
        main(["register", "--help"])
    help_text = capsys.readouterr().out
    assert [flag for flag in re.findall("--[a-z-]+", error) if flag not in help_text] == []
