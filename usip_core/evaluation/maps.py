"""Maps: their tilt, their height drift, and the error of one that was extended."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.evaluation.tables import Table
from usip_core.evaluation.trajectories import compute_position_rmse
from usip_core.geometry import make_yaw_pose
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.mapping.map_builder import IncompleteMapError, MappingResult, map_recording
from usip_core.mapping.map_file import KeypointMap
from usip_core.mapping.omissions import is_incomplete
from usip_core.progress import show_progress
from usip_core.simulation.imu import Imu
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.streams import simulate_stream
from usip_core.simulation.street import Street
from usip_core.simulation.trajectories import sample_drive

DRIVE_LENGTH = 4000.0  # m
_MAX_SPEED = 20.0  # m/s
_MIN_MEAN_SPEED = 4.0  # m/s
_PERIOD = 0.1  # s
_FLOOR_DISTANCE = 10.0  # m from the path
_FLOOR_TOLERANCE = 0.05  # m
_MIN_FLOOR_COSINE = 0.95
_HYPOTHESIS_COUNT = 2000


def simulate_long_drive(seed: int, length: float, has_imu: bool) -> Iterator[tuple[Scan, Floats]]:
    """Yield a VLP-16's skewed scans and true 4x4 poses along `length` m of a sloping street."""
    street, sensor, rng = Street(seed, length), SENSORS["vlp16"], np.random.default_rng(seed)

    def compute_route(distances: Floats) -> Floats:
        return np.array([street.sensor_pose(x, sensor.height)[:3, 3] for x in distances])

    duration = length / _MIN_MEAN_SPEED
    trajectory = sample_drive(compute_route, 0, _MAX_SPEED, duration, rng)
    times = np.arange(0, duration, _PERIOD)
    times = times[trajectory.compute_poses(times)[:, 0, 3] < length]
    imu = Imu() if has_imu else None
    return simulate_stream(Scanner(street), sensor, trajectory, times, rng, imu=imu)


def score_height_drift(
    seeds: Iterable[int], settings: Mapping[str, Any], length: float = DRIVE_LENGTH
) -> Table:
    """Return the errors of z in m on drives with no loop. The map's frame is not aligned."""
    table: Table = {}
    for seed, has_imu in itertools.product(seeds, (False, True)):
        truth: dict[int, Floats] = {}
        drive = _collect_poses(simulate_long_drive(seed, length, has_imu), truth)
        result = _map_completely(drive, settings)
        heights = np.array([truth[stamp][2, 3] for stamp in result.stamps])
        errors = np.abs(result.poses[:, 2, 3] - (heights - heights[0] + SENSORS["vlp16"].height))
        row = {"climb m": heights[-1] - heights[0], "first m": errors[0], "last m": errors[-1]}
        table[f"{seed}, {'with' if has_imu else 'no'} IMU"] = row | {"worst m": errors.max()}
    return table


def score_extension(
    recording: Recording, truth: Mapping[int, Floats], settings: Mapping[str, Any]
) -> Table:
    """Return rows for the map of `recording`, and for that of its first half with the second."""
    whole, half_count = _map_completely(recording, settings), len(recording) // 2
    first = _map_completely(itertools.islice(scans := iter(recording), half_count), settings)
    second = _map_completely(scans, {**settings, "extend": first.map})
    joined = second._replace(stamps=first.stamps + second.stamps)
    table: Table = {}
    for name, result in (("one recording", whole), ("two recordings", joined)):
        rows = [row for row, stamp in enumerate(result.stamps) if stamp in truth]
        poses = np.array([make_yaw_pose(0, position) for position in result.map.path[rows]])
        error = compute_position_rmse(poses, np.array([truth[result.stamps[i]] for i in rows]))
        table[name] = {"error m": error, "floor tilt deg": measure_floor_tilt(result.map)}
        table[name]["shift m"] = result.max_shift
    return table


def measure_floor_tilt(keypoint_map: KeypointMap) -> float:
    """Return the angle in degrees between z and the normal of the largest plane under the path."""
    points, path = keypoint_map.build_surface_cloud().astype(float), keypoint_map.path
    offsets = points - path[ops.find_nearest(points, path)]
    points = points[(offsets[:, 2] < 0) & (np.linalg.norm(offsets, axis=1) < _FLOOR_DISTANCE)]
    a, b, c = points[np.random.default_rng(0).integers(len(points), size=(3, _HYPOTHESIS_COUNT))]
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    masks = (
        np.abs((points - point) @ normal) < _FLOOR_TOLERANCE
        for point, normal in zip(a, normals, strict=True)
        if abs(normal[2]) > _MIN_FLOOR_COSINE
    )
    inliers = points[max(masks, key=np.count_nonzero)]
    return float(np.degrees(np.arccos(abs(np.linalg.eigh(np.cov(inliers.T))[1][2, 0]))))


def _collect_poses(
    drive: Iterable[tuple[Scan, Floats]], poses: dict[int, Floats]
) -> Iterator[Scan]:
    for scan, pose in drive:
        poses[scan.stamp] = pose
        yield scan


def _map_completely(scans: Iterable[Scan], settings: Mapping[str, Any]) -> MappingResult:
    result = map_recording(show_progress(scans, "mapping"), None, show_progress, **settings)
    if is_incomplete(result.omissions):
        raise IncompleteMapError(result)
    return result
