"""Global registration of two raw scans, and its rejections."""

import json
import sys

import numpy as np
import pytest
from posed_scans import (
    ARBITRARY_ROTATION,
    assert_pose_near,
    make_pair,
    simulate_depth_frames,
    simulate_room,
)
from scipy.spatial.transform import Rotation

from usip_core import read_cloud, register
from usip_core.cli import main
from usip_core.datasets.tables import read_pairs
from usip_core.geometry import compute_pose_error, make_poses, make_yaw_pose, transform_points
from usip_core.registration import result as reasons
from usip_core.simulation.drives import simulate_random_drive, steady_drive
from usip_core.simulation.interiors import Room
from usip_core.simulation.meshes import block
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.traps import trap_scans
from usip_core.simulation.walks import walk
from usip_core.simulation.world import Label, Part, World


@pytest.mark.parametrize("degrees", [(0, 0, 170), (14, -10, -60)])
def test_street_scans_register_at_any_heading_and_tilt(drive, degrees):
    rotation = make_poses((0, 0, 0), Rotation.from_euler("xyz", degrees, degrees=True).as_quat())
    source, target = transform_points(rotation, drive[3].points), drive[0].points
    truth = np.linalg.inv(drive[0].pose) @ drive[3].pose @ rotation.T
    assert_pose_near(register(source, target), truth, 0.03, 0.1)
    unrefined = register(source, target, refine=False)
    assert_pose_near(unrefined, truth, 0.15, 0.4)
    source_inliers, target_inliers = unrefined.inliers.transpose(1, 0, 2)
    residuals = transform_points(truth, source_inliers) - target_inliers
    assert np.linalg.norm(residuals, axis=1).max() < 1
    sigmas = np.sqrt(np.diag(unrefined.covariance))[:3]
    assert np.linalg.eigvalsh(unrefined.covariance).min() > 0
    assert (np.abs(unrefined.transform[:3, 3] - truth[:3, 3]) < 5 * sigmas).all()
    assert sigmas.max() < 0.15


def test_scan_registers_on_itself(drive):
    assert_pose_near(register(drive[0].points, drive[0].points), np.eye(4), 1e-3, 1e-2)


def test_furnished_room_registers():
    first, *_, last = simulate_random_drive(Room(4, 4.0), 4, 4.0)
    truth = np.linalg.inv(first.pose) @ last.pose
    assert_pose_near(register(last.points, first.points), truth, 0.1, 0.5)


@pytest.mark.parametrize("simulate_scans", [simulate_room, simulate_depth_frames])
def test_indoor_scans_register_at_any_orientation(simulate_scans):
    source, target, truth = make_pair(simulate_scans())
    rotated = transform_points(ARBITRARY_ROTATION, source)
    assert_pose_near(register(rotated, target), truth @ ARBITRARY_ROTATION.T, 0.05, 1)
    assert_pose_near(register(source, target, refine=False), truth, 0.1, 2)


def test_sparse_scans_register(drive):
    rng = np.random.default_rng(0)
    scans = [(rng.permutation(scan.points)[:3500], scan.pose) for scan in drive[::2]]
    source, target, truth = make_pair(scans)
    assert_pose_near(register(source, target), truth, 0.2, 1)


@pytest.mark.parametrize("weights", ["simulated", "fast"])
def test_other_shipped_weights_register_a_street(drive, weights):
    source, target, truth = make_pair([(scan.points, scan.pose) for scan in drive[::3]])
    assert_pose_near(register(source, target, weights=weights, model="street"), truth, 0.03, 0.1)


def test_real_pairs_and_reverse_revisits_register(lidar_data):
    pairs = read_pairs(lidar_data / "pairs.tsv")
    reverse_pairs = [pair for pair in pairs if pair.a_from_b[0, 0] < -0.5]
    assert len(reverse_pairs) == 2
    for pair in [*reverse_pairs, *pairs[::6]]:
        assert_pose_near(register(read_cloud(pair.b), read_cloud(pair.a)), pair.a_from_b, 0.5, 2)


def test_other_streets_and_mirror_images_are_rejected(drive):
    others = [next(steady_drive(seed, SENSORS["hdl64"], 1)).points for seed in (1, 2, 3)]
    for other in [*others, drive[0].points * (1, -1, 1)]:
        result = register(other, drive[0].points)
        assert not result
        assert result.reason
        assert result.covariance[0, 0] > 1e3


def test_other_room_is_rejected_as_a_mismatch():
    result = register(walk(106, "rooms", 1)[0][0], simulate_room()[0][0])
    assert result.reason.startswith((reasons.TOO_FEW_INLIERS, reasons.VERIFICATION_FAILED))


@pytest.mark.parametrize(
    ("sensor", "width", "height"),
    [
        ("hdl64", 2.5, 2.6),
        ("hdl64", 30.0, 9.0),
        ("vlp16", 2.5, 2.6),
        ("vlp16", 9.0, 5.0),
        ("vlp16", 30.0, 9.0),
        ("os1-128", 9.0, 5.0),
    ],
)
def test_featureless_corridor_is_rejected(sensor, width, height):
    scanner = Scanner(World([Part(block(400, width, height), Label.BUILDING)]))
    poses, rng = [make_yaw_pose(0.4, (x, 0.2, 1.3)) for x in (0, 5)], np.random.default_rng(0)
    scans = [scanner.scan(SENSORS[sensor], pose, rng).points for pose in poses]
    assert not register(*scans, refine=False).success


def test_repetition_is_rejected_although_scan_lines_coincide():
    first, second = trap_scans("solar farm", 106, SENSORS["hdl32"], [0, 1])
    assert register(second.points, first.points).reason == reasons.REPETITIVE_STRUCTURE


def test_planes_and_empty_clouds_are_rejected(drive):
    plane = np.random.default_rng(0).uniform((-40, -40, -1.72), (40, 40, -1.68), (50000, 3))
    for cloud in (plane, np.zeros((0, 3)), np.full((5, 3), np.nan), np.ones((900, 3))):
        for target in (cloud, drive[0].points):
            result = register(cloud, target)
            assert not result.success
            assert np.isfinite(result.transform).all()


def test_only_refinement_needs_small_gicp(drive, monkeypatch):
    monkeypatch.setitem(sys.modules, "small_gicp", None)
    assert register(drive[1].points, drive[0].points, refine=False)
    with pytest.raises(ModuleNotFoundError, match="refine=False"):
        register(drive[1].points, drive[0].points)


def test_register_command_prints_a_pose_or_exits_with_3(sequence, drive, tmp_path, capsys):
    target, source = (str(sequence / f"velodyne/00000{i}.bin") for i in (0, 2))
    assert main(["register", source, target]) == 0
    transform = np.loadtxt(capsys.readouterr().out.splitlines())
    assert compute_pose_error(transform, np.linalg.inv(drive[0].pose) @ drive[2].pose)[0] < 0.03
    np.save(tmp_path / "sparse.npy", drive[0].points[:50])
    with pytest.raises(SystemExit, match="3"):
        main(["register", str(tmp_path / "sparse.npy"), target, "--json"])
    assert json.loads(capsys.readouterr().out)["success"] is False
