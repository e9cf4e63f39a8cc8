"""The arithmetic of the TF tree, which needs no ROS."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from usip_core.geometry import make_poses, make_yaw_pose
from usip_core.odometry.sweep import compute_twist, integrate_twist
from usip_ros.host.frames import BaseOdometry, MapCorrection

SECOND = 10**9
BASE_FROM_SCAN = make_poses((0.8, -0.2, 1.1), (0.2, -0.1, 0.9, 0.3))
BASE_TWIST = np.array([0.0, 0.02, 0.6, 1.5, 0.0, 0.0])


def make_odometry(time, **fields):
    """Return the LiDAR's odometry at `time` s of a base that moves with BASE_TWIST."""

    def compute_pose(time):
        return np.linalg.inv(BASE_FROM_SCAN) @ integrate_twist(time * BASE_TWIST) @ BASE_FROM_SCAN

    values = {"transform": compute_pose(time), "twist": compute_twist(compute_pose(1.0))}
    values |= {"covariance": np.zeros((6, 6)), "twist_covariance": np.zeros((6, 6))}
    return SimpleNamespace(**values | {"is_restart": False, "has_velocity": True} | fields)


def drive_for_one_second(**fields):
    odometry = BaseOdometry()
    odometry.add_odometry(0, make_odometry(0.0), BASE_FROM_SCAN)
    return odometry, odometry.add_odometry(SECOND, make_odometry(1.0, **fields), BASE_FROM_SCAN)


def test_pose_and_twist_are_those_of_the_base():
    odometry, motion = drive_for_one_second()
    assert_allclose(motion.transform, integrate_twist(BASE_TWIST), atol=1e-9)
    assert_allclose(motion.twist, BASE_TWIST, atol=1e-9)
    assert_allclose(odometry.scan_poses.get_pose(SECOND), motion.transform @ BASE_FROM_SCAN)
    assert odometry.scan_poses.get_pose(2 * SECOND) is None


def test_covariances_match_a_perturbation_of_the_lidar_odometry():
    error = 1e-6 * np.array([1.0, -2.0, 0.5, 3.0, 1.0, -2.0])
    covariance, nominal = np.outer(error, error), make_odometry(1.0)
    _, motion = drive_for_one_second(covariance=covariance, twist_covariance=covariance)
    transform = nominal.transform.copy()
    transform[:3, :3] = integrate_twist(np.r_[error[3:], 0, 0, 0])[:3, :3] @ transform[:3, :3]
    transform[:3, 3] += error[:3]
    _, perturbed = drive_for_one_second(transform=transform, twist=nominal.twist + error)
    rotation = compute_twist(perturbed.transform @ np.linalg.inv(motion.transform))[:3]
    pose_error = np.r_[(perturbed.transform - motion.transform)[:3, 3], rotation]
    twist_error = perturbed.twist - motion.twist
    assert_allclose(motion.covariance, np.outer(pose_error, pose_error), atol=1e-15)
    assert_allclose(motion.twist_covariance, np.outer(twist_error, twist_error), atol=1e-15)


def test_extrapolation_follows_the_arc_up_to_its_limit():
    assert BaseOdometry().extrapolate_pose(SECOND, 0.5) is None
    odometry, _ = drive_for_one_second()
    actual = odometry.extrapolate_pose(round(1.3 * SECOND), 0.5)
    assert_allclose(actual, integrate_twist(1.3 * BASE_TWIST), atol=1e-9)
    for stamp in (SECOND // 2, SECOND, 2 * SECOND):
        assert odometry.extrapolate_pose(stamp, 0.5) is None


def test_pose_is_continuous_over_a_restart():
    odometry, before = drive_for_one_second()
    odometry.add_odometry(2 * SECOND, make_odometry(0.0, is_restart=True), BASE_FROM_SCAN)
    after = odometry.add_odometry(3 * SECOND, make_odometry(1.0), BASE_FROM_SCAN)
    assert_allclose(after.transform, before.transform @ integrate_twist(BASE_TWIST), atol=1e-9)


@pytest.mark.parametrize(("age", "is_valid"), [(-1, False), (0, True), (2, True), (3, False)])
def test_map_correction_closes_the_tree_until_its_timeout(age, is_valid):
    map_from_scan, odom_from_scan = make_yaw_pose(2, (50, -7, 1)), BASE_FROM_SCAN
    correction = MapCorrection(timeout=2.0)
    correction.add_pose(10 * SECOND, map_from_scan, odom_from_scan)
    map_from_odom = correction.get_transform((10 + age) * SECOND)
    assert (map_from_odom is not None) == is_valid
    if is_valid:
        assert_allclose(map_from_odom @ odom_from_scan, map_from_scan, atol=1e-9)
