"""Batch results: unusual paths, data set discovery, reruns, and CSV and JSON output."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pytest

from usip_core import InputError, open_recording
from usip_core.io.formats.clouds import write_cloud
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.io.recordings.discovery import find_recordings
from usip_core.io.recordings.scans import Scan
from usip_core.objects.table import BOX_FIELDS, sort_vehicles_first
from usip_core.runtime import weights

UNUSUAL_NAMES = [
    "run#1",
    "-what?",
    "~a%20b",
    'it\'s "[so]*":雪',
    "a" * 255,
    os.fsdecode(b"caf\xe9"),
]


@pytest.fixture
def scans(drive, tmp_path):
    (directory := tmp_path / "scans").mkdir()
    for index in range(2):
        np.save(directory / f"{index}.npy", drive[index].points[::40])
    return directory


def parse_json_lines(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
@pytest.mark.parametrize("name", UNUSUAL_NAMES, ids=lambda name: ascii(name[:9]))
def test_bag_path_may_contain_any_character(usip, scans, monkeypatch, name, storage):
    monkeypatch.chdir(scans.parent)
    scans.rename(name)
    (nested := scans.parent / "out" / name / name).mkdir(parents=True)
    monkeypatch.chdir(nested)
    usip("convert", scans.with_name(name), f"./{name}", "--storage", storage)
    assert len(list(open_recording(f"./{name}"))) == 2
    assert len([path for path in scans.with_name("out").rglob("*") if path.is_file()]) == 2


def test_leading_tilde_expands_to_home_directory(usip, scans, monkeypatch):
    monkeypatch.setenv("HOME", str(scans.parent))
    monkeypatch.chdir(scans)
    usip("convert", "~/scans", "~/bag")
    usip("convert", "~/bag", "./~/bag")
    assert len(open_recording(scans / "~/bag")) == len(open_recording(scans.with_name("bag"))) == 2


def test_result_bag_is_current_only_if_digest_matches(usip, scans, tmp_path):
    command = "detect", scans, tmp_path / "bag", "--format", "bag"
    usip(*command)
    assert "up to date" in usip(*command)
    assert "delete it" in usip(*command, "--storage", "mcap", status=1)
    moved = shutil.copytree(scans, tmp_path / "moved")
    assert "up to date" in usip("detect", moved, *command[2:])
    np.save(moved / "1.npy", np.load(moved / "1.npy") + 1)
    assert "another source" in usip("detect", moved, *command[2:], status=1)
    (tmp_path / "bag/bag.db3").write_bytes((tmp_path / "bag/bag.db3").read_bytes()[:-9])
    assert "lacks scans" in usip(*command, status=1)


def test_unreadable_scan_is_omitted_from_bag_and_reported_every_run(usip, scans, tmp_path):
    content = (scans / "0.npy").read_bytes()
    (scans / "0.npy").write_bytes(content[:200])
    detect = "detect", scans, tmp_path / "keypoints", "--format", "bag"
    for command in (detect, detect, ("convert", scans, tmp_path / "bag")):
        assert "0.npy" in usip(*command, status=1)
        assert [scan.stamp for scan in open_recording(command[2])] == [10**8]
    (scans / "0.npy").write_bytes(content)
    assert "lacks scans" in usip(*detect, status=1)


@pytest.mark.parametrize("weights_kind", ["detector", "descriptor"])
def test_new_shipped_weights_invalidate_saved_results(
    usip, scans, tmp_path, monkeypatch, weights_kind
):
    command = "detect", scans / "0.npy", tmp_path / "a.npz", "--descriptors"
    usip(*command)
    monkeypatch.setattr(
        weights,
        "SHIPPED_WEIGHTS_DIRECTORY",
        shutil.copytree(weights.SHIPPED_WEIGHTS_DIRECTORY, tmp_path / "weights"),
    )
    assert "up to date" in usip(*command)
    stored = weights.read_weights("default", weights_kind)
    next(iter(stored.tensors.values())).add_(1)
    weights.write_tensor_file(stored, overwrite=True)
    assert "--overwrite" in usip(*command, status=1)


def test_truncated_result_is_not_current(usip, scans, tmp_path):
    usip(*(command := ("detect", scans / "0.npy", tmp_path / "a.pcd")))
    (tmp_path / "a.pcd").write_bytes((tmp_path / "a.pcd").read_bytes()[:-9])
    assert "--overwrite" in usip(*command, status=1)


@pytest.mark.parametrize("file_name", ["extrinsics.npy", "calib_2.npy", "map.pcd", "metadata.yaml"])
def test_unrelated_file_does_not_hide_recordings(scans, tmp_path, file_name):
    other = shutil.copytree(scans, tmp_path / "day_2/front")
    if file_name.endswith("npy"):
        np.save(tmp_path / file_name, np.eye(4))
    elif file_name.endswith("pcd"):
        write_cloud(tmp_path / file_name, {"xyz": np.load(scans / "0.npy")})
    else:
        (tmp_path / file_name).write_text("city: Oslo\n")
    assert find_recordings(tmp_path) == [other, scans]
    with pytest.raises(InputError, match="name one recording"):
        open_recording(tmp_path)


def test_nested_recordings_are_discovered_and_results_are_ignored(usip, scans, tmp_path):
    nested = shutil.copytree(scans, tmp_path / "nested").rename(scans / "nested")
    write_bag(scans / "bag", open_recording(nested), "points", "mcap")
    (scans / "empty.bag").touch()
    for suffix in ("npz", "csv", "bag"):
        errors = usip("detect", scans, scans / f"as_{suffix}", "--format", suffix, status=1)
        assert errors.count("\n") == 1
    assert find_recordings(scans) == [scans, scans / "bag", scans / "empty.bag", nested]
    assert len(list(scans.glob("as_npz/**/*.npz"))) == 6
    assert "is a bag" in usip("detect", scans / "bag", scans / "bag", status=1)


@pytest.mark.parametrize("output", [["cars.pcd"], ["cars.npz"], ["cars", "--format", "bag"]])
def test_generated_flag_survives_conversion(
    usip, drive, object_detector, tmp_path, monkeypatch, output
):
    monkeypatch.chdir(tmp_path)
    np.save("scan.npy", points := drive[0].points[::4])
    usip("complete", "scan.npy", *output)
    usip("convert", output[0], "bag")
    (scan,), vehicles = open_recording("bag"), sort_vehicles_first(object_detector(points))
    measured = np.concatenate([points[vehicle.indices] for vehicle in vehicles])
    assert len(measured)
    assert np.array_equal(scan.points, measured)
    assert scan.field_names[-1] == "generated"
    assert scan.columns[:, -1].sum() == sum(len(vehicle.generated) for vehicle in vehicles)
    usip("complete", "bag", "again.npz", "--whole-scan")
    with np.load("again.npz") as second:
        assert (second["generated"] == 0).sum() == len(measured)


@pytest.mark.parametrize("suffix", ["npz", "ply", "bag", "csv"])
def test_rerun_prints_same_results(usip, scans, tmp_path, suffix):
    command = "detect", scans, tmp_path / "out", "--format", suffix, "--json"
    first, second = parse_json_lines(usip(*command)), parse_json_lines(usip(*command))
    assert [row.pop("skipped", False) for row in second] == [suffix != "csv"] * 2
    assert first == second
    assert (first[1]["scan"], first[1]["stamp"], first[1]["frame_id"]) == ("1", 10**8, "lidar")
    x, y, z = first[1]["xyz"][3]
    assert first[1]["keypoints"][3] == {"x": x, "y": y, "z": z, "sigma": first[1]["sigma"][3]}


def test_box_rows_have_named_fields_and_score(usip, drive, object_detector, tmp_path):
    np.save(tmp_path / "scan.npy", points := drive[0].points[::4])
    command = "complete", tmp_path / "scan.npy"
    vehicles = sort_vehicles_first(object_detector(points))
    expected = np.float32([[*vehicle.box, vehicle.score] for vehicle in vehicles])
    first, second = (json.loads(usip(*command, tmp_path / "a.npz", "--json")) for _ in range(2))
    assert second == first | {"skipped": True}
    for rows in (first["objects"], parse_csv(usip(*command, "--format", "csv"))):
        assert [int(row["object_id"]) for row in rows] == list(range(len(vehicles))) != []
        actual = [[float(row[name]) for name in (*BOX_FIELDS, "score")] for row in rows]
        assert np.array_equal(np.float32(actual), expected)


def test_single_table_holds_all_scans_and_needs_overwrite(usip, scans, detector, tmp_path):
    command = "detect", scans, tmp_path / "all.csv"
    for _ in range(2):
        usip(*command)
    text = (tmp_path / "all.csv").read_text()
    assert text == usip("detect", scans, "--format", "csv")
    rows = [[row[axis] for axis in "xyz"] for row in parse_csv(text) if row["scan"] == "1"]
    assert rows
    assert np.array_equal(np.float32(rows), detector(np.load(scans / "1.npy")).xyz)
    (scans / "1.npy").unlink()
    assert "--overwrite" in usip(*command, status=1)
    assert (tmp_path / "all.csv").read_text() == text


def test_csv_escapes_spreadsheet_formulas(usip, scans, tmp_path):
    frames = ["=1+1", "+a", "-a", "@a", "\t=a", 'a,"b"\r\n=c', "007"]
    clouds = [Scan(np.load(scans / "0.npy"), 1, frame) for frame in frames]
    write_bag(tmp_path / "set/=SUM(A1)", clouds, "points", "mcap")
    text = usip("detect", tmp_path / "set", "--format", "csv", "--max-keypoints", 1)
    rows = parse_csv(text)
    assert [row["frame_id"] for row in rows] == [f"'{frame}" for frame in frames[:5]] + frames[5:]
    assert rows[0]["scan"] == "'=SUM(A1)/000000"
    assert ',"007",' in text
