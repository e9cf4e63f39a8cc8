"""A cloud's `SensorFrame`: from arguments, then options, then REP 103.

REP 103 means meters, z up and the sensor at the origin. An estimate from the points overrides it
only where the points contradict it.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from usip_core import ops
from usip_core.arrays import Floats
from usip_core.errors import InputError
from usip_core.geometry import parse_axis
from usip_core.preprocessing import config, scaling
from usip_core.preprocessing.config import STREAM_THRESHOLDS as THRESHOLDS
from usip_core.preprocessing.config import FrameOptions, RangeOptions
from usip_core.preprocessing.ground_plane import Leveling, estimate_leveling, estimate_tilt
from usip_core.preprocessing.origin import Origin, estimate_origin
from usip_core.preprocessing.sampling import center_on_sensor, compute_ranges, sample_returns
from usip_core.preprocessing.sensor_frame import SensorFrame

_UNIT_WARNING = "the cloud's unit is estimated as millimeters, which results also use; set `unit`"
_SCALE_WARNING = (
    f"90 % of the cloud lies within {config.SCALE_THRESHOLDS.max_close_range:.0f} m, so it is "
    "enlarged for keypoint detection; distance options at their defaults shrink to match"
)
_RANGE_WARNING = "most points lie beyond `max_range` and are ignored; set `max_range` or `origin`"


@dataclass
class _Latch:
    """A stream's value: the first scan sets it, and only consecutive contradictions replace it."""

    is_equal: Callable[[Any, Any], bool] = operator.eq
    unlock_count: float = math.inf  # consecutive scans that replace a confirmed value
    value: Any = None
    support_count: int = 0
    candidate: Any = None
    candidate_count: int = 0

    def update_value(self, observed: Any) -> Any:
        """Return the stream's value after one more conclusive scan."""
        if self.value is None:
            self.value = observed
        if self.is_equal(observed, self.value):
            self.support_count, self.candidate_count = self.support_count + 1, 0
            return self.value
        is_repeat = self.candidate_count > 0 and self.is_equal(observed, self.candidate)
        self.candidate, self.candidate_count = observed, self.candidate_count * is_repeat + 1
        count = THRESHOLDS.confirmation_scan_count
        if self.candidate_count >= (self.unlock_count if self.support_count >= count else count):
            self.value, self.support_count, self.candidate_count = observed, count, 0
        return self.value


