"""Odometry with an IMU, on a simulated handheld walk."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from usip_core import InputError
from usip_core.geometry import compute_pose_error
from usip_core.odometry.imu import ImuBuffer
from usip_core.pipeline import Pipeline
from usip_core.simulation.imu import Imu
from usip_core.simulation.sites import simulate_handheld_walk


@pytest.fixture(scope="module")
def walk():
    scans, poses = zip(*simulate_handheld_walk(0, 28, Imu()), strict=True)
    return scans, np.linalg.inv(poses[0]) @ poses


def test_imu_carries_the_pose_through_a_second_of_blindness(walk):
    pipeline, results = Pipeline(odometry=True), []
    for index, scan in enumerate(walk[0]):
        pipeline.set_imu_position(scan.imu.position)
        for sample in zip(*scan.imu[:3], strict=True):
            pipeline.add_imu(*sample)
        count = 0 if 15 <= index < 25 else None
        blind = replace(scan, columns=scan.points[:count], times=scan.times[:count], imu=None)
        results += pipeline(blind)
    assert [r.state for r in results] == ["tracked"] * 15 + ["lost"] * 10 + ["tracked"] * 3
    errors = [compute_pose_error(r.transform, p) for r, p in zip(results, walk[1], strict=True)]
    assert np.less(errors, (0.1, 0.5)).all()
    assert np.less(errors[-1], (0.02, 0.2)).all()
    assert not any(result.is_restart or result.warnings for result in results)


@pytest.mark.parametrize(
    ("field", "convert", "expected"),
    [
        ("acceleration", lambda values: values / 9.81, "m/s²"),
        ("stamps", lambda stamps: stamps + 37 * 10**9, "+37."),
        ("angular_velocity", lambda values: values[:, [1, 2, 0]], "axes"),
    ],
)
def test_contradicting_imu_is_rejected_with_one_message(walk, caplog, field, convert, expected):
    pipeline = Pipeline(odometry=True)
    for scan in walk[0][:13]:
        imu = scan.imu._replace(**{field: convert(getattr(scan.imu, field))})
        (result,) = pipeline(replace(scan, imu=imu))
    (warning,) = result.warnings
    assert expected in warning
    assert caplog.messages.count(warning) == 1
    assert compute_pose_error(result.transform, walk[1][12])[0] < 0.1


def test_up_is_against_gravity_in_the_axes_of_a_rotating_sensor():
    imu, rate = ImuBuffer(), np.array([2.0, 0, 0])
    for index in range(101):
        force = Rotation.from_rotvec(rate * index / 100).inv().apply([0, 0, 9.81])
        imu.add_sample(index * 10**7, rate, force)
    np.testing.assert_allclose(imu.estimate_up(10**9), force / 9.81, atol=1e-3)
    assert imu.estimate_up(5 * 10**9) is None


@pytest.mark.parametrize(
    "sample", [(0.5, [0] * 3, [0] * 3), (0, [0] * 2, [0] * 3), (0, [0] * 3, [np.nan] * 3)]
)
def test_invalid_imu_sample_is_an_input_error(sample):
    with pytest.raises(InputError, match="must be"):
        Pipeline(odometry=True).add_imu(*sample)
