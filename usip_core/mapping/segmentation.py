"""Splits a recording into segments: stretches over which the odometry is trustworthy."""

import functools
import itertools
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import inv

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.geometry import compute_pose_error
from usip_core.keypoints.detector import Detector
from usip_core.mapping.config import SEGMENTS
from usip_core.mapping.omissions import DEGENERATE, EMPTY, UNREGISTERED, ScanStatus
from usip_core.mapping.scan_accumulator import ScanAccumulator
from usip_core.odometry.covariance import compute_max_deviation
from usip_core.odometry.estimator import PLANAR_WARNING, OdometryEstimator
from usip_core.odometry.imu import ImuBuffer
from usip_core.odometry.result import Odometry
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.registration.alignment import align_features, extract_pair_features
from usip_core.registration.config import VERIFICATION
from usip_core.registration.overlap import measure_overlap
from usip_core.registration.result import AMBIGUITY_REASONS
from usip_core.registration.verification import check_self_similarity

_DEFAULT_PERIOD = 0.1  # s, until an interval is measured
_PERIOD_SAMPLE_COUNT = 9


class InputScan(NamedTuple):
    scan: PreprocessedScan
    stamp: int  # ns
    guess: Floats | None  # 4x4 world_from_scan, by the robot's odometry
    intensity: Floats | None  # (N,)
    status: ScanStatus


@dataclass
class TrackedScan:
    input: InputScan
    segment: int  # ascending; each has its own odometry frame
    odometry: Odometry
    step_covariance: Floats  # 6x6 since the segment's previous TrackedScan
    # Returns a cloud and its 4x4 sweep_from_submap. Its first call must precede the segment's
    # next TrackedScan.
    get_submap: Callable[[], tuple[PreprocessedScan, Floats]]

    def compute_level_pose(self) -> Floats:
        """Return the 4x4 pose of the submap's level frame, in the segment's frame."""
        submap, sweep_from_submap = self.get_submap()
        return self.odometry.sweep_pose @ sweep_from_submap @ submap.frame.pose


class _DegenerateStretch:
    """The consecutive scans up to the newest whose motion is in part only predicted."""

    def __init__(self) -> None:
        self.statuses: list[ScanStatus] = []
        self.is_too_uncertain = False
        self._covariance, self._start = np.zeros((3, 3)), np.zeros(3)

    def add_scan(self, status: ScanStatus, odometry: Odometry, step_covariance: Floats) -> None:
        position = odometry.transform[:3, 3]
        if odometry.state != "unfixed":
            self.statuses, self.is_too_uncertain = [], False
            self._covariance, self._start = np.zeros((3, 3)), position
            return
        self.statuses.append(status)
        self._covariance += step_covariance[:3, :3]
        # In a small room, a LiDAR may see neither floor nor ceiling. Its height is then unmeasured,
        # and is accepted for as long as it is predicted to stay the same.
        up = odometry.sweep_pose[:3, :3] @ odometry.sweep.up
        projection = np.eye(3)
        if abs(up @ (position - self._start)) < SEGMENTS.max_unmeasured_climb:
            projection -= np.outer(up, up)
        deviation = compute_max_deviation(projection @ self._covariance @ projection)
        self.is_too_uncertain |= deviation > SEGMENTS.max_reckoning_error