class StreamFrameEstimator:
    """Estimates the frames of one stream's scans, with a constant unit, up axis and scale.

    The unit and the up axis are final once confirmed. Tilt and origin are estimated for each scan.
    A new `frame_id`, `up` or `unit` option, or a decreasing stamp, starts a new stream.
    """

    def __init__(self) -> None:
        self._reset_stream(())

    def _reset_stream(self, key: tuple[str, ...]) -> None:
        self._key, self._stamp, self._unit, self._up = key, 0, _Latch(), _Latch(_is_same_axis)
        self._scale = _Latch(unlock_count=THRESHOLDS.rescale_scan_count)
        self._cell = _Latch(_is_same_cell_size, THRESHOLDS.rescale_scan_count)

    def estimate_frame(
        self,
        cloud: Floats,
        options: FrameOptions,
        frame_id: str = "",
        stamp: int = 0,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
    ) -> SensorFrame:
        """Return the frame of the next (N, 3) `cloud`; `up` and `origin` override the options."""
        if (key := (frame_id, options.up, options.unit)) != self._key or stamp < self._stamp:
            self._reset_stream(key)
        self._stamp = stamp
        up = _parse_up(options.up, up)
        origin = options.origin if origin is None else config.parse_origin(origin)
        if not len(sample := sample_returns(cloud)):
            unit = config.METERS_PER_UNIT.get(options.unit) or self._unit.value or 1.0
            return SensorFrame(unit=unit, cell=self._cell.value or 0.0)
        frame, scene = self._estimate_transform(cloud, sample, options, up, origin)
        is_street = frame.is_map or scaling.is_street_scan(scene, len(cloud))
        cell = 0.0 if is_street else estimate_scan_cell_size(cloud, frame, options)
        return replace(frame, cell=self._cell.update_value(cell))

    def _estimate_transform(
        self, cloud: Floats, sample: Floats, options: FrameOptions, up: Floats | None, origin: Any
    ) -> tuple[SensorFrame, Floats]:
        """Return the frame without its cell size, and a level (M, 3) sample of the scene in m."""
        # A short `max_range` may exclude the ground.
        max_range = max(options.effective_max_range, config.DEFAULT_MAX_RANGE)
        min_range = options.min_range

        def estimate_rotation(points: Floats) -> Floats:
            scan, _ = ops.crop_by_range(points, min_range, max_range)
            prior = self._up.value if up is None else up
            leveling = estimate_leveling(scan) if prior is None else estimate_tilt(scan, prior)
            return leveling.rotation

        unit = config.METERS_PER_UNIT.get(options.unit) or self._update_unit(cloud, sample)
        if isinstance(origin, tuple):
            sensor = Origin(np.array(origin))
        else:
            sensor = estimate_origin(cloud, sample, unit, max_range, estimate_rotation)
        scale, scene = scaling.estimate_scale(cloud, sample, sensor.position, unit, min_range)
        scale, ranges = self._scale.update_value(scale), compute_ranges(scene)
        scan, _ = ops.crop_by_range(scene * scale, min_range, max_range)
        leveling = self._update_up(scan) if up is None else estimate_tilt(scan, up)
        warnings = (
            _UNIT_WARNING * (options.unit == "auto" and unit != 1),
            sensor.warning,
            _SCALE_WARNING * (scale != 1),
            _RANGE_WARNING * bool(not sensor.is_map and np.mean(ranges > max_range) > 0.5),
            leveling.warning,
        )
        frame = SensorFrame(
            origin=sensor.position,
            level_from_input=None if leveling.rotation[2, 2] == 1 else leveling.rotation,
            unit=unit,
            close_range_scale=scale,
            is_map=sensor.is_map,
            warnings=tuple(filter(None, warnings)),
        )
        return frame, scene[ranges > min(min_range, FrameOptions.min_range)] @ leveling.rotation.T

    def _update_unit(self, cloud: Floats, sample: Floats) -> float:
        try:
            return self._unit.update_value(scaling.estimate_unit(cloud, sample))
        except InputError:  # The unit is ambiguous.
            if self._unit.value is None:
                raise
            return self._unit.value

    def _update_up(self, scan: Floats) -> Leveling:
        leveling, latch = estimate_leveling(scan), self._up
        up = leveling.rotation[2]
        if leveling.is_conclusive:
            latch.update_value(up)
        is_trusted = leveling.is_conclusive or not latch.support_count
        if latch.value is None or (is_trusted and _is_same_axis(up, latch.value)):
            latch.value = up  # The axis follows the sensor's tilt.
            return leveling
        return estimate_tilt(scan, latch.value)


def estimate_sensor_frame(
    cloud: Floats,
    options: FrameOptions,
    up: ArrayLike | None = None,
    origin: ArrayLike | None = None,
) -> SensorFrame:
    """Return the frame of one (N, 3) `cloud` from `as_cloud`, as for a stream's first scan."""
    return StreamFrameEstimator().estimate_frame(cloud, options, up=up, origin=origin)


def estimate_scan_cell_size(cloud: Floats, frame: SensorFrame, options: RangeOptions) -> float:
    """Return the local model's cell size in m for the points in range, also for a street scan."""
    scale, step = frame.close_range_scale, len(cloud) // (2 * scaling.MAX_SAMPLE_SIZE) + 1
    ranges = options.scale_distances(scale)
    sample = center_on_sensor(cloud[::step], frame.origin, frame.unit)
    limits = ranges.min_range / scale, ranges.effective_max_range / scale
    return scaling.estimate_cell_size(ops.crop_by_range(sample, *limits)[0])


def _is_same_axis(a: Floats, b: Floats) -> bool:
    return bool(a @ b > math.cos(math.radians(THRESHOLDS.max_up_angle)))


def _is_same_cell_size(a: float, b: float) -> bool:
    return max(a, b) <= THRESHOLDS.max_cell_ratio * min(a, b)


def _parse_up(axis_name: str, direction: ArrayLike | None) -> Floats | None:
    if direction is None:
        return None if axis_name == "auto" else parse_axis(axis_name)
    up = np.asarray(direction)
    if up.shape != (3,) or up.dtype.kind not in "fiu" or not 0 < np.linalg.norm(up) < np.inf:
        raise InputError(f"up must be a non-zero direction of three numbers, got {direction!r}")
    return up / np.linalg.norm(up)
