"""Per-point times, whose unit and origin differ between drivers."""

import numpy as np

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats
from usip_core.io.config import THRESHOLDS

DEFAULT_SCAN_PERIOD = 0.1  # s
_TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-9)  # s


def normalize_point_times(
    values: np.ndarray, stamp: int, period: float | None = None
) -> Floats | None:
    """Return (N,) seconds after `stamp` (ns), or None if `values` are not the times of a sweep.

    period: the seconds between the sensor's scans, if known. The sweep must fit into it.
    """
    sample = values[:: len(values) // 997 + 1].astype(float)
    # Drivers leave the time of an invalid return at zero or NaN.
    has_zeros, sample = not sample.all(), sample[np.isfinite(sample) & (sample != 0)]
    if not len(sample):
        return None
    first, last = float(sample.min()), float(sample.max())
    if has_zeros and first == last and abs(first) < THRESHOLDS.max_sweep_duration:
        # Two merged clouds without point times differ only by the offset of their stamps.
        first, last = min(first, 0.0), max(last, 0.0)
    if not (scale := _infer_time_scale(first, last, stamp / NANOSECONDS_PER_SECOND, period)):
        return None
    origin, unit = scale
    limit = (max(origin - first, last - origin) + last - first) * unit
    with np.errstate(invalid="ignore", over="ignore"):
        ticks = (values - np.float64(origin) if origin else values).astype(np.float32)
        return np.nan_to_num(ticks * np.float32(unit)).clip(-limit, limit, dtype="f4")


def _infer_time_scale(
    first: float, last: float, stamp_time: float, period: float | None
) -> tuple[float, float] | None:
    """Return the value at the stamp and the seconds per tick, for values `first` to `last`."""
    max_duration = THRESHOLDS.max_sweep_without_period
    if period:
        max_duration = min(THRESHOLDS.max_sweep_ratio * period, THRESHOLDS.max_sweep_duration)
    units = [
        unit
        for unit in _TIME_UNITS
        if THRESHOLDS.min_sweep_duration < (last - first) * unit <= max_duration
    ]
    for unit in units:
        # The values are offsets from the stamp, or times on its clock.
        for origin in (0.0, stamp_time / unit):
            if max(first - origin, origin - last) * unit <= max_duration:
                return origin, unit
    if max(-first, last) <= 1 and last - first > THRESHOLDS.min_sweep_fraction:
        return 0.0, min(period or DEFAULT_SCAN_PERIOD, THRESHOLDS.max_sweep_duration)
    # Times on another clock count from the first point.
    return (first, units[0]) if units else None
