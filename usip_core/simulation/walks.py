"""Scans of one scene by a random sensor, from the poses of a robot or a handheld device."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from usip_core import ops
from usip_core.arrays import Floats, choose_random_item
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.simulation.floor_plans import BuildingFloor
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import AnySensor, DepthCamera, Livox, Sensor, fan
from usip_core.simulation.street import Street

_MAX_STEPS = {"depth camera": 1.0, "rooms": 3.0, "hall": 6.0, "street": 9.0}  # m from the start
SCENE_TYPES = tuple(_MAX_STEPS)
_MAX_ATTEMPTS = 30
_CLEARANCE_RAYS = Livox(field=360, rays=48).directions()


def select_open_position(scanner: Scanner, positions: Floats) -> Floats:
    """Return the row of (N, 3) `positions` with the largest median clearance."""
    clearances = [scanner.measure_clearance(position, _CLEARANCE_RAYS) for position in positions]
    return positions[np.median(np.clip(clearances, 0, 50), axis=1).argmax()]


def walk(seed: int, scene_type: str, scan_count: int) -> list[tuple[Floats, Floats]]:
    """Return ((N, 3) points, (4, 4) world_from_sensor) pairs for one of `SCENE_TYPES`."""
    rng, is_camera = np.random.default_rng(seed), scene_type == "depth camera"
    is_street = scene_type == "street"
    world = Street(seed, 10.0) if is_street else BuildingFloor(seed, scene_type == "hall")
    scanner, sensor = Scanner(world), _sample_sensor(scene_type, rng)
    is_narrow = getattr(sensor, "field", 360) < 180
    if isinstance(world, Street):
        start = world.sensor_pose(rng.uniform(0, 10), rng.uniform(0.6, 2))[:3, 3]
    else:
        candidates = rng.uniform((-0.45, -0.45, 0.5), (0.45, 0.45, 1.8), (4, 3))
        start = select_open_position(scanner, candidates * (*world.size[:2], 1))
    yaws = rng.uniform(0, 2 * np.pi, 3)
    directions = np.array([make_yaw_pose(yaw)[:3, 0] for yaw in yaws])
    heading = yaws[scanner.measure_clearance(start, directions).argmax()]
    pitch = rng.uniform(0, 0.7) if is_camera else 0.0
    tilt_sigma = rng.choice([0.02, 0.12] if is_narrow else [0.02, 0.1, 0.45])
    downsample = _sample_downsampler(scene_type, rng)
    max_step, scans = _MAX_STEPS[scene_type] * (0.6 if is_narrow else 1), []
    for _ in range(scan_count):
        yaw = heading + (rng.normal(0, 0.27) if is_narrow else rng.uniform(0, 2 * np.pi))
        pose, angles = np.eye(4), np.array([yaw, pitch, 0]) + (0, *rng.normal(0, tilt_sigma, 2))
        pose[:3, :3] = Rotation.from_euler("ZYX", angles).as_matrix()
        pose[:3, 3] = _sample_visible_position(scanner, start, max_step, rng)
        frame_count = choose_random_item(rng, [1, 3]) if is_camera else 1
        scans.append((downsample(_fuse_frames(scanner, sensor, pose, frame_count, rng)), pose))
    return scans


def _sample_sensor(scene_type: str, rng: Generator) -> AnySensor:
    noise = rng.uniform(0.004, 0.03)
    if scene_type == "depth camera":
        return DepthCamera(field=rng.uniform(55, 90), noise=rng.uniform(0.0005, 0.004))
    if rng.random() < (0.25 if scene_type == "street" else 0.08):
        return Livox(field=choose_random_item(rng, [70, 77, 110]), noise=noise)
    if rng.random() < 0.25:
        return Livox(360, choose_random_item(rng, [(-7, 52), (-7, 52), (-45, 90)]), noise=noise)
    patterns = [(15, -15, 16), (15, -16, 32), (10.7, -30.7, 32), (45, -45, 64), (22, -22, 64)]
    elevations = fan(*choose_random_item(rng, patterns))
    return Sensor(elevations, 600 if len(elevations) == 64 else 1000, noise=noise)


def _sample_downsampler(scene_type: str, rng: Generator) -> Callable[[Floats], Floats]:
    """SLAM tools often save voxels, or a random subset of a few thousand points."""
    voxel_size = rng.uniform(0.2, 0.55 if scene_type == "street" else 0.3)
    point_count = rng.integers(2500, 9000)
    probability = {"depth camera": 0.0, "street": 0.3}.get(scene_type, 0.08)
    downsamplers: list[Callable[[Floats], Floats]] = [
        lambda points: ops.downsample_voxels(points, voxel_size),
        lambda points: points[rng.random(len(points)) * len(points) < point_count],
        lambda points: points,
    ]
    return choose_random_item(rng, downsamplers, [probability, probability, 1 - 2 * probability])


def _sample_visible_position(
    scanner: Scanner, start: Floats, max_step: float, rng: Generator
) -> Floats:
    for _ in range(_MAX_ATTEMPTS):
        direction = make_yaw_pose(rng.uniform(0, 7))[:3, 0] + (0, 0, rng.normal(0, 0.15 / max_step))
        distance = max_step * rng.uniform(0.2, 1)
        if scanner.measure_clearance(start, direction[None]) > distance + 0.4:
            return start + distance * direction
    return start


def _fuse_frames(
    scanner: Scanner, sensor: AnySensor, pose: Floats, frame_count: int, rng: Generator
) -> Floats:
    """Return the (N, 3) points of `frame_count` nearby frames, in the frame of the first."""
    clouds = [scanner.scan(sensor, pose, rng).points]
    for _ in range(frame_count - 1):
        motion = np.eye(4)
        motion[:3, :3] = Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix()
        motion[:3, 3] = rng.normal(0, 0.1, 3)
        clouds.append(transform_points(motion, scanner.scan(sensor, pose @ motion, rng).points))
    return np.concatenate(clouds)
