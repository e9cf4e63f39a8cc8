"""A scan as GICP takes it: downsampled, in meters around its sensor, and deskewed."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial.transform import RigidTransform

from usip_core import ops
from usip_core.arrays import Floats, Indices, Mask, as_float32
from usip_core.jit import kernel
from usip_core.odometry.covariance import make_cross_matrix
from usip_core.preprocessing.preprocessed_scan import PreprocessedScan
from usip_core.preprocessing.sampling import compute_ranges, sample_returns

_VOXEL_SIZE_RATIO = 0.05  # of the median range
_VOXEL_SIZE_LIMITS = (0.02, 0.5)  # m
_MAX_POINT_COUNT = 30_000  # downsampling more points is slower and gives nearly the same voxels
_DEFAULT_MAX_RANGE = 100.0  # m; far points constrain the rotation best
_MIN_VOXEL_COUNT = 60  # a smaller sweep is not registered
_SHELL_THICKNESS = 0.003  # of the range
_PLANAR_THICKNESS = 1e-4  # voxels


def compute_twist(motion: Floats) -> Floats:
    """Return the (6,) twist, angular then linear, that gives the 4x4 `motion` in one second."""
    return np.asarray(RigidTransform(motion, normalize=True, copy=False).as_exp_coords())


def integrate_twist(twist: Floats) -> Floats:
    """Return the 4x4 motion that the (6,) `twist` gives in one second."""
    # In closed form, since a call to SciPy takes ten times as long.
    _integrate_twist(twist.astype(float), motion := np.zeros((4, 4)))
    return motion


@kernel
def _integrate_twist(twist: Floats, motion: Floats) -> None:
    squared = twist[0] ** 2 + twist[1] ** 2 + twist[2] ** 2
    angle, motion[3, 3] = max(math.sqrt(squared), 1e-4), 1
    sine, versine = math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2
    for a in range(3):
        for b in range(3):
            # The elements of the angular velocity's cross product matrix, and of its square.
            cross = 0.0 if a == b else twist[3 - a - b] * (1 if (a - b) % 3 == 1 else -1)
            square = twist[a] * twist[b] - squared * (a == b)
            motion[a, b] = (a == b) + sine * cross + versine * square
            gain = (a == b) + versine * cross + (1 - sine) / angle**2 * square
            motion[a, 3] += gain * twist[3 + b]


def deskew_points(points: Floats, time_offsets: Floats, twist: Floats) -> Floats:
    """Return (N, 3) `points`, measured at (N,) `time_offsets` (s), in the sensor frame at 0 s."""
    skew, times = make_cross_matrix(-twist[:3]).astype(points.dtype), time_offsets[:, None]
    velocities = points @ skew + twist[3:].astype(points.dtype)
    return points + times * (velocities + times / 2 * (velocities @ skew))


def _find_range_limit(sample: Floats) -> float:
    """Return a range just below that at which a driver reports rays with no hit, or infinity.

    They form a thin shell with over 2 % of the (M, 3) `sample`. Unlike a wall's, it is wide.
    """
    if len(sample) < _MIN_VOXEL_COUNT:
        return math.inf
    ranges = compute_ranges(sample)
    radius = np.sort(ranges)[len(ranges) * 99 // 100]
    directions = sample[np.abs(ranges / radius - 1) < _SHELL_THICKNESS] / radius
    if len(directions) < max(len(sample) / 50, 10):
        return math.inf
    spread = np.linalg.eigvalsh(directions.T @ directions / len(directions))[1]
    return radius * (1 - _SHELL_THICKNESS) if spread > 4 * _SHELL_THICKNESS else math.inf


@dataclass(frozen=True)
class Sweep:
    """Voxel centroids in meters, with the axes of the input and the sensor at the origin."""

    points: Floats  # (N, 3)
    time_offsets: Floats | None  # (N,) s after `center_time`; None if deskewed or not known
    center_time: float  # s from the scan's stamp to the mean time of its points
    voxel_size: float  # m
    up: Floats  # (3,) unit vector
    scan_from_sweep: Floats  # 4x4, in meters
    movable_mask: Mask | None = None  # (N,) points that may move with the sensor

    @classmethod
    def from_scan(cls, scan: PreprocessedScan) -> Self:
        """Return the sweep of `scan`, not yet deskewed."""
        frame, stride = scan.frame, len(scan.points) // _MAX_POINT_COUNT + 1
        # A stride that has a factor in common with the beam count would drop whole beams.
        stride += stride > 1 and not stride % 2
        points, scale = scan.points[::stride], frame.close_range_scale
        with np.errstate(invalid="ignore", over="ignore"):
            points = points - frame.origin if frame.origin.any() else points
            points = as_float32(points * frame.unit if frame.unit != 1 else points)
        ranges = scan.ranges.scale_distances(scale)
        max_range = ranges.max_range or _DEFAULT_MAX_RANGE
        points, indices = ops.crop_by_range(points, ranges.min_range / scale, max_range / scale)
        sample = sample_returns(points)
        if (limit := _find_range_limit(sample)) < math.inf:
            points, rows = ops.crop_by_range(points, 0.0, limit)
            indices, sample = indices[rows], sample_returns(points)
        median = np.median(compute_ranges(sample)) if len(points) else 0
        voxel_size, center = float(np.clip(_VOXEL_SIZE_RATIO * median, *_VOXEL_SIZE_LIMITS)), 0.0
        if scan.times is not None and len(points):
            times = scan.times[::stride][indices]
            points = np.column_stack([points, times - (center := float(times.mean()))])
        voxels, scan_from_sweep = ops.downsample_voxels(points, voxel_size), np.eye(4)
        scan_from_sweep[:3, 3] = frame.origin * frame.unit
        offsets = voxels[:, 3] if voxels.shape[1] > 3 else None
        points = as_float32(voxels[:, :3])
        return cls(points, offsets, center, voxel_size, frame.pose[:3, 2], scan_from_sweep)

    @property
    def is_usable(self) -> bool:
        """Whether it has enough points for a registration."""
        return len(self.points) >= _MIN_VOXEL_COUNT

    @property
    def is_planar(self) -> bool:
        """Whether its points lie in one plane with no noise, as those of a 2D laser scanner do."""
        points = ops.sample_evenly(self.points, _MIN_VOXEL_COUNT)
        if len(points) <= 3:
            return False
        thickness = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)[-1]
        return bool(thickness < _PLANAR_THICKNESS * self.voxel_size * len(points) ** 0.5)

    def select_points(self, rows: Indices | Mask) -> Self:
        """Return the sweep of the points that `rows` selects."""
        offsets, mask = (
            a if a is None else a[rows] for a in (self.time_offsets, self.movable_mask)
        )
        return replace(self, points=self.points[rows], time_offsets=offsets, movable_mask=mask)

    def sample_points(self, count: int) -> Self:
        """Return the sweep of at most `count` evenly spaced rows."""
        return self.select_points(ops.sample_evenly(np.arange(len(self.points)), count))

    def apply_deskew(self, twist: Floats) -> Self:
        """Return the sweep at `center_time`, for a sensor that moves with the (6,) `twist`."""
        if self.time_offsets is None:
            return self
        points = deskew_points(self.points, self.time_offsets, twist)
        return replace(self, points=points, time_offsets=None)
