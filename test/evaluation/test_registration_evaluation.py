"""`usip eval registration` and `usip eval detector` on scan pairs."""

import json

import numpy as np
from posed_scans import make_pair, simulate_room


def test_registration_is_scored_on_a_kitti_download(usip, download):
    options = "--keyframes", 12, "--sequences", "00", "08", "--no-peers", "--json"
    tables = json.loads(usip("eval", "registration", download, *options))
    pairs, *_, unrelated, _, largest_map = tables.values()
    assert pairs["usip"]["within 0.3 m, 3 deg"] == 4
    assert (unrelated["usip"]["pairings"], unrelated["usip"]["accepted"]) == (9, 0)
    assert largest_map["simulated"]["right"] == 2
    assert not any(row["wrong"] for row in largest_map.values())


def test_pair_table_is_scored_by_place_and_split(usip, tmp_path):
    source, target, truth = make_pair(simulate_room())
    np.save(tmp_path / "a.npy", target)
    np.save(tmp_path / "b.npy", source)
    pose_columns = [f"t{row}{column}" for row in range(3) for column in range(4)]
    rows = [["scan_a", "scan_b", *pose_columns, "place", "kind", "split"]]
    for name, split in (("b.npy", "eval"), ("missing.npy", "train")):
        rows.append(["a.npy", name, *truth[:3].ravel(), "flat", "indoor", split])
    (tmp_path / "pairs.tsv").write_text("\n".join("\t".join(map(str, row)) for row in rows))
    (table,) = json.loads(usip("eval", "detector", tmp_path, "--json")).values()
    assert table["usip"]["k=64"] > table["Open3D ISS"]["k=64"] > 0
    options = "--keyframes", 0, "--no-peers", "--json"
    tables = json.loads(usip("eval", "registration", tmp_path, *options))
    assert tables["flat (indoor), 1 pairs"]["usip"]["within 0.3 m, 3 deg"] == 1
    assert "--split" in usip("eval", "detector", tmp_path, "--split", "test", status=1)
