"""Keypoint repeatability, by the protocol in docs/measurements/keypoints.md."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.datasets.tables import ScanPair
from usip_core.evaluation.config import THRESHOLDS
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.io.formats.clouds import read_cloud

type Candidates = tuple[Floats, Floats]  # (K, 3) keypoints and (K,) costs; the lowest is best

KEYPOINT_COUNTS = (4, 16, 64, 128, 256)


class PairKeypoints(NamedTuple):
    """The keypoints of a scan pair by ascending cost, both in the frame of scan a, in meters."""

    a: Floats
    b: Floats
    cost: Floats  # of the keypoints of a
    cloud_distance: Floats  # from the keypoints of a to scan a
    radius: float  # of a match


def compute_repeatability(
    a: Floats, b: Floats, k: int, radius: float = THRESHOLDS.match_radius
) -> float:
    """Return how many of a[:k] have a point of b[:k] within `radius`, in percent of `k`."""
    return 100 * float((ops.compute_nearest_distances(a[:k], b[:k]) < radius).sum()) / k


def group_pairs(pairs: Sequence[ScanPair]) -> dict[str, list[ScanPair]]:
    """Return `pairs` by site if they name one, else as wide-baseline KITTI and other sensors."""
    groups: dict[str, list[ScanPair]] = {"KITTI": [], "other sensors": []}
    for pair in pairs:
        if pair.place:
            groups.setdefault(f"{pair.place} ({pair.kind})", []).append(pair)
        elif pair.a.parent.name != "velodyne" and pair.a.parent.parent.name != "velodyne_points":
            groups["other sensors"].append(pair)
        elif np.linalg.norm(pair.a_from_b[:3, 3]) >= THRESHOLDS.min_kitti_baseline:
            groups["KITTI"].append(pair)
    return {name: members for name, members in groups.items() if members}


def detect_pairs(
    method: Callable[[Floats], Candidates],
    pairs: Iterable[ScanPair],
    tilt: float = 0.0,
    read: Callable[[Path], Floats] = read_cloud,
) -> list[PairKeypoints]:
    """Return each pair's keypoints, with both scans tilted `tilt` degrees and b randomly yawed."""

    def detect_rotated(scan: Floats, rotation: Floats) -> Candidates:
        keypoints, costs = method(transform_points(rotation, scan))
        return transform_points(rotation.T, keypoints), costs

    yaw_rng, tilt_rng, results = np.random.default_rng(0), np.random.default_rng(1), []
    for pair in pairs:
        scan, yaw = read(pair.a), make_yaw_pose(yaw_rng.uniform(0, 2 * np.pi))
        a = detect_rotated(scan, _sample_tilt(tilt, tilt_rng))
        b = detect_rotated(read(pair.b), _sample_tilt(tilt, tilt_rng) @ yaw)
        results.append(build_pair_keypoints(pair, scan, a, b))
    return results


def build_pair_keypoints(
    pair: ScanPair, scan_a: Floats, a: Candidates, b: Candidates
) -> PairKeypoints:
    """Return `a` and `b`, given in their scans' frames, after non-maximum suppression."""
    limits = THRESHOLDS.suppression_radius * pair.scale, max(KEYPOINT_COUNTS)
    rows_a, rows_b = (ops.suppress_non_maxima(*candidates, *limits) for candidates in (a, b))
    xyz_a, xyz_b = a[0][rows_a], transform_points(pair.a_from_b, b[0][rows_b])
    distances, radius = ops.compute_nearest_distances(xyz_a, scan_a), THRESHOLDS.match_radius
    return PairKeypoints(xyz_a, xyz_b, a[1][rows_a], distances, radius * pair.scale)


def compute_mean_repeatability(
    pairs: Sequence[PairKeypoints], counts: Iterable[int] = KEYPOINT_COUNTS, factor: float = 1.0
) -> dict[int, float]:
    """Return the mean in percent for each k in `counts`, at `factor` times the match radius."""
    return {
        k: float(np.mean([compute_repeatability(p.a, p.b, k, p.radius * factor) for p in pairs]))
        for k in counts
    }


def read_alternate_beams(path: Path) -> Floats:
    """Return (N, 3) points of a KITTI scan's even beams. Each is stored by increasing azimuth."""
    points = read_cloud(path)
    steps = np.diff(np.arctan2(points[:, 1], points[:, 0]) % (2 * np.pi), prepend=0)
    beam_indices = np.cumsum(steps < -np.pi) - np.cumsum(steps > 6)
    return points[beam_indices % 2 == 0]


def _sample_tilt(degrees: float, rng: np.random.Generator) -> Floats:
    azimuth, pose = rng.uniform(0, 2 * np.pi), np.eye(4)
    axis = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    pose[:3, :3] = Rotation.from_rotvec(np.radians(degrees) * axis).as_matrix()
    return pose
