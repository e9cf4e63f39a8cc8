"""The map frame: z against gravity, and 0 on the ground under the first pose."""

import numpy as np
import pytest
from posed_scans import STREET_SENSOR
from scipy.constants import g as STANDARD_GRAVITY
from scipy.spatial.transform import Rotation

from usip_core import Scan
from usip_core.evaluation.maps import measure_floor_tilt, score_height_drift
from usip_core.geometry import make_poses, make_yaw_pose
from usip_core.mapping.gravity import ForceIntegral, GravityNode, measure_gravity
from usip_core.mapping.map_builder import map_recording
from usip_core.mapping.map_frame import estimate_ground_offset, fit_guess_frame
from usip_core.mapping.planes import Planes
from usip_core.mapping.pose_graph import PoseGraph, PoseGraphEdge, optimize_pose_graph
from usip_core.simulation.imu import Imu
from usip_core.simulation.meshes import block, merge
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS, Sensor
from usip_core.simulation.streams import simulate_stream
from usip_core.simulation.trajectories import sample_drive
from usip_core.simulation.world import Label, Part, World

pytest.importorskip("gtsam")

SLOPE = 0.1
UP = np.eye(3)[2]


def make_pitch_pose(pitch, position=(0, 0, 0)):
    return make_poses(position, Rotation.from_euler("y", pitch).as_quat())


def make_hillside(lean):
    """Return a scanner of buildings on a slope along x. They lean by `lean` m per m of height."""
    ground, rng = block(200, 200, 0.1).placed((0, 0, -0.1)), np.random.default_rng(0)
    ground.vertices[:, 2] += SLOPE * ground.vertices[:, 0]
    parts = [Part(ground, Label.GROUND)]
    for x, side in zip(range(-30, 50, 7), [-1, 1] * 6, strict=True):
        building = block(*rng.uniform((5, 5, 9), (9, 9, 15)))
        building = building.placed((x, side * rng.uniform(11, 16), SLOPE * x - 2), rng.random())
        building.vertices[:, 0] += lean * building.vertices[:, 2]
        parts.append(Part(building, Label.BUILDING))
    return Scanner(World(parts))


def run_slam(scans):
    return map_recording(scans, None, lambda items, _: items)


def test_walls_level_a_map_and_keep_its_slope():
    scanner, rng = make_hillside(0), np.random.default_rng(0)
    truth = np.array([make_pitch_pose(0.15, (x, 0, SLOPE * x + 1.5)) for x in range(10)])
    clouds = (scanner.scan(STREET_SENSOR, pose, rng).points for pose in truth)
    result = run_slam(Scan(points, index * 10**8) for index, points in enumerate(clouds))
    np.testing.assert_allclose(result.poses[:, :3, 3], truth[:, :3, 3], atol=0.05)
    np.testing.assert_allclose(result.poses[:, 2, :3], truth[:, 2, :3], atol=0.004)
    assert measure_floor_tilt(result.map) == pytest.approx(np.degrees(np.arctan(SLOPE)), abs=0.3)


def test_imu_levels_a_map_whose_walls_all_lean():
    rng = np.random.default_rng(1)
    trajectory = sample_drive(lambda x: np.c_[x, 0 * x, SLOPE * x + 1.5], 0, 8, 2, rng)
    arguments = make_hillside(-0.25), STREET_SENSOR, trajectory, np.arange(16) / 10, rng
    scans, truth = zip(*simulate_stream(*arguments, imu=Imu(bias_sigma=(0, 0))), strict=True)
    np.testing.assert_allclose(
        run_slam(scans).poses[:, 2, :3], np.array(truth)[:, 2, :3], atol=0.01
    )


def test_small_room_without_a_visible_floor_is_mapped():
    room = merge([block(6, 7, 2.6), block(0.6, 0.5, 1.8).placed((2.7, 1, 0))])
    scanner, rng = Scanner(World([Part(room, Label.BUILDING)])), np.random.default_rng(0)
    truth = np.array([make_yaw_pose(0, (0.02 * index, 0, 1.2)) for index in range(6)])
    clouds = (scanner.scan(Sensor(SENSORS["vlp16"].elevations, 900), p, rng).points for p in truth)
    result = run_slam(Scan(points, index * 10**8) for index, points in enumerate(clouds))
    np.testing.assert_allclose(result.poses, truth, atol=0.06)


def make_planes(*normals):
    normals = np.reshape(normals, (-1, 3))
    return Planes(normals, np.zeros((len(normals), 3, 3)), np.full(len(normals), 100.0))


def estimate_heights(planes, forces):
    """Return z along a level, straight 400 m whose odometry pitches by 0.25 mrad per m."""
    step, covariance = make_pitch_pose(-0.001, (4, 0, 0)), np.diag([1e-4] * 3 + [1e-5] * 3)
    poses = np.array([np.linalg.matrix_power(step, index) for index in range(101)])
    nodes = []
    for index, rotation in enumerate(poses[:, :3, :3]):
        force = ForceIntegral(1.0, rotation @ forces, rotation) if len(forces) else ForceIntegral()
        nodes.append(GravityNode(rotation, 1e-5 if index else np.inf, planes(index), force))
    edges = tuple(PoseGraphEdge(index, index + 1, step, covariance) for index in range(100))
    graph = PoseGraph(poses, measure_gravity(nodes)[0], np.zeros(101, bool), edges)
    assert poses[-1, 2, 3] > 19
    return optimize_pose_graph(graph, UP).poses[:, 2, 3]


def test_walls_remove_tilt_drift_despite_leaning_surfaces():
    planes = make_planes((1, 0, 0), (-1, 0, 0), (0, 1, 0), (0.995, 0, 0.1))
    assert np.abs(estimate_heights(lambda _: planes, ())).max() < 0.5


def test_a_few_walls_calibrate_the_accelerometers_bias():
    walls, force = make_planes(*[(1, 0, 0), (0, 1, 0)] * 10), (0.1, 0, STANDARD_GRAVITY)
    heights = estimate_heights(lambda index: walls if 40 < index < 60 else make_planes(), force)
    assert np.abs(heights).max() < 0.5  # The bias alone would give 4 m.


def test_ground_offset_ignores_a_table_beside_the_sensor():
    x, y = np.mgrid[-6:6:0.2, -6:6:0.2].reshape(2, -1)
    is_table, is_blind = np.hypot(x - 1, y) < 0.7, np.hypot(x, y) < 2
    points = np.c_[x, y, SLOPE * x - 1.6 + 0.8 * is_table][is_table | ~is_blind]
    assert estimate_ground_offset(points) == pytest.approx(-1.6, abs=0.02)


def test_planar_guesses_give_the_heading_but_flatten_no_slope():
    distances, frame = np.arange(20.0), make_yaw_pose(1.0, (5, -3, 0.4))
    poses = np.array([make_pitch_pose(-SLOPE, (x, 0, SLOPE * x)) for x in distances])
    guesses = frame @ np.array([make_yaw_pose(0, (x, 0, 0)) for x in distances])
    np.testing.assert_allclose(fit_guess_frame(poses, guesses), frame, atol=0.03)
    tilted_frame = frame @ make_pitch_pose(0.3)
    np.testing.assert_allclose(
        fit_guess_frame(poses, tilted_frame @ poses), tilted_frame, atol=1e-9
    )


@pytest.mark.slow
def test_height_stays_true_on_a_long_drive():
    table = score_height_drift([1], {}, length=300)
    assert len(table) == 2
    assert all(row["worst m"] < 0.3 < abs(row["climb m"]) for row in table.values())
