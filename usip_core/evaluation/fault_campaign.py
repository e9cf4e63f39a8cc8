"""Odometry and localization under injected faults, as in docs/measurements/trajectories.md."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from usip_core import Localizer, build_map
from usip_core.arrays import Floats
from usip_core.evaluation.config import THRESHOLDS
from usip_core.evaluation.localization import create_localizer
from usip_core.evaluation.tables import Table
from usip_core.geometry import make_yaw_pose
from usip_core.pipeline import Pipeline
from usip_core.progress import show_progress
from usip_core.simulation.faults import FAULTS, DriveScan, simulate_faulty_drive
from usip_core.simulation.imu import Imu
from usip_core.simulation.sites import SPARSE_SENSORS, Site, make_site

_SITE_TYPES = "street", "yard", "hall"
_SITE_TYPE_BY_FAULT = {"traffic": "highway", "corridor": "corridor"}
_SEEDS_PER_SITE = 72  # consecutive drive seeds that share their sites and their sensor
_HINT_SIGMAS = 0.05, 0.2, 0.2  # rad of yaw, and m along x and y


class DrivePlan(NamedTuple):
    """What a drive's seed determines."""

    seed: int
    fault: str
    site_type: str
    site_seed: int
    has_imu: bool

    @classmethod
    def from_seed(cls, seed: int) -> "DrivePlan":
        """Return the plan of `seed`. Consecutive seeds cycle through faults, sites and the IMU."""
        cycle, fault = seed // len(FAULTS), FAULTS[seed % len(FAULTS)]
        site_type = _SITE_TYPE_BY_FAULT.get(fault, _SITE_TYPES[cycle % len(_SITE_TYPES)])
        block = seed // _SEEDS_PER_SITE
        site_seed = block * _SEEDS_PER_SITE + block % len(SPARSE_SENSORS)
        return cls(seed, fault, site_type, site_seed, bool(cycle % 2))

    def simulate_scans(self, site: Site) -> list[DriveScan]:
        """Return the drive's scans in their order of arrival."""
        return simulate_faulty_drive(site, self.fault, self.seed, Imu() if self.has_imu else None)


class PoseError(NamedTuple):
    distance: float  # m
    deviation: float  # m, the reported standard deviation along the position error
    position_chi_squared: float
    rotation_chi_squared: float


class ScanOutcome(NamedTuple):
    is_disturbed: bool
    pose_error: PoseError | None  # None if the pose was rejected
    odometry_error: PoseError | None  # None for the first scan and after a kidnapping
    reason: str  # for the rejection
    odometry_state: str

    @property
    def is_wrong(self) -> bool:
        """Whether the pose was accepted with an error that its covariance rules out."""
        return self.pose_error is not None and self.pose_error.distance > max(
            THRESHOLDS.wrong_pose_error[0],
            THRESHOLDS.wrong_deviation_count * self.pose_error.deviation,
        )


def score_fault_campaign(seeds: Iterable[int], settings: Mapping[str, Any]) -> dict[str, Table]:
    """Return the scores by fault and in total, and those of each drive that has a wrong pose."""
    drives: dict[DrivePlan, list[ScanOutcome]] = {}
    plans = sorted(map(DrivePlan.from_seed, seeds), key=_get_site_key)
    for key, group in itertools.groupby(show_progress(plans, "faulty drives"), _get_site_key):
        site = make_site(*key)
        map_scans = site.simulate_map_scans(np.random.default_rng(key[1]))
        keypoint_map = build_map(map_scans, **{**settings, "check_poses": False})
        for plan in group:
            localizer = create_localizer(keypoint_map, settings)
            drives[plan] = list(run_drive(localizer, plan, plan.simulate_scans(site)))
    return summarize_campaign(drives)


def run_drive(
    localizer: Localizer, plan: DrivePlan, scans: Sequence[DriveScan]
) -> Iterator[ScanOutcome]:
    """Yield the outcome of each scan in a new Pipeline."""
    pipeline, last_fault_index = Pipeline(localizer, odometry=True), 0
    if plan.fault in _SITE_TYPE_BY_FAULT:
        yaw, x, y = np.random.default_rng(plan.seed).normal(0, _HINT_SIGMAS)
        pipeline.hint(scans[0].truth @ make_yaw_pose(yaw, (x, y, 0)))
    for index, item in enumerate(scans):
        odometry, pose = pipeline(item.scan)
        last_fault_index = index if item.has_fault else last_fault_index
        odometry_error = None
        if index and not item.follows_kidnapping:
            odometry_error = _measure_error(odometry, np.linalg.inv(scans[0].truth) @ item.truth)
        is_disturbed = index - last_fault_index < THRESHOLDS.recovery_scan_count
        pose_error = _measure_error(pose, item.truth) if pose else None
        yield ScanOutcome(is_disturbed, pose_error, odometry_error, pose.reason, odometry.state)


def summarize_campaign(drives: Mapping[DrivePlan, Sequence[ScanOutcome]]) -> dict[str, Table]:
    """Return `score_fault_campaign`'s tables for these outcomes."""
    groups, failures = defaultdict(list), {}
    for plan, outcomes in sorted(drives.items()):
        for name in (plan.fault, "with an IMU" if plan.has_imu else "without an IMU", "total"):
            groups[name].append(outcomes)
        if any(outcome.is_wrong for outcome in outcomes):
            failures[f"seed {plan.seed}, {plan.fault}"] = _summarize_drives([outcomes])
    names = [*FAULTS, "with an IMU", "without an IMU", "total"]
    table = {name: _summarize_drives(groups[name]) for name in names if name in groups}
    return {"faults": table} | ({"drives with wrong poses": failures} if failures else {})


def _get_site_key(plan: DrivePlan) -> tuple[str, int]:
    return plan.site_type, plan.site_seed


def _measure_error(estimate: Any, truth: Floats) -> PoseError:
    """`estimate` has a 4x4 `transform`, and a 6x6 `covariance` in the axes of its target frame."""
    offset = (estimate.transform - truth)[:3, 3]
    rotation = Rotation.from_matrix(estimate.transform[:3, :3] @ truth[:3, :3].T).as_rotvec()
    covariance, distance = estimate.covariance + 1e-12 * np.eye(6), float(np.linalg.norm(offset))
    return PoseError(
        distance,
        float(np.sqrt(offset @ covariance[:3, :3] @ offset) / max(distance, 1e-12)),
        float(offset @ np.linalg.solve(covariance[:3, :3], offset)),
        float(rotation @ np.linalg.solve(covariance[3:, 3:], rotation)),
    )


def _summarize_drives(drives: Sequence[Sequence[ScanOutcome]]) -> dict[str, float]:
    outcomes = list(itertools.chain(*drives))
    row: dict[str, float] = {"drives": len(drives), "scans": len(outcomes)}
    row["wrong"] = sum(outcome.is_wrong for outcome in outcomes)
    is_accepted = np.array([outcome.pose_error is not None for outcome in outcomes])
    is_disturbed = np.array([outcome.is_disturbed for outcome in outcomes])
    masks = {"accepted %": is_accepted, "undisturbed accepted %": is_accepted[~is_disturbed]}
    for name in ("odometry", "pose"):
        errors = [getattr(outcome, f"{name}_error") for outcome in outcomes]
        chi_squared = np.reshape([error[2:] for error in errors if error], (-1, 2))
        is_inside = chi_squared < THRESHOLDS.chi_squared_3d
        masks[f"{name} in bound %"], masks[f"{name} rotation in bound %"] = is_inside.T
    return row | {name: 100 * float(mask.mean()) for name, mask in masks.items() if len(mask)}
