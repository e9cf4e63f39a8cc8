"""Pose tracking and loop closure on simulated drives, whose ground truth is exact."""

import functools
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from usip_core import Registration, Scan, build_map
from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.errors import InputError
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.localization import create_localizer
from usip_core.evaluation.tables import Table
from usip_core.geometry import make_yaw_pose
from usip_core.mapping.map_builder import map_recording
from usip_core.mapping.omissions import is_incomplete
from usip_core.pipeline import Pipeline
from usip_core.progress import show_progress
from usip_core.simulation.scanner import Scanner
from usip_core.simulation.sensors import SENSORS
from usip_core.simulation.street import Street
from usip_core.simulation.sweeping import swept_scan
from usip_core.simulation.traps import TRAP_FACTORIES, trap_scans

_FIRST_SEED = 900_000  # disjoint from the seeds used for training and for tuning thresholds
_STREET_LENGTH = 90.0  # m
_SPEED = 15.0  # m/s
_PERIOD = 0.1  # s
_PERIOD_NS = round(_PERIOD * NANOSECONDS_PER_SECOND)
# The robot drives to x = 80 m, is kidnapped to x = 20 m, and drives on for 12 scans.
_FIRST_LEG = np.arange(1, 80.0, _SPEED * _PERIOD)
_POSITIONS = np.r_[_FIRST_LEG, 20.0 + _SPEED * _PERIOD * np.arange(12)]


def score_pose_tracking(drive_count: int, settings: Mapping[str, Any]) -> Table:
    """Return errors and latencies for skewed and unskewed scans, 0.6 m beside the mapped path."""
    rows = defaultdict(list)
    for seed in show_progress(range(_FIRST_SEED, _FIRST_SEED + drive_count), "pose tracking"):
        street, rng = Street(seed, _STREET_LENGTH), np.random.default_rng(seed)
        scanner, sensor = Scanner(street), list(SENSORS.values())[seed % len(SENSORS)]
        poses = [street.sensor_pose(x, sensor.height) for x in np.arange(0, _STREET_LENGTH, 4.01)]
        keyframes = [(scanner.scan(sensor, pose, rng).points, pose) for pose in poses]
        localizer = create_localizer(build_map(keyframes, **settings), settings)
        localizer.warm_up()
        pipelines = {"skewed, with times": Pipeline(localizer), "at rest": Pipeline(localizer)}
        for index, x in enumerate(_POSITIONS):
            get_pose = functools.partial(_compute_true_pose, street, sensor.height, x)
            skewed = swept_scan(scanner, sensor, get_pose, _PERIOD, rng)
            unskewed = scanner.scan(sensor, get_pose(0), rng).points, None
            for name, (points, times) in zip(pipelines, (skewed, unskewed), strict=True):
                scan = Scan(points, index * _PERIOD_NS, "", times=times)
                rows[name].append(_measure_scan(pipelines[name], scan, get_pose(0)))
    return {name: _summarize_drives(np.transpose(results)) for name, results in rows.items()}


def _compute_true_pose(street: Street, height: float, x: float, seconds: float) -> Floats:
    return street.sensor_pose(x + _SPEED * seconds, height) @ make_yaw_pose(0, (0, 0.6, 0))


def _measure_scan(pipeline: Pipeline, scan: Scan, truth: Floats) -> tuple[float, float, float]:
    """Return the error in m (NaN if rejected), its squared Mahalanobis length, and seconds."""
    start = time.perf_counter()
    result = cast("Registration", next(pipeline(scan)))
    seconds, error = time.perf_counter() - start, (result.transform - truth)[:3, 3]
    chi_squared = error @ np.linalg.solve(result.covariance[:3, :3], error)
    return float(np.linalg.norm(error)) if result else np.nan, chi_squared, seconds


def _summarize_drives(columns: Floats) -> dict[str, float]:
    errors, chi_squared, seconds = columns
    is_localized = ~np.isnan(errors)
    is_lost = ~is_localized.reshape(-1, len(_POSITIONS))[:, len(_FIRST_LEG) :]
    is_bounded = chi_squared[is_localized] < THRESHOLDS.chi_squared_3d
    return {
        "scans": len(errors),
        "placed": int(is_localized.sum()),
        "median cm": 100 * float(np.nanmedian(errors)),
        "worst cm": 100 * float(np.nanmax(errors)),
        "within bound %": 100 * float(np.mean(is_bounded)),
        "longest loss s": _PERIOD * float(is_lost.sum(axis=1).max()),
        "median ms": 1000 * float(np.median(seconds)),
        "mean ms": 1000 * float(np.mean(seconds)),
    }


def score_aliased_loop_closure(settings: Mapping[str, Any]) -> Table:
    """Return SLAM's worst error over 3 periods and back. A false loop closure costs a period."""
    positions = 3 * (1 - np.cos(np.linspace(0, 2 * np.pi, 90))) / 2
    table: Table = {}
    for name in show_progress(TRAP_FACTORIES, "aliased scenes"):
        scans = trap_scans(name, _FIRST_SEED, SENSORS["hdl32"], positions)
        stream = (Scan(scan.points, index * _PERIOD_NS, "") for index, scan in enumerate(scans))
        try:
            result = map_recording(stream, None, show_progress, **settings)
        except InputError:
            result = None
        if not result or is_incomplete(result.omissions):
            table[name] = {"refused": 1}
            continue
        truth = np.array([scans[stamp // _PERIOD_NS].pose for stamp in result.stamps])
        estimate, truth = (np.linalg.inv(poses[0]) @ poses for poses in (result.poses, truth))
        max_error = np.linalg.norm((estimate - truth)[:, :3, 3], axis=1).max()
        table[name] = {"refused": 0, "loops": len(result.map.loops), "worst m": float(max_error)}
    return table
