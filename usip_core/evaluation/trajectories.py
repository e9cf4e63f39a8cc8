"""SLAM trajectory errors: against published poses, and between revisits."""

import importlib.util
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from usip_core import ops
from usip_core.arrays import Floats, drop_invalid_returns
from usip_core.errors import InputError, logger
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.recording_variants import VARIANTS, RecordingVariants
from usip_core.evaluation.tables import Table
from usip_core.geometry import compute_pose_error, transform_points
from usip_core.io.recordings.scans import Recording, Scan
from usip_core.mapping.map_builder import IncompleteMapError, MappingResult, map_recording
from usip_core.mapping.omissions import is_incomplete
from usip_core.progress import show_progress
from usip_core.registration.icp import IcpSource, IcpTarget
from usip_core.registration.rigid_transform import fit_rigid_transforms

_MAX_REVISIT_COUNT = 24
_SUBMAP_HALF_WINDOW = 4  # scans on either side of a visit
_VOXEL_SIZE = 0.25  # m


def compute_position_rmse(poses: Floats, truth: Floats) -> float:
    """Return the absolute trajectory error of (N, 4, 4) `poses` in m, after rigid alignment."""
    source, target = (array[None, :, :3, 3] - array[0, :3, 3] for array in (poses, truth))
    alignment = fit_rigid_transforms(source, target, np.ones(source.shape[:2]))[0]
    residuals = transform_points(alignment, source[0]) - target[0]
    return float(np.sqrt(np.square(residuals).sum(axis=1).mean()))


def score_trajectory(
    recording: Recording, truth: Mapping[int, Floats], settings: Mapping[str, Any], peers: bool
) -> Table:
    """Return a row of errors per SLAM system and variant, for `truth` by stamp.

    A recording with an IMU is also scored without it. The times include reading.
    """
    variants, table = RecordingVariants(recording), dict[str, dict[str, float]]()
    for has_imu in (True, False) if variants.imu else (False,):
        name = "usip without IMU" if variants.imu and not has_imu else "usip"
        rows = {}
        for variant in VARIANTS:
            try:
                rows[variant] = _score_variant(variants, variant, has_imu, truth, settings)
            except InputError as error:
                logger.warning("%s, %s: %s", name, variant, error)
                rows[variant] = {"refused": 1}
        rows["worst"] = max(rows.values(), key=lambda row: row.get("error m", np.inf))
        table |= {name if key == VARIANTS[0] else f"{name}, {key}": rows[key] for key in rows}
    if all("refused" in row for row in table.values()):
        raise InputError("no variant of the recording could be scored; see the warnings")
    if peers and importlib.util.find_spec("kiss_slam"):
        start = time.perf_counter()
        table["KISS-SLAM"] = _build_row(*_run_kiss_slam(recording), truth, start)
    return table


def _score_variant(
    variants: RecordingVariants,
    variant: str,
    has_imu: bool,
    truth: Mapping[int, Floats],
    settings: Mapping[str, Any],
) -> dict[str, float]:
    start, scans = time.perf_counter(), variants.iterate_scans(variant, has_imu)
    result = map_recording(show_progress(scans, variant), None, show_progress, **settings)
    if is_incomplete(result.omissions):
        raise IncompleteMapError(result)
    stamps = [variants.convert_stamp(variant, stamp) for stamp in result.stamps]
    row = _build_row(stamps, result.poses, truth, start) | {"loops": len(result.map.loops)}
    if len(errors := compute_revisit_errors(variants.iterate_scans(variant, False), result)):
        row |= {"revisits": len(errors), "median revisit m": float(np.median(errors))}
    return row


def _build_row(
    stamps: Sequence[int], poses: Floats, truth: Mapping[int, Floats], start_time: float
) -> dict[str, float]:
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(stamps)
    indices = [index for index, stamp in enumerate(stamps) if stamp in truth]
    if len(indices) < 2:
        raise InputError(f"{len(indices)} scans have a ground-truth pose; 2 are needed")
    error = compute_position_rmse(poses[indices], np.array([truth[stamps[i]] for i in indices]))
    return {"error m": error, "ms a scan": milliseconds, "scans": len(stamps)}


def compute_revisit_errors(scans: Iterable[Scan], result: MappingResult) -> Floats:
    """Return the (R,) translations in m by which GICP aligns each revisit with its first pass."""
    poses, positions, pairs = result.poses, result.poses[:, :3, 3], []
    traveled = np.r_[0, np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum()]
    earlier_counts = np.searchsorted(traveled, traveled - THRESHOLDS.min_revisit_path_length)
    for index, count in enumerate(earlier_counts):
        distances = np.linalg.norm(positions[:count] - positions[index], axis=1)
        if count and distances.min() < THRESHOLDS.max_revisit_distance:
            pairs.append((int(distances.argmin()), index))
    pairs = pairs[:: len(pairs) // _MAX_REVISIT_COUNT + 1]
    scan_indices = {stamp: index for index, stamp in enumerate(result.stamps)}
    submaps: dict[int, list[Floats]] = {center: [] for pair in pairs for center in pair}
    for scan in scans if pairs else ():
        scan_index = scan_indices.get(scan.stamp, -np.inf)
        for center in (i for i in submaps if abs(i - scan_index) <= _SUBMAP_HALF_WINDOW):
            motion = np.linalg.inv(poses[center]) @ poses[int(scan_index)]
            points = transform_points(motion, drop_invalid_returns(scan.points))
            submaps[center].append(ops.downsample_voxels(points, _VOXEL_SIZE))
    errors, up = [], np.eye(3)[2]
    for first, second in pairs:
        prior = np.linalg.inv(poses[first]) @ poses[second]
        source = IcpSource(np.concatenate(submaps[second]), _VOXEL_SIZE, up, max_point_count=4000)
        target = IcpTarget(np.concatenate(submaps[first]), _VOXEL_SIZE)
        pose = target.align_source(source, prior, is_coarse=True).pose
        errors.append(compute_pose_error(pose, prior)[0])
    return np.array(errors)


def _run_kiss_slam(recording: Recording) -> tuple[list[int], Floats]:
    from kiss_slam.config import load_config
    from kiss_slam.slam import KissSLAM

    slam, stamps = KissSLAM(load_config(None)), []
    for scan in show_progress(recording, "KISS-SLAM"):
        slam.process_scan(drop_invalid_returns(scan.points).astype(float), np.zeros(0))
        stamps.append(scan.stamp)
    slam.generate_new_node()
    slam.local_map_graph.erase_last_local_map()
    return stamps, np.array(slam.fine_grained_optimization()[0])
