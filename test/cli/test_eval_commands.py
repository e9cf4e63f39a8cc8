"""`usip eval`."""

import json

import numpy as np
import pytest

from usip_core.io.recordings.discovery import open_recording


def test_simulate_convert_and_score(usip, tmp_path):
    usip("simulate", tmp_path / "00", "--scans", 2, "--sensor", "hdl32", "--seed", 4)
    usip("convert", tmp_path / "00", tmp_path / "bag", "--storage", "mcap", "--frame-id", "top")
    scans = [(scan.stamp, scan.frame_id) for scan in open_recording(tmp_path / "bag")]
    assert scans == [(0, "top"), (100_000_000, "top")]
    scores = json.loads(
        usip("eval", "vehicles", tmp_path, "--json", "--plot", tmp_path / "cars.png")
    )["SemanticKITTI"]
    assert scores["usip"]["precision"] > scores["geometry alone"]["precision"]
    assert scores["usip"]["recall"] > 0.7


def test_eval_ranks_detector_above_iss_above_random(usip, sequence, drive, tmp_path):
    header = ["scan_a", "scan_b", *(f"t{row}{column}" for row in range(3) for column in range(4))]
    transform = (np.linalg.inv(drive[0].pose) @ drive[3].pose)[:3].ravel()
    row = [sequence / "velodyne/000000.bin", sequence / "velodyne/000003.bin", *transform]
    (tmp_path / "pairs.tsv").write_text("\n".join("\t".join(map(str, r)) for r in (header, row)))
    (table,) = json.loads(usip("eval", "detector", tmp_path, "--json")).values()
    learned, iss, random = (scores["k=128"] for scores in table.values())
    assert learned > iss > random


def test_eval_pairs_kitti_download_and_scores_saved_keypoints(usip, download, tmp_path):
    for name in ("00", "08", "09"):
        directory = f"sequences/{name}/velodyne"
        usip("detect", download / directory, tmp_path / directory)
    flags = ["--keypoints", tmp_path, "--no-peers", "--plot", tmp_path / "curve.png", "--json"]
    tables = json.loads(usip("eval", "detector", download, *flags))
    rows = tables["KITTI, 6 pairs"]
    assert rows["usip"]["k=128"] > 25
    assert rows["saved"]["k=128"] == pytest.approx(rows["usip"]["k=128"], abs=6)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "2 pairs" in usip("eval", "detector", download, "--sequences", "09", "--no-peers")
    assert "no sequence 05" in usip("eval", "detector", download, "--sequences", "05", status=1)
    assert "no saved" in usip("eval", "detector", download, "--keypoints", download, status=1)
