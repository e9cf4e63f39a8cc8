"""`usip eval mapping`: the fault campaign and the variants of a recording."""

import json

import numpy as np
import pytest

from usip_core.evaluation.fault_campaign import (
    DrivePlan,
    PoseError,
    ScanOutcome,
    score_fault_campaign,
    summarize_campaign,
)
from usip_core.evaluation.recording_variants import RecordingVariants
from usip_core.io.recordings.scans import Recording
from usip_core.simulation.imu import Imu
from usip_core.simulation.sites import make_site


class ListRecording(Recording):
    def __init__(self, scans):
        self.scans = scans

    def __len__(self):
        return len(self.scans)

    def iterate_loaders(self):
        return (lambda scan=scan: scan for scan in self.scans)


def test_campaign_accepts_no_wrong_pose():
    tables = score_fault_campaign([18, 45], {})
    assert list(tables) == ["faults"]
    rows = tables["faults"]
    assert list(rows) == ["swapped stamps", "kidnapping", "with an IMU", "without an IMU", "total"]
    assert (rows["total"]["scans"], rows["total"]["wrong"]) == (100, 0)
    assert rows["total"]["undisturbed accepted %"] >= 95


def test_wrong_pose_exceeds_both_distance_and_deviations():
    errors = [PoseError(*pair, 1.0, 9.0) for pair in [(0.9, 0.01), (3.0, 0.8), (3.0, 0.7)]]
    outcomes = [ScanOutcome(False, error, None, "", "tracked") for error in [*errors, None]]
    outcomes.append(ScanOutcome(True, None, PoseError(0.1, 0.1, 9.0, 1.0), "", "lost"))
    assert [outcome.is_wrong for outcome in outcomes] == [False, False, True, False, False]
    tables = summarize_campaign({DrivePlan.from_seed(8): outcomes})
    assert tables["drives with wrong poses"] == {"seed 8, pause": tables["faults"]["total"]}
    assert tables["faults"]["total"] == {
        "drives": 1,
        "scans": 5,
        "wrong": 1,
        "accepted %": 60,
        "undisturbed accepted %": 75,
        "odometry in bound %": 0,
        "odometry rotation in bound %": 100,
        "pose in bound %": 100,
        "pose rotation in bound %": 0,
    }


def test_variants_keep_point_times_and_imu_consistent():
    scans = [scan for scan, _ in make_site("hall", 0).simulate_drive(1, 5, Imu())]
    variants = RecordingVariants(ListRecording(scans))
    halved = list(variants.iterate_scans("every second scan", has_imu=True))
    assert [scan.stamp for scan in halved] == [0, 200_000_000, 400_000_000]
    assert np.array_equal(halved[1].imu.stamps, np.r_[scans[1].imu.stamps, scans[2].imu.stamps])
    assert all(scan.imu is None for scan in variants.iterate_scans("forwards", has_imu=False))
    first, second, *_ = variants.iterate_scans("reversed", has_imu=True)
    assert (first.stamp, variants.convert_stamp("reversed", second.stamp)) == (0, 300_000_000)
    assert np.array_equal(first.times, -scans[-1].times)
    assert first.imu.stamps[[0, -1]].tolist() == [-100_000_000, 0]
    assert np.array_equal(first.imu.angular_velocity[0], -scans[-1].imu.angular_velocity[-1])
    assert np.array_equal(first.imu.acceleration[0], scans[-1].imu.acceleration[-1])


def test_eval_mapping_reports_worst_variant(usip, tmp_path):
    usip("simulate", tmp_path / "00", "--scans", 5, "--sensor", "vlp16", "--speed", 5)
    rows = json.loads(usip("eval", "mapping", tmp_path / "00", "--json", "--no-peers"))["00"]
    assert list(rows) == ["usip", "usip, reversed", "usip, every second scan", "usip, worst"]
    *variants, worst = rows.values()
    assert [row["scans"] for row in variants] == [5, 5, 3]
    assert worst["error m"] == max(row["error m"] for row in variants) < 0.1
    rows = json.loads(usip("eval", "mapping", tmp_path / "00", "--json", "--halves"))["00"]
    assert list(rows) == ["one recording", "two recordings"]
    assert rows["two recordings"]["error m"] < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name a recording"),
        (["--faults", "--first-seed=-1"], "must not be negative"),
        (["a", "b", "--poses", "poses.txt"], "exactly one recording"),
        (["a", "--body-frame", "base_link"], "needs --poses"),
    ],
)
def test_eval_mapping_rejects_invalid_flags(usip, flags, message):
    assert message in usip("eval", "mapping", *flags, status=1)
