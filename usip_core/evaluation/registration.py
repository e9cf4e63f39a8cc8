"""Global registration metrics, by the protocol in docs/measurements/registration.md."""

import importlib.util
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core import Registrar, Registration
from usip_core.arrays import Floats
from usip_core.datasets.tables import ScanPair
from usip_core.errors import warn_once
from usip_core.evaluation import baselines
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.repeatability import group_pairs
from usip_core.evaluation.tables import Table
from usip_core.geometry import compute_pose_error, make_yaw_pose, rotate_z
from usip_core.io.formats.clouds import read_cloud
from usip_core.progress import show_progress

type _Method = Callable[[Floats, Floats], Floats | Registration]


def score_pairs(
    pairs: Sequence[ScanPair], settings: Mapping[str, Any], with_baselines: bool
) -> dict[str, Table]:
    """Return a table per group of pairs, with a row per method. A rejection is a failure."""
    methods: dict[str, _Method] = {"usip": Registrar(**settings)}
    methods["usip, unrefined"] = Registrar(**settings, refine=False)
    if with_baselines:
        if importlib.util.find_spec("kiss_matcher"):
            methods["KISS-Matcher"] = baselines.register_with_kiss_matcher
        else:
            warn_once("skipping kiss-matcher, which is not installed; it needs Python 3.12")
        methods["Open3D FPFH"] = baselines.register_with_fpfh
    results = {name: _run_method(method, pairs, name) for name, method in methods.items()}
    tables = {}
    for group, members in ({"all": list(pairs)} | group_pairs(pairs)).items():
        rows = np.isin(list(map(id, pairs)), list(map(id, members)))
        table = {name: _summarize_results(result[rows]) for name, result in results.items()}
        for row in table.values() if "KISS-Matcher" in table else ():
            row["speed-up"] = table["KISS-Matcher"]["median ms"] / row["median ms"]
        tables[f"{group}, {len(members)} pairs"] = table
    return tables


def _run_method(method: _Method, pairs: Sequence[ScanPair], name: str) -> Floats:
    """Return per pair: error in m and degrees, time in ms, and whether the covariance bounds it."""
    rng, rows = np.random.default_rng(0), []
    method(read_cloud(pairs[0].b), read_cloud(pairs[0].a))
    for pair in show_progress(pairs, name):
        yaw = np.array(rng.uniform(0, 2 * np.pi))
        # No matrix product here: BLAS threads would keep spinning during the timed call.
        source, target = rotate_z(read_cloud(pair.b), yaw), read_cloud(pair.a)
        start = time.perf_counter()
        result = method(source, target)
        milliseconds = 1000 * (time.perf_counter() - start)
        truth = pair.a_from_b @ make_yaw_pose(-float(yaw))
        if not isinstance(result, Registration):
            rows.append((*compute_pose_error(result, truth), milliseconds, np.nan))
        elif result.success:
            error = compute_pose_error(result.transform, truth)
            rows.append((*error, milliseconds, _is_within_covariance(result, truth)))
        else:
            rows.append((np.inf, np.inf, milliseconds, np.nan))
    return np.array(rows)


def _is_within_covariance(result: Registration, truth: Floats) -> bool:
    rotation = Rotation.from_matrix(result.transform[:3, :3] @ truth[:3, :3].T).as_rotvec()
    error = np.r_[result.transform[:3, 3] - truth[:3, 3], rotation]
    return bool(error @ np.linalg.solve(result.covariance, error) < THRESHOLDS.chi_squared_6d)


def _summarize_results(results: Floats) -> dict[str, float]:
    (meters, degrees, milliseconds, is_bounded), errors = results.T, results[:, :2]
    is_wrong = (errors > THRESHOLDS.wrong_pose_error).any(axis=1) & np.isfinite(meters)
    row = {
        f"within {limits[0]:g} m, {limits[1]:g} deg": int((errors < limits).all(axis=1).sum())
        for limits in (THRESHOLDS.loose_pose_error, THRESHOLDS.strict_pose_error)
    } | {
        "wrong": int(is_wrong.sum()),
        "median cm": float(100 * np.median(meters)),
        "median 0.01 deg": float(100 * np.median(degrees)),
        "median ms": float(np.median(milliseconds)),
    }
    is_bounded = is_bounded[~np.isnan(is_bounded)]
    return row | ({"% in 95 % bound": float(100 * is_bounded.mean())} if len(is_bounded) else {})


def score_unrelated_pairs(
    registrar: Registrar, sites: Sequence[Sequence[Path]], max_count: int
) -> Table:
    """Return how many of up to `max_count` scan pairs from different sites are falsely accepted."""
    rng = np.random.default_rng(0)
    scans = [(site_index, scan) for site_index, site in enumerate(sites) for scan in site]
    scans = [scans[i] for i in rng.permutation(len(scans))[:200]]
    pairs = [(a, b) for (i, a), (j, b) in itertools.combinations(scans, 2) if i != j]
    indices = show_progress(rng.permutation(len(pairs))[:max_count], "unrelated pairs")
    results = [registrar(*map(read_cloud, pairs[index])) for index in indices]
    return {"usip": {"pairings": len(results), "accepted": sum(map(bool, results))}}
