"""`usip detect` and `usip complete` over many scans."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from usip_core import open_recording, read_cloud
from usip_core.io.formats.pointcloud2 import decode_named_fields
from usip_core.io.recordings.bags import BagRecording
from usip_core.objects.table import OBJECT_POINT_FIELDS, build_point_table, sort_vehicles_first


def list_skipped_scans(stdout):
    return [row["scan"] for row in map(json.loads, stdout.splitlines()) if row.get("skipped")]


@pytest.mark.parametrize("suffix", ["npz", "pcd", "ply"])
def test_rerun_computes_only_missing_results(usip, sequence, drive, detector, tmp_path, suffix):
    command = "detect", sequence, tmp_path, "--format", suffix, "--json"
    assert not list_skipped_scans(usip(*command))
    (tmp_path / f"000002.{suffix}").unlink()
    assert list_skipped_scans(usip(*command)) == ["000000", "000001", "000003"]
    assert np.array_equal(read_cloud(tmp_path / f"000002.{suffix}"), detector(drive[2].points).xyz)


def test_digest_rejects_other_options_scans_or_model(usip, sequence, download, tmp_path):
    usip("detect", sequence, tmp_path)
    original = (tmp_path / "000000.npz").read_bytes()
    for command in (
        ("detect", sequence, tmp_path, "--max-keypoints", 5),
        ("detect", download / "sequences/00", tmp_path),
        ("complete", sequence, tmp_path),
    ):
        assert "--overwrite" in usip(*command, status=1)
    assert (tmp_path / "000000.npz").read_bytes() == original


def test_results_cannot_be_written_among_scans(usip, sequence):
    assert "read as scans" in usip("detect", sequence, sequence / "velodyne", status=1)


def test_result_bag_has_node_topic_and_every_object(
    usip, sequence, drive, object_detector, tmp_path
):
    command = "complete", sequence, tmp_path / "bag", "--format", "bag", "--json"
    usip(*command)
    bag = BagRecording(tmp_path / "bag")
    assert [scan.stamp for scan in bag] == [scan.stamp for scan in open_recording(sequence)]
    message, _ = next(bag.reader.read_messages("sensor_msgs/msg/PointCloud2", "usip/completed"))
    expected = build_point_table(
        drive[0].points, sort_vehicles_first(object_detector(drive[0].points))
    )
    assert np.array_equal(decode_named_fields(message, OBJECT_POINT_FIELDS), expected)
    assert list_skipped_scans(usip(*command))
    assert "existing directory" in usip(*command, "--min-score", 0.9, status=1)


def test_corrupt_scan_is_list_skipped_scans(usip, sequence, tmp_path):
    source = shutil.copytree(sequence, tmp_path / "00")
    (source / "velodyne/000001.bin").write_bytes(b"bad")
    errors = usip("detect", source, tmp_path / "out", status=1)
    assert "000001.bin" in errors
    assert "1 of 4 scans" in errors
    assert sorted(path.stem[-1] for path in (tmp_path / "out").iterdir()) == ["0", "2", "3"]


def test_torchrun_shards_data_set(download, detector, tmp_path):
    root = shutil.copytree(download, tmp_path / "data")
    (root / "sequences/00/velodyne/000000.bin").write_bytes(b"bad")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*torchrun, "-m", "usip_core.cli", "detect", root, root / "out", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    names = [json.loads(line)["scan"] for line in process.stdout.splitlines()]
    assert process.returncode
    assert len(names) == len(set(names)) == 20
    assert len(list(root.glob("out/sequences/*/*.npz"))) == 19


@pytest.mark.parametrize("command", [["detect"], ["convert"], ["detect", "--format", "bag"]])
def test_sigkill_leaves_only_complete_files(usip, sequence, detector, tmp_path, command):
    script = """
import os, pathlib, signal, sys, usip_core.cli
replace, remaining = pathlib.Path.replace, [int(sys.argv[1])]
def replace_or_kill(source, target):
    if not remaining[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    remaining[0] -= 1
    replace(source, target)
pathlib.Path.replace = replace_or_kill
usip_core.cli.main(sys.argv[2:])
"""
    output, complete_count = tmp_path / "out", 2 * (command == ["detect"])
    arguments = [*command, str(sequence), str(output)]
    assert (
        subprocess.run([sys.executable, "-c", script, str(complete_count), *arguments]).returncode
        == -9
    )
    assert len(list(output.glob("[!.]*"))) == complete_count
    usip(*arguments)
    assert len(list(open_recording(output))) == 4
