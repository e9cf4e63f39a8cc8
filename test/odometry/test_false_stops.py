"""Points that move with the sensor, and so suggest that it stands still."""

import numpy as np
import pytest

from usip_core import Scan
from usip_core.evaluation.fault_campaign import DrivePlan
from usip_core.geometry import compute_pose_error
from usip_core.odometry.local_map import LocalMap
from usip_core.pipeline import Pipeline
from usip_core.simulation.sensors import SENSORS, Sensor
from usip_core.simulation.sites import make_site
from usip_core.simulation.traps import trap_scans

SENSOR = Sensor(SENSORS["hdl32"].elevations, 720)


def run_odometry(scans):
    pipeline = Pipeline(odometry=True)
    return [next(pipeline(scan)) for scan in scans]


def run_trap(name, seed, steps, sensor=SENSOR):
    """Return the results, and their true poses relative to the first."""
    drive = trap_scans(name, seed, sensor, steps)
    results = run_odometry(Scan(scan.points, index * 10**8, "") for index, scan in enumerate(drive))
    return results, [np.linalg.inv(drive[0].pose) @ scan.pose for scan in drive]


def test_traffic_does_not_lower_a_measured_speed():
    plan = DrivePlan.from_seed(62)
    drive = plan.simulate_scans(make_site(plan.site_type, plan.site_seed))[:12]
    assert plan.fault == "traffic"
    last = run_odometry(item.scan for item in drive)[-1]
    assert last.state == "tracked"
    assert compute_pose_error(drive[0].truth @ last.transform, drive[-1].truth)[0] < 0.5


@pytest.mark.parametrize(("name", "seed"), [("traffic", 11), ("terrace", 1)])
def test_lateral_motion_confirms_no_stop_along_the_road(name, seed):
    results, poses = run_trap(name, seed, np.arange(4) / 5)
    error = abs(results[-1].transform[0, 3] - poses[-1][0, 3])
    assert error < max(0.2, 3 * results[-1].covariance[0, 0] ** 0.5)


def test_slow_pose_among_vehicle_sized_objects_follows_them():
    results, poses = run_trap("sheds", 2, np.arange(3) / 100)
    assert np.less(compute_pose_error(results[-1].transform, poses[-1]), (0.03, 0.2)).all()


def test_sudden_rotation_among_trees_is_not_taken_for_degeneracy():
    results, poses = run_trap("orchard", 1, [0, 0.004, 0.015], SENSORS["hdl32"])
    assert np.less(compute_pose_error(results[-1].transform, poses[-1]), (0.1, 0.3)).all()


def test_one_beam_in_foliage_is_a_weaker_plane_than_a_wall():
    rng = np.random.default_rng(0)
    azimuths, ranges = rng.uniform(-0.2, 0.2, 400), rng.uniform(5, 6, (400, 1))
    foliage = ranges * np.c_[np.cos(azimuths), np.sin(azimuths), np.full(400, 0.5)]
    wall = np.c_[np.full(400, -5), rng.uniform(-1, 1, (400, 2))]
    local_map = LocalMap(np.r_[foliage, wall] + (offset := np.array([9, 3, 1])), 0.2)
    local_map.viewpoint = offset
    weak, strong = (local_map.match_points(p + offset).plane_variances for p in (foliage, wall))
    assert weak.min() > 100 * strong.max()