class SegmentTracker:
    """Takes scans in stamp order, and gives each omitted one its reason.

    A segment ends where scans stop registering, where degenerate geometry lets the position's
    uncertainty grow too large, and at a gap that geometric verification rejects.
    """

    def __init__(self, detector: Detector, imu: ImuBuffer, deskew: str) -> None:
        self.failure_reason = ""  # why no scan of this sensor can be mapped
        self._detector, self._imu, self._deskew = detector, imu, deskew
        self._estimator, self._stretch = OdometryEstimator(imu), _DegenerateStretch()
        self._segment = 0
        self._intervals: deque[float] = deque(maxlen=_PERIOD_SAMPLE_COUNT)
        self._start_segment()

    def track_scan(self, scan: InputScan) -> Iterator[TrackedScan]:
        """Yield the scans that this one gives a pose: none, itself, or also earlier lost ones."""
        odometry, gap = self._estimate_odometry(scan), self._measure_gap(scan.stamp)
        self._step_covariance += odometry.step_covariance
        if not odometry.sweep.is_usable:
            scan.status.omission_reason = EMPTY
        elif odometry.state == "lost" and scan.guess is None:
            scan.status.omission_reason = UNREGISTERED
            self._lost_scans.append(scan)
            if odometry.is_restart or gap > SEGMENTS.max_predictable_gap:
                yield from self._restart_odometry(self._lost_scans)
        elif self._omit_degenerate_scans(scan, odometry):
            self._start_segment()
        elif self._is_continuous(scan, odometry, gap):
            yield self._accept_scan(scan, odometry)
        else:
            yield from self._restart_odometry([scan])

    def finish_scans(self) -> Iterator[TrackedScan]:
        """Yield the lost scans at the recording's end, as further segments."""
        while self._lost_scans:
            yield from self._restart_odometry(self._lost_scans)

    def _start_segment(self) -> None:
        self._segment += 1
        self._accumulator = ScanAccumulator()
        self._step_covariance: Floats = np.zeros((6, 6))
        self._last: TrackedScan | None = None
        self._skewed_scan: TrackedScan | None = None  # the first, until a velocity is measured
        self._lost_scans: list[InputScan] = []  # since the last accepted one

    def _omit_degenerate_scans(self, scan: InputScan, odometry: Odometry) -> bool:
        """Return whether the scan is omitted, together with the earlier ones of its stretch."""
        if scan.guess is not None:
            return False
        self._stretch.add_scan(scan.status, odometry, self._step_covariance)
        while self._stretch.is_too_uncertain and self._stretch.statuses:
            self._stretch.statuses.pop().omission_reason = DEGENERATE
        return self._stretch.is_too_uncertain

    def _restart_odometry(self, scans: list[InputScan]) -> Iterator[TrackedScan]:
        self._estimator, self._stretch = OdometryEstimator(self._imu), _DegenerateStretch()
        self._start_segment()
        return itertools.chain.from_iterable(map(self.track_scan, scans))

    def _estimate_odometry(self, scan: InputScan) -> Odometry:
        odometry = self._estimator.estimate_odometry(
            scan.scan, scan.stamp, scan.guess, deskew=self._deskew
        )
        if odometry.needs_global_registration:
            features = extract_pair_features(self._detector, odometry.source, odometry.target)
            odometry = self._estimator.apply_global_registration(align_features(*features))
        if scan.guess is None and PLANAR_WARNING in odometry.warnings:
            self.failure_reason = PLANAR_WARNING
        if odometry.first_scan and (first := self._skewed_scan):
            self._accumulator = ScanAccumulator()
            self._accumulator.add_scan(first.input.scan, odometry.first_scan)
            submap = self._accumulator.build_submap()
            first.odometry, first.get_submap = odometry.first_scan, lambda: submap
        return odometry

    def _accept_scan(self, scan: InputScan, odometry: Odometry) -> TrackedScan:
        if self._last:
            self._intervals.append(abs(_compute_interval(self._last.odometry, odometry)))
        self._accumulator.add_scan(scan.scan, odometry)
        get_submap = functools.cache(self._accumulator.build_submap)
        self._last = TrackedScan(scan, self._segment, odometry, self._step_covariance, get_submap)
        self._skewed_scan = None if odometry.has_velocity else self._skewed_scan or self._last
        self._lost_scans, self._step_covariance = [], np.zeros((6, 6))
        scan.status.omission_reason = ""
        return self._last

    def _measure_gap(self, stamp: int) -> float:
        """Return the time in s since the last accepted scan, or 0 if that is no gap.

        It ignores the odometry's correction of `stamp`, which repeated structure can mislead.
        """
        if not self._last:
            return 0.0
        last = self._last.odometry
        # A sensor that sends parts of a revolution is lost until the first part recurs.
        starts = [] if last.has_velocity else [scan.stamp for scan in self._lost_scans]
        interval = min(abs(stamp - start) for start in (last.stamp, last.corrected_stamp, *starts))
        period = statistics.median(self._intervals or [_DEFAULT_PERIOD])
        seconds = interval / NANOSECONDS_PER_SECOND
        return seconds * (seconds > SEGMENTS.min_gap_period_count * period)

    def _is_continuous(self, scan: InputScan, odometry: Odometry, gap: float) -> bool:
        if not (last := self._last):
            return True
        is_predictable = gap <= SEGMENTS.max_predictable_gap
        if not gap or (is_predictable and scan.guess is not None):
            return True
        accumulator = ScanAccumulator()
        accumulator.add_scan(scan.scan, odometry)
        get_submap = functools.cache(accumulator.build_submap)
        current = TrackedScan(scan, self._segment, odometry, self._step_covariance, get_submap)
        return odometry.state != "lost" and self._verify_motion(last, current, is_predictable)

    def _verify_motion(self, last: TrackedScan, current: TrackedScan, is_predictable: bool) -> bool:
        """Return whether keypoints, or else surfaces, confirm the odometry between two scans."""
        pose = inv(last.compute_level_pose()) @ current.compute_level_pose()
        submaps = current.get_submap()[0], last.get_submap()[0]
        source, target = extract_pair_features(self._detector, *submaps)
        assert source.surfaces
        assert target.surfaces
        if result := align_features(source, target):
            limits = SEGMENTS.max_translation * target.surfaces.cell, SEGMENTS.max_rotation
            return bool(np.less(compute_pose_error(result.transform, pose), limits).all())
        if not (len(source.surfaces.points) and len(target.surfaces.points)):
            return False
        if not is_predictable and (
            result.reason in AMBIGUITY_REASONS or check_self_similarity(target.surfaces)
        ):
            return False
        overlap, violation = measure_overlap(source.surfaces, target.surfaces, pose[None])[:, 0]
        return bool(overlap >= VERIFICATION.min_overlap and violation <= SEGMENTS.max_violation)


def _compute_interval(first: Odometry, second: Odometry) -> float:
    return (second.corrected_stamp - first.corrected_stamp) / NANOSECONDS_PER_SECOND
