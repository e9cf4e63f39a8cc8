"""`usip detect` and `usip complete` on single scans."""

import json

import numpy as np
import open3d

from usip_core.labels import VEHICLE_LABELS


def test_detect_matches_library(usip, sequence, drive, detector, tmp_path):
    scan, output = sequence / "velodyne/000001.bin", tmp_path / "keypoints.ply"
    result = json.loads(usip("detect", scan, output, "--max-keypoints", 9, "--json"))
    expected = detector(drive[1].points)
    np.testing.assert_array_equal(result["xyz"], expected.xyz[:9])
    saved = open3d.t.io.read_point_cloud(str(output)).point
    np.testing.assert_array_equal(saved["sigma"].numpy()[:, 0], expected.sigma[:9])


def test_complete_flags_generated_points(usip, sequence, drive, completer, tmp_path):
    usip("complete", sequence, tmp_path / "out")
    saved, vehicles = np.load(tmp_path / "out/000002.npz"), completer(drive[2].points)
    assert np.isin(saved["labels"], VEHICLE_LABELS).sum() == len(vehicles) > 0
    for index, vehicle in enumerate(vehicles):
        is_vehicle, generated = saved["object_id"] == index, saved["generated"] == 1
        np.testing.assert_array_equal(saved["xyz"][is_vehicle & generated], vehicle.generated)
        np.testing.assert_array_equal(
            saved["xyz"][is_vehicle & ~generated], drive[2].points[vehicle.indices]
        )


def test_whole_scan_keeps_every_point_once(usip, sequence, drive, tmp_path):
    usip("complete", sequence / "velodyne/000000.bin", tmp_path / "all.npz", "--whole-scan")
    saved = np.load(tmp_path / "all.npz")
    measured = saved["xyz"][saved["generated"] == 0]
    assert np.array_equal(np.sort(measured, axis=0), np.sort(drive[0].points, axis=0))
    assert not saved["generated"][saved["object_id"] == -1].any()


def test_output_needs_overwrite_and_never_replaces_input(usip, sequence, drive, tmp_path):
    scan, output = tmp_path / "scan.npz", tmp_path / "result.npz"
    np.savez(scan, xyz=drive[0].points)
    output.write_text("user data")
    assert "--overwrite" in usip("detect", scan, output, status=1)
    assert output.read_text() == "user data"
    assert "replace the input" in usip("detect", scan, tmp_path, "--overwrite", status=1)
    assert "existing directory" in usip("convert", sequence, tmp_path, status=1)
    usip("detect", scan, output, "--overwrite")
    assert len(np.load(output)["xyz"]) > 200
