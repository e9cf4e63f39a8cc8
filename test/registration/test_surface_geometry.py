"""ICP, overlap and movable points, on synthetic geometry."""

import subprocess
import sys

import numpy as np

from usip_core.geometry import compute_pose_error, make_yaw_pose, transform_points
from usip_core.registration.dynamic_objects import find_movable_points
from usip_core.registration.icp import IcpSource, IcpTarget
from usip_core.registration.overlap import SurfaceModel

UP = np.array([0.0, 0.0, 1.0])


def sample_box(low, high, count=4000):
    return np.random.default_rng(0).uniform(low, high, (count, 3))


def test_vehicles_are_movable_even_against_a_barrier_unlike_walls_and_posts():
    car, truck = sample_box((5, -4, 0), (9.5, -2.2, 1.5)), sample_box((-9, 6, 0), (3, 8.5, 3.5))
    wall, post = sample_box((-40, -12.2, 0), (40, -12, 3)), sample_box((0, -7, 0), (0.2, -6.8, 4))
    scan = np.r_[car, truck, wall, post, sample_box((-40, 8.7, 0), (40, 9, 1))]
    fractions = [find_movable_points(scan, part).mean() for part in (car, truck, wall, post)]
    assert fractions == [1, 1, 0, 0]


def test_icp_is_degenerate_along_a_corridor_until_it_has_an_end_wall():
    walls = [sample_box((-10, y, -1), (10, y, 2)) for y in (-2, 2)]
    corridor = np.concatenate([*walls, sample_box((-10, -2, -1), (10, 2, -1))])
    result = IcpTarget(corridor, 0.2).align_source(IcpSource(corridor, 0.2, UP), np.eye(4))
    np.testing.assert_allclose(np.abs(result.degenerate_directions), [[1, 0, 0]], atol=0.02)

    room = np.r_[corridor, sample_box((10, -2, -1), (10, 2, 2))]
    truth = make_yaw_pose(0.02, (0.3, 0.1, 0))
    source = IcpSource(transform_points(np.linalg.inv(truth), room), 0.2, UP)
    result = IcpTarget(room, 0.2).align_source(source, np.eye(4), is_coarse=True)
    assert not len(result.degenerate_directions)
    assert np.less(compute_pose_error(result.pose, truth), (0.02, 0.2)).all()


def test_free_space_ends_at_the_measured_range_in_every_direction():
    directions = np.random.default_rng(0).normal(size=(40_000, 3)).astype(np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    model = SurfaceModel(directions[:0], np.zeros(0, bool), 10 * directions, cell=1.0)
    queries = directions[np.abs(directions[:, 2]) < 0.95][:2000]
    assert model.is_in_free_space(5 * queries).all()
    assert not model.is_in_free_space(9.9 * queries).any()
    assert not model.is_in_free_space(np.float32([[0, 0, 0], [np.nan] * 3])).any()


def test_icp_imports_no_torch():
    code = "import sys, usip_core.registration.icp; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
