"""Trajectory errors on simulated handheld walks with rotations of 300 degrees per second."""

import functools
import importlib.util
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.evaluation.tables import Table
from usip_core.evaluation.trajectories import compute_position_rmse
from usip_core.geometry import make_yaw_pose
from usip_core.io.recordings.scans import Scan
from usip_core.pipeline import Pipeline
from usip_core.progress import show_progress
from usip_core.simulation.imu import Imu
from usip_core.simulation.sites import simulate_handheld_walk

_SCAN_COUNT = 150
_RKO_EPOCH = 1000 * NANOSECONDS_PER_SECOND  # keeps the stamps positive
_RKO_SETTINGS: dict[str, dict[str, Any]] = {
    "rko-lio": {},
    "rko-lio, tuned": {"voxel_size": 0.5, "initialization_phase": True, "double_downsample": False},
}


def score_handheld_walks(seeds: Iterable[int], peers: bool) -> Table:
    """Return the mean and the worst absolute trajectory error of each odometry system."""
    results = defaultdict(list)
    has_peer = peers and importlib.util.find_spec("rko_lio")
    # rko-lio's C++ code writes to stdout, even at exit, so it runs in a process without one.
    with ProcessPoolExecutor(1, get_context("spawn"), _discard_stdout) as peer_process:
        for seed in show_progress(seeds, "handheld walks"):
            scans, truth = zip(*simulate_handheld_walk(seed, _SCAN_COUNT, Imu()), strict=True)
            bare_scans = [replace(scan, imu=None) for scan in scans]
            results["usip"].append(_score_walk(_run_odometry, scans, truth))
            results["usip without IMU"].append(_score_walk(_run_odometry, bare_scans, truth))
            for name, settings in _RKO_SETTINGS.items() if has_peer else ():
                run = functools.partial(_run_rko_lio, settings=settings)
                results[name].append(peer_process.submit(_score_walk, run, scans, truth).result())
    table: Table = {}
    for name, rows in results.items():
        errors, milliseconds = np.transpose(rows)
        table[name] = {"walks": len(rows), "mean error m": errors.mean(), "worst m": errors.max()}
        table[name]["CPU ms a scan"] = float(np.median(milliseconds))
    return table


def _discard_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _score_walk(
    run: Callable[[Sequence[Scan]], Floats], scans: Sequence[Scan], truth: Sequence[Floats]
) -> tuple[float, float]:
    """Return the error in m and CPU ms per scan. `run` omits the first pose, as rko-lio does."""
    start = time.process_time()
    error = compute_position_rmse(run(scans), np.array(truth[1:]))
    return error, 1000 * (time.process_time() - start) / len(scans)


def _run_odometry(scans: Sequence[Scan]) -> Floats:
    pipeline = Pipeline(odometry=True)
    return np.array([next(pipeline(scan)).transform for scan in scans])[1:]


def _run_rko_lio(scans: Sequence[Scan], settings: Mapping[str, Any]) -> Floats:
    """Its pose is for the end of a sweep, which is 0.3 ms or less before the next scan's stamp."""
    from rko_lio import LIO
    from rko_lio.config import LIOConfig

    lio, poses = LIO(LIOConfig(max_num_threads=1, **settings)), []
    for scan in scans[:-1]:
        assert scan.imu
        assert scan.times is not None
        scan_from_imu = make_yaw_pose(0, scan.imu.position)
        for stamp, rate, force in zip(*scan.imu[:3], strict=True):
            lio.add_imu_measurement(force, rate, _RKO_EPOCH + stamp, scan_from_imu)
        offsets = (scan.times.astype(float) * NANOSECONDS_PER_SECOND).astype(np.int64)
        lio.register_scan(scan.points, _RKO_EPOCH + scan.stamp + offsets)
        poses.append(lio.pose().copy())
    return np.array(poses)
