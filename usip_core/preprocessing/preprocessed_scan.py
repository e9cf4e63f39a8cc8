"""The preprocessed scan that all stages share."""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from usip_core import ops
from usip_core.arrays import Floats, as_cloud
from usip_core.errors import WarningLog
from usip_core.geometry import make_yaw_pose, transform_points
from usip_core.ops.dispatch import is_on_gpu
from usip_core.ops.lazy_torch import Tensor, torch
from usip_core.preprocessing.config import DEFAULT_MAX_RANGE, FrameOptions, RangeOptions
from usip_core.preprocessing.frame_estimation import estimate_sensor_frame
from usip_core.preprocessing.sensor_frame import SensorFrame
from usip_core.runtime.example_scan import make_example_scan

LARGEST_MODEL_RANGE = 75.0  # m; the range of the shipped object models


class LevelCloud(NamedTuple):
    """The points in range, in the level frame. On a GPU, the others remain as rows of NaN."""

    xyz: Tensor  # (N, 3) m
    height: Tensor  # (N,) m above the ground
    indices: Tensor  # (N,) into the input


@dataclass(frozen=True)
class PreprocessedScan:
    """Immutable, so threads may share it. Readers must not write to its arrays or tensors."""

    points: Floats  # (N, 3) in the input's frame and unit; may hold invalid returns
    frame: SensorFrame
    ranges: RangeOptions
    times: Floats | None = None  # (N,) s after the stamp
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _locks: dict[Hashable, threading.Lock] = field(default_factory=dict, init=False, repr=False)

    def get_level_cloud(
        self, device: "torch.device | None" = None, default_max_range: float = DEFAULT_MAX_RANGE
    ) -> LevelCloud:
        """Return the points within `max_range`, or else `default_max_range`, on `device` or a CPU.

        The first call crops to the largest model range and estimates the ground. Shorter ranges are
        subsets of that result, so they do not depend on which other stages run.
        """
        from usip_core.runtime.cuda_graphs import upload_points, wrap_in_cuda_graph
        from usip_core.runtime.device import CPU, enter_inference_mode

        device, ranges = device or CPU, self.ranges.scale_distances(self.frame.scale)
        max_range = ranges.max_range or default_max_range
        limits = ranges.min_range, ranges.max_range or max(max_range, LARGEST_MODEL_RANGE)

        def compute_cloud() -> LevelCloud:
            uploaded = _Uploaded(upload_points(self.frame.to_level_frame(self.points), device))
            return wrap_in_cuda_graph(_crop_and_estimate_ground, device)(uploaded, limits)

        with enter_inference_mode():
            cloud = self._compute_once((device, limits), compute_cloud)
            if max_range == limits[1]:
                return cloud
            select = wrap_in_cuda_graph(_select_within_range, device)
            return self._compute_once((device, max_range), lambda: select(cloud, max_range))

    def apply_scale(self, scale: float) -> Self:
        """Return this scan with its level frame enlarged by `scale`."""
        if scale == self.frame.scale:
            return self
        frame = replace(self.frame, scale=scale)
        return self._compute_once(scale, lambda: replace(self, frame=frame))

    def _compute_once[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._cache:
                self._cache[key] = compute()
        return self._cache[key]


def preprocess_cloud(
    points: ArrayLike,
    options: FrameOptions,
    warning_log: WarningLog,
    up: ArrayLike | None = None,
    origin: ArrayLike | None = None,
) -> PreprocessedScan:
    """Return the scan of one cloud. It uses no stream state, so the result is reproducible."""
    cloud = as_cloud(points)
    frame = estimate_sensor_frame(cloud, options, up, origin)
    warning_log.log_warnings(frame.warnings)
    return PreprocessedScan(cloud, frame, options)


def make_level_cloud(
    xyz: Tensor, min_range: float = 0.0, max_range: float = math.inf
) -> LevelCloud:
    """Return the cropped cloud and its heights, for (N, 3) points in the level frame."""
    xyz, indices = ops.crop_by_range(xyz, min_range, max_range)
    return LevelCloud(xyz, xyz[:, 2] - ops.estimate_ground_height(xyz, max_range), indices)


def preprocess_example_scan() -> PreprocessedScan:
    """Return the built-in example scan, with default ranges."""
    return PreprocessedScan(make_example_scan(), SensorFrame(), RangeOptions())


def make_warm_up_scans(ranges: RangeOptions, device: "torch.device") -> list[PreprocessedScan]:
    """Return scans of realistic sizes, which compile a CPU's layers or capture a GPU's graphs."""
    from usip_core.runtime.cuda_graphs import WARM_UP_SIZES
    from usip_core.runtime.device import CPU

    # A shifted cloud compiles the kernels of the origin estimator and of the frame.
    for cloud in (make_example_scan().astype(dtype) + 40 for dtype in (np.float32, np.float64)):
        estimate_sensor_frame(cloud, FrameOptions()).to_level_frame(cloud)
    poses = (make_yaw_pose(i) @ np.diag([1 + i / 4] * 2 + [1, 1]) for i in range(9))
    points = np.concatenate([transform_points(pose, make_example_scan()) for pose in poses])
    clouds = [points] if device == CPU else [np.resize(points, (n, 3)) for n in WARM_UP_SIZES]
    return [PreprocessedScan(cloud, SensorFrame(), ranges) for cloud in clouds]


class _Uploaded(NamedTuple):
    xyz: Tensor


def _crop_and_estimate_ground(uploaded: _Uploaded, limits: tuple[float, float]) -> LevelCloud:
    return make_level_cloud(uploaded.xyz, *limits)


def _select_within_range(cloud: LevelCloud, max_range: float) -> LevelCloud:
    xyz, rows = ops.crop_by_range(cloud.xyz, 0.0, max_range)
    height = ops.take_rows(cloud.height, rows)
    if is_on_gpu(xyz):
        height = height.where(~xyz[:, 0].isnan(), math.nan)
    return LevelCloud(xyz, height, ops.take_rows(cloud.indices, rows))
