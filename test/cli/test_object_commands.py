"""The outputs of `usip complete`, `usip track` and `usip view` for objects and tracks."""

import csv
import json

import numpy as np
from PIL import Image
from synthetic_objects import simulate_all_labels

from usip_core import read_cloud
from usip_core.labels import LABELS, VEHICLE_LABELS


def test_complete_writes_every_object_and_flags_ground(usip, tmp_path):
    np.save(tmp_path / "scan.npy", points := simulate_all_labels())
    report = json.loads(usip("complete", tmp_path / "scan.npy", "--json"))
    assert sorted(row["label"] for row in report["objects"]) == sorted(LABELS)
    assert sorted(row["label"] for row in report["vehicles"]) == sorted(VEHICLE_LABELS)

    usip("complete", tmp_path / "scan.npy", tmp_path / "all.npz", "--whole-scan")
    saved = np.load(tmp_path / "all.npz")
    assert saved["labels"].tolist() == report["labels"] != []
    for object_id, label in enumerate(saved["labels"]):
        assert set(saved["label"][saved["object_id"] == object_id]) == {LABELS.index(label)}
    is_road = (saved["xyz"][:, 2] < -1.68) & (np.linalg.norm(saved["xyz"], axis=1) < 60)
    assert saved["ground"][is_road & (saved["object_id"] < 0)].mean() > 0.999
    assert not saved["ground"][saved["xyz"][:, 2] > -1.2].any()
    assert len(read_cloud(tmp_path / "all.npz")) == len(points)


def test_track_writes_table_and_clouds_and_view_writes_gif(usip, sequence, tmp_path):
    report = json.loads(usip("track", sequence, tmp_path / "out", "--json").splitlines()[-1])
    saved = np.load(tmp_path / "out/000003.npz")
    track_ids = [row["track_id"] for row in report["tracks"]]
    assert saved["tracks"]["track_id"].tolist() == track_ids != []
    assert len(read_cloud(tmp_path / "out/000003.npz")) == (saved["generated"] == 0).sum()
    assert saved["remembered"].any()
    assert "exists" in usip("track", sequence, tmp_path / "out", status=1)
    assert "input" in usip("track", sequence, sequence / "velodyne", status=1)

    usip("track", sequence / "velodyne/000000.bin", tmp_path / "tracks.csv")
    with (tmp_path / "tracks.csv").open() as file:
        assert {row["label"] for row in csv.DictReader(file)} >= {"car"}
    usip("view", sequence, tmp_path / "tracks.gif", "--scans", 2)
    assert Image.open(tmp_path / "tracks.gif").n_frames == 2
