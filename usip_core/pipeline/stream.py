"""The state of a stream outside its stages: stamps, resets, pose hints and sensor frames."""

import statistics
from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, as_cloud
from usip_core.errors import WarningLog
from usip_core.io.recordings.scans import Scan
from usip_core.odometry.imu import ImuBuffer
from usip_core.preprocessing.config import FrameOptions
from usip_core.preprocessing.frame_estimation import StreamFrameEstimator
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan

_SAMPLE_POINT_COUNT = 256  # points that are compared to recognize a repeated scan
_MAX_SCAN_INTERVAL = 2 * NANOSECONDS_PER_SECOND  # a longer pause restarts localization


class StreamContext(NamedTuple):
    """One scan's position in its stream."""

    scan: Scan
    points: Floats  # (N, 3) in the scan's frame and unit
    scan_number: int  # from 1; a repeated scan keeps its number
    # By output name. Counts and not flags, so that a stage which skips a scan misses no reset.
    reset_counts: Counter[str]
    up: ArrayLike | None  # (3,) in the scan's frame, as is `origin`
    origin: ArrayLike | None
    guess: Floats | None  # 4x4 odom_from_scan by the robot's own odometry
    hint: Floats | None  # 4x4 map_from_body, given with the pose stage's last reset
    imu: ImuBuffer


class Stream:
    """With `is_stream` false, the scans are unrelated and each one resets all state."""

    def __init__(self, is_stream: bool) -> None:
        self._is_stream, self._warnings = is_stream, WarningLog()
        self._frame_estimators: dict[FrameOptions, StreamFrameEstimator] = {}
        self._reset_counts: Counter[str] = Counter()
        self._last: tuple[str, int, bytes] | None = None
        self._hint: Floats | None = None
        self._scan_number, self.imu = 0, ImuBuffer()
        self._stamps: deque[int] = deque(maxlen=3)
        self._was_behind = False

    def reset_pose(self, hint: Floats | None = None) -> None:
        """Restart localization at the next scan, near the 4x4 `hint` if there is one."""
        self._hint = None if hint is None else np.array(hint)
        self._reset_counts["pose"] += 1

    def add_scan(self, scan: Scan, up: Any, origin: Any, guess: Floats | None) -> StreamContext:
        """Return the context of the stream's next scan."""
        points = as_cloud(scan.points)
        key = scan.frame_id, scan.stamp, points[:: 1 + len(points) // _SAMPLE_POINT_COUNT].tobytes()
        frame_id, stamp, _ = self._last or key
        if scan.imu:
            self.imu.add_samples(scan.imu)
        # The median ignores one wrong stamp, so only a jump that lasts is behind it twice.
        is_behind = scan.stamp < statistics.median_low(self._stamps or [scan.stamp])
        has_jumped, self._was_behind = is_behind and self._was_behind, is_behind
        if not self._is_stream or scan.frame_id != frame_id or has_jumped:
            self._frame_estimators.clear()
            self._stamps.clear()
            self._was_behind = False
            self.imu.restart_stream()
            self._reset_counts.update(("odometry", "tracks", "pose"))
        elif scan.stamp - max(self._stamps, default=scan.stamp) > _MAX_SCAN_INTERVAL:
            self._reset_counts["pose"] += 1
        elif scan.stamp == stamp and self._last not in (None, key):
            # Under a constant stamp, no track could move or expire.
            self._reset_counts["tracks"] += len(set(self._stamps)) == 1
        self._stamps.append(scan.stamp)
        self._scan_number += key != self._last
        self._last, counts = key, self._reset_counts.copy()
        return StreamContext(
            scan, points, self._scan_number, counts, up, origin, guess, self._hint, self.imu
        )

    def preprocess_scan(self, context: StreamContext, options: FrameOptions) -> PreprocessedScan:
        """Return the context's scan with its sensor frame under `options`."""
        if options not in self._frame_estimators:
            self._frame_estimators[options] = StreamFrameEstimator()
        scan, estimator = context.scan, self._frame_estimators[options]
        up = context.up
        if up is None and options.up == "auto":
            up = self.imu.estimate_up(scan.stamp)
        frame = estimator.estimate_frame(context.points, options, up=up, origin=context.origin)
        self._warnings.log_warnings(frame.warnings)
        return PreprocessedScan(context.points, frame, options, scan.times)
