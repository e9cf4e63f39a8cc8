"""Finding a scan in a map with no prior pose."""

import dataclasses
import json

import numpy as np
import pytest
from posed_scans import assert_pose_near, simulate_depth_frames, simulate_room, simulate_street_scan

from usip_core import Detector, Localizer, Scan, build_map, register
from usip_core.cli import main
from usip_core.geometry import make_yaw_pose
from usip_core.pipeline import Pipeline
from usip_core.registration import result as reasons
from usip_core.runtime import weights
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.traps import trap_scans


def test_mapped_scan_is_localized_and_unmapped_scan_is_not(street_map, drive):
    path, mount = street_map
    localizer = Localizer(path)
    assert len(localizer.map) == 2
    assert_pose_near(localizer(drive[1].points), drive[1].pose @ np.linalg.inv(mount), 0.2, 0.5)
    for points in (next(steady_drive(7, SENSORS["hdl64"], 1)).points, np.zeros((0, 3))):
        assert not localizer(points).success


def test_map_far_from_its_origin_keeps_its_precision(drive):
    offset = make_yaw_pose(1.0, (5e5, 6e6, 300))
    localizer = Localizer(build_map([(drive[0].points, offset @ drive[0].pose)]))
    assert_pose_near(localizer(drive[1].points), offset @ drive[1].pose, 0.15, 0.5)


def test_map_needs_no_shipped_weights(street_map, drive, monkeypatch, tmp_path):
    monkeypatch.setattr(weights, "SHIPPED_WEIGHTS_DIRECTORY", tmp_path)
    assert Localizer(street_map[0])(drive[1].points).success


def test_room_map_keeps_its_cell_and_localizes(tmp_path, detector):
    *mapped, (points, pose) = simulate_room()
    keypoint_map = build_map(mapped)
    keypoint_map.save(tmp_path / "room.map")
    localizer = Localizer(tmp_path / "room.map")
    assert localizer.map.cell == keypoint_map.cell > 0
    assert_pose_near(localizer(points), pose, 0.05, 1)
    assert not localizer(simulate_depth_frames()[0][0])
    keypoints, result = Pipeline(Detector(device="cpu"), localizer)(Scan(points, 0, "lidar"))
    assert np.array_equal(keypoints.xyz, detector(points).xyz)
    assert result


def test_identical_places_are_ambiguous(drive):
    posed_scans = [(drive[0].points, make_yaw_pose(0, (0, y, 0))) for y in (0, 500)]
    assert Localizer(build_map(posed_scans))(drive[1].points).reason == reasons.AMBIGUOUS_LOCATION


def test_place_mapped_twice_with_drift_is_ambiguous():
    outbound = [simulate_street_scan(x) for x in np.arange(0, 31, 5.0)]
    inbound = [simulate_street_scan(x) for x in np.arange(27.5, 0, -5)]
    drifted = [(points, make_yaw_pose(0, (0, 2, 0)) @ pose) for points, pose in inbound]
    localizer = Localizer(build_map(outbound + drifted, spacing=1.0, check_poses=False))
    results = [localizer(simulate_street_scan(x)[0]) for x in (3, 6, 9, 12)]
    assert {result.reason for result in results} == {reasons.AMBIGUOUS_LOCATION}


@pytest.mark.parametrize(
    ("scene", "sensor", "reason_name"),
    [
        ("sheds", "hdl64", "REPETITIVE_STRUCTURE"),
        ("orchard", "os1-128", "REPETITIVE_STRUCTURE"),
        ("terrace", "hdl64", "DEGENERATE_GEOMETRY"),
        ("solar farm", "hdl64", "REPETITIVE_STRUCTURE"),
        ("traffic", "hdl64", "ONLY_MOVABLE_CONSTRAINTS"),
        ("traffic", "vlp16", "ONLY_MOVABLE_CONSTRAINTS"),
    ],
)
def test_ambiguous_scene_is_mapped_but_gives_no_pose(scene, sensor, reason_name):
    *mapped, query = trap_scans(scene, 0, SENSORS[sensor], [0, 0.5, 1])
    assert register(query.points, mapped[0].points).reason == getattr(reasons, reason_name)
    assert not Localizer(build_map([(scan.points, scan.pose) for scan in mapped]))(query.points)


def test_map_without_surfaces_rejects_a_repetitive_scene():
    *mapped, query = trap_scans("orchard", 106, SENSORS["vlp16"], [0, 0.5, 1])
    posed_scans = [(scan.points, scan.pose) for scan in mapped]
    keypoint_map = build_map(posed_scans, check_poses=False, model="street")
    arrays = {"surfaces": keypoint_map.surfaces[:0], "surface_starts": 0 * keypoint_map.starts}
    localizer = Localizer(dataclasses.replace(keypoint_map, **arrays))
    assert localizer(query.points).reason == reasons.REPETITIVE_STRUCTURE


def test_scan_beyond_the_maps_range_is_rejected():
    first, near, far = steady_drive(0, SENSORS["hdl64"], 3, step=9.0)
    localizer = Localizer(build_map([(first.points, first.pose)]))
    assert_pose_near(localizer(near.points), near.pose, 0.1, 0.3)
    assert "outside the map" in localizer(far.points).reason


def test_locate_command_exits_with_3_on_a_rejection(street_map, drive, tmp_path, capsys):
    np.save(path := tmp_path / "1700000000.5.npy", drive[0].points[:50])
    with pytest.raises(SystemExit, match="3"):
        main(["locate", str(path), str(street_map[0]), "--json"])
    row = json.loads(capsys.readouterr().out)
    assert (row["success"], row["x"], row["frame_id"]) == (False, None, "lidar")
    assert row["stamp"] == 1_700_000_000_500_000_000
